import gzip
import hashlib
import io
import json
import struct
import tarfile
import zlib

import cv2
import msgpack
import numpy as np
import pytest
import webdataset as wds
import xxhash
from PIL import Image

from loaders import ClipLoader
from shardify import ShardifyError
from shardify.codecs.npy import encode_array
from shardify.codecs.npyz import Npyz
from shardify.codecs.png import decode_png, encode_png
from shardify.format import Dataset, tar
from shardify.kinds import Depth
from shardify.manage.verify import verify
from tests.helpers import DATA, FULL_SCENE, assert_same_batches, copy_of, numbered_dataset

ZSTD = Npyz(Depth())


def as_png(image, **options):
    out = io.BytesIO()
    image.save(out, "png", **options)
    return out.getvalue()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (37, 53), (64, 64)])
@pytest.mark.parametrize("levels", [1, 256])
def test_repacked_png_is_an_ordinary_png(shape, levels):
    pixels = np.random.default_rng(0).integers(0, levels, (*shape, 3), np.uint8)
    data = encode_png(pixels)

    assert np.array_equal(Image.open(io.BytesIO(data)), pixels)
    assert np.array_equal(cv2.imdecode(np.frombuffer(data, np.uint8), 1)[..., ::-1], pixels)
    assert np.array_equal(decode_png(data), pixels)


def test_flat_picture_stays_small():
    assert len(encode_png(np.full((720, 1280, 3), 90, np.uint8))) < 20_000


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_any_png_decodes_as_pillow_has_it(mode, capfd):
    ramp = np.add.outer(np.arange(200), np.arange(300))[..., None] * [1, 2, 3]
    noisy = (ramp + np.random.default_rng(0).integers(0, 9, ramp.shape)).astype(np.uint8)
    image = Image.fromarray(noisy).convert(mode)
    data = as_png(image)
    bad_exif = b"eXIf" + b"nonsense"
    data = (
        data[:33]
        + struct.pack(">I", 8)
        + bad_exif
        + struct.pack(">I", zlib.crc32(bad_exif))
        + data[33:]
    )

    assert np.array_equal(decode_png(data), image.convert("RGB"))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8", "<i4"])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (3, 0)])
def test_arrays_keep_every_bit(dtype, shape):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    array = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)
    little = array.byteswap() if dtype[0] == ">" else array

    assert np.load(io.BytesIO(encode_array(array))).tobytes() == little.tobytes()
    assert ZSTD.decode_frame(ZSTD.encode_frame(array), None).tobytes() == little.tobytes()


def test_zstd_depth_is_at_most_65_percent_of_gzip():
    maps = np.load(DATA / "influx-synth/expected.npz")[f"{FULL_SCENE}.depth_sharp"]
    packed = sum(len(ZSTD.encode_frame(depth)) for depth in maps)
    assert packed <= 0.65 * sum(len(gzip.compress(encode_array(depth))) for depth in maps)


def test_index_and_manifest_are_as_documented(synth):
    """A second reader, from docs/format.md and stock libraries."""

    def array(packed):
        return np.frombuffer(packed["data"], packed["dtype"]).reshape(packed["shape"])

    manifest = json.loads((synth / "manifest.json").read_text())
    claimed = manifest.pop("checksum")
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert hashlib.sha256(canonical.encode()).hexdigest() == claimed
    for group in manifest["groups"]:
        index = msgpack.unpackb((synth / group["index"]["path"]).read_bytes())
        keys = [f"{s['name']}/{n:06d}" for s in group["scenes"] for n in range(s["frames"])]
        for column in group["columns"]:
            spans = array(index["members"][column["name"]]["spans"]).tolist()
            for key, shard, (offset, size, checksum) in zip(
                keys, array(index["shard"]), spans, strict=True
            ):
                with tarfile.open(synth / group["shards"][shard]["path"]) as archive:
                    member = archive.getmember(f"{key}.{column['member']}")
                    assert (member.offset_data, member.size) == (offset, size)
                    assert xxhash.xxh3_64_intdigest(archive.extractfile(member).read()) == checksum


@pytest.mark.parametrize("shard_size", [1_000, 12_000, 40_000])
def test_shards_are_full_and_never_too_large(tmp_path, shard_size):
    manifest = Dataset(numbered_dataset(tmp_path, [30] * 12, shard_size=shard_size)).manifest
    sample = 512 * 9  # two headers, and two padded members
    for group in manifest.groups:
        assert len(group.shards) >= 10
        for shard in group.shards:
            assert (tmp_path / shard.path).stat().st_size == shard.size
            assert shard.size <= shard_size or shard.samples == 1
        assert all(shard.size > shard_size - sample for shard in group.shards[:-1])


def test_no_folder_fills_up():
    paths = [path for path, _ in zip(tar.shard_paths("train/00000"), range(25_000), strict=False)]
    folders = [path.rpartition("/")[0] for path in paths]
    assert len(set(paths)) == len(paths)
    assert max(folders.count(folder) for folder in set(folders)) < 10_000


def test_names_keep_their_spelling(tmp_path):
    prefix = "v1.2/Café du " + "très " * 25 + "long 24.5mm"
    numbered_dataset(tmp_path, [2], prefix=prefix)
    stock = wds.DataPipeline(
        wds.SimpleShardList([str(p) for p in tmp_path.rglob("*.tar")]), wds.tarfile_to_samples()
    )

    assert [sample["__key__"] for sample in stock] == [f"{prefix}_00/00000{n}" for n in (0, 1)]
    assert next(iter(ClipLoader(tmp_path)))["scene"] == [f"{prefix}_00"]
    assert not verify(tmp_path, progress=False)


def test_version_1_dataset_opens_whole(syn4d, synth):
    """These files never change: every later release must read them."""
    cases = {
        "synth": (
            synth,
            {"scenes": FULL_SCENE, "fields": "rgb depth depth_sharp normal normal_sharp"},
        ),
        "syn4d": (
            syn4d,
            {"scenes": "*/seq_000000_0", "fields": "rgb tracks instance", "clip_length": 4},
        ),
    }
    for name, (fresh, options) in cases.items():
        old = DATA / "format-v1" / name
        assert not verify(old, deep=True, progress=False)
        assert_same_batches(ClipLoader(old, None, **options), ClipLoader(fresh, None, **options))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 3', "version 3.*Upgrade"),
        ('"frames": 8', '"frames": 7', "fails its checksum"),
        ("{", "", "damaged"),
    ],
)
def test_newer_or_edited_manifest_is_refused(synth, tmp_path, old, new, message):
    path = copy_of(synth, tmp_path) / "manifest.json"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ShardifyError, match=message):
        Dataset(path.parent)
