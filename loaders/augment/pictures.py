"""Resampling colours: one antialiased reduction, and then one bicubic warp."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.geometry import Geometry, crop_box
from loaders.augment.rows import Rows, group_rows, put_rows, runs_on_cpu, take_rows, upload
from shardify.common.arrays import Floats, Size

LEVELS_PER_OCTAVE = 4
"""Frames share a reduction, so that a batch needs only a few whatever its zooms."""
MAX_REDUCTION = 32
"""In one step: CUDA's kernel keeps the whole filter in shared memory."""

MARGIN = 2
"""How far a bicubic kernel reaches."""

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
    whole = _resized(pictures, tuple(full if kept < full else own for kept, full, own in sides))
    cropped = whole[..., top : top + height, left : left + width]
    resized = _resized(cropped, geometry.size)
    is_untouched = whole is pictures and resized is cropped
    return resized if is_untouched or resized.dtype == torch.uint8 else resized.clamp_(0, 1)


def reduce_for_warp(pictures: Tensor, geometry: Geometry, source: Size) -> Reduced:
    """Each whole picture, at about its output's scale."""
    base = centre_crop(source, geometry.size)[2:] / geometry.size[::-1]
    levels = np.rint(LEVELS_PER_OCTAVE * np.log2(geometry.reduction / base))
    reduction = base * 2 ** (levels / LEVELS_PER_OCTAVE)
    sizes = np.rint(source / reduction[:, ::-1]).clip(1, pictures.shape[-2:]).astype(int)
    return [
        (rows, _for_sampling(_resized(take_rows(pictures, rows), size)))
        for size, rows in group_rows(sizes).items()
    ]


def warp_reduced(reduced: Reduced, grid: Tensor) -> Tensor:
    """The colours at the (N, 2, h, w) positions, which run from -1 to 1 across the source."""

    def sample(pictures: Tensor, rows: Rows) -> Tensor:
        own, outside = take_rows(grid, rows), "border"
        if runs_on_cpu(grid.device):
            height, width = pictures.shape[2:]
            inner = np.array([1 - 2 * MARGIN / width, 1 - 2 * MARGIN / height])
            own, outside = own * upload(inner[:, None, None], grid.device), "zeros"
        return functional.grid_sample(pictures, own.movedim(1, -1), "bicubic", outside, False)

    if len(reduced) == 1:
        return sample(reduced[0][1], reduced[0][0]).clamp_(0, 1)
    colours = grid.new_empty(len(grid), 3, *grid.shape[2:])
    for rows, pictures in reduced:
        put_rows(colours, rows, sample(pictures, rows))
    return colours.clamp_(0, 1)


def to_unit_float(rgb: Tensor, *, copy: bool = False) -> Tensor:
    """Contiguous."""
    if rgb.dtype != torch.uint8:
        return rgb.to(torch.float32, copy=copy, memory_format=torch.contiguous_format)
    return divide_levels(rgb, rgb.new_empty(rgb.shape, dtype=torch.float32))


def divide_levels(levels: Tensor, out: Tensor) -> Tensor:
    """From uint8 to the float32 `out`."""
    if not runs_on_cpu(levels.device):
        return torch.div(levels, 255, out=out)
    # On the CPU, torch's division of bytes would make a hidden copy.
    if levels.stride()[1:] != out.stride()[1:]:
        return out.copy_(levels).div_(255)
    np.divide(levels.numpy(), np.float32(255), out=out.numpy())  # in one pass over `out`
    return out


def _for_sampling(rgb: Tensor) -> Tensor:
    """The CPU samples a third faster with channels last, and a margin in place of a border rule."""
    if not runs_on_cpu(rgb.device):
        return to_unit_float(rgb)
    count, channels, height, width = rgb.shape
    shape = count, height + 2 * MARGIN, width + 2 * MARGIN, channels
    framed, pixels = np.empty(shape, np.float32), rgb.movedim(1, -1)
    inner = framed[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    if rgb.dtype == torch.uint8:
        np.multiply(pixels.numpy(), np.float32(1 / 255), out=inner)
    else:
        torch.from_numpy(inner).copy_(pixels)
    for lines in (framed, framed.swapaxes(1, 2)):
        lines[:, :MARGIN], lines[:, -MARGIN:] = lines[:, MARGIN, None], lines[:, -MARGIN - 1, None]
    return torch.from_numpy(framed).movedim(-1, 1)


def _resized(rgb: Tensor, size: tuple[int, ...]) -> Tensor:
    if rgb.shape[2:] == size:
        return rgb
    if rgb.shape[2] > MAX_REDUCTION * size[0] or rgb.shape[3] > MAX_REDUCTION * size[1]:
        halved = tuple(max(to, side // 2) for side, to in zip(rgb.shape[2:], size, strict=True))
        return _resized(_resized(rgb, halved), size)
    # Only the CPU resizes uint8, and there it is twenty times as fast as float.
    on_bytes = rgb.dtype == torch.uint8 and runs_on_cpu(rgb.device)
    rgb = rgb.contiguous(memory_format=torch.channels_last) if on_bytes else to_unit_float(rgb)
    resized: Tensor = functional.interpolate(rgb, size, mode="bicubic", antialias=True)
    return resized
