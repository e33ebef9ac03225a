"""The ways in which stored labels may have been meant: as they are, or with the usual mistakes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shardify.common.arrays import Floats
from shardify.geometry.carrying import Viewpoint

_FROM_OPENGL = np.diag([1.0, -1, -1, 1])
_USUAL_UNITS = (10, 100, 256, 1000, 4000, 5000, 10000, 1 / 0.3048, 1 / 0.0254)
_USUAL_FACTORS = (1, *_USUAL_UNITS, *(1 / unit for unit in _USUAL_UNITS))
_NEAR, _VERY_NEAR = 0.15, 0.02


@dataclass(frozen=True)
class Reading:
    inverted: bool = False
    opengl: bool = False
    along_rays: bool = False
    factor: float = 1.0
    """Depth times this is in the poses' unit."""
    shift: tuple[float, float] = (0, 0)
    """To be added to cx and cy, in the source's pixels."""

    def applied(
        self, stored: Viewpoint, pixel: tuple[float, float], factors: Floats | None = None
    ) -> Viewpoint:
        """`pixel` is the width and height of one of the source's. `factors` replace its own."""
        pose = np.asarray(np.linalg.inv(stored.pose)) if self.inverted else stored.pose
        factor = self.factor if factors is None else factors[:, None]
        seen = Viewpoint(
            stored.projection, pose @ _FROM_OPENGL if self.opengl else pose, factor, self.along_rays
        )
        x, y = self.shift
        return seen.shifted(x * pixel[0], y * pixel[1]) if x or y else seen

    def rivals(self, *, has_depth: bool) -> list[tuple[str, "Reading"]]:
        """Each mistake that it would be, if that other reading were the true one."""
        rivals = [
            ("inverted poses", replace(self, inverted=not self.inverted)),
            ("OpenGL axes", replace(self, opengl=not self.opengl)),
        ]
        if has_depth:
            rivals.append(("ray distance", replace(self, along_rays=not self.along_rays)))
            rivals += [("a depth unit", other) for other in self.other_units()]
        return rivals

    def other_units(self) -> list["Reading"]:
        return [replace(self, factor=self.factor * change) for change in (0.5, 2)]

    @property
    def has_odd_unit(self) -> bool:
        return self.factor not in _USUAL_FACTORS

    @property
    def is_contrived(self) -> bool:
        """With a free factor and a second mistake, some reading fits any one thing that moves."""
        return self.has_odd_unit and len(self.mistakes) > 1

    @property
    def oddness(self) -> float:
        """Of two readings that fit, the less odd is the likelier."""
        return len(self.mistakes) + self.has_odd_unit / 2

    @property
    def mistakes(self) -> list[str]:
        """What the stored labels suffer from, if this is how they were meant."""
        return [name for name, _ in self._faults()]

    @property
    def remedies(self) -> list[str]:
        return [remedy for _, remedy in self._faults()]

    def _faults(self) -> list[tuple[str, str]]:
        faults = []
        if self.inverted:
            faults.append(("inverted poses", "invert each pose, which is now camera from world"))
        if self.opengl:
            remedy = "negate the second and third column of each world-from-camera pose"
            faults.append(("OpenGL axes", remedy))
        if self.factor != 1:
            by, size = (self.factor, "small") if self.factor > 1 else (1 / self.factor, "large")
            remedy = (
                f"{'multiply' if self.factor > 1 else 'divide'} the depth by {by:.5g}, or "
                f"{'divide' if self.factor > 1 else 'multiply'} the poses' translations by it"
            )
            faults.append((f"a depth unit ({by:.5g} times too {size} for the poses)", remedy))
        if self.along_rays:
            remedy = "divide each depth by the length of its pixel's ray at z = 1"
            faults.append(("ray distance for z", remedy))
        return faults


AS_STORED = Reading()


def factors_near(estimate: float) -> list[float]:
    """That between two usual units, if one is near; and the estimate, unless it is very near."""
    usual = min(_USUAL_FACTORS, key=lambda factor: abs(math.log(estimate / factor)))
    apart = abs(math.log(estimate / usual))
    if apart < (_NEAR if usual == 1 else _VERY_NEAR):  # a focal length that is off can look so
        return [usual]
    rounded = float(f"{estimate:.3g}") if estimate > 1 else 1 / float(f"{1 / estimate:.3g}")
    return [usual, rounded] if apart < _NEAR else [rounded]
