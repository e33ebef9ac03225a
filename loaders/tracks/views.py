"""Between a frame's pixels and the world. Points are (N, 3, P); no matrix product rounds them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.rows import scale_and_shift
from loaders.projection import projection_of, to_camera
from shardify.kinds.mapping import Points
from shardify.lenses.mixture import Forms
from shardify.lenses.projection import at_unit_depth

DEPTH_TOLERANCE = 0.004
"""A point is hidden if it lies behind the depth map by more than this share, slope apart."""
MAX_SLOPE = 0.25
SLOPE_SHARE = 0.75

CAMERA_KEYS = ("K", "lens_model", "lens_parameters", "world_from_camera")
VIEW_KEYS = ("depth", *CAMERA_KEYS)


class View:
    """One frame of each of N shots."""

    def __init__(self, batch: Mapping[str, Tensor], time: int, forms: Forms | None = None) -> None:
        """`batch`'s tensors are (N, T, ...). `forms` are those of its lenses, if the host knows."""
        self.time, self.depth = time, batch["depth"][:, time]
        K, models, parameters, self._pose = (batch[key][:, time] for key in CAMERA_KEYS)
        self._projection = projection_of(K, models, parameters, forms)
        self.position = self._pose[:, :3, 3:]

    def unproject(self, columns: Tensor, rows: Tensor) -> Points:
        """Where the rays of these pixels meet z = 1; NaN where the lens has no inverse."""
        return at_unit_depth(torch, self._projection.unproject(columns + 0.5, rows + 0.5))

    def offsets(self, x: Tensor, y: Tensor, depth: Tensor) -> Tensor:
        """From the camera's position, in the world's axes. All three are (N, P)."""
        right, down, forward = self._pose[:, :3, :3, None].unbind(2)
        directions = torch.addcmul(forward, right, x[:, None]).addcmul_(down, y[:, None])
        return directions.mul_(depth[:, None])

    def to_camera(self, world: Tensor) -> Tensor:
        return to_camera(self._pose, world)

    def project(self, points: Tensor) -> Points:
        """Pixel positions of camera-frame points; NaN where the lens does not see."""
        return self._projection.project(*points.unbind(1))

    def sees(self, world: Tensor) -> Tensor:
        """Whether points are in the frame and not hidden."""
        (height, width), own = self.depth.shape[1:], self._projection
        # Drawn toward the camera by the tolerance, which changes no point's pixel.
        rotation = self._pose[:, :3, :3, None] / (1 + DEPTH_TOLERANCE)
        shift = -(rotation * self.position[:, :, None]).sum(dim=1)
        (from_x, from_y, from_z), (x, y, z) = rotation.unbind(1), world.chunk(3, dim=1)
        points = scale_and_shift(x, from_x, shift, out=torch.empty_like(world))
        x, y, z = points.addcmul_(from_y, y).addcmul_(from_z, z).unbind(1)
        u, v, in_view = own.lens.project(torch, x, y, z) if own.lens else (x / z, y / z, None)
        grid = points.new_empty(len(points), 2, 1, points.shape[2])
        scale_and_shift(u, own.fx * (2 / width), own.cx * (2 / width) - 1, out=grid[:, 0, 0])
        scale_and_shift(v, own.fy * (2 / height), own.cy * (2 / height) - 1, out=grid[:, 1, 0])
        farthest = self._farthest()[:, None]
        limit = functional.grid_sample(farthest, grid.movedim(1, -1), "nearest", "zeros", False)
        in_front = z > 0 * own.fx  # nothing is in front of an unknown camera
        seen = (z <= limit[:, 0, 0]).logical_and_(in_front)
        return seen if in_view is None else seen.logical_and_(in_view)

    def _farthest(self) -> Tensor:
        """How deep a point in each pixel may lie and still be on the surface seen there."""
        depth = self.depth
        padded = functional.pad(depth, (1, 1, 1, 1))
        across = (padded[:, 1:-1, 1:] - padded[:, 1:-1, :-1]).abs_()
        down = (padded[:, 1:, 1:-1] - padded[:, :-1, 1:-1]).abs_()
        slope = torch.minimum(across[..., 1:], across[..., :-1])
        slope = slope.add_(torch.minimum(down[:, 1:], down[:, :-1])).minimum(depth * MAX_SLOPE)
        return torch.add(depth, slope, alpha=SLOPE_SHARE / (1 + DEPTH_TOLERANCE), out=slope)
