"""A converted dataset, opened for reading. Every byte that it hands out has been checked."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardify.common.errors import DamagedDataError, MissingFileError, SettingError
from shardify.format.fields import sample_key, stored_name
from shardify.format.index import Index, Span, checksum
from shardify.format.manifest import (
    MANIFEST,
    GroupInfo,
    Manifest,
    MeshInfo,
    SceneInfo,
    decode_manifest,
)
from shardify.storage import Location, Store, open_store

MEND = "Copy that file again, or delete it and run `shardify convert` again to rebuild it."


@dataclass(frozen=True, eq=False, slots=True)
class StoredScene:
    info: SceneInfo
    group: GroupInfo
    first_row: int
    """Of the group's index."""

    def key(self, frame: int) -> str:
        return sample_key(self.info.name, frame)


class Dataset:
    def __init__(self, location: Location | Store) -> None:
        self.store = location if isinstance(location, Store) else open_store(location)
        self.manifest = read_manifest(self.store)
        self.packed = self.manifest.encoding.arrays == "zstd"
        self.scenes = [scene for group in self.manifest.groups for scene in scenes_of(group)]
        self._indexes: dict[str, Index] = {}

    @cached_property
    def scenes_by_name(self) -> dict[str, StoredScene]:
        return {scene.info.name: scene for scene in self.scenes}

    @cached_property
    def meshes(self) -> dict[str, MeshInfo]:
        return {mesh.name: mesh for mesh in self.manifest.meshes}

    def groups_in(self, split: str | None) -> list[GroupInfo]:
        if split is not None and split not in self.manifest.splits:
            raise SettingError(
                f"{self.store.url} has no split {split!r}. Choose one that it has: "
                f"{', '.join(self.manifest.splits)}; or None for all scenes."
            )
        return [group for group in self.manifest.groups if split in (None, group.split)]

    def has_read_index(self, group: GroupInfo) -> bool:
        return group.name in self._indexes

    def index(self, group: GroupInfo) -> Index:
        if group.name not in self._indexes:
            self._indexes[group.name] = read_index(self.store, group)
        return self._indexes[group.name]

    def stored_name(self, member: str) -> str:
        return stored_name(member, packed=self.packed)

    def span(self, scene: StoredScene, frame: int, member: str) -> Span:
        """Where a member lies. Arrays go by their `.npy` name, however they are stored."""
        column = scene.group.members.index(self.stored_name(member))
        return self.index(scene.group).span(scene.first_row + frame, column)

    def read(self, spans: Sequence[Span], out: memoryview | None = None) -> list[memoryview]:
        """Fetch neighbouring spans of one file, in order, with one read."""
        path, start = spans[0].path, spans[0].offset
        size = spans[-1].offset + spans[-1].size - start
        out = np.empty(size, np.uint8).data if out is None else out[:size]
        pieces = [out[span.offset - start :][: span.size] for span in spans]

        def check(_: memoryview) -> None:
            for span, piece in zip(spans, pieces, strict=True):
                self.check(span, piece)

        with _part_of_dataset():
            self.store.read_into(path, start, out, check)
        return pieces

    def check(self, span: Span, data: bytes | memoryview) -> None:
        if checksum(data) != span.checksum:
            raise DamagedDataError(
                f"{self.store.locate(span.path)} fails its checksum at byte {span.offset:,}."
            )


def scenes_of(group: GroupInfo) -> Iterator[StoredScene]:
    row = 0
    for info in group.scenes:
        yield StoredScene(info, group, row)
        row += info.frames


def read_manifest(store: Store) -> Manifest:
    decoded = []
    try:
        store.read(MANIFEST, lambda d: decoded.append(decode_manifest(d, store.locate(MANIFEST))))
    except MissingFileError:
        raise MissingFileError(
            f"{store.url} is not a dataset: it has no {MANIFEST}. Give the DEST of a finished "
            "`shardify convert`. If a conversion or a copy to it was cut short, run that again."
        ) from None
    return decoded[-1]


def read_index(store: Store, group: GroupInfo) -> Index:
    def check(data: memoryview) -> None:
        if hashlib.sha256(data).hexdigest() != group.index.sha256:
            first, last = group.scenes[0], group.scenes[-1]
            raise DamagedDataError(
                f"{store.locate(group.index.path)}, the index of samples "
                f"{sample_key(first.name, 0)} to {sample_key(last.name, last.frames - 1)}, "
                f"is cut short or fails its checksum. {MEND}"
            )

    with _part_of_dataset():
        data = store.read(group.index.path, check)
    return Index(data, [shard.path for shard in group.shards])


@contextmanager
def naming_sample(key: str) -> Iterator[None]:
    """Say which sample was being read or decoded."""
    try:
        yield
    except (DamagedDataError, ValueError) as error:
        raise DamagedDataError(
            f"Sample {key} is damaged: {str(error).rstrip('.')}. {MEND}"
        ) from None


@contextmanager
def _part_of_dataset() -> Iterator[None]:
    try:
        yield
    except MissingFileError as error:
        raise MissingFileError(
            f"{error} The manifest names it, so this copy of the dataset is incomplete. "
            "Finish the copy; `shardify verify` lists what is missing."
        ) from None
