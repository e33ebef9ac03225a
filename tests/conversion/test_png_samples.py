import struct
import zlib

import cv2
import numpy as np
import pytest

from shardify.codecs.png import decode_png_samples

COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By the number of channels."""
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
ADAM7 += [(1, 0, 2, 1)]
"""Each pass's first row and column, and its steps between them."""


def noise(shape, dtype):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def written(samples, interlaced):
    """OpenCV writes neither interlacing nor grey with alpha."""
    height, width, channels = samples.shape
    passes = ADAM7 if interlaced else [(0, 0, 1, 1)]
    big_endian = samples.astype(f">u{samples.itemsize}")
    rows = [row for y, x, dy, dx in passes for row in big_endian[y::dy, x::dx] if row.size]
    header = width, height, 8 * samples.itemsize, COLOUR_TYPES[channels], 0, 0, interlaced
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *header),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def by_opencv(data, channels):
    bgra = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return (
        bgra if channels == 1 else bgra[..., {2: [0, 3], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]]
    )


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_samples_are_those_that_opencv_reads(dtype, channels, interlaced):
    for size in (1, 1), (3, 2), (19, 37):
        data = written(noise((*size, channels), dtype), interlaced)

        np.testing.assert_array_equal(
            decode_png_samples(data), by_opencv(data, channels), strict=True
        )


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_filtered_rows_are_those_that_opencv_wrote(dtype, channels):
    ramps = (noise((40, 37, channels), dtype) % 5).cumsum(0, dtype).cumsum(1, dtype)
    data = cv2.imencode(".png", ramps, [cv2.IMWRITE_PNG_COMPRESSION, 9])[1].tobytes()

    np.testing.assert_array_equal(decode_png_samples(data), by_opencv(data, channels), strict=True)


def test_damage_is_refused():
    data = written(noise((8, 8, 3), np.uint16), interlaced=False)

    with pytest.raises(ValueError, match="cut short"):
        decode_png_samples(data[:-30])
    with pytest.raises(ValueError, match="CRC"):
        decode_png_samples(data[:100] + bytes([data[100] ^ 1]) + data[101:])
