"""Frames out of video files."""

import errno
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from shardify.common.arrays import Array
from shardify.common.limits import check_frame_size
from shardify.sources.base import BadSceneError, reading
from shardify.sources.files import Entry
from shardify.sources.hevc import blank_notes

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoFrame, VideoStream

T = TypeVar("T")
U = TypeVar("U")
Picture = Callable[[], Array]

_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_USABLE_MATRICES = {number: number for number in (0, 1, 2, 4, 5, 6, 7, 9)} | {10: 9}
"""By H.273's numbers. The scaler refuses the others, which players treat as untagged."""
_UNTAGGED = 2
_BIT_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@contextmanager
def _decoding(place: str) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        if error.errno in _OUT_OF_RESOURCES:
            raise OSError(error.errno, error.strerror, place) from None
        raise BadSceneError(f"{place} is cut short or corrupt ({error.strerror})") from None


@contextmanager
def open_video(entry: Entry, kind: str) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """`kind` names the container, so that no file can pose as a playlist of others."""
    import av

    # Before PyAV 19, a tag that is not UTF-8 is an error unless told otherwise.
    strict = int(av.__version__.partition(".")[0]) < 19
    any_tags: dict[str, Any] = {"metadata_errors": "replace"} if strict else {}
    with (
        entry.open() as file,
        _decoding(entry.place),
        av.open(file, "r", format=kind, **any_tags) as container,
    ):
        covers = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & covers), None)
        if stream is None or not stream.codec_context:
            raise BadSceneError(f"{entry.place} holds no video that can be decoded")
        with reading(entry.place):
            check_frame_size(stream.codec_context.height, stream.codec_context.width)
        yield container, stream


def video_size(entry: Entry) -> tuple[int, int]:
    """As coded, which may be on its side."""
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


class Orientation(NamedTuple):
    """From a picture as it is coded to the picture as it is shown, in this order."""

    transposed: bool = False
    row_step: int = 1
    column_step: int = 1

    @classmethod
    def of(cls, frame: "VideoFrame") -> "Orientation":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # A point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(cast(bytes, matrix), np.int32)[:5].tolist()
        if a * d == b * c:  # no picture could be shown so, and players ignore it
            return cls()
        transposed = abs(b) > abs(a)
        across, down, slant = (c, b, (a, d)) if transposed else (a, d, (b, c))
        if max(map(abs, slant)) > 0.01 * min(abs(across), abs(down)):
            raise ValueError("its rotation tag is no multiple of 90 degrees; correct or remove it")
        return cls(transposed, 1 if down > 0 else -1, 1 if across > 0 else -1)

    def applied(self, pixels: Array) -> Array:
        if self == Orientation():
            return pixels
        turned = pixels.swapaxes(0, 1) if self.transposed else pixels
        return np.ascontiguousarray(turned[:: self.row_step, :: self.column_step])


def rgb_frames(entry: Entry, threads: int) -> Iterator[Picture]:
    """An mp4's frames as a player shows them. Calling one converts it to (H, W, 3) uint8."""
    with open_video(entry, "mp4") as (container, stream):
        decoder = stream.codec_context
        decoder.thread_type = "AUTO"
        decoder.thread_count = min(threads, 8)
        # The H.264 decoder marks the frames that it had to patch up. Told to stop at any error, it
        # also stops at harmless ones, such as a trimmed file's references to what was cut off.
        decoder.options = {"err_detect": "crccheck" + "+explode" * (decoder.name != "h264")}
        orientation = None
        for number, frame in enumerate(_decoded(container, stream)):
            if frame.is_corrupt:
                raise BadSceneError(f"{entry.place} is corrupt at frame {number}")
            if orientation is None:
                with reading(entry.place):
                    orientation = Orientation.of(frame)
            yield partial(_to_rgb, frame, orientation, entry.place)


def _decoded(container: "InputContainer", stream: "VideoStream") -> Iterator["VideoFrame"]:
    decoder = stream.codec_context
    for packet in container.demux(stream):
        if decoder.name == "hevc" and packet.size:
            blank_notes(memoryview(cast(bytes, packet)), decoder.extradata or b"")
        yield from stream.decode(packet)


def _to_rgb(frame: "VideoFrame", orientation: Orientation, place: str) -> Array:
    frame.colorspace = _USABLE_MATRICES.get(frame.colorspace, _UNTAGGED)
    # These two change no pixel, but PyAV 17 refuses some of their values.
    frame.color_trc = frame.color_primaries = _UNTAGGED
    with _decoding(place):
        return orientation.applied(frame.to_ndarray(format="rgb24", threads=1))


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
