"""What release 0.1.0 wrote: these files never change, and every later release must read them."""

import itertools
import json

import numpy as np
import pytest

import shardify
from loaders import ClipLoader
from shardify.format import Dataset
from tests.helpers import DATA, FULL_SCENE, Numbered, copy_of, digests

OLD = DATA / "format-v1"
JOBS = {
    "synth": (DATA / "influx-synth/release", {"scenes": FULL_SCENE, "shard_size": 600_000}),
    "syn4d": (DATA / "syn4d/release", {"scenes": "*/seq_000000_0", "arrays": "zstd"}),
    "shrunk": (DATA / "influx-synth/release", {"scenes": FULL_SCENE, "max_side": 21}),
    "numbered": (Numbered([17, 13, 11], (4, 6)), {"shard_size": "30KB"}),
}


@pytest.mark.parametrize("case", json.loads((OLD / "states.json").read_text()))
def test_saved_state_resumes_with_the_same_clips(case, monkeypatch):
    monkeypatch.chdir(OLD)
    state = case["state"]
    for _ in range(2):  # and so does the state that is saved from it
        loader = ClipLoader(case["data"], device="cpu", **case["options"])
        loader.load_state_dict(state)
        state = loader.state_dict()
        batches = list(itertools.islice(loader, 12))

        assert state.keys() == case["state"].keys()
        assert [batch["scene"] for batch in batches] == case["scene"]
        assert [batch["frame"].tolist() for batch in batches] == case["frame"]
        np.testing.assert_allclose([b["distortion"][:, 0, 0] for b in batches], case["k1"], 1e-6)


@pytest.mark.parametrize("name", JOBS)
def test_finished_destination_is_recognised_and_mended(tmp_path, name):
    source, options = JOBS[name]
    out = copy_of(OLD / name, tmp_path)
    assert shardify.convert(source, out, **options).status == "unchanged"
    next(out.rglob("*.idx")).unlink()
    next(out.rglob("*.tar")).unlink()

    assert shardify.convert(source, out, **options).status == "rebuilt"
    assert digests(out) == digests(OLD / name)


@pytest.mark.parametrize("name", ["synth", "syn4d", "numbered"])
def test_default_tars_keep_their_bytes(tmp_path, name):
    source, options = JOBS[name]
    shardify.convert(source, tmp_path, **options)
    new, old = (
        [digest for path, digest in digests(folder).items() if path.endswith(".tar")]
        for folder in (tmp_path, OLD / name)
    )
    assert new == old


def test_notes_and_table():
    dataset = Dataset(OLD / "syn4d")
    scene = dataset.scenes[0]
    notes = dataset.index(scene.group).notes[scene.info.name]

    assert (notes.body, notes.body_start_frame) == ("zz_9000_M_2796", 2)
    focal_lengths = shardify.open(OLD / "numbered").table()["K"][:, 0, 0]
    assert focal_lengths.tolist() == [6 + frame for count in (17, 13, 11) for frame in range(count)]
