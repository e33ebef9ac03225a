"""Miniature TartanAir releases: cameras in a box, worked out in TartanAir's own conventions.

The world and the cameras have x forward, y right and z down. Files are written by OpenCV and NumPy.
"""

import io
import posixpath
import zipfile
import zlib
from collections import defaultdict

import cv2
import numpy as np

from tests.helpers import pixel_centres

FRAMES = 3
WALLS = np.array([5.0, 4.0, 3.0])
"""The box reaches so far from the origin, both ways along each axis."""
TURNS = {"front": (0, 0, 0), "back": (0, 0, np.pi), "fish": (0, 0, 0)}


def is_v1(camera):
    return camera in ("left", "right")


def size_of(camera):
    return (24, 32) if is_v1(camera) else (32, 32)


def rotation(vector):
    return cv2.Rodrigues(np.array(vector, float))[0]


def pose(trajectory, camera, frame):
    """Camera to world: a rotation and a position."""
    start = np.random.default_rng(zlib.crc32(trajectory.encode())).uniform(-0.5, 0.5, (2, 3))
    turn = rotation(start[0] + frame * np.array([0.03, -0.05, 0.08]))
    turn = turn @ rotation(TURNS["front" if is_v1(camera) else camera[5:]])
    baseline = 0.25 * turn[:, 1] * camera.startswith("r")
    return turn, start[1] + frame * np.array([0.2, 0.1, -0.05]) + baseline


def pose_line(turn, position):
    vector = cv2.Rodrigues(turn)[0][:, 0]
    angle = np.linalg.norm(vector)
    values = [*position, *vector / angle * np.sin(angle / 2), np.cos(angle / 2)]
    return " ".join(f"{value:.18e}" for value in values) + "\n"


def truth(trajectory, camera, frame):
    height, width = size_of(camera)
    focal, centre, pixels = width / 2, (width / 2, height / 2), pixel_centres(height, width)
    turn, position = pose(trajectory, camera, frame)
    rays = np.dstack([np.ones((height, width)), (pixels - centre) / focal]) @ turn.T
    reach = (np.sign(rays) * WALLS - position) / rays
    depth, wall = reach.min(-1), reach.argmin(-1)
    points = position + depth[..., None] * rays

    next_turn, next_position = pose(trajectory, camera, frame + 1)
    ahead = (points - next_position) @ next_turn
    ends = ahead[..., 1:] / ahead[..., :1] * focal + centre
    return {
        "points": points,
        "rgb": (128 + 25 * points).astype(np.uint8),
        "depth": depth.astype(np.float32),
        "segmentation": (100 * wall + 7).astype(np.uint8),
        "flow": (ends - pixels).astype(np.float32),
        "flow_mask": 100 * ((ends < 0) | (ends > (width, height))).any(-1).astype(np.uint8),
    }


def png(bgr):
    return cv2.imencode(".png", bgr)[1].tobytes()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def depth_png(depth):
    return png(depth.astype("<f4")[..., None].view(np.uint8))


def flow_png(flow, mask):
    return png(np.dstack([np.rint(flow * 64 + 32768).clip(0, 65535), mask]).astype(np.uint16))


def _camera_files(trajectory, camera):
    """(zip, path in the trajectory, bytes)"""
    image, depth, seg = (f"{modality}_{camera}" for modality in ("image", "depth", "seg"))
    poses = "".join(pose_line(*pose(trajectory, camera, n)) for n in range(FRAMES)).encode()
    yield image, f"pose_{camera}.txt", poses
    yield depth, f"pose_{camera}.txt", poses
    for n in range(FRAMES):
        true, stem = truth(trajectory, camera, n), f"{n:06d}_{camera}"
        yield image, f"{image}/{stem}.png", png(true["rgb"][..., ::-1])
        if is_v1(camera):
            yield depth, f"{depth}/{stem}_depth.npy", npy(true["depth"])
            yield seg, f"{seg}/{stem}_seg.npy", npy(true["segmentation"])
        else:
            yield depth, f"{depth}/{stem}_depth.png", depth_png(true["depth"])
            yield seg, f"{seg}/{stem}_seg.png", png(true["segmentation"])
        step = f"{n:06d}_{n + 1:06d}"
        if n + 1 < FRAMES and camera == "left":
            yield "flow_flow", f"flow/{step}_flow.npy", npy(true["flow"])
            yield "flow_mask", f"flow/{step}_mask.npy", npy(true["flow_mask"])
        if n + 1 < FRAMES and camera == "lcam_front":
            flow = f"flow_{camera}"
            yield flow, f"{flow}/{step}_flow.png", flow_png(true["flow"], true["flow_mask"])


def release(trajectories, cameras):
    """{zip: {member: bytes}}"""
    zips = defaultdict(dict)
    for trajectory in trajectories:
        for camera in cameras:
            for name, path, data in _camera_files(trajectory, camera):
                zips[f"{posixpath.dirname(trajectory)}/{name}.zip"][f"{trajectory}/{path}"] = data
    return dict(zips)


def extracted(zips):
    return {path: data for members in zips.values() for path, data in members.items()}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for path, data in members.items():
            archive.writestr(path, data)
    return file.getvalue()


def write(root, files):
    """A value is a file's bytes, or a zip's members."""
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(zipped(content) if isinstance(content, dict) else content)
    return root
