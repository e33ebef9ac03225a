"""State that must not cross a fork or a pickle: sockets, locks and open files."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_process = [os.getpid()]
"""Asking each time would cost a system call for each frame."""
os.register_at_fork(after_in_child=lambda: _process.insert(0, os.getpid()))


class PerProcess(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        """Threads may race to call `make`; one result is kept."""
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = _process[0]
        if pid not in self._values:
            self._values.setdefault(pid, self._make())
        return self._values[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)
