"""Checking every byte of a dataset."""

import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardify.common.errors import DamagedDataError, MissingFileError
from shardify.common.settings import available_cores
from shardify.format import Dataset
from shardify.format.arrays import decode_array, decode_record
from shardify.format.dataset import scenes_of
from shardify.format.fields import PACKED_SUFFIX
from shardify.format.index import Span, checksum
from shardify.format.manifest import GroupInfo, StoredFile
from shardify.format.png import check_png, decode_png
from shardify.manage.stream import CheckedStream, for_each_file
from shardify.storage import Location
from shardify.storage.retry import retrying


def verify(
    location: Location, *, deep: bool = False, workers: int | None = None, progress: bool = True
) -> dict[str, str]:
    """What is wrong with each damaged file, by path; nothing for a sound dataset.

    `deep` also decodes every member.
    """
    dataset = Dataset(location)
    store, files = dataset.store, dataset.manifest.files()
    shards = {
        shard.path: (group, n)
        for group in dataset.manifest.groups
        for n, shard in enumerate(group.shards)
    }

    def check(file: StoredFile, advance: Callable[[int], None]) -> str:
        def attempt() -> None:
            with CheckedStream(store, file, advance) as stream:
                if file.path in shards:
                    _check_members(dataset, *shards[file.path], stream, deep=deep)
                stream.finish()

        try:
            retrying(file.path, attempt) if store.remote else attempt()
        except (DamagedDataError, MissingFileError) as error:
            return str(error)
        return ""

    faults = for_each_file(check, files, "Verifying", workers or available_cores(), shown=progress)
    return {file.path: fault for file, fault in zip(files, faults, strict=True) if fault}


def _check_members(
    dataset: Dataset, group: GroupInfo, shard: int, stream: Any, *, deep: bool
) -> None:
    try:
        dataset.index(group)
    except (DamagedDataError, MissingFileError):
        return  # reported as a file of its own
    place, name = dataset.store.locate(group.shards[shard].path), "its first member"
    try:
        with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
            for name, span, size in _expected(dataset, group, shard):
                member = archive.next()
                if not member or (member.name, member.offset_data, member.size) != (
                    name,
                    *span[1:3],
                ):
                    raise ValueError("the tar is cut short, or disagrees with the index")
                data = stream.read(span.size)
                if checksum(data) != span.checksum:
                    raise ValueError("it is cut short, or fails its checksum")
                if deep:
                    _decode(name, data, size)
            if archive.next():
                raise ValueError("more members follow than the index has")
    except (ValueError, tarfile.TarError) as error:
        raise DamagedDataError(f"{place} is damaged at {name}: {error}.") from None


def _expected(
    dataset: Dataset, group: GroupInfo, shard: int
) -> Iterator[tuple[str, Span, tuple[int, int]]]:
    index = dataset.index(group)
    first, end = np.searchsorted(index.shard, [shard, shard + 1]).tolist()
    for scene in scenes_of(group):
        for row in range(
            max(first, scene.first_row), min(end, scene.first_row + scene.info.frames)
        ):
            for column, member in enumerate(group.members):
                yield (
                    f"{scene.key(row - scene.first_row)}.{member}",
                    index.span(row, column),
                    scene.info.size,
                )


def _decode(name: str, data: bytes, size: tuple[int, int]) -> None:
    if name.endswith(".png"):
        check_png(data)
        decode_png(data, np.empty((*size, 3), np.uint8))
    elif name.endswith(".npz"):
        decode_record(data)
    else:
        decode_array(data, packed=name.endswith(PACKED_SUFFIX))
