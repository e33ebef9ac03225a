"""Which clip lies at each position of an epoch. Only what is asked for is worked out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loaders.sampling.interleave import OneAfterAnother, Shuffled, counts_by_weight
from loaders.sampling.sampler import Sampler
from loaders.sampling.shard_window import arrange_by_shard
from shardify.common.arrays import Ints
from shardify.common.keyed import Keys

MIX_BLOCK = 2**20


@dataclass(frozen=True)
class Layout:
    """What an epoch's order depends on, besides the data, the seed and the epoch."""

    length: int
    """In clips."""
    slots: int
    """The global batch size that the epoch began with."""
    shuffle_window: int
    """0 for a global shuffle."""
    mix_block: int = MIX_BLOCK
    """How many positions of a mix are shuffled together."""
    runs: int = 0
    """In order: into how many runs of clips the epoch is cut, one for each rank. 0 for none."""

    def dealt(self, positions: Ints) -> Ints:
        """Positions in the stored order, such that each rank's follow on from step to step."""
        if not self.runs:
            return positions
        batch_size = self.slots // self.runs
        whole_steps, rest = divmod(self.length, self.slots)
        step, slot = np.divmod(positions, self.slots)
        run, place = np.divmod(slot, batch_size)
        run_start = run * whole_steps * batch_size + np.minimum(rest, run * batch_size)
        return np.where(positions < self.length, run_start + step * batch_size + place, positions)


def cycle_keys(epoch_key: Keys, dataset: int, cycles: int | Ints) -> Keys:
    """A cycle is one round through a dataset's clips. A long epoch has several."""
    return epoch_key.child("lap").child(dataset).child(cycles)  # saved states pin that label


class Order:
    def __init__(
        self, samplers: Sequence[Sampler], weights: Sequence[float], layout: Layout, key: Keys
    ) -> None:
        self.samplers, self.layout, self._key = samplers, layout, key
        self.shuffled = samplers[0].settings.shuffle
        counts = np.array([len(sampler) for sampler in samplers])
        if self.shuffled:
            counts = counts_by_weight(weights, layout.length, key.child("shares"))
        self._mix = OneAfterAnother(counts)
        if self.shuffled and len(samplers) > 1:
            self._mix = Shuffled(counts, key.child("mix"), layout.mix_block)
        self._latest_cycles: dict[int, tuple[int, Ints]] = {}

    def at(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """Each one's dataset, its cycle through that, and the number of its clip."""
        datasets, turns = self._mix.locate(positions)
        sizes = np.array([len(sampler) for sampler in self.samplers])
        cycles, clips = np.divmod(turns, sizes[datasets])
        if self.shuffled:
            for dataset, cycle in sorted(set(zip(datasets.tolist(), cycles.tolist(), strict=True))):
                own = (datasets == dataset) & (cycles == cycle)
                clips[own] = self._cycle(dataset, cycle)[clips[own]]
        return datasets, cycles, clips

    def _cycle(self, dataset: int, cycle: int) -> Ints:
        latest = self._latest_cycles.get(dataset)
        if latest is None or latest[0] != cycle:
            latest = self._latest_cycles[dataset] = cycle, self._shuffle(dataset, cycle)
        return latest[1]

    def _shuffle(self, dataset: int, cycle: int) -> Ints:
        sampler, layout = self.samplers[dataset], self.layout
        key = cycle_keys(self._key, dataset, cycle)
        if not layout.shuffle_window:
            return key.generator().permutation(len(sampler))
        first = cycle * len(sampler)
        end = min(first + len(sampler), int(self._mix.counts[dataset]))
        return arrange_by_shard(
            sampler.dataset.shards_of(sampler.first_rows(key)),
            self._mix.positions_of(dataset, first, end),
            layout.slots,
            layout.shuffle_window,
            key.generator(),
        )
