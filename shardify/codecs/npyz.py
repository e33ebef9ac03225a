"""Lossless compression: an npy header, then the steps along each row as zstd byte planes."""

import numpy as np

from shardify.codecs.base import FrameCodec
from shardify.codecs.npy import header_and_array, header_and_body
from shardify.codecs.planes import compress_planes, decompress_planes
from shardify.common.arrays import Array

ZSTD_LEVEL = 3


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
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise ValueError(f"it claims to hold {dtype}")
        decompress_planes(body, planes := np.empty((dtype.itemsize, *shape), np.uint8))
        if room is None or (room.shape, room.dtype) != (shape, dtype):
            room = np.empty(shape, dtype)
        bits = room.view(f"<u{dtype.itemsize}")
        bits[...] = planes[-1]
        for plane in planes[-2::-1]:  # shifts are faster than interleaving the bytes
            bits <<= 8
            bits |= plane
        np.cumsum(bits, axis=1, out=bits)
        return room
