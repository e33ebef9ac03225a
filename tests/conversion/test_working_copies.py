"""A dataset as the source of a conversion."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import shardify
from loaders import ClipLoader, original_intrinsics, write_submission
from shardify import ShardifyError
from shardify.format import Dataset
from shardify.manage.verify import verify
from shardify.sources import open_source
from tests.conversion.made_up import SIZE, Listed, camera, frame, outcome, scene
from tests.helpers import (
    DATA,
    FULL_SCENE,
    Numbered,
    assert_same_batches,
    convert,
    copy_of,
    digests,
    find_member,
    flip_byte,
    read_archive,
)
from tests.video.films import film, kept, played


def members(dataset):
    return {n: data for shard in dataset.rglob("*.tar") for n, data in read_archive(shard).items()}


def scenes(dataset):
    return {s.info.name: (s.group.split, s.info) for s in Dataset(dataset).scenes}


def notes(dataset):
    data = Dataset(dataset)
    return {name: n for g in data.manifest.groups for name, n in data.index(g).notes.items()}


def column(dataset, name):
    return shardify.open(dataset).schema.columns[name]


@pytest.mark.parametrize("name", ["synth", "real", "syn4d", "lab"])
def test_a_plain_copy_loses_nothing(name, request, tmp_path):
    source = request.getfixturevalue(name)
    out = convert(source, tmp_path / "out")

    assert (members(out), scenes(out), notes(out)) == (
        members(source),
        scenes(source),
        notes(source),
    )
    was, now = Dataset(source).manifest, Dataset(out).manifest
    for key in ("source", "credit", "extras", "meshes", "fields", "splits"):
        assert getattr(now, key) == getattr(was, key)
    assert shardify.open(out).schema.columns == shardify.open(source).schema.columns
    tables = [shardify.open(place).table() for place in (source, out)]
    for key in tables[0]:
        np.testing.assert_array_equal(*(t[key][t["scene"].argsort(kind="stable")] for t in tables))
    assert not verify(out, deep=True, progress=False)
    assert outcome(source, out).status == "unchanged"


@pytest.mark.parametrize(
    ("name", "fields"),
    [("syn4d", ["rgb", "depth", "tracks"]), ("synth", ["rgb"]), ("views", ["rgb"])],
)
def test_format_version_1(name, fields, tmp_path):
    source = DATA / "format-v1" / name
    out = convert(source, tmp_path / "out", arrays="zstd")

    assert Dataset(out).manifest.format_version == 2
    assert notes(out) == notes(source)
    for scene_name, (split, info) in scenes(out).items():
        assert (split, replace(info, split_id=None)) == scenes(source)[scene_name]
        assert (info.split_id is not None) == (name == "syn4d")
    options = {"fields": fields, "clip_length": 2, "shuffle": False, "device": "cpu"}
    assert_same_batches(ClipLoader(out, **options), ClipLoader(source, **options))


@pytest.mark.parametrize("name", ["influx-synth", "influx-real"])
def test_a_smaller_copy_is_what_the_release_would_give(name, request, tmp_path):
    source = request.getfixturevalue(name.removeprefix("influx-"))
    options = {"max_side": 48, "arrays": "compact"}
    direct = convert(DATA / name / "release", tmp_path / "direct", **options)

    assert digests(convert(source, tmp_path / "out", **options)) == digests(direct)


def test_copies_of_copies_still_submit_in_the_releases_pixels(real, tmp_path):
    tiny = convert(convert(real, tmp_path / "small", max_side=60), tmp_path / "tiny", max_side=31)

    def rows(dataset):
        batches = ClipLoader(dataset, "val", shuffle=False, device="cpu")
        return torch.cat([original_intrinsics(b, b["K"], b["distortion"]) for b in batches])

    torch.testing.assert_close(rows(tiny), rows(real), equal_nan=True, rtol=1e-5, atol=1e-5)
    for name, (_, info) in scenes(tiny).items():
        assert (max(info.size), info.original_size) == (31, scenes(real)[name][1].size)
    for dataset in (real, tiny):
        write_submission(tmp_path / f"{dataset.name}.json", dataset, {}, method_name="m")
    assert len({json.dumps(json.loads(p.read_text())) for p in tmp_path.glob("*.json")}) == 1


def test_narrower_copy(syn4d, tmp_path):
    out = convert(syn4d, tmp_path / "out", fields="depth", max_side=40)

    assert {info.fields for _, info in scenes(out).values()} == {("rgb", "camera", "depth")}
    assert not (out / "meshes").exists()
    assert not any(n.captions or any(o.mesh for o in n.objects) for n in notes(out).values())
    with pytest.raises(ShardifyError, match="--max-side cannot be used with tracks"):
        convert(syn4d, tmp_path / "tracks", max_side=40)


def test_compact_arrays_are_rounded_once_or_lose_their_bound(synth, tmp_path):
    compact = convert(synth, tmp_path / "compact", arrays="compact", scenes=FULL_SCENE)
    bounds = column(compact, "normal").within
    assert bounds

    again = convert(compact, tmp_path / "again", arrays="compact")
    assert digests(again) == digests(compact)
    plain = convert(compact, tmp_path / "plain")
    assert (column(plain, "normal").codec, column(plain, "normal").within) == ("npy", bounds)
    for name in ("depth", "normal"):
        np.testing.assert_array_equal(
            *(shardify.open(d)[FULL_SCENE, 1][name] for d in (plain, compact))
        )

    halved = convert(synth, tmp_path / "halved", normals="float16", scenes=FULL_SCENE)
    changed = [
        convert(compact, tmp_path / "a", arrays="compact", max_side=40),
        convert(tmp_path / "a", tmp_path / "b", arrays="compact"),
        convert(compact, tmp_path / "c", normals="float16"),
        convert(plain, tmp_path / "d", arrays="compact"),
        convert(halved, tmp_path / "e", arrays="compact"),
    ]
    for dataset in changed:
        assert (column(dataset, "normal").within, column(dataset, "normal").unbounded) == ({}, True)


def test_jpeg_keeps_its_bytes(synth, tmp_path):
    jpeg = convert(synth, tmp_path / "jpeg", jpeg=80, fields="rgb")
    assert members(convert(jpeg, tmp_path / "out")) == members(jpeg)


def test_kept_video_is_kept_again_or_decoded(tmp_path):
    data = film(settings="keyint=10:bframes=2")
    source = kept(tmp_path, data)

    assert members(convert(source, tmp_path / "again", video="keep")) == members(source)
    decoded = shardify.open(convert(source, tmp_path / "decoded"))
    np.testing.assert_array_equal([decoded["a", n]["rgb"] for n in range(40)], played(data))


def test_a_record_of_unknown_meaning_keeps_no_stale_pixels(tmp_path):
    record = {"K": np.array(camera().K), "fx": 10.0}
    source = convert(Listed(scene(items=[frame(record=record)])), tmp_path / "full")

    def stored(name, **options):
        return np.load(
            io.BytesIO(members(convert(source, tmp_path / name, **options))["s/000000.npz"])
        )

    assert set(stored("same")) == {"K", "fx"}
    halved = stored("half", max_side=max(SIZE) // 2)
    assert (set(halved), halved["K"][0, 0]) == ({"K"}, 5)


def test_shares_keep_a_place_in_one_split(tmp_path):
    listed = [scene(f"s{n}", split_id=f"place{n % 4}") for n in range(16)]
    out = convert(convert(Listed(*listed), tmp_path / "all"), tmp_path / "out", split="0.5,0.5")

    places = {(info.split_id, split) for split, info in scenes(out).values()}
    assert sorted(split for _, split in places) == ["train", "train", "val", "val"]


def test_damage_names_the_sample_and_can_be_skipped(numbered, tmp_path):
    source = copy_of(numbered, tmp_path)
    shard, member = find_member(source, "scene_01/000003.png")
    flip_byte(shard, member.offset_data + 99)

    with pytest.raises(ShardifyError, match="scene_01/000003 is damaged"):
        convert(source, tmp_path / "out")
    assert set(scenes(convert(source, tmp_path / "out", skip_bad=True))) == {"scene_00", "scene_02"}


def test_swapped_places_are_refused(numbered, tmp_path):
    full = copy_of(numbered, tmp_path)
    small = convert(full, tmp_path / "small", max_side=16, shard_size="30KB")
    release = copy_of(DATA / "influx-real/release", tmp_path, "release")
    before = digests(tmp_path)

    for dest, options in [
        (release, {}),
        (full, {"max_side": 16}),
        (full, {}),
        (full, {"add": True}),
    ]:
        with pytest.raises(ShardifyError, match="The order is SOURCE, then DEST"):
            convert(small, dest, shard_size="30KB", **options)
    with pytest.raises(ShardifyError, match="both SOURCE and DEST"):
        convert(small, small)
    assert digests(tmp_path) == before


def test_parts_give_the_same_bytes_from_a_source_that_has_travelled(numbered, tmp_path):
    """Ray pickles the source for its workers."""
    source = pickle.loads(pickle.dumps(open_source(numbered)))
    for part in ("1/2", "2/2"):
        convert(source, tmp_path / "parts", part=part, shard_size="1KB")

    assert len(Dataset(tmp_path / "parts").manifest.groups) > 1
    whole = convert(numbered, tmp_path / "whole", shard_size="1KB")
    assert digests(tmp_path / "parts") == digests(whole)


def test_a_copy_follows_its_growing_source(tmp_path):
    full, small = tmp_path / "full", tmp_path / "small"
    for lengths in ([3], [3, 4]):
        convert(convert(Numbered(lengths), full, add=True), small, add=True, max_side=16)

    direct = convert(Numbered([3, 4]), tmp_path / "direct", max_side=16)
    assert members(small) == members(direct)
