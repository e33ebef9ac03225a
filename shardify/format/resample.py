"""How depth, normals and labels are resampled, for `--max-side` and the loader alike.

Written for NumPy arrays and torch tensors both: `xp` is either module.
"""

from types import ModuleType
from typing import Any

PLANE_TOLERANCE = 0.01
"""Inverse depth that bends by more than this share of itself within a pixel is an edge."""
SAME_SURFACE_COSINE = 0.966
"""Normals more than 15 degrees apart lie across an edge."""


class Taps:
    """The source pixels around positions (x, y), which are (N, h, w) with half-integer centres.

    `image` is (N, 1, 1): which of the source images, each `size` = (H, W), a position lies in.
    """

    def __init__(self, xp: ModuleType, x: Any, y: Any, image: Any, size: tuple[int, int]) -> None:
        self._xp = xp
        height, width = size
        column, self._x_steps, self._x_weight = self._axis(x, width)
        row, y_steps, self._y_weight = self._axis(y, height)
        self._y_steps = [step * width for step in y_steps]
        self._nearest = (image * height + row) * width + column

    def _axis(self, position: Any, length: int) -> tuple[Any, list[Any], Any]:
        """The nearest pixel; the steps from it to the pixels behind, ahead and beyond; a weight."""
        xp = self._xp
        nearest = xp.floor(position).clip(0, length - 1)
        offset = position - nearest - 0.5
        # In the outermost half pixel, look inward and extrapolate, so that planes stay exact.
        forward = ((offset >= 0) | (nearest == 0)) & (nearest < length - 1)
        weight = xp.where(forward, offset, -offset).clip(-0.5, 0.5)
        pixel = xp.asarray(nearest, dtype=xp.int64)
        direction = 2 * forward - 1
        steps = [(pixel + k * direction).clip(0, length - 1) - pixel for k in (-1, 1, 2)]
        return pixel, steps, weight

    def nearest(self, labels: Any) -> Any:
        """(images, H, W) of any type to (N, h, w)."""
        return self._take(labels.reshape(-1), 0)

    def _take(self, pixels: Any, step: Any) -> Any:
        """From (images * H * W, ...) `pixels`. torch's `take` is three times as slow as this."""
        index = self._nearest + step
        is_numpy = self._xp.__name__ == "numpy"
        flat = pixels.take(index, 0) if is_numpy else pixels.index_select(0, index.reshape(-1))
        return flat.reshape(*index.shape, *pixels.shape[1:])

    def depth(self, depth: Any) -> Any:
        """(images, H, W), 0 where there is none: bilinear in 1/z, nearest at edges and holes."""
        xp = self._xp
        depth = depth.reshape(-1)
        nearest = self._take(depth, 0)

        def inverse(step: Any) -> Any:
            # A hole gives infinity, which fails every test below.
            return 1 / self._take(depth, step)

        here = 1 / nearest
        tolerance = PLANE_TOLERANCE * here
        smooth, slopes = nearest > 0, []
        for steps in (self._x_steps, self._y_steps):
            behind, ahead, beyond = (inverse(step) for step in steps)
            slope = ahead - here
            # A steep plane is told from a step by going on at the same slope, on either side.
            smooth = smooth & (
                (abs(slope) <= tolerance)
                | (abs(slope - (here - behind)) <= tolerance)
                | (abs(slope - (beyond - ahead)) <= tolerance)
            )
            slopes.append(slope)
        twist = inverse(self._x_steps[1] + self._y_steps[1]) - here - slopes[0] - slopes[1]
        blend = here + self._x_weight * (slopes[0] + self._y_weight * twist)
        blend = blend + self._y_weight * slopes[1]
        return xp.where(smooth & (abs(twist) <= tolerance) & (blend > 0), 1 / blend, nearest)

    def normals(self, normals: Any) -> list[Any]:
        """(images, H, W, 3) to three (N, h, w) components: bilinear, nearest at edges and holes."""
        xp = self._xp
        normals = normals.reshape(-1, 3)

        def tap(step: Any) -> list[Any]:
            vectors = self._take(normals, step)
            return [vectors[..., axis] * 1 for axis in range(3)]  # packed, for the many uses below

        wx, wy, x_step, y_step = self._x_weight, self._y_weight, self._x_steps[1], self._y_steps[1]
        nearest = tap(0)
        blend = [(1 - wx) * (1 - wy) * component for component in nearest]
        smooth: Any = True
        others = (x_step, wx * (1 - wy)), (y_step, (1 - wx) * wy), (x_step + y_step, wx * wy)
        for step, weight in others:
            other = tap(step)
            smooth = smooth & (_dot(nearest, other) >= SAME_SURFACE_COSINE)
            blend = [total + weight * part for total, part in zip(blend, other, strict=True)]
        length = xp.sqrt(_dot(blend, blend))
        return [xp.where(smooth, b / length, n) for b, n in zip(blend, nearest, strict=True)]


def _dot(a: list[Any], b: list[Any]) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
