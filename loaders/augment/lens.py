"""Drawing lenses on the host: the official distribution, less the lenses with no inverse."""

import math

import numpy as np

from loaders.augment.config import Lens
from loaders.augment.distributions import normal, truncated_normal
from shardify.common.arrays import Flags, Floats
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.lenses import OpenCv

REFERENCE_DIAGONAL = math.hypot(720, 1280)
MIN_SLOPE = 0.1
"""A lens that stretches more than tenfold is as good as folded."""
MAX_DRAWS = 200
_PROBES = np.linspace(0, 1, 9)[1:, None, None] ** 2


def draw_displacements(config: Lens, focal: Floats, uniform: Floats) -> tuple[Floats, Floats]:
    """Pixels at the corner and at the top centre, for focal lengths in a 1280 x 720 image."""
    mean = config.corner_mean_px + config.corner_mean_slope * (focal - config.corner_mean_focal_px)
    corner = truncated_normal(uniform[0], mean, config.corner_std_px, config.corner_px)
    factor = truncated_normal(
        uniform[1], config.top_factor_mean, config.top_factor_std, config.top_factor
    )
    return corner, np.clip(corner * factor, *config.top_px)


def solve_radial(
    corner_px: Floats, top_px: Floats, focal: Floats, height: Floats, width: Floats
) -> tuple[Floats, Floats]:
    """The (k1, k2) that move the image's corner and its top centre outward by so many pixels."""
    corner, top = np.hypot(height, width) / (2 * focal), height / (2 * focal)
    at_corner, at_top = corner_px / (focal * corner**3), top_px / (focal * top**3)
    k2 = (at_corner - at_top) / (corner**2 - top**2)
    return at_top - k2 * top**2, k2


def refocused(lens: Floats, ratio: Floats) -> Floats:
    """The same draw, solved for a focal length that is `ratio` times as long."""
    return np.asarray(lens * ratio[..., None] ** np.array([2, 4, 0, 0]))


def draw_lenses(config: Lens, keys: Keys, focal: Floats, size: Floats, reach: Floats) -> Floats:
    """(C, T, 4) coefficients: one draw for each clip's key, solved for each frame.

    `focal` (C, T) is in source pixels, and NaN for frames that get no lens. `size` (C, T, 2) is the
    source's. `reach` (C, T) is the normalised radius of the farthest output corner.
    """
    lenses = np.zeros((*focal.shape, 4))
    pending = np.flatnonzero(~np.isnan(focal).all(axis=1))
    for attempt in range(MAX_DRAWS):
        if not len(pending):
            return lenses
        f, (height, width) = focal[pending], size[pending].transpose(2, 0, 1)
        skipped = np.isnan(f)
        scale = np.hypot(height, width) / REFERENCE_DIAGONAL
        mean_focal = np.where(skipped, 0, f / scale).sum(axis=1) / (~skipped).sum(axis=1)
        uniform = keys[pending].child(attempt).uniform(4)
        corner, top = draw_displacements(config, mean_focal, uniform)
        drawn = np.zeros((*f.shape, 4))
        drawn[..., 0], drawn[..., 1] = solve_radial(
            corner[:, None] * scale, top[:, None] * scale, f, height, width
        )
        if config.mode == "radtan":
            drawn[..., 2:] = config.tangential_std * normal(uniform[2:]).T[:, None]
        lenses[pending] = drawn
        pending = pending[~(_invertible(drawn, reach[pending]) | skipped).all(axis=1)]
    raise SettingError(
        f"augment: none of {MAX_DRAWS} lenses in a row had an inverse out to the image's corners. "
        "Bring `lens.corner_px` and `lens.top_px` closer to 0, or do not `zoom` out so far."
    )


def _invertible(lens: Floats, reach: Floats) -> Flags:
    """Whether the device's own solver finds the true inverse all the way out."""
    radial = OpenCv(lens[..., 0], lens[..., 1])
    tangential_margin = 1 + 4 * np.abs(lens[..., 2:]).sum(axis=-1) * reach
    distorted = _PROBES * (reach * tangential_margin) ** 2
    with np.errstate(all="ignore"):
        gain = radial.radial_gain(distorted)
        r2 = distorted * gain**2
        solved = np.abs(gain * (1 + r2 * (radial.k1 + radial.k2 * r2)) - 1) < 2e-7
        return np.asarray((solved & (gain > 0) & radial.keeps_rising(r2, MIN_SLOPE)).all(axis=0))
