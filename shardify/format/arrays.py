"""Arrays as `.npy`, as compressed `.npyz`, and small records as `.npz`.

Nothing is unpickled. Faults in the data raise ValueError.
"""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from shardify.common.arrays import Array
from shardify.format.fields import MAX_MEMBER_BYTES

ZSTD_LEVEL = 3
MAX_RECORD_BYTES = 2**24


def encode_array(array: Array, *, packed: bool = False) -> bytes:
    """An npy file. If `packed`, its data is replaced by a zstd frame of byte planes."""
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    body = _pack(array) if packed else array.reshape(-1).view(np.uint8).data
    return b"".join([header.getvalue(), body])


def decode_array(data: bytes | memoryview, *, packed: bool = False) -> Array:
    """The array in an npy or npyz member. A plain one shares the memory of `data`."""
    view = memoryview(data)
    if bytes(view[:6]) != npy.MAGIC_PREFIX or len(view) < 12:
        raise ValueError("it is not an npy file")
    start = 10 if view[6] == 1 else 12
    end = start + int.from_bytes(view[8:start], "little")
    shape, fortran_order, dtype = _parse_header(bytes(view[:end]))
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"it claims {size:,} bytes; the limit is {MAX_MEMBER_BYTES:,}")
    if packed:
        return _unpack(view[end:], shape, dtype)
    if len(view) - end != size:
        raise ValueError(f"it holds {len(view) - end:,} bytes of an array of {size:,}")
    return np.frombuffer(view[end:], dtype).reshape(shape, order="F" if fortran_order else "C")


def encode_record(values: Mapping[str, ArrayLike]) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, value in values.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                npy.write_array(member, np.asarray(value), allow_pickle=False)
    return out.getvalue()


def decode_record(data: bytes | memoryview) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_RECORD_BYTES:
                raise ValueError(f"it unpacks to more than the limit, {MAX_RECORD_BYTES:,} bytes")
            return {
                name.removesuffix(".npy"): decode_array(archive.read(name))
                for name in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not a readable npz file ({error})") from None


@lru_cache(maxsize=256)  # numpy's parser holds the GIL for longer than the rest of a decode
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(header)
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read(file)
    except (SyntaxError, tokenize.TokenError):
        raise ValueError("its npy header is corrupt") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    return shape, fortran_order, dtype


def _pack(array: Array) -> bytes:
    import zstandard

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
    return b"".join([*blocks, stream.flush()])


def _unpack(frame: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    import zstandard

    try:
        planes = np.frombuffer(zstandard.ZstdDecompressor().decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(f"its zstd data is corrupt ({error})") from None
    bits = np.empty(shape, f"<u{dtype.itemsize}")
    interleaved = bits.reshape(-1).view(np.uint8).reshape(-1, dtype.itemsize)
    for byte, plane in enumerate(planes.reshape(dtype.itemsize, bits.size)):
        interleaved[:, byte] = plane
    return np.cumsum(bits, axis=1, out=bits).view(dtype)
