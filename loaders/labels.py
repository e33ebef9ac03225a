"""A step's cameras, names and captions, from the indexes alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaders.batch import CAMERA_KEYS
from shardify.common.arrays import Floats
from shardify.format import Dataset, StoredScene

Window = tuple[Dataset, StoredScene, Sequence[int]]
"""One view of a clip."""


def gather_cameras(windows: Sequence[Window], *, extrapolated: bool = False) -> dict[str, Floats]:
    """(C, T, ...) for the images as stored."""
    places = [
        (dataset.index(s.group), np.add(frames, s.first_row)) for dataset, s, frames in windows
    ]

    def gather(name: str) -> Floats:
        return np.array([index.camera(name, rows) for index, rows in places])

    cameras = {name: gather(name) for name in CAMERA_KEYS}
    if extrapolated:
        unknown = np.isnan(cameras["K"][..., 0, 0])
        for name in ("K", "distortion"):
            cameras[name][unknown] = gather(f"{name}_extrapolated")[unknown]
    scales = np.array(
        [[*np.divide(s.info.size, s.info.original_size)[::-1], 1] for _, s, _ in windows]
    )
    cameras["image_from_original"] = np.broadcast_to(
        scales[:, None, :, None] * np.eye(3), cameras["K"].shape
    )
    return cameras


def best_caption(window: Window) -> str:
    """The one that covers most of the frames; of equals, the one centred nearest to them."""
    dataset, scene, frames = window

    def fit(caption: tuple[int, int, str]) -> tuple[int, int]:
        first, last, _ = caption
        return sum(first <= f <= last for f in frames), -abs(first + last - frames[0] - frames[-1])

    return max(dataset.index(scene.group).notes[scene.info.name].captions, key=fit)[2]


def by_clip(values: list[str], views: int | None) -> list[Any]:
    return (
        values if views is None else [values[n : n + views] for n in range(0, len(values), views)]
    )
