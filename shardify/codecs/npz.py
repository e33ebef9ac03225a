"""Small records of named arrays, such as a source's own camera file."""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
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
    record = LazyRecord(data)
    record.check_size(record)
    return dict(record)


class LazyRecord(Mapping[str, Array]):
    """Decodes only the keys that are asked for, so one that is pickled or huge does no harm."""

    def __init__(self, data: bytes | memoryview) -> None:
        with _unzipping():
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._members = {m.filename.removesuffix(".npy"): m for m in self._archive.infolist()}

    def check_size(self, keys: Iterable[str]) -> None:
        if sum(self._members[key].file_size for key in keys) > MAX_RECORD_BYTES:
            raise ValueError(f"it unpacks to more than the limit, {MAX_RECORD_BYTES:,} bytes")

    def __getitem__(self, key: str) -> Array:
        self.check_size([key])
        with _unzipping():
            return decode_array(self._archive.read(self._members[key]))

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not a readable npz file ({error})") from None
