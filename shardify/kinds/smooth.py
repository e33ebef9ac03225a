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
        across, down = ((w[:, None] if maps.ndim == 4 else w).clip(0, 1) for w in taps.weights)
        shares = [row * column for row in (1 - down, down) for column in (1 - across, across)]
        pairs = zip(taps.corners(maps), shares, strict=True)
        return sum(corner * share for corner, share in pairs)
