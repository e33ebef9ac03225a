"""The source pixels around a set of positions, for NumPy arrays and torch tensors alike."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from shardify.common.arrays import AnyArray, Size, as_type
from shardify.common.lazy import lazy


class Neighbours(NamedTuple):
    """Along one axis: the steps from the nearest pixel to others, for `Taps.take`."""

    behind: AnyArray
    ahead: AnyArray
    """The other pixel that a linear blend uses."""
    beyond: AnyArray
    weight: AnyArray
    """Of the pixel ahead. It is negative in the outermost half pixel, so that planes stay exact."""


class Taps:
    def __init__(
        self, xp: ModuleType, x: AnyArray, y: AnyArray, frame: AnyArray, size: Size
    ) -> None:
        """Positions (x, y) in maps of `size`; `frame` says in which. All broadcast to (N, h, w)."""
        self._xp, self._x, self._y = xp, x, y
        self._height, self._width = size
        self._column = as_type(xp.floor(x), xp.int64).clip(0, self._width - 1)
        self._row = as_type(xp.floor(y), xp.int64).clip(0, self._height - 1)
        self._nearest = (frame * self._height + self._row) * self._width + self._column

    @lazy
    def across(self) -> Neighbours:
        return self._neighbours(self._x, self._column, self._width, stride=1)

    @lazy
    def down(self) -> Neighbours:
        return self._neighbours(self._y, self._row, self._height, stride=self._width)

    def _neighbours(
        self, position: AnyArray, pixel: AnyArray, length: int, stride: int
    ) -> Neighbours:
        offset = position - pixel - 0.5
        forward = ((offset >= 0) | (pixel == 0)) & (pixel < length - 1)
        direction = 2 * forward - 1
        steps = [(pixel + count * direction).clip(0, length - 1) - pixel for count in (-1, 1, 2)]
        behind, ahead, beyond = steps if stride == 1 else [step * stride for step in steps]
        weight = self._xp.where(forward, offset, -offset).clip(-0.5, 0.5)
        return Neighbours(behind, ahead, beyond, weight)

    def corners(self, *, extrapolate: bool) -> list[tuple[AnyArray, AnyArray]]:
        """The step and the weight of a bilinear blend's four pixels; the nearest comes first."""
        right, below = self.across.ahead, self.down.ahead
        across, down = self.across.weight, self.down.weight
        if not extrapolate:
            across, down = across.clip(0, 1), down.clip(0, 1)
        return [
            (0, (1 - across) * (1 - down)),
            (right, across * (1 - down)),
            (below, (1 - across) * down),
            (right + below, across * down),
        ]

    def take(self, maps: AnyArray, step: AnyArray = 0) -> AnyArray:
        """(N, [C,] H, W) to (N, [C,] h, w): the nearest pixels, or those a `step` from them.

        Maps with channels are read without a copy if their channels lie last in memory.
        """
        xp, index = self._xp, self._nearest + step
        channels = maps.shape[1:-2]
        pixels = (xp.moveaxis(maps, 1, -1) if channels else maps).reshape(-1, *channels)
        if xp is np:
            taken = pixels.take(index, 0)
        else:  # torch's `take` is three times as slow
            taken = pixels.index_select(0, index.reshape(-1)).reshape(*index.shape, *channels)
        return xp.moveaxis(taken, -1, 1) if channels else taken

    def components(self, vectors: AnyArray, step: AnyArray = 0) -> list[AnyArray]:
        """`take`, as one packed (N, h, w) array for each channel, which is faster to work on."""
        taken = self.take(vectors, step)
        return [taken[:, channel] * 1 for channel in range(taken.shape[1])]
