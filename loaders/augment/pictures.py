"""Resampling colours: one antialiased reduction, and then one bicubic warp."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.geometry import Geometry, crop_box
from loaders.augment.rows import Rows, group_rows, take_rows
from shardify.common.arrays import Floats, Size

LEVELS_PER_OCTAVE = 4
"""Frames share a reduction, so that a batch needs only a few whatever its zooms."""
MAX_REDUCTION = 32
"""In one step: CUDA's kernel keeps the whole filter in shared memory."""

Reduced = list[tuple[Rows, Tensor]]
"""Float pictures, in groups of one size."""


@lru_cache(maxsize=256)
def centre_crop(source: Size, size: Size) -> Floats:
    return crop_box(np.array(source, float), size, np.zeros(2), np.array(False))


def crop_and_resize(pictures: Tensor, geometry: Geometry, source: Size) -> Tensor:
    """For frames that share one box of whole pixels. It may return a view."""
    left, top, width, height = geometry.box[0].astype(int).tolist()
    # Smaller pictures regain the source's pixels along the axis that is cut, for an exact crop.
    sides = zip((height, width), source, pictures.shape[-2:], strict=True)
    pictures = _resized(pictures, tuple(full if kept < full else own for kept, full, own in sides))
    return _resized(pictures[..., top : top + height, left : left + width], geometry.size)


def reduce_for_warp(pictures: Tensor, geometry: Geometry, source: Size) -> Reduced:
    """Each whole picture, at about its output's scale."""
    base = centre_crop(source, geometry.size)[2:] / geometry.size[::-1]
    levels = np.rint(LEVELS_PER_OCTAVE * np.log2(geometry.reduction / base))
    reduction = base * 2 ** (levels / LEVELS_PER_OCTAVE)
    sizes = np.rint(source / reduction[:, ::-1]).clip(1, pictures.shape[-2:]).astype(int)
    return [
        (rows, to_unit_float(_resized(take_rows(pictures, rows), size)))
        for size, rows in group_rows(sizes).items()
    ]


def warp_reduced(reduced: Reduced, x: Tensor, y: Tensor, source: Size) -> Tensor:
    """The colours at the positions (x, y) of the source."""
    height, width = source
    grid = torch.stack(torch.broadcast_tensors(x * (2 / width) - 1, y * (2 / height) - 1), dim=-1)
    pieces = [
        functional.grid_sample(
            pictures, take_rows(grid, rows), "bicubic", "border", align_corners=False
        )
        for rows, pictures in reduced
    ]
    if len(pieces) == 1:
        return pieces[0].clamp_(0, 1)
    order = np.concatenate([rows for rows, _ in reduced]).argsort()
    return take_rows(torch.cat(pieces), order).clamp_(0, 1)


def to_unit_float(rgb: Tensor, *, copy: bool = False) -> Tensor:
    contiguous = rgb.to(torch.float32, copy=copy, memory_format=torch.contiguous_format)
    return contiguous.div_(255) if rgb.dtype == torch.uint8 else contiguous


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
