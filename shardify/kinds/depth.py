"""Depth along z. In our convention it is in metres, and 0 where there is none."""

import math
from dataclasses import dataclass

import numpy as np

from shardify.common.arrays import AnyArray, Array, Pixels, Size, as_type, module_of
from shardify.common.errors import SettingError
from shardify.kinds.base import Conventions, MapKind, require
from shardify.kinds.mapping import PixelMapping

PLANE_TOLERANCE = 0.01
"""Inverse depth that bends by more than this share of itself within a pixel is an edge."""
FAR_TO_NEAR_COLOURS = np.array([[30, 20, 80], [50, 110, 160], [60, 190, 140], [250, 230, 60]])


@dataclass(frozen=True)
class Depth(MapKind):
    units_per_metre: float = 1.0
    max_depth_m: float = 1e4
    """Depth that is greater, not positive or not finite means that there is none."""

    name = "depth"

    def __post_init__(self) -> None:
        if not (0 < self.units_per_metre < math.inf and 0 < self.max_depth_m < math.inf):
            raise SettingError(f"{self} is impossible. Give two finite numbers above 0.")

    @classmethod
    def following(cls, conventions: Conventions) -> "Depth":
        return cls(conventions.depth_units_per_metre, conventions.max_depth_m)

    def checked(self, array: Array) -> Array:
        require(array, "fiu", array.ndim == 2, "(H, W) floats or integers")
        if array.dtype.kind != "f" and self.units_per_metre == 1:
            raise ValueError(
                f"is {array.dtype}, and whole metres are unlikely; for millimetres, give the "
                "source `conventions = shardify.Conventions(depth_units_per_metre=1000)`"
            )
        return array

    def loaded_dtype(self, stored: np.dtype[np.generic]) -> np.dtype[np.float32]:
        return np.dtype(np.float32)

    def to_convention(self, stored: AnyArray, out: AnyArray) -> None:
        """In place, it takes a torch tensor too."""
        if stored is out:
            out /= self.units_per_metre
        else:
            np.divide(stored, self.units_per_metre, out=out, dtype=np.result_type(stored, out))
        known = out > 0
        known &= out <= self.max_depth_m
        bits = out.view(module_of(out).int32)
        bits *= known  # on the bits, to clear NaN too

    def resample(self, mapping: PixelMapping, maps: AnyArray) -> AnyArray:
        """Bilinear in 1 / z, which is exact on planes; nearest at edges and holes."""
        xp, taps = mapping.xp, mapping.taps(maps)
        maps = as_type(maps, xp.float32)

        def inverse(step: AnyArray) -> AnyArray:
            return 1 / taps.take(maps, step)  # a hole gives infinity, which fails every test below

        nearest = taps.take(maps)
        here = 1 / nearest
        tolerance = PLANE_TOLERANCE * here
        smooth, slopes = nearest > 0, []
        for axis in (taps.across, taps.down):
            behind, ahead, beyond = inverse(axis.behind), inverse(axis.ahead), inverse(axis.beyond)
            slope = ahead - here
            # A steep plane is told from a step by going on at the same slope, on either side.
            smooth = smooth & (
                (abs(slope) <= tolerance)
                | (abs(slope - (here - behind)) <= tolerance)
                | (abs(slope - (beyond - ahead)) <= tolerance)
            )
            slopes.append(slope)
        twist = inverse(taps.across.ahead + taps.down.ahead) - here - slopes[0] - slopes[1]
        blend = here + taps.across.weight * (slopes[0] + taps.down.weight * twist)
        blend = blend + taps.down.weight * slopes[1]
        return xp.where(smooth & (abs(twist) <= tolerance) & (blend > 0), 1 / blend, nearest)

    def shrunk(self, array: Array, size: Size) -> Array:
        depth = array.astype(np.float32)
        known = (depth > 0) & (depth <= self.max_depth_m * self.units_per_metre)
        return self.resized(np.where(known, array, 0), size)

    def paint(self, array: Array) -> tuple[Pixels, str]:
        known = array > 0
        near, far = np.quantile(array[known], [0, 0.98]) if known.any() else (1, 1)
        closeness = np.log(far / array.clip(near)) / max(np.log(far / near), 1e-6)
        stops = np.linspace(0, 1, len(FAR_TO_NEAR_COLOURS))
        channels = [np.interp(closeness, stops, levels) for levels in FAR_TO_NEAR_COLOURS.T]
        colours = np.stack(channels, axis=-1) * known[..., None]
        return colours.astype(np.uint8), f"{near:.1f} to {far:.0f} m"
