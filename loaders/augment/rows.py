"""Moving host values to the device, and picking rows by host indices, with no synchronisation."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.intp]


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Floats arrive as float32."""
    tensor = torch.from_numpy(
        np.array(values, np.float32 if values.dtype.kind == "f" else None, order="C")
    )
    if device.type == "cuda":  # a copy from pageable memory would wait for the stream
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def columns(values: NDArray[Any], device: torch.device, dims: int) -> tuple[Tensor, ...]:
    """A (N, k) table as k tensors of shape (N, 1, ...), with `dims` dimensions each."""
    return upload(values.T.reshape(*values.T.shape, *[1] * (dims - 1)), device).unbind()


def as_slice(rows: Rows) -> slice | None:
    first = int(rows[0])
    consecutive = rows.tolist() == list(range(first, first + len(rows)))
    return slice(first, first + len(rows)) if consecutive else None


def take_rows(tensor: Tensor, rows: Rows) -> Tensor:
    """A view if the rows are consecutive, else a copy with the same memory layout."""
    return tensor[as_slice(rows) or upload(rows, tensor.device)]


def put_rows(tensor: Tensor, rows: Rows, values: Tensor) -> None:
    if run := as_slice(rows):
        tensor[run].copy_(values)
    else:
        tensor.index_copy_(0, upload(rows, tensor.device), values.to(tensor.dtype))


def group_rows(keys: NDArray[Any]) -> dict[tuple[Any, ...], Rows]:
    """The rows that share each distinct row of the (N, k) table `keys`."""
    if (keys == keys[0]).all():
        return {tuple(keys[0].tolist()): np.arange(len(keys))}
    distinct, group = np.unique(keys, axis=0, return_inverse=True)
    return {tuple(key): np.flatnonzero(group == n) for n, key in enumerate(distinct.tolist())}
