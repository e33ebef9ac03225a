"""A plan with its batch shapes and world size: how long an epoch is, and what its steps are."""

from dataclasses import dataclass

from loaders.sampling.order import MIX_BLOCK, EpochLayout
from loaders.sampling.plan import Plan
from loaders.sampling.schedule import Schedule, batch_size_varies, least_global_batch
from loaders.sampling.shapes import Rounds, Shape, steps_within
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys


@dataclass(frozen=True)
class Pace:
    plan: Plan
    shapes: list[Shape]
    world_size: int
    shuffle_window: int
    steps_per_epoch: int | None = None
    mix_block: int = MIX_BLOCK

    def steps(self) -> int:
        """The same in every epoch."""
        plan, most = self.plan, self.shapes[0].clips
        clips, global_batch = plan.clip_count, most * self.world_size
        if not plan.settings.shuffle:
            return -(-clips // global_batch)
        if steps := self.steps_per_epoch or steps_within(self.shapes, clips // self.world_size):
            return steps
        argument = "frames_per_batch" if batch_size_varies(self.shapes) else "batch_size"
        raise SettingError(
            f"{plan.datasets[0].store.url}: {clips} clips are too few for one step of "
            f"{global_batch} ({most} on each rank). Lower {argument} or clip_hop, use "
            "fewer ranks, or set ClipLoader's steps_per_epoch to repeat clips."
        )

    def layout(self, epoch: int) -> EpochLayout:
        """Of an epoch that begins now."""
        steps, are_drawn = self.steps(), len(self.shapes) > 1
        length = self.plan.clip_count
        if are_drawn or self.steps_per_epoch:
            length = self.world_size * Rounds(self.shapes, steps, self._key(epoch)).at(steps)[1]
        return EpochLayout(
            length,
            least_global_batch(self.shapes, self.world_size),
            self.shuffle_window,
            self.mix_block,
            self.plan.runs(self.world_size),
            steps if are_drawn else 0,
        )

    def schedule(
        self, epoch: int, layout: EpochLayout, step: int = 0, start: int | None = 0
    ) -> Schedule:
        return Schedule(
            self.shapes,
            self._key(epoch),
            layout,
            self.world_size,
            step=step,
            start=start,
            shuffled=self.plan.settings.shuffle,
        )

    def _key(self, epoch: int) -> Keys:
        return self.plan.key(epoch).child("shapes")
