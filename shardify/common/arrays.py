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
