"""Optical flow to the scene's next frame: (x, y) in the map's own pixels, and NaN for none."""

import math

import numpy as np

from shardify.common.arrays import AnyArray, Array, Pixels
from shardify.kinds.base import MapKind, require
from shardify.kinds.mapping import PixelMapping

SAME_MOTION_PIXELS = 1
"""Neighbours whose flow differs by more lie across an edge."""


class Flow(MapKind):
    name = "flow"
    none = math.nan
    looks_ahead = True

    def checked(self, array: Array) -> Array:
        return require(array, "f", array.shape[2:] == (2,), "(H, W, 2) floats")

    def to_convention(self, stored: Array, out: Array) -> None:
        super().to_convention(stored, out)
        if not (finite := np.isfinite(out)).all():
            out[~(finite[..., 0] & finite[..., 1])] = self.none

    def resample(self, mapping: PixelMapping, maps: AnyArray) -> AnyArray:
        """Both ends of each vector go through the mapping, which also mirrors them."""
        dx, dy = _sample(mapping, maps).swapaxes(0, 1)
        x, y = mapping.positions()
        end_x, end_y = mapping.in_next_frame(
            x + dx * (mapping.source[1] / maps.shape[-1]),
            y + dy * (mapping.source[0] / maps.shape[-2]),
        )
        start_x, start_y = mapping.pixels()
        return mapping.xp.stack([end_x - start_x, end_y - start_y], 1)

    def paint(self, array: Array) -> tuple[Pixels, str]:
        """Hue is direction, and strength is length."""
        length, angle = np.hypot(*array.T).T, np.arctan2(array[..., 1], array[..., 0])
        known = np.isfinite(length)
        if not known.any():
            return np.zeros((*known.shape, 3), np.uint8), "none"
        longest = max(float(np.quantile(length[known], 0.99)), 1e-6)
        hues = (1 + np.cos(angle[..., None] - 2 * np.pi * np.arange(3) / 3)) / 2
        colours = 1 - (length / longest).clip(max=1)[..., None] * (1 - hues)
        return (255 * np.nan_to_num(colours)).astype(np.uint8), f"up to {longest:.1f} px"


def _sample(mapping: PixelMapping, flow: AnyArray) -> AnyArray:
    """Bilinear; nearest at edges and holes."""
    taps = mapping.taps(flow)
    first, *others = corners = taps.corners(flow)
    smooth: AnyArray = True
    for other in others:
        change = abs(other - first)
        smooth = smooth & (change[:, :1] + change[:, 1:] <= SAME_MOTION_PIXELS)
    return mapping.xp.where(smooth, taps.blend(corners), taps.take(flow))
