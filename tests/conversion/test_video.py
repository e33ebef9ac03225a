"""Pictures convert to the pixels that players show, whatever their files' metadata holds."""

import io
import json
import zlib

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import shardify
from shardify import ShardifyError
from tests.conversion.made_up import Listed, camera, outcome, scene

OPEN_GOPS = "open-gop=1:keyint=10:min-keyint=10:bframes=3:b-adapt=0:scenecut=0:log-level=none"
RAMP = (np.add.outer(np.arange(48) * 2, np.arange(80))[..., None] * [1, 2, 3]).astype(np.uint8)


def video(frames=3, codec="libx264", settings="", title="title"):
    out, options = io.BytesIO(), {f"{codec.removeprefix('lib')}-params": OPEN_GOPS + settings}
    with av.open(out, "w", format="mp4") as file:
        file.metadata["title"] = title
        stream = file.add_stream(codec, 25, options=options)
        stream.width, stream.height, stream.pix_fmt = 80, 48, "yuv444p"
        for n in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(RAMP, n, 1), "rgb24")))
        file.mux(stream.encode())
    return out.getvalue()


def decoded(data):
    with av.open(io.BytesIO(data)) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def remuxed(data, change):
    out = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(out, "w", format="mp4") as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            file.mux(packet)
    return out.getvalue()


def converted(folder, data, frames=3, truth=None, **options):
    (folder / "in").mkdir()
    (folder / "in/clip.mp4").write_bytes(data)
    listing = {"clip": {"frame_count": frames, "split": "test"}}
    (folder / "in/video_frame_count_and_split.json").write_text(json.dumps(listing))
    (folder / "in/gt_validation_dict.json").write_text(json.dumps({"clip": truth or {}}))
    outcome(folder / "in", folder / "out", **options)
    return [shardify.open(folder / "out")["clip", n] for n in range(frames)]


def pixels(frames):
    return np.array([frame["rgb"] for frame in frames])


def with_matrix(data, a, b, c, d):
    at = data.rindex(b"tkhd") + 44
    return data[:at] + (np.array([a, b, 0, c, d]) * 65536).astype(">i4").tobytes() + data[at + 20 :]


SHOWN = {
    (0, -1, 1, 0): np.rot90,
    (-1, 0, 0, -1): lambda p: np.rot90(p, 2),
    (0, 1, -1, 0): lambda p: np.rot90(p, -1),
    (-1, 0, 0, 1): np.fliplr,
    (1, 0, 0, -1): np.flipud,
    (0, 1, 1, 0): lambda p: np.flipud(np.rot90(p)),
    (0, -1, -1, 0): lambda p: np.fliplr(np.rot90(p)),
    (2, 0, 0, 2): np.asarray,
    (0, 0, 0, 0): np.asarray,
}


@pytest.mark.parametrize("matrix", SHOWN, ids=str)
def test_display_matrix_is_applied(tmp_path, matrix):
    data = video()
    expected = [SHOWN[matrix](picture) for picture in decoded(data)]
    assert np.array_equal(pixels(converted(tmp_path, with_matrix(data, *matrix))), expected)


def test_cameras_describe_the_upright_picture(tmp_path):
    truth = {"0": {"intrinsics_gt": {"fx": 60, "fy": 62, "cx": 24, "cy": 40}}}
    first = converted(tmp_path, with_matrix(video(), 0, 1, -1, 0), truth=truth, max_side=40)[0]
    assert first["rgb"].shape == (40, 24, 3)
    assert first["K"].tolist() == [[30, 0, 12], [0, 31, 20], [0, 0, 1]]


def test_slanted_video_is_refused(tmp_path):
    with pytest.raises(ShardifyError, match=r"clip\.mp4: its rotation tag"):
        converted(tmp_path, with_matrix(video(), 0.8, 0.6, -0.6, 0.8))


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("start", [10, 13])
def test_trimmed_without_encoding(tmp_path, codec, start):
    def trim(packets):
        zero = sorted(packet.pts for packet in packets)[start]
        for packet in packets[[n for n, p in enumerate(packets) if p.is_keyframe][1] :]:
            packet.pts, packet.dts = packet.pts - zero, packet.dts - zero
            yield packet

    data = video(22, codec)
    found = converted(tmp_path, remuxed(data, trim), 22 - start)
    assert np.array_equal(pixels(found), decoded(data)[start:])


def with_payloads(change):
    def apply(packets):
        for number, old in enumerate(packets):
            new = av.Packet(change(number, bytes(old)))
            new.pts, new.dts, new.time_base = old.pts, old.dts, old.time_base
            new.is_keyframe, new.duration = old.is_keyframe, old.duration
            yield new

    return apply


@pytest.mark.parametrize(("codec", "header"), [("libx264", b"\x06"), ("libx265", b"\x4e\x01")])
def test_malformed_note_in_the_stream(tmp_path, codec, header):
    note = header + b"\x05\xc8too short\x80"
    data = video(3, codec)
    noted = remuxed(data, with_payloads(lambda _, p: len(note).to_bytes(4, "big") + note + p))
    assert np.array_equal(pixels(converted(tmp_path, noted)), decoded(data))


def test_tags_that_are_not_utf8(tmp_path):
    data = video(title="cafe!")
    latin = data.replace(b"cafe!", b"caf\xe9!").replace(b"VideoHandler", b"Vid\xe9oHandler")
    assert np.array_equal(pixels(converted(tmp_path, latin)), decoded(data))


@pytest.mark.parametrize(
    ("tags", "like"),
    [
        (":colormatrix=YCgCo", ""),
        (":colormatrix=ICtCp", ""),
        (":colormatrix=bt2020c", ":colormatrix=bt2020nc"),
        (":transfer=log100:colorprim=film", ""),
    ],
)
def test_odd_colour_tags(tmp_path, tags, like):
    found = converted(tmp_path, video(settings=tags))
    assert np.array_equal(pixels(found), decoded(video(settings=like)))


@pytest.mark.parametrize(
    ("codec", "settings"), [("libx264", ""), ("libx265", ":hash=1")], ids=["h264", "hevc"]
)
@pytest.mark.parametrize("packet", [0, 1])
def test_real_damage_is_caught(tmp_path, codec, settings, packet):
    def spoil(number, data):
        at = len(data) - (40 if codec == "libx264" else 80)
        return data[:at] + b"\xff" * 12 + data[at + 12 :] if number == packet else data

    with pytest.raises(ShardifyError, match=r"clip\.mp4 .*corrupt"):
        converted(tmp_path, remuxed(video(12, codec, settings), with_payloads(spoil)), 12)


def chunk(name, body, crc=None):
    crc = zlib.crc32(name + body) if crc is None else crc
    return len(body).to_bytes(4, "big") + name + body + crc.to_bytes(4, "big")


METADATA = {
    "wrong crc": chunk(b"tEXt", b"a\0b", crc=1),
    "not utf-8": chunk(b"iTXt", b"a\0\0\0\0\0\xff\xfe"),
    "bad profile": chunk(b"iCCP", b"x\0\0not deflate"),
    "huge text": chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**24))),
    "short gamma": chunk(b"gAMA", b"\1"),
    "bad transparency": chunk(b"tRNS", b"\1" * 300),
    "bad exif": chunk(b"eXIf", b"??"),
}


@pytest.mark.parametrize("png", ["fast", "keep"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_png_metadata_is_ignored(tmp_path, mode, png):
    Image.fromarray(RAMP).convert(mode).save(out := io.BytesIO(), "png")
    clean = out.getvalue()
    files = [clean[:33] + extra + clean[33:] for extra in METADATA.values()]
    files += [clean + b"trailer", clean[:-4] + bytes(4)]
    outcome(Listed(scene("s", [shardify.Frame(f, camera()) for f in files])), tmp_path, png=png)

    expected = cv2.imdecode(np.frombuffer(clean, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    data = shardify.open(tmp_path)
    assert all(np.array_equal(data["s", n]["rgb"], expected) for n in range(len(files)))
