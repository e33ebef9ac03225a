"""A group's `.idx`: where each member's bytes lie, and the cameras, ready to use."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from xxhash import xxh3_64_intdigest as checksum

from shardify.common.arrays import Array

__all__ = ["CAMERA_SHAPES", "Index", "SceneNotes", "Span", "checksum", "encode_index"]

CAMERA_SHAPES: dict[str, tuple[int, ...]] = {
    "K": (3, 3),
    "distortion": (4,),
    "world_from_camera": (4, 4),
    "focal_length_mm": (),
    "focus_distance_m": (),
    "lens_to_object_m": (),
    "K_extrapolated": (3, 3),
    "distortion_extrapolated": (4,),
}


class Span(NamedTuple):
    """Checksummed bytes of a file."""

    path: str
    offset: int
    size: int
    checksum: int


class Part(msgspec.Struct, frozen=True):
    """An animated mesh in a scene."""

    name: str
    mesh: str | None
    """The name of one of the manifest's meshes; None if it was not to be had."""


class SceneNotes(msgspec.Struct, frozen=True, omit_defaults=True):
    parts: tuple[Part, ...] = ()
    captions: tuple[tuple[int, int, str], ...] = ()
    """First frame, last frame and text."""
    body: str | None = None
    body_start_frame: int = 0


class _Column(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of(cls, values: ArrayLike, dtype: str) -> "_Column":
        array = np.asarray(values, dtype)
        return cls(dtype, array.shape, memoryview(array.tobytes()))

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class _IndexFile(msgspec.Struct):
    shard: _Column
    members: _Column
    cameras: dict[str, _Column]
    notes: dict[str, SceneNotes]


def encode_index(
    shards: ArrayLike,
    members: ArrayLike,
    cameras: Mapping[str, ArrayLike],
    notes: Mapping[str, SceneNotes],
) -> bytes:
    """`shards` is (N,), `members` (N, members, 3) and each camera value (N, ...)."""
    known = {
        name: _Column.of(values, "<f8")
        for name, values in cameras.items()
        if not np.isnan(values).all()
    }
    file = _IndexFile(_Column.of(shards, "<u4"), _Column.of(members, "<u8"), known, dict(notes))
    return msgspec.msgpack.encode(file)


class Index:
    """One row for each sample of a group, in stored order."""

    def __init__(self, data: bytes, shard_paths: Sequence[str]) -> None:
        file = msgspec.msgpack.decode(data, type=_IndexFile)
        self.shard = file.shard.array()
        self.members = file.members.array()
        self.notes = file.notes
        self._cameras = {name: column.array() for name, column in file.cameras.items()}
        self._shard_paths = shard_paths

    def span(self, row: int, column: int) -> Span:
        return Span(self._shard_paths[self.shard[row]], *self.members[row, column].tolist())

    def camera(self, name: str, rows: Any) -> Array:
        if name in self._cameras:
            return np.asarray(self._cameras[name][rows])
        return np.full(np.shape(rows) + CAMERA_SHAPES[name], np.nan)
