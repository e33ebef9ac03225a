"""Maps that may be blended, such as confidences and features."""

from shardify.common.arrays import AnyArray, Array
from shardify.kinds.base import MapKind, require
from shardify.kinds.mapping import PixelMapping


class Smooth(MapKind):
    name = "smooth"

    def checked(self, array: Array) -> Array:
        fits = array.ndim in (2, 3) and array.size > 0
        return require(array, "f", fits, "(H, W) or (H, W, C) floats")

    def resample(self, mapping: PixelMapping, maps: AnyArray) -> AnyArray:
        """Bilinear, and so never outside the range of the source's values."""
        taps = mapping.taps(maps)
        return sum(
            taps.take(maps, step) * (weight[:, None] if maps.ndim == 4 else weight)
            for step, weight in taps.corners(extrapolate=False)
        )
