"""A member's bytes into its place in a batch, in our one convention."""

import math
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardify.format import Conventions
from shardify.format.arrays import decode_array
from shardify.format.fields import DEPTH_FIELDS, NORMAL_FIELDS
from shardify.format.png import Pixels, decode_grey_png, decode_png

_thread = threading.local()


def decoded_layout(field: str, size: tuple[int, int]) -> tuple[tuple[int, ...], torch.dtype]:
    """Channels come last, as they are stored."""
    shape = (*size, 3) if field in ("rgb", *NORMAL_FIELDS) else size
    return shape, torch.uint8 if field in ("rgb", "instance") else torch.float32


def decode_into(
    out: NDArray[Any],
    field: str,
    data: bytes | memoryview,
    conventions: Conventions,
    *,
    packed: bool,
) -> None:
    if field == "rgb":
        decode_png(data, out, _sum_rows)
    elif field == "instance":
        out[:] = decode_grey_png(data)
    else:
        stored = decode_array(data, packed=packed)
        if stored.dtype == np.float16:  # NumPy widens these ten times as slowly
            torch.from_numpy(out).copy_(torch.from_numpy(np.require(stored, requirements="W")))
            stored = out
        (_depth if field in DEPTH_FIELDS else _normals)(out, stored, conventions)


def _depth(out: NDArray[Any], stored: NDArray[Any], conventions: Conventions) -> None:
    np.divide(stored, conventions.depth_units_per_metre, out=out)
    known = out > 0
    known &= out <= conventions.max_depth_m
    np.multiply(
        out.view(np.uint32), known, out=out.view(np.uint32)
    )  # on the bits, to clear NaN too


def _normals(out: NDArray[Any], stored: NDArray[Any], conventions: Conventions) -> None:
    sign = -1 if conventions.normal_axes == "right-up-backward" else 1
    row_of_signs = np.tile(np.array([1, sign, sign], np.float32), out.shape[1])
    np.multiply(stored.reshape(len(out), -1), row_of_signs, out=out.reshape(len(out), -1))
    torch.from_numpy(out).nan_to_num_(0, 0, 0)


class _RunningSum:
    """A running sum down the rows as about 2 sqrt(H) wide additions, all in one call.

    `cumsum` takes twenty times as long, and a loop of `np.add` would take the GIL for each.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        height, width = shape
        band = math.isqrt(height - 1) + 1
        bands = torch.zeros((-(-height // band), band, width), dtype=torch.uint8, device="cpu")
        self.rows = bands.view(-1, width)[:height].numpy()
        # First within all bands at once; then each band adds the last row of the one above.
        across = bands.unbind(1)
        self._targets = [*across[1:], *bands[1:].unbind()]
        self._addends = [*across[:-1], *bands[:-1, -1].unbind()]

    def __call__(self, differences: Pixels, out: Pixels) -> None:
        self.rows[:] = differences
        if self._targets:
            torch._foreach_add_(self._targets, self._addends)
        out[:] = self.rows


def _sum_rows(differences: Pixels, out: Pixels) -> None:
    sums: dict[tuple[int, ...], _RunningSum] = vars(_thread).setdefault("sums", {})
    if out.shape not in sums:
        if len(sums) >= 4:
            del sums[next(iter(sums))]
        with torch.inference_mode(False):
            sums[out.shape] = _RunningSum(out.shape)
    sums[out.shape](differences, out)
