"""Applying a Geometry to every field, on the device."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.camera import distort, keeps_rising, undistort
from loaders.augment.geometry import TANGENTIAL_STEPS, Geometry, Size, crop_box
from loaders.augment.rows import Rows, columns, group_rows, upload
from shardify.format.fields import DEPTH_FIELDS, NORMAL_FIELDS
from shardify.format.resample import Taps

LEVELS_PER_OCTAVE = 4
"""Frames share a reduction, so that a batch needs only a few whatever its zooms."""
GIVEN_LENS_STEPS = (12, 4)
"""Radial and tangential Newton steps for a lens that came with the data."""


class Warp:
    """Frames that need the same operations: one source size, one reduction, one kind of lens."""

    def __init__(
        self, geometry: Geometry, source: Size, device: torch.device, key: tuple[int, ...]
    ) -> None:
        self._geometry, self._source, self._device = geometry, source, device
        self._plain, self._new_lens, self._given_lens, self._tangential, *self._window = key
        self.borrows = bool(self._plain) and self._window[4:] == self._window[3:1:-1]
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

    @cached_property
    def valid(self) -> Tensor | None:
        """None if every pixel is."""
        if self._plain:
            return None
        (x, y), (height, width) = self._positions, self._source
        return (x >= 0) & (x <= width) & (y >= 0) & (y <= height)

    @cached_property
    def _pixels(self) -> tuple[Tensor, Tensor]:
        height, width = self._geometry.size
        centres = torch.arange(max(height, width), dtype=torch.float32, device=self._device) + 0.5
        return centres[None, None, :width], centres[None, :height, None]

    @cached_property
    def _undistorted(self) -> tuple[Tensor, Tensor]:
        """Each output pixel's direction at z = 1; NaN if the camera does not tell."""
        K = self._geometry.K
        table = np.column_stack([K[:, (0, 1, 0, 1), (0, 1, 2, 2)], self._geometry.distortion])
        fx, fy, cx, cy, *coefficients = columns(table, self._device, 3)
        lens, (u, v) = tuple(coefficients), self._pixels
        xd, yd = (u - cx) / fx, (v - cy) / fy
        if self._new_lens:
            return undistort(xd, yd, lens, tangential_steps=TANGENTIAL_STEPS * self._tangential)
        if not self._given_lens:
            return xd, yd
        x, y = undistort(xd, yd, lens, *GIVEN_LENS_STEPS)
        back_x, back_y = distort(x, y, *lens)
        solved = ((back_x - xd) * fx).abs() + ((back_y - yd) * fy).abs() < 0.01
        solved &= keeps_rising(x * x + y * y, lens[0], lens[1])
        return x.where(solved, torch.nan), y.where(solved, torch.nan)

    @cached_property
    def _positions(self) -> tuple[Tensor, Tensor]:
        """Where each output pixel lies in the source."""
        mapping = np.linalg.inv(self._geometry.image_from_source)
        if self._new_lens:
            mapping = mapping @ self._geometry.K
        x, y = self._undistorted if self._new_lens else self._pixels
        sx, sy, ox, oy = columns(mapping[:, (0, 1, 0, 1), (0, 1, 2, 2)], self._device, 3)
        return x * sx + ox, y * sy + oy

    @cached_property
    def _taps(self) -> Taps:
        image = torch.arange(len(self._geometry.box), device=self._device)[:, None, None]
        return Taps(torch, *self._positions, image, self._source)

    def _rgb(self, rgb: Tensor) -> Tensor:
        left, top, width, height, *reduced = self._window
        rgb = rgb[..., top : top + height, left : left + width]
        if reduced != [height, width]:
            # Only the CPU reduces uint8, and there it is twenty times as fast as float.
            on_bytes = rgb.dtype == torch.uint8 and self._device.type == "cpu"
            rgb = (
                rgb.contiguous(memory_format=torch.channels_last)
                if on_bytes
                else to_unit_float(rgb)
            )
            rgb = functional.interpolate(rgb, reduced, mode="bicubic", antialias=True)
            rgb = rgb if on_bytes else rgb.clamp_(0, 1)
        if self._plain:
            return rgb
        x, y = self._positions
        x, y = x * (2 / width) - 1, y * (2 / height) - 1
        shape = (len(rgb), *self._geometry.size)
        grid = torch.stack([x.expand(shape), y.expand(shape)], dim=-1)
        warped = functional.grid_sample(
            to_unit_float(rgb), grid, "bicubic", "border", align_corners=False
        )
        return warped.clamp_(0, 1)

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
        return values if self.valid is None else values * self.valid


def to_unit_float(rgb: Tensor, *, copy: bool = False) -> Tensor:
    contiguous = rgb.to(torch.float32, copy=copy, memory_format=torch.contiguous_format)
    return contiguous.div_(255) if rgb.dtype == torch.uint8 else contiguous


def plan_warps(
    geometry: Geometry, source: Size, device: torch.device
) -> Iterator[tuple[Rows, Warp]]:
    """Sort frames by what they need. That depends on each frame alone, never on its batch."""
    box, whole = geometry.box, np.array([0, 0, *source[::-1]])
    centred = crop_box(np.array(source, float), geometry.size, np.zeros(2), np.array(False))
    plain = (box == centred).all(axis=1) & ~geometry.new_lens & ~geometry.flipped

    # A warp starts from the whole source, reduced to about the output's scale.
    base = centred[2:] / geometry.size[::-1]
    levels = np.rint(LEVELS_PER_OCTAVE * np.log2(geometry.reduction / base))
    reduced = np.rint(whole[2:] / (base * 2 ** (levels / LEVELS_PER_OCTAVE))).clip(1, whole[2:])
    window = np.where(plain[:, None], box, whole)
    reduced = np.where(plain[:, None], geometry.size, reduced[:, ::-1])
    given = ~geometry.new_lens & (geometry.distortion != 0).any(axis=1)
    tangential = geometry.new_lens & geometry.distortion[:, 2:].any(axis=1)
    keys = np.column_stack([plain, geometry.new_lens, given, tangential, window, reduced])
    for key, rows in group_rows(keys.astype(np.int64)).items():
        yield rows, Warp(geometry[rows], source, device, key)
