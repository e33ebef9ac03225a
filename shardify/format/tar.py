"""The layout of a shard: a plain tar whose bytes depend on names and contents alone."""

import tarfile
from collections.abc import Iterator

BLOCK = tarfile.BLOCKSIZE
END_OF_ARCHIVE = bytes(2 * BLOCK)
SHARDS_PER_FOLDER = 5000


def member_header(name: str, size: int) -> bytes:
    """One USTAR block, after a PAX record if the name is long or not ASCII."""
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def index_path(group: str) -> str:
    return f"{group}/{group.rpartition('/')[2]}.idx"


def shard_paths(group: str) -> Iterator[str]:
    number = 0
    while True:
        spill = f"/{number // SHARDS_PER_FOLDER}" if number >= SHARDS_PER_FOLDER else ""
        yield f"{group}{spill}/{group.replace('/', '-')}-{number:05d}.tar"
        number += 1
