"""Carrying depth from one frame into another, through any lens. Points are (..., 3)."""

from dataclasses import dataclass

import numpy as np

from shardify.common.arrays import Array, Floats
from shardify.geometry.depth_grid import DepthGrid
from shardify.lenses import LensModel, Projection


@dataclass(frozen=True, eq=False)
class Viewpoint:
    projection: Projection
    pose: Floats
    """World from camera."""
    depth_factor: Floats | float = 1.0
    """Depth times this is in the pose's unit. An array tries several at once."""
    ray_power: int = 0
    """Depth is z times this power of its ray's length at z = 1, so 1 makes it the distance."""

    @classmethod
    def of(
        cls, K: Array, lens: type[LensModel], parameters: Array, pose: Array
    ) -> "Viewpoint | None":
        """None unless all of it is known."""
        if not all(np.isfinite(values).all() for values in (K, parameters, pose)):
            return None
        (fx, _, cx), (_, fy, cy), _ = K.tolist()
        is_pinhole = lens.name == "opencv" and not parameters.any()
        model = None if is_pinhole else lens.from_padded(parameters.tolist())
        return cls(Projection(np, fx, fy, cx, cy, model), pose)

    def rays(self, x: Floats, y: Floats) -> Floats:
        """In the camera's axes, and of any length."""
        return np.stack(np.broadcast_arrays(*self.projection.unproject(x, y)), axis=-1)

    def lift(self, rays: Floats, depth: Floats) -> Floats:
        """The world's points that lie at that depth on its `rays`."""
        local = rays * (depth * self.depth_factor / self._depth_of(rays))[..., None]
        return np.asarray(local @ self.pose[:3, :3].T + self.pose[:3, 3])

    def see(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """x, y and depth of the world's `points`; NaN where it could not see them."""
        local = (points - self.pose[:3, 3]) @ self.pose[:3, :3]
        x, y = self.projection.project(local[..., 0], local[..., 1], local[..., 2])
        return x, y, self._depth_of(local) / self.depth_factor

    def carry_in(self, points: Floats, own: DepthGrid) -> tuple[Floats, Floats]:
        """The depth of another frame's `points` from here, and its `own` where they land."""
        x, y, depth = self.see(points)
        return depth, own.at(x, y)

    def _depth_of(self, local: Floats) -> Floats:
        z = np.where(local[..., 2] > 0, local[..., 2], np.nan)
        if not self.ray_power:
            return z
        distance = np.sqrt(np.einsum("...i,...i", local, local))
        return np.asarray(distance if self.ray_power > 0 else z * z / distance)


@dataclass(frozen=True, eq=False)
class DepthFrame:
    viewpoint: Viewpoint
    depth: DepthGrid
