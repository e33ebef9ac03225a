"""A Geometry on the device: the one mapping that all of a frame's fields, and tracks, share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loaders.augment.geometry import Geometry
from loaders.augment.pictures import centre_crop, crop_and_resize, reduce_for_warp, warp_reduced
from loaders.augment.rows import Rows, columns, group_rows, upload
from shardify.common.arrays import Array, Floats, Size
from shardify.common.lazy import lazy
from shardify.kinds import MapKind, PixelMapping
from shardify.kinds.mapping import Points
from shardify.lenses import OpenCv, Projection, lens_models
from shardify.lenses.base import Direction
from shardify.lenses.projection import at_unit_depth

BAND_PIXELS = 140_000
"""On the CPU a large output is made in bands, whose temporaries stay small and in the cache."""

_SCALES_AND_SHIFTS = np.s_[:, (0, 1, 0, 1), (0, 1, 2, 2)]


class _Case(NamedTuple):
    plain: bool
    """Only the centre crop and a resize."""
    new_lens: bool


class Warp(PixelMapping):
    """Frames that need the same operations: one source size, and lenses of one form."""

    def __init__(
        self,
        geometry: Geometry,
        source: Size,
        device: torch.device,
        case: _Case,
        band: slice = slice(None),
        prepared: dict[int, tuple[Tensor, Any]] | None = None,
    ) -> None:
        super().__init__(torch, source)
        self.geometry, self.band = geometry, band
        """The rows of the output that it makes."""
        self._device, self._case = device, case
        self._prepared = {} if prepared is None else prepared
        self._is_identity = case.plain and geometry.size == source

    @property
    def is_plain(self) -> bool:
        return self._case.plain

    def bands(self) -> Iterator["Warp"]:
        height, width = self.geometry.size
        count = -(-height * width // BAND_PIXELS) if self._device.type == "cpu" else 1
        rows = -(-height // count)
        for top in range(0, height, rows):
            band = slice(top, top + rows)
            yield Warp(self.geometry, self.source, self._device, self._case, band, self._prepared)

    def resample(self, kind: MapKind, maps: Tensor) -> Tensor:
        """(N, [C,] H, W) to the output's. Pictures are not masked yet, and may be views."""
        if self._is_identity and maps.shape[-2:] == self.source:
            return maps[..., self.band, :]
        if kind.name == "colour":
            return self.bicubic(maps)
        result: Tensor = kind.resample(self, self._once(maps, _packed))
        if self.geometry.flipped.any():
            kind.mirror(result, self._mirror_signs)
        if self.valid is None:
            return result
        none = result.new_full((), kind.none if result.is_floating_point() else 0)
        return result.where(self.valid[:, None] if result.ndim == 4 else self.valid, none)

    def rays(self) -> Tensor:
        """(N, 3, h, w), of unit length."""
        x, y, z = self.directions
        scale = (x * x + y * y).add_(z * z).rsqrt_()
        is_one = isinstance(z, float) and z == 1
        return torch.stack([x * scale, y * scale, scale if is_one else z * scale], dim=1)

    @lazy
    def valid(self) -> Tensor | None:
        """None if every pixel is."""
        if self._case.plain:
            return None
        (x, y), (height, width) = self._positions, self.source
        return (x >= 0) & (x <= width) & (y >= 0) & (y <= height)  # type: ignore[no-any-return]

    @lazy
    def directions(self) -> Direction:
        """Each output pixel's; NaN if the camera does not tell."""
        projection = _projection(self.geometry, self.geometry.K, self._device, self._case.new_lens)
        return projection.unproject(*self.pixels())

    def pixels(self) -> Points:
        return self._pixels

    def positions(self) -> Points:
        return self._positions

    def frame_numbers(self) -> Tensor:
        return torch.arange(len(self.geometry.box), device=self._device)[:, None, None]

    def in_next_frame(self, x: Tensor, y: Tensor) -> Points:
        following = self.geometry.following
        assert following, "a kind that calls this must set `looks_ahead`"
        if not following.new_lens.any():
            return self._transformed(following.image_from_source, x, y)
        # The frames without a new lens have zeros for one, and may have no K.
        K = np.where(following.new_lens[:, None, None], following.K, np.eye(3))
        x, y = self._transformed(np.linalg.inv(K) @ following.image_from_source, x, y)
        return _projection(following, K, self._device, True).project(x, y, 1.0)

    def bicubic(self, pictures: Tensor) -> Tensor:
        """As uint8, or as float32 in [0, 1]."""
        geometry = self.geometry
        if self._case.plain and pictures.shape[-2:] == self.source:
            resized = self._once(pictures, lambda p: crop_and_resize(p, geometry))
            return resized[..., self.band, :]  # type: ignore[no-any-return]
        reduced = self._once(pictures, lambda p: reduce_for_warp(p, geometry, self.source))
        return warp_reduced(reduced, *self._positions, self.source)

    @lazy
    def _pixels(self) -> Points:
        height, width = self.geometry.size
        centres = torch.arange(max(height, width), dtype=torch.float32, device=self._device) + 0.5
        return centres[None, None, :width], centres[None, :height, None][:, self.band]

    @lazy
    def _positions(self) -> Points:
        source_from_image = np.linalg.inv(self.geometry.image_from_source)
        if not self._case.new_lens:
            return self._transformed(source_from_image, *self._pixels)
        # The source is a pinhole image.
        x, y = at_unit_depth(torch, self.directions)
        return self._transformed(source_from_image @ self.geometry.K, x, y)

    @lazy
    def _mirror_signs(self) -> Tensor:
        return upload(np.where(self.geometry.flipped, -1.0, 1.0)[:, None, None], self._device)

    def _transformed(self, affine: Array, x: Tensor, y: Tensor) -> Points:
        table = affine[_SCALES_AND_SHIFTS]
        scale_x, scale_y, shift_x, shift_y = columns(table, self._device, 3)
        return x * scale_x + shift_x, y * scale_y + shift_y

    def _once(self, maps: Tensor, prepare: Callable[[Tensor], Any]) -> Any:
        """Work on the whole source, which all bands share."""
        if id(maps) not in self._prepared:
            self._prepared[id(maps)] = maps, prepare(maps)
        return self._prepared[id(maps)][1]


def plan_warps(
    geometry: Geometry, source: Size, device: torch.device
) -> Iterator[tuple[Rows, Warp]]:
    """Sort frames by what they need. That depends on each frame alone, never on its batch."""
    plain = (geometry.box == centre_crop(source, geometry.size)).all(axis=1)
    plain &= ~geometry.new_lens & ~geometry.flipped
    if geometry.following:
        plain &= ~geometry.following.new_lens
    needs = [plain, geometry.new_lens, geometry.lens_model, geometry.lens_parameters != 0]
    for (is_plain, is_new, *_), rows in group_rows(np.column_stack(needs)).items():
        yield rows, Warp(geometry[rows], source, device, _Case(bool(is_plain), bool(is_new)))


def _projection(geometry: Geometry, K: Floats, device: torch.device, drawn: bool) -> Projection:
    """For frames of one lens model. Parameters that are 0 in all of them stay plain zeros."""
    parameters = geometry.lens_parameters
    used = np.flatnonzero(parameters.any(axis=0)).tolist()
    table = np.column_stack([K[_SCALES_AND_SHIFTS], parameters[:, used]])
    fx, fy, cx, cy, *uploaded = columns(table, device, 3)
    lens = None
    if drawn or geometry.has_lens.any():
        model = OpenCv if drawn else lens_models()[geometry.lens_model[0]]
        by_place = dict(zip(used, uploaded, strict=True))
        lens = model.from_padded(by_place.get(place, 0.0) for place in range(parameters.shape[1]))
    return Projection(torch, fx, fy, cx, cy, lens, known_invertible=drawn)


def _packed(maps: Tensor) -> Tensor:
    """With the memory layout that `Taps` reads without a copy."""
    if maps.ndim == 3:
        return maps.contiguous()
    return maps.movedim(1, -1).contiguous().movedim(-1, 1)
