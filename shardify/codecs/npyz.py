"""Lossless compression: an npy header, then the steps along each row as zstd byte planes."""

import numpy as np

from shardify.codecs.base import FrameCodec
from shardify.codecs.npy import header_and_array, header_and_body
from shardify.common.arrays import Array

ZSTD_LEVEL = 3


class Npyz(FrameCodec):
    name = "zstd"
    suffix = "npyz"

    def encode_frame(self, array: Array) -> bytes:
        import zstandard

        header, array = header_and_array(array)
        bits = array.view(f"<u{array.itemsize}")
        steps = bits.copy()
        steps[:, 1:] -= bits[:, :-1]
        planes = steps.reshape(-1).view(np.uint8).reshape(-1, array.itemsize).T
        stream = zstandard.ZstdCompressor(level=ZSTD_LEVEL).compressobj(size=array.nbytes)
        # A block for each plane, so that each has its own entropy tables.
        blocks = [
            stream.compress(plane.tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            for plane in planes
        ]
        return b"".join([header, *blocks, stream.flush()])

    def decode_frame(self, data: memoryview, room: Array | None) -> Array:
        import zstandard

        (shape, _, dtype), body = header_and_body(data)
        try:
            planes = np.frombuffer(zstandard.ZstdDecompressor().decompress(body), np.uint8)
        except zstandard.ZstdError as error:
            raise ValueError(f"its zstd data is corrupt ({error})") from None
        bits = np.empty(shape, f"<u{dtype.itemsize}")
        interleaved = bits.reshape(-1).view(np.uint8).reshape(-1, dtype.itemsize)
        for byte, plane in enumerate(planes.reshape(dtype.itemsize, bits.size)):
            interleaved[:, byte] = plane
        return np.cumsum(bits, axis=1, out=bits).view(dtype)
