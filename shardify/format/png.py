"""PNGs that decode at the speed of a bare inflate, and a reader for all others.

A repacked PNG is an ordinary one whose rows all use the Up filter and whose deflate stream has
(almost) no matches. Faults in the data raise ValueError.
"""

import io
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from isal.igzip_lib import IgzipDecompressor, IsalError
from numpy.typing import NDArray

from shardify.format.fields import check_frame_size

Pixels = NDArray[np.uint8]

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GREY, RGB = 0, 2
UP_FILTER = 2
FLAT_SHARE = 0.1
"""Above this share of unchanged runs, run lengths save enough bytes to be worth their time."""


class Header(NamedTuple):
    width: int
    height: int
    bit_depth: int
    colour_type: int
    compression: int = 0
    filtering: int = 0
    interlace: int = 0


def encode_png(pixels: Pixels) -> bytes:
    """A repacked PNG of (H, W, 3) or (H, W) pixels."""
    from zlib_ng import zlib_ng

    height, width = pixels.shape[:2]
    flat = pixels.reshape(height, -1)
    rows = np.empty((height, 1 + flat.shape[1]), np.uint8)
    rows[:, 0] = UP_FILTER
    rows[0, 1:] = flat[0]
    np.subtract(flat[1:], flat[:-1], out=rows[1:, 1:])

    runs = rows.reshape(-1)[: rows.size // 16 * 16].view(np.uint64)
    unchanged = np.count_nonzero((runs[::2] | runs[1::2]) == 0)
    strategy = zlib_ng.Z_RLE if unchanged > FLAT_SHARE * len(runs) / 2 else zlib_ng.Z_HUFFMAN_ONLY
    # The largest memory level gives the fewest blocks, and so the fewest tables to build.
    deflate = zlib_ng.compressobj(2, zlib_ng.DEFLATED, 15, 9, strategy)
    stream = deflate.compress(rows.data) + deflate.flush()
    return _assemble(Header(width, height, 8, RGB if pixels.ndim == 3 else GREY), stream)


def check_png(data: bytes | memoryview) -> Header:
    """Check every chunk's CRC, without decoding."""
    return _parse(memoryview(data), check_crc=True)[0]


def _sum_rows(differences: Pixels, out: Pixels) -> None:
    out[0] = differences[0]
    for row in range(1, len(out)):
        np.add(out[row - 1], differences[row], out=out[row])


def decode_png(
    data: bytes | memoryview,
    out: Pixels | None = None,
    sum_rows: Callable[[Pixels, Pixels], None] = _sum_rows,
) -> Pixels:
    """The (H, W, 3) pixels of any PNG of up to 8 bits; alpha is dropped.

    `sum_rows(differences, out)` writes the running sum down the rows of two (H, 3 W) arrays.
    """
    header, pieces = _parse(memoryview(data), check_crc=False)
    shape = (header.height, header.width, 3)
    if out is None:
        out = np.empty(shape, np.uint8)
    elif out.shape != shape:
        raise ValueError(f"the picture has the shape {shape}, not {out.shape}")
    if header[2:] != (8, RGB, 0, 0, 0):
        out[:] = _decode_with_pillow(data, "RGB")
        return out
    rows = _inflate(pieces, header.height, 1 + 3 * header.width)
    if rows[:, 0].tobytes().count(UP_FILTER) == header.height:
        sum_rows(rows[:, 1:], out.reshape(header.height, -1))
    else:
        out[:] = _unfilter(header, rows)
    return out


def decode_grey_png(data: bytes | memoryview) -> Pixels:
    """The (H, W) grey levels of a mask or a label image."""
    check_png(data)
    return _decode_with_pillow(data, "L")


def _parse(data: memoryview, *, check_crc: bool) -> tuple[Header, list[memoryview]]:
    """The header, and the pieces of the zlib stream."""
    if data[:16] != SIGNATURE + b"\0\0\0\rIHDR":
        raise ValueError("it is not a PNG")
    pieces, start, kind = [], len(SIGNATURE), b""
    while kind != b"IEND":
        length, kind = int.from_bytes(data[start : start + 4]), bytes(data[start + 4 : start + 8])
        end = start + 8 + length
        if end + 4 > len(data):
            raise ValueError("the PNG is cut short")
        stored_crc = int.from_bytes(data[end : end + 4])
        if check_crc and isal_zlib.crc32(data[start + 4 : end]) != stored_crc:
            raise ValueError(f"the PNG's chunk at byte {start} fails its CRC")
        if kind == b"IDAT":
            pieces.append(data[start + 8 : end])
        start = end + 4
    header = Header._make(struct.unpack_from(">IIBBBBB", data, 16))
    check_frame_size(header.height, header.width)
    if header.bit_depth > 8:
        raise ValueError("it is a 16-bit PNG, and shards hold 8 bits; reduce it to 8 bits first")
    if not pieces:
        raise ValueError("the PNG holds no pixels")
    return header, pieces


def _inflate(pieces: list[memoryview], height: int, row_bytes: int) -> Pixels:
    stream = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
    try:
        # Raw deflate: CRCs or the index's checksums cover the bytes, so Adler-32 adds nothing.
        rows = IgzipDecompressor().decompress(stream[2:], height * row_bytes + 1)
    except IsalError as error:  # type: ignore[misc]
        raise ValueError(f"the PNG's pixels are corrupt ({error})") from None
    if len(rows) != height * row_bytes:
        raise ValueError("the PNG's pixels do not match the size in its header")
    return np.frombuffer(rows, np.uint8).reshape(height, row_bytes)


def _unfilter(header: Header, rows: Pixels) -> Pixels:
    """FFmpeg undoes filters fastest but inflates slowly, so it is given the rows uncompressed."""
    import av
    from zlib_ng import zlib_ng

    if rows[:, 0].max() > 4:
        raise ValueError("the PNG's pixels are corrupt (unknown row filter)")
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    packet = av.Packet(_assemble(header, zlib_ng.compress(rows.data, 0)))
    return np.asarray(decoder.decode(packet)[0].to_ndarray(), np.uint8)


def _decode_with_pillow(data: bytes | memoryview, mode: str) -> Pixels:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            image.info.pop("transparency", None)
            return np.asarray(image.convert(mode))
    except (OSError, SyntaxError) as error:
        raise ValueError(f"the PNG is corrupt ({error})") from None


def _assemble(header: Header, stream: bytes) -> bytes:
    parts = [SIGNATURE]
    chunks = {b"IHDR": struct.pack(">IIBBBBB", *header), b"IDAT": stream, b"IEND": b""}
    for kind, body in chunks.items():
        crc = isal_zlib.crc32(body, isal_zlib.crc32(kind))
        parts += [len(body).to_bytes(4), kind, body, crc.to_bytes(4)]
    return b"".join(parts)
