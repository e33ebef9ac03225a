"""Names for the array types."""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]
Pixels = NDArray[np.uint8]

AnyArray = Any
"""A NumPy array or a torch tensor. Code that takes both gets their module as `xp`."""

Size = tuple[int, int]
"""(H, W)"""


def module_of(values: AnyArray) -> ModuleType:
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def as_type(values: AnyArray, dtype: Any) -> AnyArray:
    """`dtype` is of the same library as `values`."""
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return values.to(dtype)


def add_product(base: AnyArray, one: AnyArray, other: AnyArray) -> AnyArray:
    """base + one * other. On tensors it is a single pass over memory."""
    if not hasattr(one, "addcmul"):
        return base + one * other
    if not hasattr(base, "addcmul"):
        base = one.new_full((), base)
    if not hasattr(other, "addcmul"):
        return base.add(one, alpha=other)
    if base.is_cpu and base.shape != one.shape:  # there, two broadcasts are slower than two passes
        return base + one * other
    return base.addcmul(one, other)


def mix(start: AnyArray, end: AnyArray, weight: AnyArray) -> AnyArray:
    """From `start` at weight 0 to `end` at 1. On tensors it is a single pass over memory."""
    return start.lerp(end, weight) if hasattr(start, "lerp") else start + weight * (end - start)
