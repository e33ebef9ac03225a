"""Between a frame's pixels and the world. Points are (N, 3, P); no matrix product rounds them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.camera import distort, keeps_rising, undistort
from loaders.augment.geometry import TANGENTIAL_STEPS

DEPTH_TOLERANCE = 0.004
"""A point is hidden if it lies behind the depth map by more than this share, slope apart."""


MAX_SLOPE = 0.25
SLOPE_SHARE = 0.75


class View:
    """One frame of each of N clips."""

    def __init__(self, batch: Mapping[str, Tensor], time: int) -> None:
        """`batch`'s tensors are (N, T, ...)."""
        self.depth = batch["depth"][:, time]
        K = batch["K"][:, time, :, :, None]
        self._fx, self._fy, self._cx, self._cy = K[:, 0, 0], K[:, 1, 1], K[:, 0, 2], K[:, 1, 2]
        self._lens = batch["distortion"][:, time, :, None].unbind(1)
        pose = batch["world_from_camera"][:, time, :3, :, None]
        self._rotation, self.position = pose[:, :, :3], pose[:, :, 3]

    def unproject(
        self, columns: Tensor, rows: Tensor, depth: Tensor, *, distorted: bool = True
    ) -> Tensor:
        """World offsets from the camera's position, of the (N, P) `depth` at these pixels."""
        x, y = (columns + 0.5 - self._cx) / self._fx, (rows + 0.5 - self._cy) / self._fy
        if distorted:
            x, y = undistort(x, y, self._lens, tangential_steps=TANGENTIAL_STEPS)
        right, down, forward = self._rotation.unbind(2)
        return (
            torch.addcmul(forward, right, x[:, None])
            .addcmul_(down, y[:, None])
            .mul_(depth[:, None])
        )

    def to_camera(self, world: Tensor) -> Tensor:
        (x, y, z), rows = (world - self.position).chunk(3, dim=1), self._rotation.unbind(1)
        return (rows[0] * x).addcmul_(rows[1], y).addcmul_(rows[2], z)

    def project(self, points: Tensor, *, distorted: bool = True) -> tuple[Tensor, Tensor]:
        """Pixel positions of camera-frame points; NaN behind the camera or past the lens's fold."""
        z = points[:, 2].where(points[:, 2] > 0, torch.nan)
        x, y = points[:, 0] / z, points[:, 1] / z
        if distorted:
            unfolded = keeps_rising(x * x + y * y, self._lens[0], self._lens[1])
            x, y = distort(x.where(unfolded, torch.nan), y, *self._lens)
        return x.mul_(self._fx).add_(self._cx), y.mul_(self._fy).add_(self._cy)

    def sees(self, u: Tensor, v: Tensor, z: Tensor) -> Tensor:
        """Whether points that project to (u, v) at depth z are in the frame and not hidden."""
        height, width = self.depth.shape[1:]
        grid = torch.stack([u * (2 / width) - 1, v * (2 / height) - 1], dim=-1).nan_to_num_(2, 2, 2)
        limit = functional.grid_sample(
            self._farthest()[:, None], grid[:, None].clamp_(-2, 2), "nearest", align_corners=False
        )
        return z <= limit[:, 0, 0].where(limit[:, 0, 0] > 0, -torch.inf)

    def _farthest(self) -> Tensor:
        """How deep a point in each pixel may lie and still be on the surface seen there."""
        depth = self.depth
        padded = functional.pad(depth, (1, 1, 1, 1))
        across = torch.minimum(
            (padded[:, 1:-1, 2:] - depth).abs_(), (padded[:, 1:-1, :-2] - depth).abs_()
        )
        down = torch.minimum(
            (padded[:, 2:, 1:-1] - depth).abs_(), (padded[:, :-2, 1:-1] - depth).abs_()
        )
        slope = across.add_(down).minimum(depth * MAX_SLOPE)
        return slope.mul_(SLOPE_SHARE).add_(depth, alpha=1 + DEPTH_TOLERANCE)
