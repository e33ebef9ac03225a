"""A group's `.idx`: where each member's bytes lie, and the cameras and values, ready to use."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from xxhash import xxh3_64_intdigest as checksum

from shardify.common.arrays import Array, Flags, Ints
from shardify.format.notes import SceneNotes

__all__ = ["Index", "IndexFile", "Members", "PackedArray", "Place", "Span", "checksum"]


class Span(NamedTuple):
    """Checksummed bytes of a file."""

    path: str
    offset: int
    size: int
    checksum: int


class Place(NamedTuple):
    """Where one frame of one column lies."""

    span: Span
    position: int
    """Among the frames that share the member."""


class PackedArray(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of(cls, values: ArrayLike, dtype: str) -> "PackedArray":
        array = np.asarray(values, dtype)
        return cls(dtype, array.shape, memoryview(array.tobytes()))

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Members(msgspec.Struct, omit_defaults=True):
    """The M members of one column."""

    spans: PackedArray
    """(M, 3): offset, size and checksum."""
    runs: PackedArray | None = None
    """(M, 2): first row and number of rows. Without it, member i holds row i alone."""


class IndexFile(msgspec.Struct):
    shard: PackedArray
    members: dict[str, Members]
    cameras: dict[str, PackedArray]
    lenses: tuple[str, ...]
    """The lens models that the cameras' `lens` counts in."""
    values: dict[str, PackedArray]
    notes: dict[str, SceneNotes]


def encode_index(file: IndexFile) -> bytes:
    return msgspec.msgpack.encode(file)


def decode_index(data: bytes) -> IndexFile:
    return msgspec.msgpack.decode(data, type=IndexFile)


class Index:
    """One row for each sample of a group, in stored order."""

    def __init__(self, file: IndexFile, shard_paths: Sequence[str]) -> None:
        self.shard = file.shard.array()
        self.cameras = {name: packed.array() for name, packed in file.cameras.items()}
        self.lenses = file.lenses
        self.values = {name: packed.array() for name, packed in file.values.items()}
        self.notes = file.notes
        self._shard_paths = shard_paths
        self._spans = {name: members.spans.array() for name, members in file.members.items()}
        # Transposed, so that the first rows lie side by side for a binary search.
        self._runs = {
            name: members.runs.array().T.astype(np.int64, order="C")
            for name, members in file.members.items()
            if members.runs
        }

    def locate(self, column: str, row: int) -> Place | None:
        """None if that frame lacks the column."""
        if column not in self._spans:
            return None
        member = first_row = row
        if column in self._runs:
            first_rows, lengths = self._runs[column]
            member = int(first_rows.searchsorted(row, "right")) - 1
            first_row = int(first_rows[member])
            if not first_row <= row < first_row + lengths[member]:
                return None
        path = self._shard_paths[self.shard[first_row]]
        return Place(Span(path, *self._spans[column][member].tolist()), row - first_row)

    def run_length(self, column: str, first_row: int) -> int:
        """How many frames share the member that starts at this row."""
        if column not in self._runs:
            return 1
        first_rows, lengths = self._runs[column]
        return int(lengths[first_rows.searchsorted(first_row)])

    def has(self, column: str, rows: Ints) -> Flags:
        if column not in self._runs:
            return np.full(len(rows), column in self._spans)
        first_rows, lengths = self._runs[column]
        members = first_rows.searchsorted(rows, "right") - 1
        return np.asarray((members >= 0) & (rows < (first_rows + lengths)[members]))
