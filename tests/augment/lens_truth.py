"""Independent answers for every lens model, and a slanted wall seen through any of them."""

import cv2
import numpy as np

import loaders
import shardify
from shardify.lenses import LENSES
from tests.fields import lab
from tests.helpers import pixel_centres, project

STORED = {
    "opencv4": ("opencv", [-0.2, 0.05, 0.002, -0.003]),
    "opencv5": ("opencv", [-0.25, 0.1, 0.002, -0.003, -0.02]),
    "opencv8": ("opencv", [0.5, -0.1, 0.002, -0.003, 0.01, 0.8, 0.02, 0.005]),
    "fisheye": ("fisheye", [-0.03, 0.01, -0.002, 0.0001]),
    "eucm": ("eucm", [0.6, 1.1]),
    "division1": ("division", [-0.3]),
    "division4": ("division", [-0.3, -0.02, 0.004, -0.001]),
}
DRAWN = ["radial", "radtan", "fisheye", "eucm", "division"]


def project_through(points, K, model, parameters):
    """(P, 3) to (P, 2): by OpenCV where it has the model, and else by the model's definition."""
    points, K, parameters = (np.asarray(a, np.float64).copy() for a in (points, K, parameters))
    parameters = np.pad(parameters, (0, 8 - len(parameters)))
    if model == "opencv":
        return project(points, K, parameters)
    aside, z = np.hypot(points[:, 0], points[:, 1]), points[:, 2]
    angle = np.arctan2(aside, z)
    if model == "fisheye":
        if (z > 0).all():
            zero = np.zeros(3)
            return cv2.fisheye.projectPoints(points[None], zero, zero, K, parameters[:4])[0][0]
        radius = angle * np.polyval([*parameters[3::-1], 1], angle**2)
    elif model == "eucm":
        alpha, beta = parameters[:2]
        radius = aside / (alpha * np.sqrt(beta * aside**2 + z**2) + (1 - alpha) * z)
    else:
        radii = np.linspace(0, 4, 40_000)
        angles = np.arctan2(radii, np.polyval([*parameters[3::-1], 1], radii**2))
        radius = np.interp(angle, np.maximum.accumulate(angles), radii)
    return points[:, :2] * (radius / aside.clip(1e-30))[:, None] * K.diagonal()[:2] + K[:2, 2]


def camera_of(frame):
    """`project_through`'s arguments, from one frame of a batch."""
    return frame["K"], loaders.LENS_MODELS[frame["lens_model"]], frame["lens_parameters"]


def assert_rays_land_on_their_pixels(frame):
    rays = np.moveaxis(np.asarray(frame["rays"]), 0, -1)
    pixels = project_through(rays.reshape(-1, 3), *camera_of(frame))
    assert np.abs(pixels - pixel_centres(*rays.shape[:2]).reshape(-1, 2)).max() < 0.005
    assert np.abs(np.linalg.norm(rays, axis=-1) - 1).max() < 1e-6


def wall_frame(frame, model, parameters):
    """The lab's wall. `place` holds each pixel's own coordinates."""
    K, pose, pixels = lab.intrinsics(frame), lab.pose(frame), pixel_centres(*lab.SIZE)
    u, v = np.moveaxis((pixels - K[:2, 2]) / K.diagonal()[:2], -1, 0)
    (x, y, z), _ = LENSES.find(model)(*parameters).unproject(np, u, v)
    rays = np.dstack([x / z, y / z, np.ones_like(x)])
    own = project_through(rays.reshape(-1, 3), K, model, parameters)
    assert np.abs(own - pixels.reshape(-1, 2)).max() < 1e-4

    rays = rays @ pose[:3, :3].T
    depth = -(lab.WALL_DISTANCE + pose[:3, 3] @ lab.WALL_NORMAL) / (rays @ lab.WALL_NORMAL)
    after = lab.pose(frame + 1)
    seen = (rays * depth[..., None] + pose[:3, 3] - after[:3, 3]) @ after[:3, :3]
    ends = project_through(seen.reshape(-1, 3), lab.intrinsics(frame + 1), model, parameters)
    arrays = {
        "depth": depth,
        "normal": np.tile(pose[:3, :3].T @ lab.WALL_NORMAL, (*lab.SIZE, 1)),
        "flow": ends.reshape(pixels.shape) - pixels,
        "place": pixels,
    }
    rgb = np.dstack([2 * pixels, np.zeros(lab.SIZE)]).astype(np.uint8)
    camera = shardify.Camera(K, parameters, pose, lens=model)
    return shardify.Frame(rgb, camera, {n: a.astype(np.float32) for n, a in arrays.items()})
