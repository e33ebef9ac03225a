"""The messages that H.264 and HEVC carry beside their pictures."""

import re
from collections.abc import Iterable, Iterator

RECOVERY_POINT = 6
AFFECT_PIXELS = frozenset({19, 47, 147})
"""Those on film grain, on orientation, and on HLG that poses as ordinary video."""

Message = tuple[int, bytes]
"""Its type and its content."""

_TYPE_AND_SIZE = re.compile(rb"(\xff*[^\xff])(\xff*[^\xff])")


def read_messages(payload: bytes | memoryview) -> Iterator[Message]:
    """`payload` is what follows the header of an SEI unit."""
    data, at = bytes(payload).replace(b"\0\0\3", b"\0\0"), 0
    while match := _TYPE_AND_SIZE.match(data, at):
        at = match.end() + sum(match[2])
        yield sum(match[1]), data[match.end() : at]


def write_messages(messages: Iterable[Message]) -> bytes:
    def number(value: int) -> bytes:
        return b"\xff" * (value // 255) + bytes([value % 255])

    data = b"".join(number(kind) + number(len(content)) + content for kind, content in messages)
    return re.sub(rb"\0\0(?=[\0-\3])", b"\0\0\3", data + b"\x80")
