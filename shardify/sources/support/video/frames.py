"""Frames out of video files."""

import errno
import mmap
import os
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import numpy as np

from shardify.codecs.tone_map import ToneMap
from shardify.codecs.video_pixels import Orientation, decode, error_options, to_rgb, wide_planes
from shardify.common.arrays import Array
from shardify.common.limits import check_frame_size
from shardify.sources.base import BadSceneError, VideoPicture, reading
from shardify.sources.support.files import Entry
from shardify.sources.support.video.losses import check_count, check_length, is_mp4, whole_packets
from shardify.sources.support.video.runs import USE_PNG, Run, check_one_kind, cut_into_runs
from shardify.sources.workspace import Workspace

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoFrame, VideoStream

T = TypeVar("T")
U = TypeVar("U")

VIDEO_SUFFIXES = ".mp4", ".mov", ".m4v", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mxf"
CONTAINERS = "mp4,matroska,avi,mpegts,mxf"
"""FFmpeg's names for those. With any other, a file could pose as a playlist of more files."""

_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_ENOUGH_TO_OPEN = 2**30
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
        _decoding(entry.place),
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


def video_pictures(
    video: Entry | str | os.PathLike[str],
    workspace: Workspace,
    frames: Container[int] | None = None,
    *,
    square_pixels: bool = False,
) -> Iterator[VideoPicture]:
    """A video's frames as a player shows them, each to be the `rgb` of a Frame.

    `frames` chooses some by number, such as `range(0, 600, 2)`. Use all that it gives, in order.
    `square_pixels` stretches an anamorphic video, after which no camera of its own pixels fits.
    """
    entry = video if isinstance(video, Entry) else _local_entry(Path(video))
    with reading(entry.place), open_video(entry) as (container, stream):
        check_length(entry, container)
        if is_mp4(container) and len(stream.index_entries) < stream.frames:
            # Either an edit list has left some out, or the header's tables are damaged.
            with open_video(entry, ignore_editlist="1") as (_, unedited):
                check_count(len(unedited.index_entries), unedited.frames)
        stretch = (stream.sample_aspect_ratio if square_pixels else None) or 1
        coded = stream.codec_context
        width = max(1, round(coded.width * stretch))
        check_frame_size(coded.height, width)
        is_stretched = width != coded.width
        if workspace.keeps_video:
            if is_stretched:
                raise ValueError(f"its pixels are not square; {USE_PNG}")
            with entry.open() as file:
                check_one_kind(file)
            for run in cut_into_runs(container, stream, frames):
                yield from (KeptPicture(run, position) for position in range(run.frames))
            return
        orientation, declared = None, (coded.color_primaries, coded.color_trc)
        for number, (frame, time) in enumerate(_timed_frames(container, stream, workspace.threads)):
            if frame.is_corrupt:
                raise BadSceneError(f"{entry.place} is corrupt at frame {number}")
            orientation = orientation or Orientation.of(frame)
            if frames is None or number in frames:
                own_width = max(1, round(frame.width * stretch)) if is_stretched else frame.width
                yield DecodedPicture(
                    frame, orientation, ToneMap.of(frame, declared), own_width, time, entry.place
                )


def _timed_frames(
    container: "InputContainer", stream: "VideoStream", threads: int
) -> Iterator[tuple["VideoFrame", float]]:
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    decoder.thread_count = min(threads, 8)
    decoder.options = error_options(decoder.name)
    tick, usual_gap = stream.time_base or 0, 1 / (stream.guessed_rate or Fraction(30))
    first = time = None
    for packet in whole_packets(container, stream):
        for frame in decode(decoder, packet):
            # An avi only has the times at which its frames are decoded.
            stamp = frame.dts if container.format.name == "avi" else frame.pts
            guess = 0 if time is None else time + usual_gap
            time = guess if stamp is None else stamp * tick
            first = time if first is None else first
            yield frame, float(time - first)


def _local_entry(path: Path) -> Entry:
    return Entry(str(path), path.stat().st_size, lambda: path.open("rb"))


@dataclass(frozen=True, eq=False)
class DecodedPicture(VideoPicture):
    frame: "VideoFrame"
    orientation: Orientation
    tone_map: ToneMap | None
    width: int
    """Before it is turned."""
    time: float
    place: str

    @property
    def time_s(self) -> float:
        return self.time

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.orientation.shown_size(self.frame.height, self.width), 3)

    def pixels(self) -> Array:
        with _decoding(self.place):
            return np.ascontiguousarray(
                to_rgb(self.frame, self.orientation, self.tone_map, self.width)
            )


@dataclass(frozen=True, eq=False)
class KeptPicture(VideoPicture):
    run: Run
    position: int

    @property
    def time_s(self) -> float:
        return self.run.times_s[self.position]

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.run.size, 3


def ffv1_frames(entry: Entry) -> Iterator[Callable[[], dict[str, Array]]]:
    """An intra-only `gbrap16le` FFV1 video. Calling a frame decodes its planes, by letter."""
    with open_video(entry) as (container, stream):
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
    return dict(zip("GBRA", wide_planes(frame), strict=True))
