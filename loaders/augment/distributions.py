"""From uniform draws to the recipe's distributions."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from shardify.common.arrays import Floats


def between(uniform: Floats, bounds: tuple[float, float]) -> Floats:
    return bounds[0] + uniform * (bounds[1] - bounds[0])


def normal(uniform: Floats) -> Floats:
    return np.asarray(torch.special.ndtri(torch.from_numpy(uniform)).numpy())


def truncated_normal(
    uniform: Floats, mean: ArrayLike, std: float, bounds: tuple[float, float]
) -> Floats:
    centre = np.broadcast_to(np.asarray(mean, np.float64), uniform.shape)
    in_deviations = np.stack([(b - centre) / std for b in bounds])
    low, high = torch.special.ndtr(torch.from_numpy(in_deviations)).numpy()
    return np.asarray(np.clip(centre + std * normal(low + uniform * (high - low)), *bounds))
