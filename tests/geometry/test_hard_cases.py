"""Mistakes that pass for others, and data that hides them."""

from dataclasses import replace

import numpy as np
import pytest

from shardify.geometry.depth_grid import DepthGrid
from shardify.kinds.depth import Depth
from tests.geometry.planting import noisy, ray_distance, ray_lengths, unit, with_depth, with_pose
from tests.geometry.test_checking import check_frames
from tests.geometry.yard import looking, orbit, shots


def with_focal(factor):
    def changed(frame):
        K = np.multiply(frame.camera.K, [[factor, 1, 1], [1, factor, 1], [1, 1, 1]])
        return replace(frame, camera=replace(frame.camera, K=K))

    return changed


def test_a_wrong_focal_length_is_no_depth_unit(tmp_path):
    (found,) = check_frames(list(map(with_focal(1.25), shots(orbit(5)))), tmp_path).scenes
    (fit,) = found.verdict.fits
    assert fit.factor == 1 and fit.zoom == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("change", "cause", "remedy"),
    [
        (with_pose(lambda pose: pose[:, [2, 0, 1, 3]]), "NED axes", "by y, z, x"),
        (with_depth(lambda z, K: z / ray_lengths(z, K)), "z for ray distance", "multiply"),
    ],
)
def test_rarer_mistakes_are_named(tmp_path, change, cause, remedy):
    (found,) = check_frames(list(map(change, shots(orbit(5)))), tmp_path).scenes
    assert (found.verdict.status, found.cause) == ("wrong", cause)
    assert remedy in found.verdict.fits[0].mistakes[0].remedy


def test_a_reading_that_leaves_a_large_error_convicts_nobody(tmp_path):
    """Ray distance does fit better here, but most of the error has another cause."""
    frames = shots(orbit(4, 1.5), focal=0.5)
    scaled = (unit(1.02**n)(ray_distance(one)) for n, one in enumerate(frames))
    (found,) = check_frames(list(scaled), tmp_path).scenes
    assert found.cause == "perhaps ray distance for z"


def test_driving_straight_says_that_it_hides_the_focal_length(tmp_path):
    poses = [looking([n / 4 - 6, 0, 1], 0, pitch=0) for n in range(6)]
    headline = check_frames(shots(poses), tmp_path).headline()
    assert headline.startswith("sound") and "a wrong focal length" in headline


def test_a_camera_that_pauses_in_the_middle_of_a_long_video(tmp_path):
    moving = shots(orbit(20), size=(24, 32))
    still = noisy(0.001)(with_pose(lambda pose: pose + np.eye(4, k=3) * 1e-5)(moving[10]))
    frames = [*np.repeat(moving[:10], 4), *[moving[10], still] * 60, *np.repeat(moving[11:], 5)]
    assert check_frames(frames, tmp_path).status == "sound"


@pytest.mark.parametrize("side", [16, 64])
def test_sparse_samples_give_the_depth_at_each_cell(side):
    rows, columns = np.indices((96, 128)) + 0.5
    scanned = (rows // 1 % 4 == 0) & (np.random.default_rng(0).random(rows.shape) < 0.4)
    depth = scanned / (0.02 + rows / 300 + columns / 2000)
    x, y, found = DepthGrid.of(depth, Depth(), depth.shape, side).sample(100)
    np.testing.assert_allclose(found, 1 / (0.02 + y / 300 + x / 2000), rtol=1e-4)
