"""Reading a stored file from start to end, and comparing it with the manifest."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, as_completed
from contextlib import ExitStack
from threading import Event
from typing import TypeVar

from shardify.common.errors import DamagedDataError, StorageError
from shardify.format.manifest import StoredFile
from shardify.manage.progress import Progress
from shardify.storage import Store
from shardify.storage.retry import stoppable_pool

T = TypeVar("T")

CHUNK = 2**22


class CheckedStream(ExitStack):
    """Hashes all that passes. It seeks only forward, by reading."""

    def __init__(self, store: Store, file: StoredFile, advance: Callable[[int], None]) -> None:
        super().__init__()
        self._stream = self.enter_context(store.open(file.path))
        self._file, self._place, self._advance = file, store.locate(file.path), advance
        self._digest, self._position = hashlib.sha256(), 0

    def read(self, size: int = CHUNK) -> bytes:
        try:
            data = self._stream.read(size)
        except OSError as error:
            raise StorageError(
                f"Cannot read {self._place}: {error.strerror}. Check the disk."
            ) from None
        self._digest.update(data)
        self._position += len(data)
        self._advance(len(data))
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(CHUNK, position - self._position)):
            pass

    def finish(self) -> None:
        while self.read():
            pass
        if self._position != self._file.size:
            raise DamagedDataError(
                f"{self._place} has {self._position:,} of {self._file.size:,} bytes."
            )
        if self._digest.hexdigest() != self._file.sha256:
            raise DamagedDataError(f"{self._place} fails its SHA-256.")


def for_each_file(
    work: Callable[[StoredFile, Callable[[int], None]], T],
    files: Iterable[StoredFile],
    label: str,
    workers: int,
    *,
    shown: bool,
) -> list[T]:
    """Run `work(file, advance)` in parallel. After a failure or Ctrl-C, the others stop too."""
    listed, stop = list(files), Event()

    def advance(size: int) -> None:
        if stop.is_set():
            raise CancelledError
        progress.advance(size)

    with (
        Progress(label, sum(f.size for f in listed), shown=shown) as progress,
        stoppable_pool(workers, stop, "shardify-file") as pool,
    ):
        try:
            futures = [pool.submit(work, file, advance) for file in listed]
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]
