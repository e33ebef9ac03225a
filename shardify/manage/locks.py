"""One job at a time in a destination, be it a conversion or a copy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from shardify.common.errors import BusyError
from shardify.format.manifest import UNFINISHED
from shardify.storage import Store

LOCK = re.compile(rf"{UNFINISHED}/part-\d+-of-(\d+)\.lock")


@contextmanager
def exclusive(store: Store, part: int = 0, parts: int = 1) -> Iterator[None]:
    """Exclude every job but the other parts of the same N."""
    try:
        with store.lock(f"{UNFINISHED}/part-{part + 1}-of-{parts}.lock"):
            for file in store.list_files(UNFINISHED):
                if (match := LOCK.fullmatch(file.path)) and int(match[1]) != parts:
                    with store.lock(file.path):
                        pass
            yield
    except BusyError as error:
        raise BusyError(
            f"Another job is converting or copying to {store.url}. {error} "
            "Wait for it to end, or choose another destination."
        ) from None
