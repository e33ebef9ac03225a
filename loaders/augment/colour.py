"""The colour steps. Each takes (N, 3, H, W) float32 in [0, 1], which it may overwrite."""

import numpy as np
import torch
from torch import Tensor

from loaders.augment.rows import columns, runs_on_cpu, scale_and_shift, upload
from shardify.common.arrays import Floats

LUMA = (0.299, 0.587, 0.114)
SEPIA = ((0.393, 0.769, 0.189), (0.349, 0.686, 0.168), (0.272, 0.534, 0.131))


def luma(rgb: Tensor) -> Tensor:
    red, green, blue = rgb.chunk(3, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def mix_channels(rgb: Tensor, matrices: Floats) -> Tensor:
    """By (N or 1, 3, 3) matrices. TF32 may put the result off by a fifth of a grey level."""
    weights = upload(matrices, rgb.device).expand(len(rgb), 3, 3)
    return torch.bmm(weights, rgb.flatten(2)).view(rgb.shape)


def gamma(rgb: Tensor, draws: Floats) -> Tensor:
    if not runs_on_cpu(rgb.device):
        return rgb.pow_(*columns(draws, rgb.device, 4))
    (exponent,) = columns(draws / np.log(2), rgb.device, 4)
    values = rgb.clamp_(min=1e-20).numpy()
    np.log(values, out=values)  # with NumPy's logarithm, this is three times as fast as pow
    return rgb.mul_(exponent).exp2_()


def tone_curve(rgb: Tensor, draws: Floats) -> Tensor:
    low, high = draws.T
    polynomial = np.column_stack([3 * low, 3 * high - 6 * low, 1 + 3 * low - 3 * high])
    linear, square, cube = columns(polynomial, rgb.device, 4)
    curve = scale_and_shift(rgb, cube, square, out=torch.empty_like(rgb))
    return scale_and_shift(curve, rgb, linear, out=curve).mul_(rgb)


def brightness_contrast(rgb: Tensor, draws: Floats) -> Tensor:
    brightness, gain = columns(draws + np.array([0, 1]), rgb.device, 4)
    return scale_and_shift(rgb, gain, brightness, out=rgb).clamp_(0, 1)


def colour_jitter(rgb: Tensor, draws: Floats) -> Tensor:
    brightness, contrast, _, hue = columns(draws, rgb.device, 4)
    rgb = rgb.mul_(brightness).clamp_(0, 1)
    mean = luma(rgb.mean(dim=(2, 3), keepdim=True))
    rgb = scale_and_shift(rgb, contrast, mean * (1 - contrast), out=rgb).clamp_(0, 1)
    kept = draws[:, 2, None, None]
    rgb = mix_channels(rgb, kept * np.eye(3) + (1 - kept) * np.array(LUMA))
    return _turn_hue(rgb.clamp_(0, 1), hue)


def monochrome(rgb: Tensor, draws: Floats) -> Tensor:
    return mix_channels(rgb, np.where(draws[..., None] > 0, SEPIA, [LUMA] * 3)).clamp_(0, 1)


def _turn_hue(rgb: Tensor, turns: Tensor) -> Tensor:
    """In HSV. Sixths of a turn are signed distances round the colour hexagon, from red."""
    red, green, blue = rgb.chunk(3, dim=1)
    highest, lowest = rgb.amax(dim=1, keepdim=True), rgb.amin(dim=1, keepdim=True)
    # From red to cyan by either side, red falls and the other two rise: their sum is the distance.
    distance = (green + blue).sub_(red).sub_(highest).div_((highest - lowest).add_(1e-12)).add_(2)
    hue = distance.copysign_(green - blue)
    # A channel is lowest within a sixth of the hue opposite its own, and highest beyond two.
    opposite = torch.arange(3, 9, 2, dtype=rgb.dtype, device=rgb.device)[:, None, None]
    away = hue + ((6 * turns - opposite) % 6 - 3)  # from -6 to 6, where 3 and -3 are the opposite
    share = away.abs_().sub_(3).abs_().sub_(1).clamp_(0, 1)
    return torch.lerp(lowest, highest, share, out=share)
