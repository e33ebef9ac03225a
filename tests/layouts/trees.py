"""A known world, and writers that put it into files as other projects do."""

import json

import cv2
import numpy as np
import OpenEXR

import shardify
from tests.helpers import ROOT, convert

H, W, FRAMES = 12, 16, 3
K = np.array([[20.0, 0, 8.3], [0, 22, 5.6], [0, 0, 1]])
"""With pixel centres at half-integers."""
K_INTEGER = K - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
TOP_ROW = np.arange(H)[:, None].repeat(W, 1) == 0
LEFT_COLUMN = np.arange(W)[None].repeat(H, 0) == 0


def rotation_vector(frame):
    return np.array([0.1, -0.2, 0.15]) * (1 + frame % 4)


def pose(frame):
    """World from camera, in OpenCV's axes."""
    matrix = np.eye(4)
    matrix[:3] = np.c_[cv2.Rodrigues(rotation_vector(frame))[0], [0.3 * frame, 0.2, -0.1]]
    return matrix


def tum_row(frame):
    angle = np.linalg.norm(vector := rotation_vector(frame))
    return [*pose(frame)[:3, 3], *(np.sin(angle / 2) * vector / angle), np.cos(angle / 2)]


def depth(frame):
    """Whole centimetres, and another at each pixel."""
    return (200 + 10 * frame + np.arange(H * W).reshape(H, W)) / 100


def picture(frame):
    return np.full((H, W, 3), 40 + 20 * frame, np.uint8)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content, default=lambda array: array.tolist()))
    elif path.suffix == ".exr":
        OpenEXR.File({}, {"Y": content.astype(np.float32)}).write(str(path))
    elif path.suffix == ".txt":
        np.savetxt(path, np.atleast_2d(content))
    else:
        content = content * np.uint8(255) if content.dtype == bool else content
        options = [cv2.IMWRITE_JPEG_QUALITY, 100] if path.suffix == ".jpg" else []
        assert cv2.imwrite(str(path), content, options)
    return path


LAYOUT = {
    "scenes": "*",
    "rgb": "rgb/{frame}.png",
    "intrinsics": {
        "file": "cam/{frame}.npz",
        "key": "K",
        "numbers": "3x3",
        "pixel_centres": "half-integer",
        "lens": "pinhole",
    },
    "pose": {
        "file": "cam/{frame}.npz",
        "key": "pose",
        "numbers": "4x4",
        "direction": "camera-to-world",
        "axes": "opencv",
        "unit": "m",
    },
    "depth": {"file": "depth/{frame}.npy", "unit": "m", "measures": "z", "sky_from": "never"},
    "metric": True,
    "synthetic": False,
    "ordered": True,
}


def write_scene(folder, names=range(FRAMES)):
    """As `LAYOUT` describes it."""
    for frame, name in enumerate(names):
        write(folder / f"rgb/{name}.png", picture(frame))
        write(folder / f"depth/{name}.npy", depth(frame).astype(np.float32))
        write(folder / f"cam/{name}.npz", {"K": K, "pose": pose(frame)})
    return folder


def write_recordings(folder):
    """The tree that docs/layouts.md opens with, and its layout."""
    scene = folder / "recordings/kitchen"
    for frame in range(FRAMES):
        write(scene / f"color/{frame}.jpg", picture(frame))
        write(scene / f"depth/{frame}.png", (depth(frame) * 1000).round().astype(np.uint16))
    write(scene / "K.txt", K_INTEGER)
    write(scene / "poses.txt", [tum_row(frame) for frame in range(FRAMES)])
    page = (ROOT / "docs/layouts.md").read_text()
    return write(folder / "recordings.yaml", page.split("```yaml\n")[1].split("```")[0])


def write_layout(folder, **changes):
    """JSON is YAML, too."""
    layout = {
        key: LAYOUT[key] | value if isinstance(value, dict) and key in LAYOUT else value
        for key, value in (LAYOUT | changes).items()
    }
    return write(folder / "layout.yaml", json.dumps(layout))


def converted(folder, dest="shards", options=None, **changes):
    """`folder/tree`, by `LAYOUT` with changes."""
    layout = write_layout(folder, **changes)
    return opened(convert(folder / "tree", folder / dest, layout=layout, **options or {}))


def opened(shards):
    stored = shardify.open(shards).fields
    return shardify.open(shards, [*stored, *["sky"] * ("depth" in stored)])


def assert_true(found, frame, K=K, world_from_camera=None, z=None):
    close = np.testing.assert_allclose
    close(found["rgb"], picture(frame), atol=1)
    close(found["K"], K, atol=1e-5)
    true_pose = pose(frame) if world_from_camera is None else world_from_camera
    close(found["world_from_camera"], true_pose, atol=1e-5)
    if "depth" in found or z is not None:
        close(found["depth"], depth(frame) if z is None else z, rtol=1e-4)
