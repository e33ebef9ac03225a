"""Walking a tar's headers in bounded memory.

`tarfile` reads a long name or a PAX header whole, whatever size it claims, and remembers every
member.
"""

import tarfile
from collections.abc import Iterator
from typing import NamedTuple, Protocol

BLOCK = tarfile.BLOCKSIZE
MAX_HEADER_BYTES = 2**20
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENSIONS = (*_PAX, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_PAX_KEYS = (b"path", b"size", b"GNU.sparse.name", b"GNU.sparse.size", b"GNU.sparse.realsize")
_MORE_HOLES_IN_HEADER, _MORE_HOLES_IN_BLOCK = 482, 504
"""Where a GNU sparse file says that another block of its map follows."""


class Stream(Protocol):
    """It need only seek forward."""

    def read(self, size: int, /) -> bytes: ...
    def tell(self) -> int: ...
    def seek(self, position: int, /) -> object: ...


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    is_plain: bool
    """False for links, devices and sparse files, whose content is not the bytes that follow."""


def tar_members(stream: Stream) -> Iterator[Member]:
    """All but the folders, each with the stream at its data. Damage raises `tarfile.TarError`."""
    extended: dict[bytes, bytes] = {}
    while (block := _read(stream, BLOCK)).strip(b"\0"):
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        if header.type in _EXTENSIONS:
            extended |= _read_extension(stream, header)
            continue
        more_holes = header.type == tarfile.GNUTYPE_SPARSE and block[_MORE_HOLES_IN_HEADER]
        while more_holes:
            more_holes = _read(stream, BLOCK)[_MORE_HOLES_IN_BLOCK]
        member = _member(header, extended, stream.tell())
        extended = {}
        if not header.isdir():
            yield member
        stream.seek(member.offset + _padded(member.size))


def _member(header: tarfile.TarInfo, extended: dict[bytes, bytes], offset: int) -> Member:
    long_name = extended.get(b"GNU.sparse.name") or extended.get(b"path")
    name = long_name.decode("utf-8", "surrogateescape") if long_name else header.name
    has_data = header.isreg() or header.type not in tarfile.SUPPORTED_TYPES
    size = _count(extended.get(b"size") or b"%d" % header.size) if has_data else 0
    is_sparse = header.type == tarfile.GNUTYPE_SPARSE or any(b"sparse" in key for key in extended)
    return Member(name, offset, size, header.isreg() and not is_sparse)


def _read_extension(stream: Stream, header: tarfile.TarInfo) -> dict[bytes, bytes]:
    """What it says about the next member, under the names that PAX uses."""
    if not 0 <= header.size <= MAX_HEADER_BYTES:
        raise tarfile.ReadError(
            f"a header claims {header.size:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    data = _read(stream, _padded(header.size))[: header.size]
    if header.type == tarfile.GNUTYPE_LONGNAME:
        return {b"path": data.partition(b"\0")[0]}
    values, start = {}, 0
    while header.type in _PAX and data[start : start + 1].strip(b"\0"):
        end = start + _count(data[start : start + 20].partition(b" ")[0])
        key, equals, value = data[start:end].partition(b" ")[2].partition(b"=")
        if not equals or not value.endswith(b"\n"):
            raise tarfile.ReadError("a PAX header is corrupt")
        if key in _PAX_KEYS:
            values[key] = value[:-1]
        start = end
    return values


def _count(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 18:
        raise tarfile.ReadError("a member's header is corrupt")
    return int(digits)


def _read(stream: Stream, size: int) -> bytes:
    if len(data := stream.read(size)) != size:
        raise tarfile.ReadError("it has no end marker")
    return data


def _padded(size: int) -> int:
    return size + -size % BLOCK
