"""Small records of named arrays, such as a source's own camera file."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from shardify.codecs.base import FrameCodec
from shardify.codecs.npy import decode_array
from shardify.common.arrays import Array

MAX_RECORD_BYTES = 2**24


class Npz(FrameCodec):
    """Its frames are mappings of arrays."""

    name = suffix = "npz"
    for_arrays = False

    def encode_frame(self, array: Any) -> bytes:
        return encode_record(array)

    def decode_frame(self, data: memoryview, room: Array | None) -> Any:
        return decode_record(data)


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
