"""Lossless compression: an npy header, then the steps along each row as zstd byte planes."""

import numpy as np

from shardify.codecs.base import FrameCodec
from shardify.codecs.npy import header_and_array, header_and_body
from shardify.codecs.planes import compress_planes, decompress_planes
from shardify.common.arrays import Array

ZSTD_LEVEL = 3
BAND_BYTES = 2**20
"""Decoded at a time, so that the passes over them stay in the cache."""


class Npyz(FrameCodec):
    name = "zstd"
    suffix = "npyz"

    def encode_frame(self, array: Array) -> bytes:
        header, array = header_and_array(array)
        bits = array.view(f"<u{array.itemsize}")
        steps = bits.copy()
        steps[:, 1:] -= bits[:, :-1]
        planes = steps.reshape(-1).view(np.uint8).reshape(-1, array.itemsize).T
        return b"".join([header, *compress_planes(planes, array.nbytes, ZSTD_LEVEL)])

    def decode_frame(self, data: memoryview, room: Array | None) -> Array:
        (shape, _, dtype), body = header_and_body(data)
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or len(shape) < 2:
            raise ValueError(f"it claims to hold {dtype} of shape {shape}")
        decompress_planes(body, planes := np.empty((dtype.itemsize, *shape), np.uint8))
        if room is None or (room.shape, room.dtype) != (shape, dtype):
            room = np.empty(shape, dtype)
        bits = room.view(f"<u{dtype.itemsize}")
        rows = max(1, BAND_BYTES * len(bits) // max(1, bits.nbytes))
        for top in range(0, len(bits), rows):
            band = slice(top, top + rows)
            np.cumsum(_joined(planes[:, band]), axis=1, out=bits[band])
        return room


def _joined(planes: Array) -> Array:
    """Two at a time, lowest first. Arithmetic is faster than interleaving the bytes."""
    while len(planes) > 1:
        wider = np.multiply(planes[1::2], 256**planes.itemsize, dtype=f"u{2 * planes.itemsize}")
        planes = np.bitwise_or(wider, planes[::2], out=wider)
    return np.asarray(planes[0])
