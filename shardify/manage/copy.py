"""Copying a dataset between any two stores."""

from collections.abc import Callable
from functools import partial

from shardify.common.errors import DamagedDataError, MissingFileError, ShardifyError
from shardify.format import Dataset
from shardify.format.dataset import MEND, read_manifest
from shardify.format.manifest import (
    MANIFEST,
    UNFINISHED,
    StoredFile,
    decode_manifest,
    missing_files,
)
from shardify.manage.publish import CARD, check_publishable, seal
from shardify.manage.stream import CheckedStream, for_each_file
from shardify.sources.files import is_clutter
from shardify.storage import PARTIAL_SUFFIX, Location, Store, open_store
from shardify.storage.retry import retrying

WORKERS = 8


def copy(
    source: Location,
    dest: Location,
    *,
    workers: int | None = None,
    public: bool = False,
    allow_restricted: bool = False,
    scratch: str | None = None,
    progress: bool = True,
) -> int:
    """Copy what `dest` still lacks, checking each file, and return how many that was."""
    dataset = Dataset(source)
    origin, manifest = dataset.store, dataset.manifest
    store = open_store(dest, writable=True, public=public, scratch=scratch)
    for mesh in manifest.meshes:
        check_publishable(store, allow_restricted, mesh)
    available = {file.path for file in origin.list_files()}
    present = {file.path: file for file in store.list_files()}
    files = {file.path: file for file in manifest.files()}
    todo = missing_files(files.values(), present)
    if absent := [file.path for file in todo if file.path not in available]:
        raise MissingFileError(
            f"{origin.url} is itself an incomplete copy: it lacks {absent[0]}. Finish that first."
        )

    # Files are checked before they appear, so those under this marker need no second look.
    marker = f"{UNFINISHED}/copy-{manifest.checksum[:16]}"
    in_parallel = partial(for_each_file, workers=workers or WORKERS, shown=progress)
    if MANIFEST in present:
        if read_manifest(store).checksum != manifest.checksum:
            raise _occupied(store, "another dataset")
    elif marker not in present:
        for path in present:
            if (
                path not in files
                and path != CARD
                and (not is_clutter(path) or path.startswith(UNFINISHED))
            ):
                raise _occupied(store, path)
        try:
            in_parallel(
                partial(_check, store), [files[p] for p in present if p in files], "Checking"
            )
        except DamagedDataError as error:
            raise _occupied(store, f"other bytes ({error})") from None
        store.write(marker, b"")
    for path in present:
        if path.endswith(PARTIAL_SUFFIX) and path.rsplit(".", 2)[0] in files.keys() | {
            MANIFEST,
            marker,
        }:
            store.delete(path)

    store.check_room(sum(file.size for file in todo))
    try:
        in_parallel(partial(_copy_file, origin, store), todo, "Copying")
        if MANIFEST not in present:
            seal(
                store, origin.read(MANIFEST, lambda data: _check_manifest(data, manifest.checksum))
            )
        if marker in present or MANIFEST not in present:
            store.delete(marker)
    finally:
        store.flush()
    return len(todo)


def _check_manifest(data: memoryview, checksum: str) -> None:
    if decode_manifest(data, MANIFEST).checksum != checksum:
        raise DamagedDataError(f"The source's {MANIFEST} changed during the copy. Copy it afresh.")


def _check(store: Store, file: StoredFile, advance: Callable[[int], None]) -> None:
    with CheckedStream(store, file, advance) as stream:
        stream.finish()


def _copy_file(
    origin: Store, store: Store, file: StoredFile, advance: Callable[[int], None]
) -> None:
    def attempt() -> None:
        with CheckedStream(origin, file, advance) as stream, store.create(file.path) as out:
            while chunk := stream.read():
                out.write(chunk)
            stream.finish()

    try:
        retrying(file.path, attempt)
    except DamagedDataError as error:
        raise DamagedDataError(f"{error} {MEND}") from None


def _occupied(store: Store, what: str) -> ShardifyError:
    return ShardifyError(
        f"{store.url} already holds {what}. Nothing was changed. Choose an empty destination."
    )
