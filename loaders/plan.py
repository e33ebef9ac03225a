"""An epoch's global order, and each rank's part of it. Pure: every rank computes the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from loaders.ranks import Ranks
from loaders.windows import Ints, Windows
from shardify.common.keyed import Keys
from shardify.format import Dataset, StoredScene

CLIPS_PLANNED_AT_ONCE = 128
"""NumPy's cost is per call, so small batches are planned together."""


@dataclass(frozen=True, eq=False, slots=True)
class Clip:
    source: int
    """Which of the mixed datasets."""
    dataset: Dataset
    views: Sequence[StoredScene]
    frames: range
    padding: bool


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


@dataclass(frozen=True)
class Layout:
    """What an epoch's order depends on, besides the data, the seed and the epoch."""

    length: int
    """In clips."""
    slots: int
    """The global batch size that the epoch began with."""
    shuffle_window: int
    """0 for a global shuffle."""


class Epoch:
    def __init__(
        self,
        sources: Sequence[Windows],
        weights: Sequence[float],
        layout: Layout,
        *,
        shuffle: bool,
        seed: int,
        number: int,
    ) -> None:
        self.number, self.layout = number, layout
        self.key = Keys.of(seed).child(number if shuffle else "in order")
        self._sources, self._shuffle = sources, shuffle
        counts = [len(windows) for windows in sources]
        if shuffle:
            shares = np.cumsum([0, *weights]) / sum(weights)
            # Rounded by chance, so that even a share of less than one clip gets its turn.
            bounds = np.floor(shares * layout.length + self.key.child("shares").uniform()[0])
            counts = np.diff([0, *bounds[1:-1], layout.length]).astype(int).tolist()
        self._source = np.repeat(np.arange(len(sources), dtype=np.int16), counts)
        if shuffle and len(sources) > 1:
            self.key.child("mix").generator().shuffle(self._source)
        # At each position: the lap over its dataset, times that one's length, plus the clip.
        self._draw = np.empty(layout.length, np.int64)
        for source, count in enumerate(counts):
            positions = np.flatnonzero(self._source == source)
            size = len(sources[source])
            for lap, first in enumerate(range(0, count, size)):
                own = positions[first : first + size]
                self._draw[own] = first + self._arrange(source, lap, own)

    def _lap_keys(self, source: int, laps: int | Ints) -> Keys:
        return self.key.child("lap").child(source).child(laps)

    def keys_at(self, positions: Ints) -> Keys:
        return self.key.child("clip").child(positions)

    def _arrange(self, source: int, lap: int, positions: Ints) -> Ints:
        """Distinct clips for these positions."""
        if not self._shuffle:
            return np.arange(len(positions))
        windows, key = self._sources[source], self._lap_keys(source, lap)
        random = key.generator()
        clips = random.permutation(len(windows))
        if not self.layout.shuffle_window:
            return clips[: len(positions)]

        # Lay the clips out shard by shard, and cut that line into lanes. A lane feeds a few
        # neighbouring slots of the global batch, so few ranks ever open any one shard.
        shards = windows.shards(key)
        turn = random.permutation(shards.max() + 1)[shards[clips]]
        by_shard = _sorted_by(turn, np.arange(len(turn)))[: len(positions)]
        turn = np.cumsum(np.diff(turn[by_shard], prepend=0) > 0)
        slots, window = self.layout.slots, self.layout.shuffle_window
        lanes = min(window, slots)
        lane_of_position = positions % slots * lanes // slots
        by_lane = _sorted_by(lane_of_position, np.arange(len(positions)))
        lane = lane_of_position[by_lane]
        block = (turn - turn[lane.searchsorted(np.arange(lane[-1] + 1))][lane]) // (window // lanes)
        block = np.cumsum((np.diff(block, prepend=0) != 0) | (np.diff(lane, prepend=0) != 0))
        # A clip's place in the first permutation shuffles it within its block of shards.
        arranged = np.empty(len(positions), np.int64)
        arranged[by_lane] = clips[_sorted_by(block, by_shard)]
        return arranged

    def starts(self, consumed: int, global_batch: int) -> range:
        """The positions of the global batches that are left."""
        dropped = global_batch - 1 if self._shuffle else 0
        return range(consumed, self.layout.length - dropped, global_batch)

    def steps(self, consumed: int, batch_size: int, ranks: Ranks) -> Iterator[Step]:
        starts, length = self.starts(consumed, batch_size * ranks.world_size), self.layout.length
        own = ranks.rank * batch_size + np.arange(batch_size)
        at_once = -(-CLIPS_PLANNED_AT_ONCE // batch_size)
        for first in range(0, len(starts), at_once):
            block = starts[first : first + at_once]
            positions = np.add.outer(block, own)
            # Filler repeats the last clip, whose frames are being decoded anyway.
            flat = positions.reshape(-1)
            clips = self._clips(flat.clip(max=length - 1), (flat >= length).tolist())
            for n, start in enumerate(block):
                yield Step(self, start, positions[n], clips[n * batch_size : (n + 1) * batch_size])

    def substitute(self, position: int, attempt: int) -> Clip:
        """Another clip for a damaged one. In evaluation it is padding."""
        key = self.key.child("substitute").child(position).child(attempt)
        other = (key.uniform()[0] * self.layout.length).astype(np.int64)
        return self._clips(other, [not self._shuffle])[0]

    def _clips(self, positions: Ints, padding: list[bool]) -> list[Clip]:
        clips: dict[int, Clip] = {}
        sources = self._source[positions]
        for source in set(sources.tolist()):
            windows, places = self._sources[source], np.flatnonzero(sources == source)
            laps, numbers = np.divmod(self._draw[positions[places]], len(windows))
            found = windows.locate(
                numbers, self._lap_keys(source, laps), self.keys_at(positions[places])
            )
            for place, (views, frames) in zip(places.tolist(), found, strict=True):
                clips[place] = Clip(source, windows.dataset, views, frames, padding[place])
        return [clips[place] for place in range(len(positions))]


def _sorted_by(keys: Ints, values: Ints) -> Ints:
    """Ties go by value. Sorting the pairs as plain numbers is far faster than a stable argsort."""
    return np.sort(keys << 32 | values) & 0xFFFFFFFF
