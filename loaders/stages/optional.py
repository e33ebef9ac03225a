"""Stages that run only for the fields that need them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from loaders.augment.geometry import Geometry
from loaders.stages.context import Context
from loaders.stages.request import Shot
from loaders.stages.transfer import Tensors


class OptionalStage(ABC):
    """One is made for each batch, which is when it starts its reads."""

    stored_field: ClassVar[str]
    """It runs if this one is needed."""

    def __init__(self, context: Context, shots: Sequence[Shot]) -> None:
        self.context, self.shots = context, shots

    def load(self, shot: int) -> None:  # noqa: B027
        """On a worker thread, for each shot. A DamagedDataError marks its clip as damaged."""

    def to_upload(self, geometry: Geometry) -> Tensors:
        """On a worker thread, once all shots are loaded."""
        return []

    @abstractmethod
    def finish(
        self, batch: Mapping[str, Any], uploaded: Tensors, geometry: Geometry
    ) -> dict[str, Any]:
        """More keys for `batch`. Both have a first axis of shots."""
