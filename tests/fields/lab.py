"""A lab's own data: a slanted wall through a moving, zooming camera, with a field of each kind."""

from functools import partial

import numpy as np

import shardify
from shardify.kinds import Depth, Normal
from tests.helpers import pixel_centres

SIZE = HEIGHT, WIDTH = 72, 120
FRAMES = 6
WALL_NORMAL, WALL_DISTANCE = np.array([0.36, -0.48, -0.8]), 3.0
"""The wall's points x have normal . x = -distance."""
KINDS = {
    "ids": "labels",
    "mask": "labels",
    "half_ids": "labels",
    "place": "smooth",
    "half_x": "smooth",
    "flow": "flow",
    "half_flow": "flow",
    "albedo": "colour",
    "sensor": Depth(units_per_metre=1000),
    "gl_normal": Normal("right-up-backward"),
    "exposure": "value",
    "stamp": "value",
    "balance": "value",
}
FIELDS = ["rgb", "depth", *KINDS]


def intrinsics(frame):
    focal = 110 + 9 * frame
    return np.array([[focal, 0, 58 + frame], [0, 1.02 * focal, 37 - frame / 2], [0, 0, 1]])


def pose(frame):
    cos, sin = np.cos(0.02 * frame), np.sin(0.02 * frame)
    return np.array(
        [[cos, 0, sin, 0.06 * frame], [0, 1, 0, -0.03 * frame], [-sin, 0, cos, 0], [0, 0, 0, 1]]
    )


def depth_and_flow(frame, pixels):
    rotation, position = pose(frame)[:3, :3], pose(frame)[:3, 3]
    rays = np.dstack([pixels, np.ones(pixels.shape[:2])]) @ np.linalg.inv(intrinsics(frame)).T
    depth = -(WALL_DISTANCE + position @ WALL_NORMAL) / (rays @ rotation.T @ WALL_NORMAL)
    world = (rays * depth[..., None]) @ rotation.T + position
    seen = (world - pose(frame + 1)[:3, 3]) @ pose(frame + 1)[:3, :3] @ intrinsics(frame + 1).T
    return depth, seen[..., :2] / seen[..., 2:] - pixels


def make_frame(frame):
    """The picture's red and green are twice its coordinates."""
    pixels, halves = pixel_centres(*SIZE), 2 * pixel_centres(HEIGHT // 2, WIDTH // 2)
    rgb = np.dstack([2 * pixels, np.full(SIZE, frame)]).astype(np.uint8)
    depth, flow = depth_and_flow(frame, pixels)
    normal = pose(frame)[:3, :3].T @ WALL_NORMAL
    arrays = {
        "depth": depth.astype(np.float32),
        "sensor": np.rint(1000 * depth).astype(np.uint16),
        "gl_normal": np.tile(normal * [1, -1, -1], (*SIZE, 1)).astype(np.float32),
        "ids": 2**40 + np.arange(HEIGHT * WIDTH, dtype=np.uint64).reshape(SIZE),
        "mask": pixels[..., 0] < 40,
        "half_ids": np.arange(HEIGHT * WIDTH // 4, dtype=np.uint16).reshape(halves.shape[:2]),
        "place": pixels.astype(np.float32),
        "half_x": halves[..., 0].astype(np.float16),
        "albedo": rgb[..., [1, 0, 2]],
        "exposure": 0.01 * frame if frame != 2 else None,
        "stamp": 1_700_000_000_000_000_001 + frame,
        "balance": np.full((2, 3), frame, np.float32),
    }
    if frame < FRAMES - 1:
        arrays["flow"] = flow.astype(np.float32)
        arrays["half_flow"] = (depth_and_flow(frame, halves)[1] / 2).astype(np.float32)
    camera = shardify.Camera(intrinsics(frame), np.zeros(4), pose(frame))
    return shardify.Frame(rgb, camera, arrays)


class Lab(shardify.Source):
    kinds = KINDS

    def scenes(self, request):
        frames = [partial(make_frame, frame) for frame in range(FRAMES)]
        yield shardify.Scene("wall", lambda _: frames, split="train")


class Listed(shardify.Source):
    """Scenes from lists of frames."""

    def __init__(self, kinds=None, **scenes):
        self.kinds, self._scenes = kinds or {}, scenes

    def scenes(self, request):
        for name, frames in self._scenes.items():
            yield shardify.Scene(name, lambda _, frames=frames: frames, split="train")


def plain_frame(size=(8, 12), camera=None, **arrays):
    K = [[size[1], 0, size[1] / 2], [0, size[1], size[0] / 2], [0, 0, 1]]
    camera = camera or shardify.Camera(K, np.zeros(4), np.eye(4))
    return shardify.Frame(np.zeros((*size, 3), np.uint8), camera, arrays)
