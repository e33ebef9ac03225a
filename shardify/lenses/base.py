"""What every lens model must do, in plain arithmetic that serves NumPy and torch alike.

(u, v) is a point of the normalised image: the pixel is (fx u + cx, fy v + cy). Use no matrix
product, which autocast or TF32 would round.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import islice
from types import ModuleType
from typing import ClassVar

from shardify.common.arrays import AnyArray
from shardify.common.registry import Registry

MAX_PARAMETERS = 8

Direction = tuple[AnyArray, AnyArray, AnyArray]
"""(x, y, z) in the camera's axes, of any length. A component may be a plain number."""


@dataclass(frozen=True, eq=False)
class LensModel(ABC):
    """A subclass's dataclass fields are its parameters, which broadcast against the points."""

    name: ClassVar[str]
    order: ClassVar[int] = 100
    """Sorts `lens_models`, so that a new model changes no other's place."""

    @classmethod
    def parameter_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def from_padded(cls, parameters: Iterable[AnyArray]) -> "LensModel":
        return cls(*islice(parameters, len(fields(cls))))

    def parameters(self) -> tuple[AnyArray, ...]:
        return tuple(getattr(self, name) for name in self.parameter_names())

    @abstractmethod
    def project(
        self, xp: ModuleType, x: AnyArray, y: AnyArray, z: AnyArray
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        """u, v, and whether the lens sees that direction."""

    @abstractmethod
    def unproject(self, xp: ModuleType, u: AnyArray, v: AnyArray) -> tuple[Direction, AnyArray]:
        """The direction, and whether there is one."""

    def unproject_unchecked(self, xp: ModuleType, u: AnyArray, v: AnyArray) -> Direction:
        """For a drawn lens, which is known to have an inverse there. A model may do this faster."""
        return self.unproject(xp, u, v)[0]

    def mirrored(self) -> "LensModel":
        """The lens of the picture flipped left to right."""
        return self


LENSES: Registry[LensModel] = Registry(LensModel, __package__, "lens")


def lens_models() -> list[type[LensModel]]:
    """A batch's `lens_model` is a place in this list. The first is OpenCV's."""
    return sorted(LENSES.all().values(), key=lambda model: model.order)
