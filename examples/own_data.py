"""Convert FOLDER/<scene>/*.png, with K and pose in each <scene>/cameras.json: FOLDER DEST."""

import json
import sys
from functools import partial
from pathlib import Path

import shardify


class Folders(shardify.Source):
    def __init__(self, root):
        self.root = Path(root)

    def scenes(self, request):
        for path in self.root.glob("*/cameras.json"):
            cameras = json.loads(path.read_bytes())  # {"0001.png": {"K": ..., "pose": ...}, ...}
            frames = partial(read_frames, path.parent, cameras)
            yield shardify.Scene(path.parent.name, frames, expected_frames=len(cameras))


def read_frames(folder, cameras, workspace):
    for name, entry in cameras.items():
        camera = shardify.Camera(entry["K"], (0, 0, 0, 0), world_from_camera=entry["pose"])
        yield shardify.Frame((folder / name).read_bytes(), camera, origin=str(folder / name))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    shardify.convert(Folders(sys.argv[1]), sys.argv[2])
