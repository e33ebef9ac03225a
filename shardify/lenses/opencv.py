"""The Brown-Conrady model, as OpenCV has it."""

from dataclasses import dataclass, replace
from types import ModuleType

from shardify.common.arrays import AnyArray
from shardify.lenses.base import Direction, LensModel

DRAWN_STEPS = 5, 2
"""Radial and tangential Newton steps. A drawn lens that needs more is drawn again."""
GIVEN_STEPS = 12, 4
"""The same for a lens that came with the data."""
TOLERANCE = 1e-5
"""Of an inverse, as a share of the distance from the centre: 0.01 px at 1,000 px."""


@dataclass(frozen=True, eq=False)
class OpenCv(LensModel):
    k1: AnyArray
    k2: AnyArray
    p1: AnyArray = 0.0
    p2: AnyArray = 0.0

    name = "opencv"
    order = 0

    def project(
        self, xp: ModuleType, x: AnyArray, y: AnyArray, z: AnyArray
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        x, y = x / z, y / z
        r2 = x * x + y * y
        return *self._distort(x, y, r2), self.keeps_rising(r2) & (z > 0)

    def unproject(self, xp: ModuleType, u: AnyArray, v: AnyArray) -> tuple[Direction, AnyArray]:
        x, y = self._undistort(u, v, *GIVEN_STEPS)
        back_u, back_v, unfolded = self.project(xp, x, y, 1.0)
        solved = abs(back_u - u) + abs(back_v - v) <= TOLERANCE * (abs(u) + abs(v))
        return (x, y, 1.0), solved & unfolded

    def unproject_unchecked(self, xp: ModuleType, u: AnyArray, v: AnyArray) -> Direction:
        return *self._undistort(u, v, *DRAWN_STEPS), 1.0

    def mirrored(self) -> "OpenCv":
        return replace(self, p2=-self.p2)

    def keeps_rising(self, r2: AnyArray, min_slope: float = 0) -> AnyArray:
        """Whether the distorted radius grows by over `min_slope` all the way out to sqrt(r2)."""
        k1, k2 = self.k1, self.k2
        rises_at_end = 1 + r2 * (3 * k1 + 5 * k2 * r2) > min_slope
        # The slope is a parabola in r2, and may dip on the way.
        turns_before = (k1 < 0) & (10 * k2 * r2 > -3 * k1)
        turns_low = 9 * k1 * k1 >= 20 * k2 * (1 - min_slope)
        return rises_at_end & ~(turns_before & turns_low)

    def radial_gain(self, r2: AnyArray, steps: int = DRAWN_STEPS[0]) -> AnyArray:
        """Undistorted over distorted radius, by Newton's method; `r2` is the latter, squared."""
        # Solves s + a s^3 + b s^5 = 1, whose terms are near 1 at any focal length. Each step is
        # s = (1 + 2 a s^3 + 4 b s^5) / (1 + 3 a s^2 + 5 b s^4), written out to work in place.
        a, b = self.k1 * r2, self.k2 * r2 * r2
        a2, a3, b4, b5 = 2 * a, 3 * a, 4 * b, 5 * b
        gain = (1 + a2 + b4) / (1 + a3 + b5)
        for _ in range(steps - 1):
            square = gain * gain
            slope = b5 * square
            slope += a3
            slope *= square
            slope += 1
            gain *= square
            square *= b4
            square += a2
            gain *= square
            gain += 1
            gain /= slope
        return gain

    @property
    def _is_radial(self) -> bool:
        """Only plain zeros count: looking into a tensor would wait for its device."""
        return all(isinstance(p, float) and p == 0 for p in (self.p1, self.p2))

    def _gain(self, x: AnyArray, y: AnyArray, r2: AnyArray) -> AnyArray:
        radial = 1 + r2 * (self.k1 + self.k2 * r2)
        return radial if self._is_radial else radial + 2 * (self.p1 * y + self.p2 * x)

    def _distort(self, x: AnyArray, y: AnyArray, r2: AnyArray) -> tuple[AnyArray, AnyArray]:
        gain = self._gain(x, y, r2)
        if self._is_radial:
            return x * gain, y * gain
        return x * gain + self.p2 * r2, y * gain + self.p1 * r2

    def _undistort(
        self, u: AnyArray, v: AnyArray, radial_steps: int, tangential_steps: int
    ) -> tuple[AnyArray, AnyArray]:
        k1, k2, p1, p2 = self.parameters()
        gain = self.radial_gain(u * u + v * v, radial_steps)
        x, y = u * gain, v * gain
        for _ in range(0 if self._is_radial else tangential_steps):
            r2 = x * x + y * y
            gain, bend = self._gain(x, y, r2), 2 * k1 + 4 * k2 * r2
            error_u, error_v = x * gain + p2 * r2 - u, y * gain + p1 * r2 - v
            du_dx, dv_dy = gain + x * (bend * x + 4 * p2), gain + y * (bend * y + 4 * p1)
            du_dy = bend * x * y + 2 * (p1 * x + p2 * y)  # and dv_dx
            determinant = du_dx * dv_dy - du_dy * du_dy
            x = x - (dv_dy * error_u - du_dy * error_v) / determinant
            y = y - (du_dx * error_v - du_dy * error_u) / determinant
        return x, y
