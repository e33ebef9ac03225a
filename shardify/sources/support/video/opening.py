"""Opening a video file, with FFmpeg's errors as ours."""

import errno
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from shardify.common.limits import check_frame_size
from shardify.sources.base import BadSceneError, reading
from shardify.sources.support.files import Entry

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoStream

CONTAINERS = "mp4,matroska,avi,mpegts,mxf"
"""FFmpeg's names for those. With any other, a file could pose as a playlist of more files."""

_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_ENOUGH_TO_OPEN = 2**30


@contextmanager
def decoding(place: str) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        if error.errno in _OUT_OF_RESOURCES:
            raise OSError(error.errno, error.strerror, place) from None
        raise BadSceneError(f"{place} is cut short or corrupt ({error.strerror})") from None


def _container(file: BinaryIO, place: str, options: dict[str, str]) -> "InputContainer":
    import av

    # Before PyAV 19, a tag that is not UTF-8 is an error unless told otherwise.
    strict = int(av.__version__.partition(".")[0]) < 19
    any_tags: dict[str, Any] = {"metadata_errors": "replace"} if strict else {}
    options = options | {"format_whitelist": CONTAINERS}
    try:
        container: InputContainer = av.open(file, "r", container_options=options, **any_tags)
    except av.error.MemoryError:
        mmap.mmap(-1, _ENOUGH_TO_OPEN).close()  # an OSError, if memory really is short
        raise BadSceneError(f"{place} is corrupt (its header has an absurd count)") from None
    return container


@contextmanager
def open_video(entry: Entry, **options: str) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """Of several streams, it gives the one with the most pixels: no preview, and no still."""
    import av

    with (
        entry.open() as file,
        decoding(entry.place),
        _container(file, entry.place, options) as container,
    ):
        covers = av.stream.Disposition.attached_pic
        videos = [
            s for s in container.streams.video if s.codec_context and not s.disposition & covers
        ]
        stream = max(videos, key=lambda s: max(1, s.frames) * s.height * s.width, default=None)
        if stream is None:
            raise BadSceneError(f"{entry.place} holds no video that can be decoded")
        with reading(entry.place):
            check_frame_size(stream.codec_context.height, stream.codec_context.width)
        yield container, stream


def video_size(entry: Entry) -> tuple[int, int]:
    """As coded, which may be on its side."""
    with open_video(entry) as (_, stream):
        return stream.codec_context.height, stream.codec_context.width
