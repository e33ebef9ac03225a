"""Frames' cameras, from the index's arrays to the keys of a batch."""

from collections.abc import Sequence

import numpy as np

from shardify.common.arrays import Array, Floats, Ints
from shardify.format.index import Index
from shardify.format.sizes import FrameSizes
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
CAMERA_KEYS = (*_AS_STORED, "lens_model", "lens_parameters", "distortion")
"""Those that `read_cameras` gives."""

Cameras = dict[str, Array]
"""By batch key, with one row for each frame."""


def read_cameras(rows_of: Sequence[tuple[Index, Ints]], *, extrapolated: bool = False) -> Cameras:
    """For the pictures as stored. With `extrapolated`, that set stands in for unknown ones."""

    def gather(name: str) -> Floats:
        parts = [_rows(index, name, rows) for index, rows in rows_of]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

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
    if np.count_nonzero(models) or np.count_nonzero(parameters[:, 4:]):
        other = (models != 0) | (np.abs(parameters[:, 4:]) > 0).any(axis=1)
        distortion = np.where(other[:, None], np.nan, distortion)
    return {"lens_model": models, "lens_parameters": parameters, "distortion": distortion}


def image_from_original(sizes: Sequence[FrameSizes]) -> Floats:
    """(N, 3, 3)."""
    scalings = np.zeros((len(sizes), 9))
    scalings[:, ::4] = [(w / width, h / height, 1) for (h, w), (height, width), _ in sizes]
    return scalings.reshape(-1, 3, 3)


def _rows(index: Index, name: str, rows: Ints) -> Floats:
    shape, stored = STORED_SHAPES[name], index.cameras.get(name)
    if stored is None:
        return np.full((len(rows), *shape), np.nan)
    if stored.shape[1:] == shape:
        return np.asarray(stored[rows], np.float64)
    padded = np.zeros((len(rows), *shape))
    padded[:, : stored.shape[1]] = stored[rows]
    return padded


def _lens_models(index: Index, rows: Ints) -> Ints:
    if index.lenses == ("opencv",):
        return np.zeros(len(rows), np.int64)
    places = np.array([lens_models().index(LENSES.find(name)) for name in index.lenses])
    return np.asarray(places[index.cameras["lens"][rows]])
