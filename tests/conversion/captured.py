"""A small capture with known answers, written in each format by code of its own."""

import io
import json
import struct

import cv2
import numpy as np
import OpenEXR
from PIL import Image

from tests.conversion.tartan import npy

HEIGHT, WIDTH = SIZE = 24, 32
K = np.array([[30.0, 0, 15.5], [0, 31, 12.25], [0, 0, 1]])
PINHOLE = "PINHOLE", 1, (30.0, 31.0, 15.5, 12.25)
POINTS = np.random.default_rng(0).uniform((-1, -1, 4), (1, 1, 6), (40, 3))
JSON_CAMERA = {"fl_x": 30, "fl_y": 31, "cx": 15.5, "cy": 12.25, "w": 32.0, "h": 24.0}


def turn_of(frame):
    return np.array([0.02 * frame, 0.05, -0.3])


def camera_from_world(frame):
    pose = np.eye(4)
    pose[:3] = np.column_stack([cv2.Rodrigues(turn_of(frame))[0], [0.01 * frame, -0.2, 0.3]])
    return pose


def world_from_camera(frame):
    return np.linalg.inv(camera_from_world(frame))


def keypoints_of(frame):
    return cv2.projectPoints(POINTS, turn_of(frame), camera_from_world(frame)[:3, 3], K, None)[0][
        :, 0
    ]


def encoded(pixels, kind="png", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(frame, size=SIZE):
    return np.random.default_rng(frame).integers(0, 256, (*size, 3), np.uint8)


def jpeg(frame, size=SIZE, **options):
    return encoded(pixels_of(frame, size), "jpeg", **options)


def left_half(size=SIZE):
    return np.broadcast_to(np.arange(size[1]) < size[1] // 2, size).copy()


def exr(tmp_path, **channels):
    OpenEXR.File({}, channels).write(str(path := tmp_path / "made.exr"))
    return path.read_bytes()


def colmap_model(names, suffix, camera=PINHOLE, size=SIZE, sees=lambda frame: range(40)):
    """`names` are by frame. Point n has the id 7 n + 3, and a keypoint of no point comes first."""
    model, model_id, parameters = camera
    images = []
    for frame, name in names.items():
        angle = np.linalg.norm(turn := turn_of(frame))
        quaternion = np.cos(angle / 2), *(np.sin(angle / 2) * turn / angle)
        pose = np.array([*quaternion, *camera_from_world(frame)[:3, 3]]).tolist()
        pixels = keypoints_of(frame).tolist()
        seen = [(*pixels[n], 7 * n + 3) for n in sees(frame)]
        images.append((100 - frame, pose, name, [(1.0, 2.0, -1), *seen] if seen else []))
    points = [(7 * n + 3, *point, 1, 2, 3, 0.5) for n, point in enumerate(POINTS.tolist())]
    if suffix == "txt":
        rows = {
            "cameras": [(5, model, *size[::-1], *parameters)],
            "images": [
                row
                for id_, pose, name, seen in images
                for row in ((id_, *pose, 5, name), [x for triple in seen for x in triple])
            ],
            "points3D": [(*point, 100, 1) for point in points],
        }
        return {
            f"{name}.txt": "".join(
                ["# a comment\n", *(" ".join(map(str, row)) + "\n" for row in lines)]
            ).encode()
            for name, lines in rows.items()
        }
    records = {
        "cameras": [struct.pack(f"<IiQQ{len(parameters)}d", 5, model_id, *size[::-1], *parameters)],
        "images": [
            struct.pack(f"<I7dI{len(name) + 1}sQ", id_, *pose, 5, name.encode(), len(seen))
            + b"".join(struct.pack("<ddq", *triple) for triple in seen)
            for id_, pose, name, seen in images
        ],
        "points3D": [struct.pack("<Q3d3BdQII", *point, 1, 100, 1) for point in points],
    }
    return {f"{n}.bin": struct.pack("<Q", len(r)) + b"".join(r) for n, r in records.items()}


def within(folder, files):
    return {f"{folder}/{path}": data for path, data in files.items()}


def colmap(frames=(10, 2, 1), suffix="bin", **options):
    names = {frame: f"frame {frame}.jpg" for frame in frames}
    pictures = {f"images/{name}": jpeg(frame) for frame, name in names.items()}
    return pictures | within("sparse/0", colmap_model(names, suffix, **options))


def nerf_frame(frame, path=None, **more):
    matrix = world_from_camera(frame) @ np.diag([1, -1, -1, 1])
    return {
        "file_path": path or f"./images/{frame}.jpg",
        "transform_matrix": matrix.tolist(),
        **more,
    }


def as_json(**values):
    return json.dumps(values).encode()


def nerfstudio(frames=(10, 2, 1), each=lambda frame: {}, **top):
    rows = [nerf_frame(frame, **each(frame)) for frame in frames]
    pictures = {f"images/{frame}.jpg": jpeg(frame) for frame in frames}
    return pictures | {"transforms.json": as_json(**JSON_CAMERA | top, frames=rows)}


def wai(frames=(10, 2, 1), each=lambda frame: {}, **top):
    rows = [
        {
            "frame_name": str(frame),
            "file_path": f"images/{frame}.jpg",
            "transform_matrix": world_from_camera(frame).ravel().tolist(),
            **each(frame),
        }
        for frame in frames
    ]
    usual = {"camera_model": "PINHOLE", "camera_convention": "opencv", **JSON_CAMERA}
    pictures = {f"images/{frame}.jpg": jpeg(frame) for frame in frames}
    return pictures | {"scene_meta.json": as_json(**usual | top, frames=rows)}


def covisibility(matrix):
    return {f"covisibility/v0/pairs--{len(matrix)}x{len(matrix)}.npy": npy(np.float32(matrix))}
