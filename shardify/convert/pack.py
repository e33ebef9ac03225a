"""Samples into a group's shards, and the index of where they went."""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import BinaryIO

import numpy as np

from shardify.convert.encode import Sample
from shardify.format import tar
from shardify.format.index import CAMERA_SHAPES, SceneNotes, encode_index
from shardify.format.manifest import ShardInfo, StoredFile

Create = Callable[[str], AbstractContextManager[BinaryIO]]

HASH_BACKLOG = 4


class Packer(ExitStack):
    """Leaving its block without `finish` drops the open shard."""

    def __init__(self, create: Create, group: str, members: Sequence[str], shard_size: int) -> None:
        super().__init__()
        self.shards: list[ShardInfo] = []
        self._create, self._group, self._members = create, group, members
        self._shard_size = shard_size
        self._paths = tar.shard_paths(group)
        self._shard_of_row: list[int] = []
        self._places: list[list[tuple[int, int, int]]] = []
        self._cameras = {name: bytearray() for name in CAMERA_SHAPES}
        self._samples = self._size = 0
        self._hashing: deque[Future[None]] = deque()

    def add(self, key: str, sample: Sample) -> int:
        """Returns the number of bytes written."""
        pieces = [
            (tar.member_header(f"{key}.{member}", len(data)), data, tar.padding(len(data)))
            for member, data in zip(self._members, sample.members, strict=True)
        ]
        size = sum(len(part) for piece in pieces for part in piece)
        if self._samples and self._size + size + len(tar.END_OF_ARCHIVE) > self._shard_size:
            self._close_shard()
        if not self._samples:
            self._path, self._size, self._digest = next(self._paths), 0, hashlib.sha256()
            self._hasher = self.enter_context(ThreadPoolExecutor(1, "shardify-hash"))
            self._file = self.enter_context(self._create(self._path))
        places = []
        for (header, data, padding), checksum in zip(pieces, sample.checksums, strict=True):
            places.append((self._size + len(header), len(data), checksum))
            self._size += len(header) + len(data) + len(padding)
        self._write([part for piece in pieces for part in piece])
        self._samples += 1
        self._places.append(places)
        self._shard_of_row.append(len(self.shards))
        for name, values in self._cameras.items():
            values += sample.camera[name].tobytes()
        return size

    def finish(self, notes: Mapping[str, SceneNotes]) -> StoredFile:
        """Close the last shard and write the index."""
        self._close_shard()
        cameras = {
            name: np.frombuffer(values).reshape(-1, *CAMERA_SHAPES[name])
            for name, values in self._cameras.items()
        }
        index = encode_index(self._shard_of_row, np.array(self._places, np.uint64), cameras, notes)
        path = tar.index_path(self._group)
        with self._create(path) as file:
            file.write(index)
        return StoredFile(path, len(index), hashlib.sha256(index).hexdigest())

    def _write(self, parts: list[bytes]) -> None:
        """Hashing takes longer than reading and writing together, so it runs beside them."""
        self._hashing.append(self._hasher.submit(_update, self._digest, parts))
        for part in parts:
            self._file.write(part)
        if len(self._hashing) > HASH_BACKLOG:
            self._hashing.popleft().result()

    def _close_shard(self) -> None:
        self._write([tar.END_OF_ARCHIVE])
        self._size += len(tar.END_OF_ARCHIVE)
        self.close()
        self.shards.append(
            ShardInfo(self._path, self._size, self._digest.hexdigest(), self._samples)
        )
        self._samples = 0


def _update(digest: "hashlib._Hash", parts: list[bytes]) -> None:
    for part in parts:
        digest.update(part)
