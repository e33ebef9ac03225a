"""The colour steps. Each takes (N, 3, H, W) float32 in [0, 1], which it may overwrite."""

import numpy as np
import torch
from torch import Tensor

from loaders.augment.rows import columns, upload
from shardify.common.arrays import Floats

LUMA = (0.299, 0.587, 0.114)
SEPIA = ((0.393, 0.769, 0.189), (0.349, 0.686, 0.168), (0.272, 0.534, 0.131))


def luma(rgb: Tensor) -> Tensor:
    red, green, blue = rgb.chunk(3, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def mix_channels(rgb: Tensor, matrices: Floats) -> Tensor:
    """By (N or 1, 3, 3) matrices, without a matrix product, which TF32 would round."""
    weights = upload(matrices[..., None, None], rgb.device).unbind(2)
    red, green, blue = rgb.chunk(3, dim=1)
    return (red * weights[0]).addcmul_(green, weights[1]).addcmul_(blue, weights[2])


def gamma(rgb: Tensor, draws: Floats) -> Tensor:
    (exponent,) = columns(draws / np.log(2), rgb.device, 4)
    return rgb.clamp_(min=1e-20).log_().mul_(exponent).exp2_()  # twice as fast as pow


def tone_curve(rgb: Tensor, draws: Floats) -> Tensor:
    low, high = draws.T
    polynomial = np.column_stack([3 * low, 3 * high - 6 * low, 1 + 3 * low - 3 * high])
    linear, square, cube = columns(polynomial, rgb.device, 4)
    return (rgb * cube).add_(square).mul_(rgb).add_(linear).mul_(rgb)


def brightness_contrast(rgb: Tensor, draws: Floats) -> Tensor:
    brightness, contrast = columns(draws, rgb.device, 4)
    return rgb.mul_(1 + contrast).add_(brightness)


def colour_jitter(rgb: Tensor, draws: Floats) -> Tensor:
    brightness, contrast, saturation, hue = columns(draws, rgb.device, 4)
    rgb = rgb.mul_(brightness).clamp_(0, 1)
    mean = luma(rgb.mean(dim=(2, 3), keepdim=True))
    rgb = rgb.mul_(contrast).add_(mean * (1 - contrast)).clamp_(0, 1)
    grey = luma(rgb).mul_(1 - saturation)
    return _turn_hue(rgb.mul_(saturation).add_(grey).clamp_(0, 1), hue)


def monochrome(rgb: Tensor, draws: Floats) -> Tensor:
    return mix_channels(rgb, np.where(draws[..., None] > 0, SEPIA, [LUMA] * 3))


def _turn_hue(rgb: Tensor, turns: Tensor) -> Tensor:
    """In HSV. Sixths of a turn are signed distances round the colour hexagon, from red."""
    red, green, blue = rgb.chunk(3, dim=1)
    highest = torch.maximum(torch.maximum(red, green), blue)
    chroma = highest - torch.minimum(torch.minimum(red, green), blue)
    # From red to cyan by either side, red falls and the other two rise: their sum is the distance.
    distance = (green + blue).sub_(red).sub_(highest).div_(chroma + 1e-12).add_(2)
    hue = distance.copysign_(green - blue).div_(6).add_(turns)
    away = hue - torch.arange(3, dtype=rgb.dtype, device=rgb.device)[:, None, None] / 3
    away = away.sub_(away.round()).abs_()
    return away.mul_(-6).add_(1).clamp_(-1, 0).mul_(chroma).add_(highest)
