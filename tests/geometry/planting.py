"""A dataset as a source again, with a mistake, noise or motion planted in its labels."""

from dataclasses import replace

import numpy as np

import shardify
from shardify.format import Dataset
from shardify.sources.base import SceneDetails
from shardify.sources.dataset import DatasetSource


class Planted(DatasetSource):
    """Each of `changes` takes and returns a frame. `only` is a part of the scenes' names."""

    def __init__(self, dataset, *changes, only=""):
        super().__init__(Dataset(dataset), {})
        self.changes, self.only = changes, only

    def scenes(self, request):
        for scene in super().scenes(request):
            yield replace(scene, frames=self.changed(scene)) if self.only in scene.name else scene

    def changed(self, scene):
        def frames(workspace):
            for item in scene.frames(workspace):
                if not isinstance(item, SceneDetails):
                    item = item()
                    for change in self.changes:
                        item = change(item)
                yield item

        return frames


def with_pose(change):
    def changed(frame):
        pose = change(np.array(frame.camera.world_from_camera))
        return replace(frame, camera=replace(frame.camera, world_from_camera=pose))

    return changed


def with_depth(change):
    def changed(frame):
        maps = {
            name: change(np.array(array, np.float32), frame.camera.K).astype(np.float32)
            for name, array in frame.arrays.items()
            if name.startswith("depth")
        }
        return replace(frame, arrays={**frame.arrays, **maps})

    return changed


def ray_lengths(depth, K):
    rows, columns = np.indices(depth.shape) + 0.5
    return np.sqrt(1 + ((columns - K[0, 2]) / K[0, 0]) ** 2 + ((rows - K[1, 2]) / K[1, 1]) ** 2)


inverted = with_pose(np.linalg.inv)
opengl = with_pose(lambda pose: pose * [1, -1, -1, 1])
ray_distance = with_depth(lambda depth, K: depth * ray_lengths(depth, K))


def unit(factor):
    return with_depth(lambda depth, _: depth * factor)


def shifted(pixels):
    def changed(frame):
        K = np.add(frame.camera.K, [[0, 0, pixels], [0, 0, pixels], [0, 0, 0]])
        return replace(frame, camera=replace(frame.camera, K=K))

    return changed


def noisy(share, seed=0):
    """With holes, as a sensor has."""
    random = np.random.default_rng(seed)

    def change(depth, _):
        known = random.random(depth.shape) > 0.05
        return depth * (1 + share * random.normal(size=depth.shape)) * known

    return with_depth(change)


def crowded(share, seed=0):
    """Something near covers that share of each frame, and never stays put."""
    random = np.random.default_rng(seed)

    def change(depth, _):
        width = round(share * depth.shape[1])
        left = random.integers(depth.shape[1] - width)
        depth[:, left : left + width] = depth[depth > 0].min() * random.uniform(0.5, 1)
        return depth

    return with_depth(change)


def plant(dataset, dest, *changes, only="", **options):
    shardify.convert(Planted(dataset, *changes, only=only), dest, progress=False, **options)
    return dest
