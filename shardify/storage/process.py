"""State that must not cross a fork or a pickle: sockets, locks and open files."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        """Threads may race to call `make`; one result is kept."""
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            self._values.setdefault(pid, self._make())
        return self._values[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)
