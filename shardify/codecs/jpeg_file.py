"""The JPEG container: its segments, and the compressed scans between them."""

import struct

import numpy as np

from shardify.common.arrays import Ints, Size

MARKER, END_OF_IMAGE, START_OF_SCAN = 0xFF, 0xD9, 0xDA
RESTARTS = 0xD0
"""The first of eight markers that may stand within a scan."""
HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_TABLES_AND_NOTES = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
_USUAL_SEGMENTS = frozenset((*HUFFMAN_FRAMES, START_OF_SCAN, *_TABLES_AND_NOTES))
_SIZE = struct.Struct(">HH")
_ONE_PIXEL = _SIZE.pack(1, 1)


def without_scans(data: bytes | memoryview) -> tuple[bytes, Size] | None:
    """Its segments as a picture of one pixel, and its (H, W). None unless it is whole and usual.

    A decoder fails for its segments or for an early end, never for the bits of a scan. So the
    result decodes only if the file does, and in a small part of the time.
    """
    view, size = memoryview(data), None
    ends = _scan_ends(view)
    pieces: list[bytes | memoryview] = [view[:2]]
    start = 2
    while start + 2 <= len(view) and view[start] == MARKER:
        if (kind := view[start + 1]) == END_OF_IMAGE:
            return size and (b"".join([*pieces, view[start : start + 2]]), size)
        end = start + 2 + int.from_bytes(view[start + 2 : start + 4], "big")
        if kind not in _USUAL_SEGMENTS or end < start + 4:
            return None
        if kind in HUFFMAN_FRAMES:
            if size or min(end, len(view)) < start + 9:
                return None
            size = _SIZE.unpack_from(view, start + 5)
            pieces += [view[start : start + 5], _ONE_PIXEL, view[start + 9 : end]]
        else:
            pieces.append(view[start:end])
        if kind == START_OF_SCAN:
            following = ends[ends.searchsorted(end) :]
            end = int(following[0]) if len(following) else len(view)
        start = end
    return None


def _scan_ends(view: memoryview) -> Ints:
    """The places of the markers that would end a scan. In one, 0xFF is written as 0xFF00."""
    numbers = np.frombuffer(view, np.uint8)
    is_marker = numbers[:-1] == MARKER
    (places,) = np.logical_and(is_marker, numbers[1:], out=is_marker).nonzero()
    ends: Ints = places[numbers[places + 1] & 0xF8 != RESTARTS]
    return ends
