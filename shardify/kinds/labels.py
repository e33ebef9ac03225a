"""Masks, classes and ids, which must never be blended."""

import numpy as np

from shardify.common.arrays import AnyArray, Array, Pixels
from shardify.common.keyed import Keys
from shardify.kinds.base import MapKind, require, signed
from shardify.kinds.mapping import PixelMapping


class Labels(MapKind):
    name = "labels"

    def checked(self, array: Array) -> Array:
        return signed(require(array, "biu", array.ndim == 2, "(H, W) bool or integers"))

    def resample(self, mapping: PixelMapping, maps: AnyArray) -> AnyArray:
        return mapping.taps(maps).take(maps)

    def paint(self, array: Array) -> tuple[Pixels, str]:
        labels, places = np.unique(array, return_inverse=True)
        palette = (60 + 195 * Keys.of(0).child(labels).uniform(3)) * (labels != 0)
        return palette.T.astype(np.uint8)[places.reshape(array.shape)], f"{len(labels)} labels"
