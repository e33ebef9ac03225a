"""Taking out of H.264 and HEVC all that no decoder needs. Cameras put GPS positions there."""

from collections.abc import Iterable

from shardify.codecs.sei import AFFECT_PIXELS, RECOVERY_POINT, read_messages, write_messages

KEPT_MESSAGES = AFFECT_PIXELS | {0, 1, RECOVERY_POINT, 129, 132, 137, 144}
"""Also those on buffering, fields and parameter sets, pictures' checksums, and HDR's levels."""
_H264_UNITS = {*range(1, 6), *range(7, 12), 13, 14, 15, 19, 20, 21}
_HEVC_UNITS = {*range(10), *range(16, 22), *range(32, 38)}
"""Slices, parameter sets and delimiters."""
_HEVC_ARRAYS_AT = 22


def untagged_unit(codec: str, unit: memoryview) -> bytes | memoryview | None:
    """None if nothing is left of it."""
    if codec == "h264":
        kind, header, needed, with_messages = unit[0] & 31, 1, _H264_UNITS, {6}
    else:
        kind, header, needed, with_messages = unit[0] >> 1 & 63, 2, _HEVC_UNITS, {39, 40}
    if kind not in with_messages:
        return unit if kind in needed else None
    kept = [message for message in read_messages(unit[header:]) if message[0] in KEPT_MESSAGES]
    return bytes(unit[:header]) + write_messages(kept) if kept else None


def untagged_packet(codec: str, units: Iterable[memoryview], length_bytes: int) -> bytes:
    filler = b"\x0c\x80" if codec == "h264" else b"\x4c\x01\x80"  # no packet may be empty
    kept = [own for unit in units if (own := untagged_unit(codec, unit))]
    return _with_lengths(kept or [filler], length_bytes)


def untagged_config(codec: str, config: bytes) -> bytes:
    """Only HEVC's has room for messages."""
    if codec == "h264" or config[:1] != b"\1":  # the latter is no mp4's, and is refused
        return config
    arrays, at = [], _HEVC_ARRAYS_AT + 1

    def take(count: int) -> bytes:
        nonlocal at
        if (at := at + count) > len(config):
            raise ValueError("its parameter sets are cut short or corrupt")
        return config[at - count : at]

    for _ in range(sum(config[_HEVC_ARRAYS_AT:][:1])):
        kind, count = take(1), int.from_bytes(take(2), "big")
        units = [take(int.from_bytes(take(2), "big")) for _ in range(count)]
        if kept := [
            own for unit in units if unit and (own := untagged_unit(codec, memoryview(unit)))
        ]:
            arrays.append(kind + len(kept).to_bytes(2, "big") + _with_lengths(kept, 2))
    return b"".join([config[:_HEVC_ARRAYS_AT], bytes([len(arrays)]), *arrays])


def _with_lengths(units: Iterable[bytes | memoryview], width: int) -> bytes:
    return b"".join(part for unit in units for part in (len(unit).to_bytes(width, "big"), unit))
