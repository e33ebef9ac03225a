"""What a source may store beside a scene's frames: neighbours, and sightings of points."""

import numpy as np
import pytest

import shardify
from shardify.format import Dataset
from shardify.geometry.neighbours import MAX_NEIGHBOURS, neighbour_table
from shardify.geometry.sightings import MAX_SIGHTINGS, sightings_table
from shardify.sources.base import SceneDetails
from tests.conversion.made_up import SIZE, Listed, frame, outcome, scene


def test_a_table_lists_those_that_overlap_best_first():
    pairs = [(0, 1, 0.3), (2, 0, 0.9), (1, 0, 0.5), (1, 2, 0.1), (3, 3, 1), (0, 3, np.nan)]
    table = neighbour_table(4, *zip(*pairs, strict=True))
    assert table.tolist() == [[2, 1], [0, -1], [0, -1], [-1, -1]]
    assert neighbour_table(2, [], [], []).tolist() == [[-1], [-1]]


def test_a_full_row_keeps_the_best_and_a_spread_of_the_others():
    others = np.arange(1, 200)
    row = neighbour_table(200, 0 * others, others, 1 - others / 1000)[0].tolist()
    assert len(set(row)) == MAX_NEIGHBOURS and row == sorted(row)
    assert row[:16] == list(range(1, 17)) and row[-1] == 199


def test_sightings_are_a_bounded_sample_in_shares_of_each_frame():
    frames = np.repeat(np.arange(20), 500)
    sizes = [(10 + n, 40) for n in range(20)]
    table = sightings_table(frames, np.full((10000, 2), 5), np.ones((10000, 3)), sizes)
    assert len(table) == MAX_SIGHTINGS and set(table[:, 0]) == set(range(20))
    assert table[-1].tolist() == [19, 5 / 40, 5 / 29, 1, 1, 1]


def test_a_rerun_compares_the_option_and_the_tables(tmp_path):
    def source(x=1.0):
        seen = sightings_table([1], [[x, 2]], [[0, 0, 1]], [SIZE] * 2)
        return Listed(scene(items=[frame(0), frame(1), SceneDetails(sightings=seen)]))

    outcome(source(), tmp_path / "a")
    assert outcome(source(), tmp_path / "a").status == "unchanged"
    with pytest.raises(shardify.ShardifyError, match="its sightings"):
        outcome(source(2.0), tmp_path / "a")
    with pytest.raises(shardify.ShardifyError, match="--covisibility was False, now True"):
        outcome(source(), tmp_path / "a", covisibility=True)

    outcome(tmp_path / "a", tmp_path / "b", max_side=4)
    copy = Dataset(tmp_path / "b")
    assert copy.index(copy.scenes[0].group).sightings["s"].tolist() == [[1, 1 / 8, 2 / 6, 0, 0, 1]]
