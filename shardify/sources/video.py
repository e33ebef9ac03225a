"""Frames out of video files."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from shardify.common.arrays import Array
from shardify.common.limits import check_frame_size
from shardify.sources.base import BadSceneError, reading
from shardify.sources.files import Entry

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoFrame, VideoStream

T = TypeVar("T")
U = TypeVar("U")
Picture = Callable[[], Array]

_BIT_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@contextmanager
def _decoding(place: str) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise BadSceneError(f"{place} is cut short or corrupt ({error.strerror})") from None


@contextmanager
def open_video(entry: Entry, kind: str) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """`kind` names the container, so that no file can pose as a playlist of others."""
    import av

    with (
        entry.open() as file,
        _decoding(entry.place),
        av.open(file, "r", format=kind) as container,
    ):
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise BadSceneError(f"{entry.place} holds no video that can be decoded")
        stream = container.streams.video[0]
        with reading(entry.place):
            check_frame_size(stream.codec_context.height, stream.codec_context.width)
        yield container, stream


def video_size(entry: Entry) -> tuple[int, int]:
    with open_video(entry, "mp4") as (_, stream):
        return stream.codec_context.height, stream.codec_context.width


def counted(
    frames: Iterable[T], rows: Collection[U], place: str, authority: str
) -> Iterator[tuple[U, T]]:
    """Pair a video's frames with the `rows` that `authority` has for them, one for one."""
    remaining, count = iter(rows), 0
    for count, frame in enumerate(frames, start=1):
        if count > len(rows):
            raise BadSceneError(f"{place} has more frames than the {len(rows)} of {authority}")
        yield next(remaining), frame
    if count < len(rows):
        raise BadSceneError(f"{place} has {count} frames, not the {len(rows)} of {authority}")


def rgb_frames(entry: Entry, threads: int) -> Iterator[Picture]:
    """An mp4's frames in display order. Calling one converts it to (H, W, 3) uint8."""
    with open_video(entry, "mp4") as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = min(threads, 8)
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        for number, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt:
                raise BadSceneError(f"{entry.place} is corrupt at frame {number}")
            yield partial(_to_rgb, frame)


def _to_rgb(frame: "VideoFrame") -> Array:
    return frame.to_ndarray(format="rgb24", threads=1)


def ffv1_frames(entry: Entry) -> Iterator[Callable[[], dict[str, Array]]]:
    """An intra-only `gbrap16le` FFV1 video. Calling a frame decodes its planes, by letter."""
    with open_video(entry, "matroska") as (container, stream):
        codec = stream.codec_context
        if (codec.name, codec.pix_fmt) != ("ffv1", "gbrap16le"):
            raise BadSceneError(
                f"{entry.place} is {codec.name} {codec.pix_fmt}, not FFV1 gbrap16le"
            )
        settings = {"extradata": codec.extradata, "width": codec.width, "height": codec.height}
        intact = []
        for packet in container.demux(stream):
            if not packet.size:
                continue
            if not packet.is_keyframe:
                raise BadSceneError(f"{entry.place} is not intra-only, as the release's videos are")
            data = bytes(packet)
            intact.append(_slices_pass_crc(data))
            # FFmpeg hides a damaged slice. A video written without CRCs fails in every frame.
            if intact[-1] != intact[0]:
                raise BadSceneError(f"{entry.place} is corrupt at frame {intact.index(False) + 1}")
            yield partial(_decode_ffv1, data, settings, entry.place)


def _slices_pass_crc(packet: bytes) -> bool:
    """Each slice ends in its CRC-32 parity, so the whole packet leaves no remainder."""
    from isal import isal_zlib

    # FFV1 feeds the high bit first, zlib the low one.
    return isal_zlib.crc32(packet.translate(_BIT_REVERSED), 0xFFFFFFFF) == 0xFFFFFFFF


def _decode_ffv1(packet: bytes, settings: dict[str, Any], place: str) -> dict[str, Array]:
    import av

    decoder = av.CodecContext.create("ffv1", "r")
    decoder.thread_count = 1
    for name, value in settings.items():
        setattr(decoder, name, value)
    with _decoding(place):
        (frame,) = decoder.decode(av.Packet(packet))
    return {
        letter: np.frombuffer(cast(bytes, plane), "<u2").reshape(frame.height, -1)[:, : frame.width]
        for letter, plane in zip("GBRA", frame.planes, strict=True)
    }
