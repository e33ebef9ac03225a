"""Which fingerprints of a source are known to give a finished dataset.

They are kept in the user's cache folder. In the dataset they would make its bytes depend on how
and when its source was packed. Losing them costs only time: the scenes are read again.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardify.format import Manifest


def proven_stamps(manifest: Manifest) -> set[str]:
    with suppress(OSError):
        return set(_path(manifest).read_text("ascii", "replace").split())
    return set()


def keep_stamps(manifest: Manifest, stamps: Iterable[str | None]) -> None:
    """Appends, since the parts of one job may share the file."""
    if lines := "".join(f"\n{stamp}\n" for stamp in stamps if stamp):
        with suppress(OSError):
            _path(manifest).parent.mkdir(parents=True, exist_ok=True)
            with _path(manifest).open("a", encoding="ascii") as file:
                file.write(lines)


def _path(manifest: Manifest) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "shardify", "checked", manifest.checksum)
