"""A lock in a store that has none: a file that its holder keeps renewing."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardify.common.errors import BusyError, StorageError
from shardify.storage.base import Store

Swap = Callable[[Callable[[bytes | None], bytes]], None]
"""Replaces the file by a function of its content. It raises BusyError if it loses a race."""


@contextmanager
def lease(store: Store, path: str, swap: Swap, seconds: float) -> Iterator[None]:
    token = uuid.uuid4().hex

    def claim(current: bytes | None) -> bytes:
        holder = json.loads(current) if current else None
        if holder and holder["token"] != token and _may_be_alive(holder):
            raise BusyError(
                f"Process {holder['pid']} on {holder['host']} holds {store.locate(path)}; "
                f"if it has died, that lapses in {holder['until'] - time.time():.0f} s."
            )
        mine = {"host": socket.gethostname(), "pid": os.getpid(), "token": token}
        return json.dumps(mine | {"until": time.time() + seconds}).encode()

    def renew() -> None:
        while not released.wait(seconds / 3):
            with suppress(StorageError):  # the job's own writes will report a lasting fault
                swap(claim)

    swap(claim)
    released = threading.Event()
    renewer = threading.Thread(target=renew, name="shardify-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        store.delete(path)
        store.flush()


def _may_be_alive(holder: dict[str, object]) -> bool:
    until, pid = holder["until"], holder["pid"]
    if isinstance(pid, int) and holder["host"] == socket.gethostname():
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return isinstance(until, float) and time.time() < until
