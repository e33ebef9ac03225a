"""Frames' cameras, from the index's arrays to the keys of a batch."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from shardify.common.arrays import Array, Floats, Ints
from shardify.format.index import Index
from shardify.format.manifest import SceneInfo
from shardify.lenses import LENSES, MAX_PARAMETERS, lens_models

STORED_SHAPES: dict[str, tuple[int, ...]] = {
    "K": (3, 3),
    "distortion": (MAX_PARAMETERS,),
    "world_from_camera": (4, 4),
    "focal_length_mm": (),
    "focus_distance_m": (),
    "lens_to_object_m": (),
    "K_extrapolated": (3, 3),
    "distortion_extrapolated": (MAX_PARAMETERS,),
}
"""An index leaves out the arrays that are all NaN, and the coefficients that no lens of it has."""
_AS_STORED = ("K", "world_from_camera", "focal_length_mm", "focus_distance_m", "lens_to_object_m")

Cameras = dict[str, Array]
"""By batch key, with one row for each frame."""


def read_cameras(rows_of: Sequence[tuple[Index, Ints]], *, extrapolated: bool = False) -> Cameras:
    """For the pictures as stored. With `extrapolated`, that set stands in for unknown ones."""
    count = sum(len(rows) for _, rows in rows_of)

    def gather(name: str) -> Floats:
        values, first = np.full((count, *STORED_SHAPES[name]), np.nan), 0
        for index, rows in rows_of:
            if (stored := index.cameras.get(name)) is not None:
                own = values[first : first + len(rows)]
                if name.startswith("distortion"):
                    own[:, stored.shape[1] :] = 0
                    own = own[:, : stored.shape[1]]
                own[...] = stored[rows]
            first += len(rows)
        return values

    cameras = {name: gather(name) for name in _AS_STORED}
    parameters = gather("distortion")
    if extrapolated:
        unknown = np.isnan(cameras["K"][:, 0, 0])
        cameras["K"][unknown] = gather("K_extrapolated")[unknown]
        parameters[unknown] = gather("distortion_extrapolated")[unknown]
    models = np.concatenate([_lens_models(index, rows) for index, rows in rows_of])
    return cameras | lens_keys(models, parameters)


def lens_keys(models: Ints, parameters: Floats) -> Cameras:
    """`distortion` is NaN for a lens that its four numbers cannot express."""
    distortion = parameters[:, :4]
    if models.any():
        distortion = np.where(models[:, None] == 0, distortion, np.nan)
    return {"lens_model": models, "lens_parameters": parameters, "distortion": distortion}


@cache
def parameter_count(lens: str) -> int:
    return len(LENSES.find(lens).parameter_names())


def image_from_original(scene: SceneInfo) -> Floats:
    return _scaling(scene.size, scene.original_size)


@cache
def _scaling(size: tuple[int, int], original: tuple[int, int]) -> Floats:
    return np.diag([size[1] / original[1], size[0] / original[0], 1])


def _lens_models(index: Index, rows: Ints) -> Ints:
    if index.lenses == ("opencv",):
        return np.zeros(len(rows), np.int64)
    places = np.array([lens_models().index(LENSES.find(name)) for name in index.lenses])
    return np.asarray(places[index.cameras["lens"][rows]])
