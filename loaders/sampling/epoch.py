"""An epoch as steps: the clips of one rank's batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loaders.sampling.order import Order, cycle_keys
from loaders.sampling.ranks import Ranks
from loaders.sampling.sampler import Choice
from shardify.common.arrays import Ints
from shardify.common.keyed import Keys
from shardify.format import Dataset, StoredScene

CLIPS_PLANNED_AT_ONCE = 128
"""NumPy's cost is per call, so small batches are planned together."""


class Clip(NamedTuple):
    dataset: Dataset
    place_in_mix: int
    views: Sequence[StoredScene]
    frames: Sequence[int]
    padding: bool
    repeated: Sequence[bool]
    """For each frame: whether an unshuffled pass has given it before."""


@dataclass(frozen=True, eq=False)
class Step:
    """One rank's batch."""

    epoch: "Epoch"
    start: int
    """The position of the global batch."""
    positions: Ints
    clips: list[Clip]

    @property
    def clip_keys(self) -> Keys:
        return self.epoch.keys_at(self.positions)

    @property
    def batch_key(self) -> Keys:
        return self.epoch.key.child("batch").child(self.start)


class Epoch:
    def __init__(self, order: Order, key: Keys) -> None:
        """`key` draws all but the order: windows, views, lenses and colours."""
        self.order, self.key = order, key

    def keys_at(self, positions: Ints) -> Keys:
        return self.key.child("clip").child(positions)

    def starts(self, consumed: int, global_batch: int) -> range:
        """The positions of the global batches that are left."""
        dropped = global_batch - 1 if self.order.shuffled else 0
        return range(consumed, self.order.layout.length - dropped, global_batch)

    def steps(self, starts: range, batch_size: int, ranks: Ranks) -> Iterator[Step]:
        own_slots = ranks.rank * batch_size + np.arange(batch_size)
        at_once = math.ceil(CLIPS_PLANNED_AT_ONCE / batch_size)
        for first in range(0, len(starts), at_once):
            block = starts[first : first + at_once]
            yield from self.steps_at(block, self.order.layout.dealt(np.add.outer(block, own_slots)))

    def steps_at(self, starts: Sequence[int], positions: Ints) -> Iterator[Step]:
        """`positions` has a row for each step. Those past the end are filler."""
        flat, length = positions.reshape(-1), self.order.layout.length
        # Filler repeats the last clip, whose frames are being decoded anyway. In runs that is
        # another rank's, and the first is cheapest: it begins with a key frame.
        filler = 0 if self.order.layout.runs else length - 1
        clips = self._clips(np.where(flat < length, flat, filler), (flat >= length).tolist())
        size = positions.shape[1]
        for n, start in enumerate(starts):
            yield Step(self, start, positions[n], clips[n * size : (n + 1) * size])

    def substitute(self, position: int, attempt: int) -> Clip:
        """Another clip for a damaged one. In evaluation it is padding."""
        key = self.key.child("substitute").child(position).child(attempt)
        other = (key.uniform()[0] * self.order.layout.length).astype(np.int64)
        return self._clips(other, [not self.order.shuffled])[0]

    def _clips(self, positions: Ints, padding: list[bool]) -> list[Clip]:
        samplers = self.order.samplers
        located = self._locate(positions)
        repeated = self._repeated(positions, [choice for _, choice in located])
        return [
            Clip(
                samplers[number].dataset,
                number,
                *choice,
                padding=is_filler,
                repeated=[True] * len(seen) if is_filler else seen,
            )
            for (number, choice), is_filler, seen in zip(located, padding, repeated, strict=True)
        ]

    def _locate(self, positions: Ints) -> list[tuple[int, Choice]]:
        """Each with its dataset's place in the mix."""
        datasets, cycles, clips = self.order.at(positions)
        found: dict[int, tuple[int, Choice]] = {}
        for dataset in set(datasets.tolist()):
            own = np.flatnonzero(datasets == dataset)
            choices = self.order.samplers[dataset].locate(
                clips[own], cycle_keys(self.key, dataset, cycles[own]), self.keys_at(positions[own])
            )
            found |= {n: (dataset, choice) for n, choice in zip(own.tolist(), choices, strict=True)}
        return [found[n] for n in range(len(positions))]

    def _repeated(self, positions: Ints, choices: list[Choice]) -> list[list[bool]]:
        overlap = 0 if self.order.shuffled else max(s.overlap for s in self.order.samplers)
        if not overlap:
            return [[False] * len(choices[0].frames)] * len(choices)
        before = np.unique((positions[:, None] - np.arange(1, overlap + 1)).clip(min=0))
        earlier = dict(zip(before.tolist(), self._locate(before), strict=True))
        flags = []
        for position, (views, frames) in zip(positions.tolist(), choices, strict=True):
            others = (earlier[other][1] for other in range(max(0, position - overlap), position))
            seen = set[int]().union(*(c.frames for c in others if c.views[0] is views[0]))
            flags.append([frame in seen for frame in frames])
        return flags
