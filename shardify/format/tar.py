"""The layout of a shard: a plain tar whose bytes depend on names and contents alone."""

import tarfile
from collections.abc import Iterator

BLOCK = tarfile.BLOCKSIZE
END_OF_ARCHIVE = bytes(2 * BLOCK)
SHARDS_PER_FOLDER = 5000
_SIZE, _CHECKSUM = slice(124, 135), slice(148, 154)
_BLANK = tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT)
_BLANK_SUM = int(_BLANK[_CHECKSUM], 8) - sum(_BLANK[_SIZE])


def member_header(name: str, size: int) -> bytes:
    """One USTAR block, after a PAX record if the name is long or not ASCII."""
    if len(name) > tarfile.LENGTH_NAME or not name.isascii() or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    header = bytearray(_BLANK)  # tarfile takes ten times as long
    header[: len(name)] = name.encode()
    header[_SIZE] = b"%011o" % size
    header[_CHECKSUM] = b"%06o" % (_BLANK_SUM + sum(name.encode()) + sum(header[_SIZE]))
    return bytes(header)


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
