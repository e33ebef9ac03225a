"""Applying a Geometry to every field, on the device."""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.camera import distort, keeps_rising, undistort
from loaders.augment.geometry import TANGENTIAL_STEPS, Geometry, Size, crop_box
from loaders.augment.lazy import lazy
from loaders.augment.rows import Rows, columns, group_rows, take_rows, upload
from shardify.common.arrays import Floats
from shardify.format.fields import DEPTH_FIELDS, NORMAL_FIELDS
from shardify.format.resample import Taps

LEVELS_PER_OCTAVE = 4
"""Frames share a reduction, so that a batch needs only a few whatever its zooms."""
MAX_REDUCTION = 32
"""In one step: CUDA's kernel keeps the whole filter in shared memory."""
GIVEN_LENS_STEPS = (12, 4)
"""Radial and tangential Newton steps for a lens that came with the data."""


class _Kind(NamedTuple):
    plain: bool
    """Only the centre crop and a resize."""
    new_lens: bool
    given_lens: bool
    tangential: bool


class Warp:
    """Frames that need the same operations: one source size and one kind of lens."""

    def __init__(self, geometry: Geometry, source: Size, device: torch.device, kind: _Kind) -> None:
        self._geometry, self._source, self._device, self._kind = geometry, source, device, kind
        self.borrows = kind.plain and geometry.box[0, :1:-1].tolist() == list(geometry.size)
        """Whether RGB comes back as a view of the input."""
        self._is_identity = self.borrows and geometry.size == source

    def __call__(self, images: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
        """`images` are (N, [C,] H, W). RGB comes back as uint8, or as float32 in [0, 1]."""
        result = dict(images)
        if not self._is_identity:
            resample = {
                "rgb": self._rgb,
                **dict.fromkeys(DEPTH_FIELDS, self._depth),
                **dict.fromkeys(NORMAL_FIELDS, self._normals),
            }
            for name, image in images.items():
                result[name] = resample.get(name, self._labels)(image)
        if "rays" in wanted:
            x, y = self._undistorted
            z = (x * x + y * y).add_(1).rsqrt_()
            result["rays"] = torch.stack([x * z, y * z, z], dim=1)
        return result

    @lazy
    def valid(self) -> Tensor | None:
        """None if every pixel is."""
        if self._kind.plain:
            return None
        (x, y), (height, width) = self._positions, self._source
        return (x >= 0) & (x <= width) & (y >= 0) & (y <= height)

    @lazy
    def _pixels(self) -> tuple[Tensor, Tensor]:
        height, width = self._geometry.size
        centres = torch.arange(max(height, width), dtype=torch.float32, device=self._device) + 0.5
        return centres[None, None, :width], centres[None, :height, None]

    @lazy
    def _undistorted(self) -> tuple[Tensor, Tensor]:
        """Each output pixel's direction at z = 1; NaN if the camera does not tell."""
        K = self._geometry.K
        table = np.column_stack([K[:, (0, 1, 0, 1), (0, 1, 2, 2)], self._geometry.distortion])
        fx, fy, cx, cy, *coefficients = columns(table, self._device, 3)
        lens, (u, v) = tuple(coefficients), self._pixels
        xd, yd = (u - cx) / fx, (v - cy) / fy
        if self._kind.new_lens:
            return undistort(
                xd, yd, lens, tangential_steps=TANGENTIAL_STEPS * self._kind.tangential
            )
        if not self._kind.given_lens:
            return xd, yd
        x, y = undistort(xd, yd, lens, *GIVEN_LENS_STEPS)
        back_x, back_y = distort(x, y, *lens)
        solved = ((back_x - xd) * fx).abs() + ((back_y - yd) * fy).abs() < 0.01
        solved &= keeps_rising(x * x + y * y, lens[0], lens[1])
        return x.where(solved, torch.nan), y.where(solved, torch.nan)

    @lazy
    def _positions(self) -> tuple[Tensor, Tensor]:
        """Where each output pixel lies in the source."""
        mapping = np.linalg.inv(self._geometry.image_from_source)
        if self._kind.new_lens:
            mapping = mapping @ self._geometry.K
        x, y = self._undistorted if self._kind.new_lens else self._pixels
        sx, sy, ox, oy = columns(mapping[:, (0, 1, 0, 1), (0, 1, 2, 2)], self._device, 3)
        return x * sx + ox, y * sy + oy

    @lazy
    def _taps(self) -> Taps:
        image = torch.arange(len(self._geometry.box), device=self._device)[:, None, None]
        return Taps(torch, *self._positions, image, self._source)

    def _rgb(self, rgb: Tensor) -> Tensor:
        geometry, (height, width) = self._geometry, self._source
        if self._kind.plain:
            left, top, across, down = geometry.box[0].astype(int).tolist()
            return _resized(rgb[..., top : top + down, left : left + across], geometry.size)
        x, y = self._positions
        x, y = x * (2 / width) - 1, y * (2 / height) - 1
        shape = (len(rgb), *geometry.size)
        grid = torch.stack([x.expand(shape), y.expand(shape)], dim=-1)

        def warp(rows: Rows, size: tuple[int, ...]) -> Tensor:
            reduced = to_unit_float(_resized(take_rows(rgb, rows), size))
            return functional.grid_sample(
                reduced, take_rows(grid, rows), "bicubic", "border", align_corners=False
            )

        # The whole source is reduced to about the output's scale, and then warped.
        base = _centre_crop(self._source, geometry.size)[2:] / geometry.size[::-1]
        levels = np.rint(LEVELS_PER_OCTAVE * np.log2(geometry.reduction / base))
        reduction = np.maximum(1, base * 2 ** (levels / LEVELS_PER_OCTAVE))
        groups = group_rows(np.rint(self._source / reduction[:, ::-1]).clip(min=1).astype(int))
        pieces = [warp(rows, size) for size, rows in groups.items()]
        if len(pieces) > 1:
            pieces = [take_rows(torch.cat(pieces), np.concatenate(list(groups.values())).argsort())]
        return pieces[0].clamp_(0, 1)

    def _depth(self, depth: Tensor) -> Tensor:
        return self._masked(self._taps.depth(depth.float()))

    def _normals(self, normals: Tensor) -> Tensor:
        x, y, z = self._taps.normals(normals.float().permute(0, 2, 3, 1))
        sign = upload(np.where(self._geometry.flipped, -1.0, 1.0)[:, None, None], self._device)
        return torch.stack([self._masked(component) for component in (x * sign, y, z)], dim=1)

    def _labels(self, labels: Tensor) -> Tensor:
        """Label images of any kind use 0 for "none"."""
        if labels.ndim == 4:
            return torch.stack([self._labels(layer) for layer in labels.unbind(1)], dim=1)
        return self._masked(self._taps.nearest(labels))

    def _masked(self, values: Tensor) -> Tensor:
        return values if self.valid is None else values.where(self.valid, values.new_zeros(()))


def to_unit_float(rgb: Tensor, *, copy: bool = False) -> Tensor:
    contiguous = rgb.to(torch.float32, copy=copy, memory_format=torch.contiguous_format)
    return contiguous.div_(255) if rgb.dtype == torch.uint8 else contiguous


def plan_warps(
    geometry: Geometry, source: Size, device: torch.device
) -> Iterator[tuple[Rows, Warp]]:
    """Sort frames by what they need. That depends on each frame alone, never on its batch."""
    centred = (geometry.box == _centre_crop(source, geometry.size)).all(axis=1)
    new, lens = geometry.new_lens, geometry.distortion
    kinds = [
        centred & ~new & ~geometry.flipped,
        new,
        ~new & lens.any(axis=1),
        new & lens[:, 2:].any(axis=1),
    ]
    for kind, rows in group_rows(np.column_stack(kinds)).items():
        yield rows, Warp(geometry[rows], source, device, _Kind(*kind))


@lru_cache(maxsize=256)
def _centre_crop(source: Size, size: Size) -> Floats:
    return crop_box(np.array(source, float), size, np.zeros(2), np.array(False))


def _resized(rgb: Tensor, size: tuple[int, ...]) -> Tensor:
    if rgb.shape[2:] == size:
        return rgb
    if rgb.shape[2] > MAX_REDUCTION * size[0] or rgb.shape[3] > MAX_REDUCTION * size[1]:
        halved = tuple(max(to, side // 2) for side, to in zip(rgb.shape[2:], size, strict=True))
        return _resized(_resized(rgb, halved), size)
    # Only the CPU resizes uint8, and there it is twenty times as fast as float.
    on_bytes = rgb.dtype == torch.uint8 and rgb.is_cpu
    rgb = rgb.contiguous(memory_format=torch.channels_last) if on_bytes else to_unit_float(rgb)
    resized: Tensor = functional.interpolate(rgb, size, mode="bicubic", antialias=True)
    return resized if on_bytes else resized.clamp_(0, 1)
