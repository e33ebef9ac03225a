"""Each shot's caption."""

from collections.abc import Mapping
from typing import Any

from loaders.augment.geometry import Geometry
from loaders.stages.context import Context
from loaders.stages.optional import OptionalStage
from loaders.stages.request import Shot
from loaders.stages.transfer import Tensors
from shardify.common.arrays import Size


class CaptionStage(OptionalStage):
    stored_field = "caption"

    def finish(
        self, batch: Mapping[str, Any], uploaded: Tensors, geometry: Geometry
    ) -> dict[str, Any]:
        return {"caption": [_best_caption(shot) for shot in self.shots]}

    @classmethod
    def of_no_shots(cls, context: Context, length: int, size: Size) -> dict[str, Any]:
        return {"caption": []}


def _best_caption(shot: Shot) -> str:
    """The one that covers most of the frames; of equals, the one centred nearest to them."""
    dataset, scene, frames = shot

    def fit(caption: tuple[int, int, str]) -> tuple[int, int]:
        first, last, _ = caption
        covered = sum(first <= frame <= last for frame in frames)
        return covered, -abs(first + last - frames[0] - frames[-1])

    return max(dataset.index(scene.group).notes[scene.info.name].captions, key=fit)[2]
