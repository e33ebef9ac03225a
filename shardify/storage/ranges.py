"""A seekable file over any ranged read."""

import io
import os
from collections.abc import Callable
from typing import Any


class RangeReader(io.RawIOBase):
    def __init__(self, fill: Callable[[int, memoryview], object], size: int) -> None:
        """`fill(offset, out)` fills all of `out`."""
        self._fill, self._size, self._position = fill, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(0, self._size - self._position)]
        if room:
            self._fill(self._position, room)
        self._position += len(room)
        return len(room)

    def readall(self) -> bytes:
        rest = bytearray(max(0, self._size - self._position))
        self.readinto(rest)
        return bytes(rest)
