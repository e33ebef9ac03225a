"""Keeping a malformed note in an HEVC stream from passing for damage to its pictures.

The decoder reports damage only if it is told to stop at every error, also in metadata.
"""

from shardify.codecs.sei import AFFECT_PIXELS, read_messages

NOTE, FILLER = 39, 38
"""The types of unit: SEI before a picture, and padding. Pictures' checksums come after them."""


def blank_notes(packet: memoryview, configuration: bytes) -> None:
    """In place. In an mp4, each unit follows its length, whose width the configuration gives."""
    if len(configuration) < 22 or configuration[0] != 1:
        return
    width, start = (configuration[21] & 3) + 1, 0
    while (unit := start + width) + 2 < len(packet):
        start = unit + int.from_bytes(packet[start:unit], "big")
        if packet[unit] >> 1 == NOTE:
            kinds = (kind for kind, _ in read_messages(packet[unit + 2 : start]))
            if AFFECT_PIXELS.isdisjoint(kinds):
                packet[unit] = FILLER << 1
