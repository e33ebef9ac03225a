"""A frame's camera as the index holds it: checked, and rid of round-off."""

from typing import Any

import numpy as np

from shardify.common.arrays import Array, Floats
from shardify.format.cameras import STORED_SHAPES, parameter_count
from shardify.lenses import LENSES, MAX_PARAMETERS
from shardify.sources import Camera

ROUND_OFF = 1e-6
"""Relative to the focal length for K's skew, and to 1 for its last row."""
ROTATION_TOLERANCE = 1e-3
LARGEST = float(np.finfo(np.float32).max)
"""Batches hold float32."""


def camera_values(camera: Camera) -> dict[str, Array]:
    """What is not None, as float64. A ValueError names what is impossible."""
    if not isinstance(camera, Camera):
        raise ValueError(f"its camera is a {type(camera).__name__}, not a shardify.Camera")
    if not isinstance(camera.lens, str):
        raise ValueError(f"its camera's lens is {camera.lens!r}, not the name of a lens model")
    values = {}
    for name, shape in STORED_SHAPES.items():
        if (given := getattr(camera, name)) is None:
            continue
        try:
            if name.startswith("distortion"):
                values[name] = _coefficients(given, camera.lens)
            else:
                check = {(3, 3): _intrinsics, (4, 4): _pose, (): _length}[shape]
                numbers = _numbers(given, shape)
                values[name] = numbers if np.isnan(numbers).all() else check(numbers)
                if name == "focal_length_mm" and numbers > LARGEST:  # a focus may be at infinity
                    raise ValueError("is not finite")
        except (ValueError, TypeError, RuntimeError) as error:  # the last two are from tensors
            raise ValueError(f"its camera's {name} {error}") from None
    return values


def padded(values: dict[str, Array], name: str) -> Floats:
    """In the shape that all frames share: NaN if unknown, and with zeros after the coefficients."""
    if name not in values:
        return np.full(STORED_SHAPES[name], np.nan)
    if not name.startswith("distortion"):
        return values[name]
    return np.concatenate([values[name], np.zeros(MAX_PARAMETERS - len(values[name]))])


def _numbers(given: Any, shape: tuple[int, ...]) -> Floats:
    array = np.asarray(given)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"is not made of real numbers: {given!r}")
    if array.shape != shape:
        raise ValueError(f"has the shape {array.shape}, not {shape}")
    numbers = array.astype(np.float64)
    if isinstance(given, np.ma.MaskedArray):
        numbers[np.ma.getmaskarray(given)] = np.nan
    return numbers


def _coefficients(given: Any, lens: str) -> Floats:
    count = parameter_count(lens)
    if np.shape(given) != (count,):
        names = ", ".join(LENSES.find(lens).parameter_names())
        raise ValueError(f"has the shape {np.shape(given)}, but the lens {lens} takes ({names})")
    numbers = _numbers(given, (count,))
    if (np.abs(numbers) > LARGEST).any():
        raise ValueError(f"is not finite: {numbers.tolist()}")
    return numbers


def _intrinsics(K: Floats) -> Floats:
    (fx, skew, _), (below, fy, _), (left, middle, one) = K.tolist()
    error = max(abs(skew), abs(below)) / max(fx, fy, 1), abs(left), abs(middle), abs(one - 1)
    if not ((np.abs(K) <= LARGEST).all() and min(fx, fy) > 0 and max(error) <= ROUND_OFF):
        raise ValueError(f"is not [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]: {K.tolist()}")
    if any(error):
        K[0, 1], K[1, 0], K[2] = 0, 0, (0, 0, 1)
    return K


def _pose(pose: Floats) -> Floats:
    rotation = pose[:3, :3]
    if (np.abs(pose) <= LARGEST).all():
        error = np.abs(rotation @ rotation.T - np.eye(3)).max()
        error += np.abs(pose[3] - [0, 0, 0, 1]).max()
        if error < ROTATION_TOLERANCE and np.linalg.det(rotation) > 0:
            return pose
    raise ValueError("is not a proper rotation and a translation")


def _length(length: Floats) -> Floats:
    if length <= 0:
        raise ValueError(f"is {length}, but must be above 0; use None if it is unknown")
    return length
