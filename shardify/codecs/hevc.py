"""Keeping a malformed note in an HEVC stream from passing for damage to its pictures.

The decoder reports damage only if it is told to stop at every error, also in metadata.
"""

NOTE, FILLER = 39, 38
"""The types of unit: SEI before a picture, and padding. Pictures' checksums come after them."""
AFFECT_PIXELS = (19, 47)
"""The notes on film grain and on orientation."""


def blank_notes(packet: memoryview, configuration: bytes) -> None:
    """In place. In an mp4, each unit follows its length, whose width the configuration gives."""
    if len(configuration) < 22 or configuration[0] != 1:
        return
    width, start = (configuration[21] & 3) + 1, 0
    while (unit := start + width) + 2 < len(packet):
        if packet[unit] >> 1 == NOTE and packet[unit + 2] not in AFFECT_PIXELS:
            packet[unit] = FILLER << 1
        start = unit + int.from_bytes(packet[start:unit], "big")
