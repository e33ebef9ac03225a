"""Pictures."""

from shardify.common.arrays import AnyArray, Array, Pixels
from shardify.kinds.base import MapKind, require
from shardify.kinds.mapping import PixelMapping


class Colour(MapKind):
    name = "colour"
    codec = "png"

    def checked(self, array: Array) -> Array:
        return require(
            array, "u", array.shape[2:] == (3,) and array.itemsize == 1, "uint8 (H, W, 3)"
        )

    def resample(self, mapping: PixelMapping, maps: AnyArray) -> AnyArray:
        return mapping.bicubic(maps)

    def paint(self, array: Array) -> tuple[Pixels, str]:
        return array, ""
