"""`--video keep` copies packets into playable members, which give the pixels of PNG shards."""

import io
import itertools
import json
import random

import av
import cv2
import msgspec
import numpy as np
import pytest
import torch
import xxhash

import shardify
from loaders import ClipLoader
from shardify import ShardifyError
from shardify.cli import converting
from shardify.manage.copy import copy
from shardify.manage.verify import verify
from shardify.sources.support.video import runs as video_runs
from tests.conversion.test_video import SHOWN, remuxed, with_matrix, with_payloads
from tests.helpers import DATA, assert_same_batches, convert, digests, read_archive
from tests.video.films import Films, film, kept, packets, played, slices

OPEN = "keyint=10:open-gop=1:bframes=3"
TO_DESCRIPTIONS = b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"
KINDS = {
    "h264": {},
    "h264 without B-frames": {"settings": "keyint=10:bframes=0"},
    "h264 444": {"pixels": "yuv444p"},
    "h264 10 bits": {"pixels": "yuv420p10le", "settings": "keyint=7:fullrange=on"},
    "h264 444 10 bits, open": {"pixels": "yuv444p10le", "settings": f"{OPEN}:colormatrix=bt709"},
    "h264 open, pyramid": {"settings": "keyint=14:open-gop=1:bframes=5:ref=4"},
    "h264 all keys": {"settings": "keyint=1"},
    "h264 intra refresh": {"settings": "keyint=8:intra-refresh=1"},
    "h264 odd size": {"pixels": "yuv444p", "size": (37, 51)},
    "hevc open": {"codec": "libx265", "settings": OPEN},
    "hevc 444": {"codec": "libx265", "pixels": "yuv444p", "settings": "keyint=10:open-gop=0"},
    "hevc 10 bits, layers": {
        "codec": "libx265",
        "pixels": "yuv420p10le",
        "settings": "keyint=23:bframes=4:temporal-layers=3:repeat-headers=1:colormatrix=bt2020nc",
    },
    "hevc 444 10 bits, leading": {
        "codec": "libx265",
        "pixels": "yuv444p10le",
        "settings": "keyint=10:min-keyint=10:open-gop=0:radl=2",
    },
}


def members(dataset):
    files = (read_archive(shard) for shard in sorted(dataset.rglob("*.tar")))
    return {name: data for shard in files for name, data in shard.items() if name.endswith(".mp4")}


def assert_holds(dataset, expected, upright=np.asarray):
    assert_plays(dataset, expected, upright)
    assert_loads(dataset, expected)


def assert_plays(dataset, expected, upright=np.asarray):
    shown = 0
    for name, data in members(dataset).items():
        assert name == f"a/{shown:06d}.mp4"
        frames = [upright(picture) for picture in played(data)]
        assert np.array_equal(frames, expected[shown : shown + len(frames)])
        shown += len(frames)
    assert shown == len(expected)


def assert_loads(dataset, expected):
    """As single frames, and as overlapping clips in and out of order."""
    data = shardify.open(dataset)
    assert data.scenes == {"a": len(expected)}
    for number in random.Random(0).sample(range(len(expected)), len(expected)):
        assert np.array_equal(data["a", number]["rgb"], expected[number])
    for shuffle in (True, False):
        options = {"clip_length": 3, "clip_stride": 2, "clip_hop": 3, "batch_size": 1, "workers": 2}
        for batch in ClipLoader(dataset, shuffle=shuffle, dtype=torch.uint8, **options):
            assert np.array_equal(batch["rgb"].movedim(2, -1), expected[batch["frame"].numpy()])
    assert not verify(dataset, deep=True, progress=False)


@pytest.fixture(params=["few cuts", "every cut"])
def cuts(request, monkeypatch):
    """These videos are so small that a cut at an open key frame is never worth its bytes."""
    if request.param == "every cut":
        monkeypatch.setattr(video_runs, "BYTES_FOR_EACH_ADDED", 0.01)
    return request.param


@pytest.mark.parametrize(
    ("kind", "cuts"),
    [(k, "few cuts") for k in KINDS]
    + [(k, "every cut") for k in KINDS if "open" in k or "keys" in k],
    indirect=["cuts"],
)
def test_pixels_and_packets_are_the_sources(tmp_path, kind, cuts):
    data = film(**KINDS[kind])
    dataset = kept(tmp_path, data)
    assert_holds(dataset, played(data))
    stored = [packet for member in members(dataset).values() for packet in slices(member)]
    assert list(dict.fromkeys(stored)) == list(dict.fromkeys(slices(data)))
    if cuts == "few cuts":
        assert len(stored) == len(packets(data))
    else:
        assert len(members(dataset)) > 1


def test_each_closed_run_is_a_member_that_opencv_plays(tmp_path):
    found = members(kept(tmp_path, film()))
    assert list(found) == [f"a/{frame:06d}.mp4" for frame in (0, 10, 20, 30)]
    (tmp_path / "run.mp4").write_bytes(found["a/000010.mp4"])
    run, whole = (cv2.VideoCapture(str(tmp_path / name)) for name in ("run.mp4", "films/a.mp4"))
    assert (run.get(cv2.CAP_PROP_FRAME_COUNT), run.get(cv2.CAP_PROP_FPS)) == (10, 25)
    expected = [whole.read()[1] for _ in range(20)][10:]
    assert np.array_equal([run.read()[1] for _ in range(10)], expected)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("start", [10, 13])
def test_trimmed_at_an_open_key_frame(tmp_path, codec, start, cuts):
    def trim(packets):
        zero = sorted(packet.pts for packet in packets)[start]
        for packet in packets[[n for n, p in enumerate(packets) if p.is_keyframe][1] :]:
            packet.pts, packet.dts = packet.pts - zero, packet.dts - zero
            yield packet

    data = film(codec=codec, settings=OPEN)
    assert_holds(kept(tmp_path, remuxed(data, trim)), played(data)[start:])


def with_edits(data, *edits):
    """(first frame, frames) for each. The movie counts in ms, and the track in 1/12,800 s."""
    at = data.rindex(b"elst") - 4
    delay = int.from_bytes(data[at + 20 : at + 24], "big")
    rows = np.array([(40 * count, delay + 512 * first, 1 << 16) for first, count in edits], ">u4")
    table = len(rows).to_bytes(4, "big") + rows.tobytes()
    return replaced(data, slice(at + 12, at + 28), table, (b"moov", b"trak", b"edts", b"elst"))


def replaced(data, old, new, boxes):
    """Within those nested boxes, at the end of the file."""
    changed = bytearray(data[: old.start] + new + data[old.stop :])
    for box in boxes:
        size = slice(data.rindex(box) - 4, data.rindex(box))
        changed[size] = (int.from_bytes(data[size], "big") + len(changed) - len(data)).to_bytes(
            4, "big"
        )
    return bytes(changed)


@pytest.mark.parametrize("kind", ["h264", "hevc open"])
def test_several_edits(tmp_path, kind, cuts):
    data = film(**KINDS[kind])
    expected = played(data)[np.r_[3:8, 24:37, 12:16]]
    assert_holds(kept(tmp_path, with_edits(data, (3, 5), (24, 13), (12, 4))), expected)


@pytest.mark.parametrize("matrix", list(SHOWN)[:7:2], ids=str)
def test_rotation(tmp_path, matrix):
    data = film(12)
    expected = np.array([SHOWN[matrix](picture) for picture in played(data)])
    dataset = kept(tmp_path, with_matrix(data, *matrix))
    assert_holds(dataset, expected, SHOWN[matrix])
    with (
        av.open(io.BytesIO(members(dataset)["a/000000.mp4"])) as member,
        av.open(str(tmp_path / "films/a.mp4")) as source,
    ):
        tags = [next(file.decode(video=0)).side_data["DISPLAYMATRIX"] for file in (member, source)]
        assert bytes(tags[0]) == bytes(tags[1])


def test_colour_tags_that_only_the_container_has(tmp_path):
    at, bt709_full_range = film().rindex(b"avcC") - 4, b"\0\0\0\x13colrnclx\0\1\0\1\0\1\x80"
    tagged = replaced(film(), slice(at, at), bt709_full_range, (*TO_DESCRIPTIONS, b"avc1"))
    assert not np.array_equal(played(tagged), played(film()))
    assert_holds(kept(tmp_path, tagged), played(tagged))


def test_parameter_sets_that_change_within_the_stream(tmp_path):
    def sets(data):
        config = data[data.index(b"avcC") + 4 :]
        sequence_end = 8 + int.from_bytes(config[6:8], "big")
        picture = config[sequence_end + 3 :][: config[sequence_end + 2]]
        return b"".join(len(s).to_bytes(4, "big") + s for s in (config[8:sequence_end], picture))

    first, second = film(), film(settings="keyint=10:cabac=0:crf=30")
    payloads = packets(first)[:10] + packets(second)[10:]
    payloads[10] = sets(second) + payloads[10]  # the later key frames rely on these
    data = remuxed(first, with_payloads(lambda number, _: payloads[number]))
    expected = np.concatenate([played(first)[:10], played(second)[10:]])
    dataset = kept(tmp_path, data)
    assert list(members(dataset)) == ["a/000000.mp4", "a/000010.mp4"]
    assert_holds(dataset, expected)


@pytest.mark.parametrize("frames", [range(0, 40, 3), range(17, 26), {1, 9, 10, 33, 38}], ids=str)
@pytest.mark.parametrize("kind", ["h264", "hevc open"])
def test_a_source_may_choose_frames(tmp_path, kind, frames, monkeypatch):
    monkeypatch.setattr(video_runs, "BYTES_FOR_EACH_ADDED", 0.01)
    data = film(**KINDS[kind])
    expected = played(data)[sorted(frames)]
    dataset = kept(tmp_path, data, frames=frames)
    assert_loads(dataset, expected)
    if kind == "h264" or frames == range(17, 26):  # FFmpeg cannot go back to HEVC's open key frame
        assert_plays(dataset, expected)
    decoded = shardify.open(kept(tmp_path, data, frames=frames, video="png"))
    assert np.array_equal([decoded["a", n]["rgb"] for n in range(len(frames))], expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: itertools.islice(p, 0, None, 2),
        lambda p: itertools.islice(p, 15),
        lambda p: reversed(list(p)),
    ],
    ids=["skips", "stops", "reverses"],
)
def test_a_source_that_drops_pictures_is_refused(tmp_path, change):
    with pytest.raises(ShardifyError, match="needs every picture of `video_pictures`, in order"):
        kept(tmp_path, film(), change=change)


@pytest.mark.parametrize("jpeg", [None, 95])
def test_pictures_beside_video_in_one_group(tmp_path, jpeg):
    still = np.full((48, 64, 3), 7, np.uint8)
    dataset = kept(
        tmp_path, film(), change=lambda pictures: itertools.chain([still], pictures), jpeg=jpeg
    )
    expected = np.concatenate([[still], played(film())])
    (batch,) = ClipLoader(dataset, clip_length=41, dtype=torch.uint8)
    assert np.array_equal(batch["rgb"][0].movedim(1, -1), expected)
    assert np.array_equal([shardify.open(dataset)["a", n]["rgb"] for n in (0, 5)], expected[[0, 5]])
    assert not verify(dataset, deep=True, progress=False)


def without_reordering(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 1024
        yield packet


def other_codec():
    with av.open(out := io.BytesIO(), "w", format="mp4") as file:
        stream = file.add_stream("mpeg4", 25, width=64, height=48)
        file.mux(stream.encode(av.VideoFrame(64, 48)) + stream.encode())
    return out.getvalue()


def with_one_time_twice(packets):
    packets[14].pts = packets[11].pts
    return packets


def of_two_kinds():
    data = film()
    at = data.rindex(b"stsd") + 8
    entry = data[at + 4 :][: int.from_bytes(data[at + 4 : at + 8], "big")]
    return replaced(data, slice(at, at + 4), b"\0\0\0\2" + entry, TO_DESCRIPTIONS)


REFUSED = {
    "joins videos of several kinds": of_two_kinds,
    "if it plays": lambda: remuxed(film(), with_one_time_twice),
    "takes only H.264 and HEVC": other_codec,
    "interlaced": lambda: film(settings="interlaced=1"),
    "not in the order of their times|another order": lambda: remuxed(film(), without_reordering),
    "x264 of before 2017": lambda: film(1, pixels="yuv444p", settings="cabac=0:8x8dct=0").replace(
        b"x264 - core 16", b"x264 - core 14"
    ),
    "corrupt": lambda: remuxed(film(), with_payloads(lambda n, p: p[:-3] if n == 25 else p)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_kept_is_refused(tmp_path, cause):
    with pytest.raises(ShardifyError, match=rf"a\.mp4.*({cause})"):
        kept(tmp_path, REFUSED[cause]())


def test_keeping_cannot_resize(tmp_path):
    with pytest.raises(ShardifyError, match="--video keep cannot keep a video that --max-side"):
        kept(tmp_path, film(), max_side=32)


@pytest.mark.parametrize("settings", ["keyint=1", "keyint=25", "keyint=25:open-gop=1"])
def test_members_add_under_three_per_cent(tmp_path, settings):
    data = film(60, settings=f"{settings}:qp=8:me=dia:subme=1", size=(180, 320))
    assert sum(map(len, members(kept(tmp_path, data)).values())) < 1.03 * len(data)


@pytest.mark.parametrize(
    ("release", "options"),
    [
        ("influx-real", {"split": None, "size": (24, 32)}),
        ("syn4d", {"split": None, "fields": "rgb depth tracks", "views": 2, "augment": "distort"}),
    ],
)
def test_releases_give_the_batches_of_png_shards(request, tmp_path, release, options):
    as_png = request.getfixturevalue(release.removeprefix("influx-"))
    converting.convert(str(DATA / release / "release"), str(tmp_path / "kept"), video="keep")
    assert members(tmp_path / "kept")
    for more in ({"shuffle": True, "clip_length": 3}, {"shuffle": False, "clip_length": 2}):
        assert_same_batches(
            *(ClipLoader(d, **options, **more) for d in (tmp_path / "kept", as_png))
        )


def test_the_estimate_is_of_the_kept_size(tmp_path):
    release = DATA / "influx-real/release"
    planned = shardify.convert(release, tmp_path, video="keep", dry_run=True).groups
    videos = sum(path.stat().st_size for path in release.rglob("*.mp4"))
    assert sum(group.estimated_bytes for group in planned) == videos


def test_parts_reruns_and_copies_give_the_same_files(tmp_path):
    class Long(Films):
        def scenes(self, request):
            for name in self.videos:
                frames = lambda workspace, name=name: self.frames(name, workspace)  # noqa: E731
                yield shardify.Scene(name, frames, split="train" if name < "c" else "val")

    source = Long(tmp_path / "films", {name: film(seed=ord(name)) for name in "abcd"})
    options = {"video": "keep", "shard_size": "50KB"}
    whole = convert(source, tmp_path / "whole", workers=1, **options)
    for part in ("2/2", "1/2"):
        parts = convert(source, tmp_path / "parts", part=part, **options)
    copy(whole, tmp_path / "copy", progress=False)
    assert digests(whole) == digests(parts) == digests(tmp_path / "copy")
    assert json.loads((whole / "manifest.json").read_text())["encoding"]["video"] == "keep"

    assert shardify.convert(source, whole, progress=False, **options).status == "unchanged"
    sorted(whole.rglob("*.tar"))[1].unlink()
    assert shardify.convert(source, whole, progress=False, **options).status == "rebuilt"
    assert digests(whole) == digests(parts)
    with pytest.raises(ShardifyError, match="video"):
        convert(source, whole, shard_size="50KB")


def test_the_format_page_is_enough_to_decode_a_frame(tmp_path):
    dataset = kept(tmp_path, data := film(**KINDS["hevc open"]))
    (group,) = json.loads((dataset / "manifest.json").read_text())["groups"]
    shard = (dataset / group["shards"][0]["path"]).read_bytes()
    tables = msgspec.msgpack.decode((dataset / group["index"]["path"]).read_bytes())
    spans, firsts, needs = (
        np.frombuffer(table["data"], table["dtype"]).reshape(table["shape"]).tolist()
        for table in tables["members"]["rgb"]["pieces"].values()
    )
    assert firsts == [0, 41]
    pieces = [shard[offset : offset + size] for offset, size, _ in spans]
    assert [xxhash.xxh3_64_intdigest(piece) for piece in pieces] == [span[2] for span in spans]

    at = pieces[0].index(b"hvcC")
    for (first, last), expected in zip(needs, played(data), strict=True):
        decoder, frames = av.CodecContext.create("hevc", "r"), []
        decoder.extradata = pieces[0][
            at + 4 : at - 4 + int.from_bytes(pieces[0][at - 4 : at], "big")
        ]
        for number in range(first, last + 1):
            packet = av.Packet(pieces[number])
            packet.pts = number
            frames += decoder.decode(packet)
        (frame,) = (frame for frame in frames + decoder.decode(None) if frame.pts == last)
        assert np.array_equal(frame.to_ndarray(format="rgb24"), expected)
