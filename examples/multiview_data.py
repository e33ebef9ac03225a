"""Render the three small datasets of configs/mixes/multiview.yaml into shards/."""

from functools import partial

import numpy as np

import shardify
from shardify.demo.render import make_yard, orbit_pose, render

SIZE = (72, 112)
K = np.array([[90, 0, 56], [0, 90, 36], [0, 0, 1]])


class Yards(shardify.Source):
    """Cameras that circle a yard. `depth` names the field for depth, if there is any."""

    conventions = shardify.Conventions(sky_from_m=1e9)
    synthetic = True

    def __init__(self, cameras, depth, scenes, photographs=False):
        self.cameras, self.depth, self.count = cameras, depth, scenes
        self.ordered = self.metric = not photographs

    def scenes(self, request):
        for yard in range(self.count):
            for camera in range(self.cameras):
                frames = partial(self.frames, yard, camera)
                yield shardify.Scene(f"yard_{yard}_{camera}", frames, sequence=f"yard_{yard}")

    def frames(self, yard, camera, workspace):
        random = np.random.default_rng(yard)
        shapes, angles = make_yard(random), 0.4 * camera + 0.08 * np.arange(10)
        unit = 1 if self.metric else random.uniform(0.1, 10)
        for angle in angles if self.ordered else random.permutation(angles):
            pixels, depth, _ = render(shapes, K, pose := orbit_pose(angle), SIZE)
            pose[:3, 3] *= unit
            arrays = {self.depth: depth} if self.depth else {}
            yield shardify.Frame(pixels, shardify.Camera(K, np.zeros(4), pose), arrays)


def main(scenes=8):
    sources = {
        "rig": Yards(3, "depth_sharp", scenes),
        "video": Yards(1, "depth", scenes),
        "photos": Yards(1, None, scenes, photographs=True),
    }
    for name, source in sources.items():
        shardify.convert(source, f"shards/{name}", split="1")


if __name__ == "__main__":
    main()
