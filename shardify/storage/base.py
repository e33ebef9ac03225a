"""The one interface to local folders, S3 prefixes and Hub repositories."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

from shardify.common.errors import DamagedDataError

Check = Callable[[memoryview], None]
"""Raises DamagedDataError for wrong bytes, which a remote store then fetches again."""


@dataclass(frozen=True, order=True)
class FileInfo:
    path: str
    size: int
    modified: float | None = None
    """Seconds since 1970, where the store's listing tells."""
    version: str | None = None
    """Changes whenever the content does: S3's ETag, or the Hub's blob id. None on local disk.

    Equal content may have several versions, as after an upload in other parts.
    """


class Store(ABC):
    """A tree of files, named by relative paths with `/`.

    A store may be shared by threads, pickled, and used after a fork. Every failure is a
    ShardifyError, raised in bounded time.
    """

    url: str
    """The root, as `open_store` takes it. It holds no secret."""
    remote: bool = True
    """Whether reads have enough latency to be worth keeping many in flight."""
    is_hub: bool = False
    """Whether requests are rationed, and what is written counts as published."""

    def locate(self, path: str) -> str:
        """The file's full path or URL."""
        return f"{self.url}/{path}" if path else self.url

    def cut_short(self, path: str, end: int) -> DamagedDataError:
        return DamagedDataError(f"{self.locate(path)} is cut short: it ends before byte {end:,}.")

    @abstractmethod
    def list_files(self, folder: str = "") -> list[FileInfo]:
        """Every file below `folder`, sorted; none if the folder does not exist."""

    @abstractmethod
    def read(self, path: str, check: Check | None = None) -> bytes:
        """A whole small file."""

    @abstractmethod
    def read_into(
        self, path: str, offset: int, out: memoryview, check: Check | None = None
    ) -> None:
        """Fill `out` from `offset` on. A file that ends too soon is a DamagedDataError."""

    def expect(self, path: str, offset: int, size: int) -> None:  # noqa: B027
        """A hint that these bytes will soon be read."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """A seekable stream that is fast when read in order, in bounded memory."""

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Write a file in order. It appears whole if the block ends well, else not at all.

        Files appear in the order in which their blocks ended, at the latest on `flush`.
        """

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as file:
            file.write(data)

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it is there, at the latest on `flush`."""

    def flush(self) -> None:  # noqa: B027
        """Make all finished writes and deletions visible and durable."""

    @abstractmethod
    def lock(self, path: str) -> AbstractContextManager[None]:
        """Hold the file `path` as a lock, or raise BusyError. A dead holder's lock is taken over.

        The file is removed on release.
        """

    def check_room(self, needed: int) -> None:  # noqa: B027
        """Raise StorageError if so many more bytes will not fit."""
