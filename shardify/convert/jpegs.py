"""Which pictures are stored as JPEG, and with what bytes."""

from msgspec.structs import replace

from shardify.codecs.jpeg import DEFAULT_QUALITY, Jpeg, decode_jpeg, encode_jpeg, is_jpeg
from shardify.common.arrays import Pixels, Size
from shardify.format import Column
from shardify.kinds.colour import Colour


def as_jpeg(
    picture: bytes | Pixels, original: Size, size: Size, quality: int | None
) -> bytes | None:
    """The picture at `size`. None if it is to be stored without loss."""
    given = picture if isinstance(picture, bytes) and is_jpeg(picture) else None
    if quality is None and (given is None or size == original):
        return given
    pixels = decode_jpeg(picture) if isinstance(picture, bytes) else picture
    if size != original:
        return encode_jpeg(Colour().shrunk(pixels, size), quality or DEFAULT_QUALITY)
    made = encode_jpeg(pixels, quality or DEFAULT_QUALITY)
    # A second compression only loses more, so it must at least save bytes.
    return given if given and len(given) <= len(made) else made


def picture_column(declared: Column, data: bytes) -> Column:
    column = replace(declared, shape=(3,))
    return replace(column, codec=Jpeg.name, member=Jpeg.suffix) if is_jpeg(data) else column
