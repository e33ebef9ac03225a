"""Trying again after passing faults, for a bounded time."""

import os
import random
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from shardify.common.errors import DamagedDataError, StorageError

T = TypeVar("T")

DAMAGED_ATTEMPTS = 3
"""Bytes that fail their check this often are damaged in the store, not on the way."""
MAX_ORDERED_WAIT = 960
"""Seconds in all that a server may tell one read to wait: three of the Hub's quota windows."""

abandoned: ContextVar[threading.Event] = ContextVar("abandoned")
"""Set by the owner of a thread when it no longer wants that thread's reads."""

_jitter = random.SystemRandom()


class TransientError(Exception):
    """A fault that may pass. `wait` is the pause that the server asked for."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


def timeout_seconds() -> float:
    """How long a server may be silent."""
    return float(os.environ.get("SHARDIFY_TIMEOUT_SECONDS", "20"))


def retry_seconds() -> float:
    """How long a fault may last."""
    return float(os.environ.get("SHARDIFY_RETRY_SECONDS", "120"))


def retrying(place: str, attempt: Callable[[], T]) -> T:
    deadline = None
    pause, damaged, ordered = 0.05, 0, 0.0
    while True:
        try:
            return attempt()
        except DamagedDataError:
            damaged += 1
            if damaged == DAMAGED_ATTEMPTS:
                raise
            continue
        except TransientError as error:
            cause, wait = str(error), error.wait
        deadline = (
            deadline or time.monotonic() + retry_seconds()
        )  # an upload may be long in failing
        if wait:
            ordered += wait
            deadline += wait
        failure = StorageError(
            f"Gave up on {place}: {cause}. Check the network and the service, then try again; "
            "SHARDIFY_RETRY_SECONDS sets how long to keep trying."
        )
        if time.monotonic() >= deadline or ordered > MAX_ORDERED_WAIT:
            raise failure
        if abandoned.get(threading.Event()).wait((wait or 0) + pause * _jitter.uniform(0.5, 1)):
            raise failure
        pause = min(2 * pause, 5, retry_seconds() / 8)
