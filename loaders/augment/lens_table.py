"""A lens is solved once, along a radius, and each pixel looks its direction up."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loaders.augment.cameras import Lenses
from loaders.augment.rows import columns
from shardify.common.arrays import Flags, Floats, Size
from shardify.lenses import RadialLens
from shardify.lenses.base import Direction

ENTRIES_PER_ROOT_PIXEL = 110
"""Times the root of the diagonal. The error in pixels is then the same for any output size."""
TRIAL_ENTRIES, TRIAL_TOLERANCE = 4096, 2e-6
"""A lens that a table of this length serves to this share of a radius is good to 0.002 px."""
_RADII = np.linspace(0, 1, 9)[1:, None, None]
_COMPASS = np.arange(4)[:, None] * math.pi / 2 + 0.5
_PROBES = _RADII * np.cos(_COMPASS), _RADII * np.sin(_COMPASS)


class LensTable:
    """For N frames. `reach` (N) is the normalised radius of each output's farthest corner."""

    def __init__(self, lens: RadialLens, reach: Floats, size: Size, device: torch.device) -> None:
        self._lens = lens
        last, self._scale = columns(np.column_stack([reach**2, 2 / reach**2]), device, 3)
        entries = math.ceil(ENTRIES_PER_ROOT_PIXEL * math.hypot(*size) ** 0.5)
        shares = torch.linspace(0, 1, entries, dtype=torch.float32, device=device)
        self._z = lens.z_at(torch, last * shares)[:, None]

    def directions(self, u: Tensor, v: Tensor) -> Direction:
        """Of a row of u (N, 1, w) and a column of v (N, h, 1)."""
        place = (self._scale * u * u - 1) + self._scale * v * v
        grid = place[..., None].expand(-1, -1, -1, 2)  # the table has one row, so any y finds it
        z = functional.grid_sample(self._z, grid, "bilinear", "border", align_corners=True)
        return self._lens.direction(torch, u, v, z[:, 0])


def is_tame(lenses: Lenses, reach: Floats) -> Flags:
    """Whether each of N lenses has an inverse out to `reach`, and a table would find it."""
    tame = np.zeros(len(reach), bool)
    for model in set(lenses.model.tolist()):
        own = lenses.model == model
        lens = lenses[own].as_one()
        u, v = (probe * reach[own] for probe in _PROBES)
        with np.errstate(all="ignore"):
            if isinstance(lens, RadialLens):
                r2, half_step = (_RADII * reach[own]) ** 2, reach[own] ** 2 / TRIAL_ENTRIES / 2
                between = lens.z_at(np, np.stack([r2 - half_step, r2 + half_step])).mean(axis=0)
                direction = lens.direction(np, u, v, between)
                found = lens.leads_back(np, direction, u, v, TRIAL_TOLERANCE)
            else:
                found = lens.unproject(np, u, v)[1] if lens else np.isfinite(u)
        tame[own] = found.all(axis=(0, 1))
    return tame
