"""Ray-cast scenes with a sky, whose every point is known to lie on the floor or on a shape."""

from functools import partial

import numpy as np

import shardify
from shardify.demo.render import SKY_DEPTH, make_yard, orbit_pose, render
from shardify.sources.base import SceneDetails

SIZE = (36, 64)
K = np.array([[50, 0, 30.5], [0, 52, 17], [0, 0, 1]])
SHAPES = make_yard(np.random.default_rng(0))
HOLE = np.s_[26:30, 8:16]


def pose_of(frame, offset=0.0):
    pose = orbit_pose(0.4 + 0.9 * frame)
    pose[:2, 3] += offset
    return pose


def truth(frame):
    """Pixels, depth with 0 for none, and the sky."""
    pixels, depth, _ = render(SHAPES, K, pose_of(frame), SIZE)
    sky = depth == SKY_DEPTH
    depth[sky] = depth[HOLE] = 0
    return pixels, depth, sky


def as_floats(depth, sky):
    return {"depth": np.where(sky, np.inf, np.where(depth > 0, depth, np.nan)).astype("f4")}


def off_the_surfaces(points):
    """The distance of (..., 3) points from the nearest of the floor and the shapes."""
    gaps = [np.abs(points[..., 2])]
    for shape in SHAPES:
        order = 2 if shape.is_ball else np.inf
        gaps.append(np.abs(np.linalg.norm(points - shape.centre, order, axis=-1) - shape.radius))
    return np.min(gaps, axis=0)


class Yard(shardify.Source):
    """`arrays` makes a frame's fields from its depth and sky; `traits` are a Source's."""

    notes = None
    distortion = (0, 0, 0, 0)

    def __init__(self, arrays=as_floats, frames=3, posed=range(99), offset=0.0, **traits):
        self.arrays, self.count, self.posed, self.offset = arrays, frames, posed, offset
        vars(self).update(traits)

    def scenes(self, request):
        details = SceneDetails(notes=self.notes)
        frames = [partial(self.frame, number) for number in range(self.count)]
        yield shardify.Scene("yard", lambda _: [details, *frames], split="train")

    def frame(self, number):
        pixels, depth, sky = truth(number)
        pose = pose_of(number, self.offset) if number in self.posed else None
        return shardify.Frame(
            pixels, shardify.Camera(K, self.distortion, pose), self.arrays(depth, sky)
        )


def one_batch(data, split="train", **options):
    """In order, with a clip of three frames from each dataset."""
    from loaders import ClipLoader

    count = len(data) if isinstance(data, dict) else 1
    defaults = {"batch_size": count, "clip_length": 3, "shuffle": False, "device": "cpu"}
    return next(iter(ClipLoader(data, split, **defaults | options)))
