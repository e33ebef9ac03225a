"""What is left of an epoch, as steps: the shape of each, and the positions that a rank takes."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loaders.sampling.order import EpochLayout
from loaders.sampling.shapes import Rounds, Shape
from shardify.common.arrays import Ints
from shardify.common.keyed import Keys


class Portion(NamedTuple):
    """What one rank takes of one step."""

    start: int
    """The position of the global batch."""
    shape: Shape
    positions: Ints


def batch_size_varies(shapes: list[Shape]) -> bool:
    return shapes[0].clips != shapes[-1].clips


def least_global_batch(shapes: list[Shape], world_size: int) -> int:
    """What every step's clips are a multiple of."""
    return world_size * (1 if batch_size_varies(shapes) else shapes[0].clips)


class Schedule:
    """The same on every rank."""

    def __init__(
        self,
        shapes: list[Shape],
        key: Keys,
        layout: EpochLayout,
        world_size: int,
        *,
        step: int,
        start: int | None,
        shuffled: bool,
    ) -> None:
        """It begins with the epoch's `step`, at the position `start` or else at that step's own."""
        self._rounds = Rounds(shapes, layout.steps, key)
        self._layout, self._world_size, self._varies = layout, world_size, batch_size_varies(shapes)
        self.first_step, self._skipped = step, self._rounds.at(step)[1]
        self._start = self._skipped * world_size if start is None else start
        # After a change of world size, a last step takes what is left, and is filled up. A
        # shuffled loader of one shape drops it, as it does in every epoch.
        unit = least_global_batch(shapes, world_size)
        whole, rest = divmod(max(0, layout.length - self._start), unit)
        units = whole + bool(rest and (len(shapes) > 1 or not shuffled))
        self._end = self._start + units * unit
        self._count = bisect_left(range(units), self._end, key=self.consumed_before)

    def __len__(self) -> int:
        return self._count

    def consumed_before(self, number: int) -> int:
        """The clips that all ranks have had before that one of these steps."""
        own = self._rounds.at(self.first_step + number)[1] - self._skipped
        return min(self._start + own * self._world_size, self._end)

    def portions(self, rank: int) -> Iterator[Portion]:
        return (self.portion(number, rank) for number in range(len(self)))

    def portion(self, number: int, rank: int) -> Portion:
        shape, start = self._rounds.at(self.first_step + number)[0], self.consumed_before(number)
        if not self._varies:
            first = start + rank * shape.clips
            return Portion(start, shape, self._layout.dealt(np.arange(first, first + shape.clips)))
        # In turns, so that a rank keeps to its own shards of a `shuffle_window` at any batch size.
        end = min(start + shape.clips * self._world_size, self._end)
        positions = np.arange(start + rank, end, self._world_size)
        return Portion(start, shape._replace(clips=len(positions)), positions)
