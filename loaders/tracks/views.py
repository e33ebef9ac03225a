"""Between a frame's pixels and the world. Points are (N, 3, P); no matrix product rounds them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardify.kinds.mapping import Points
from shardify.lenses import Projection, lens_models
from shardify.lenses.projection import at_unit_depth

DEPTH_TOLERANCE = 0.004
"""A point is hidden if it lies behind the depth map by more than this share, slope apart."""
MAX_SLOPE = 0.25
SLOPE_SHARE = 0.75

CAMERA_KEYS = ("K", "lens_model", "lens_parameters", "world_from_camera")


class View:
    """One frame of each of N shots."""

    def __init__(
        self, batch: Mapping[str, Tensor], time: int, models: Sequence[int] | None = None
    ) -> None:
        """`batch`'s tensors are (N, T, ...).

        `models` are the lens models that occur, if the host knows; none for pinholes alone.
        """
        self.depth = batch["depth"][:, time]
        K = batch["K"][:, time, :, :, None]
        pinhole = K[:, 0, 0], K[:, 1, 1], K[:, 0, 2], K[:, 1, 2]
        self._model = batch["lens_model"][:, time, None]
        self._projections = {0: Projection(torch, *pinhole, None)}
        if models is None or len(models):
            known, parameters = lens_models(), batch["lens_parameters"][:, time, :, None].unbind(1)
            self._projections = {
                model: Projection(torch, *pinhole, known[model].from_padded(parameters))
                for model in (range(len(known)) if models is None else models)
            }
        pose = batch["world_from_camera"][:, time, :3, :, None]
        self._rotation, self.position = pose[:, :, :3], pose[:, :, 3]

    def unproject(self, columns: Tensor, rows: Tensor) -> Points:
        """Where the rays of these pixels meet z = 1; NaN where the lens has no inverse."""
        x, y = columns + 0.5, rows + 0.5
        return self._by_model(lambda projection: at_unit_depth(torch, projection.unproject(x, y)))

    def offsets(self, x: Tensor, y: Tensor, depth: Tensor) -> Tensor:
        """From the camera's position, in the world's axes. All three are (N, P)."""
        right, down, forward = self._rotation.unbind(2)
        directions = torch.addcmul(forward, right, x[:, None]).addcmul_(down, y[:, None])
        return directions.mul_(depth[:, None])

    def to_camera(self, world: Tensor) -> Tensor:
        (x, y, z), rows = (world - self.position).chunk(3, dim=1), self._rotation.unbind(1)
        return (rows[0] * x).addcmul_(rows[1], y).addcmul_(rows[2], z)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Pixel positions of camera-frame points; NaN where the lens does not see."""
        return self._by_model(lambda projection: projection.project(*points.unbind(1)))

    def _by_model(self, compute: Callable[[Projection], Points]) -> Points:
        (_, first), *others = self._projections.items()
        x, y = compute(first)
        for model, projection in others:
            own_x, own_y = compute(projection)
            x, y = own_x.where(self._model == model, x), own_y.where(self._model == model, y)
        return x, y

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
