"""`--max-side` as it was for format version 1, to check and to rebuild those datasets' shards."""

from typing import NamedTuple

import numpy as np

from shardify.common.arrays import Array, Size
from shardify.kinds import Depth, MapKind, Normal

PLANE_TOLERANCE, SAME_SURFACE_COSINE = 0.01, 0.966


class _Axis(NamedTuple):
    """For each output pixel: the nearest source pixel, three in line with it, and a weight."""

    nearest: Array
    behind: Array
    ahead: Array
    beyond: Array
    weight: Array


@np.errstate(all="ignore")
def shrunk(kind: MapKind, array: Array, size: Size) -> Array:
    y, x = _axis(array.shape[0], size[0]), _axis(array.shape[1], size[1])
    if isinstance(kind, Depth):
        depth = array.astype(np.float32)
        known = (depth > 0) & (depth <= kind.max_depth_m * kind.units_per_metre)
        return _depth(np.where(known, depth, 0), y, x).astype(array.dtype)
    if isinstance(kind, Normal):
        return _normals(np.nan_to_num(array), y, x).astype(array.dtype)
    return kind.shrunk(array, size) if array.ndim == 3 else array[np.ix_(y.nearest, x.nearest)]


def _axis(length: int, count: int) -> _Axis:
    position = (np.arange(count) + 0.5) * length / count
    nearest = position.astype(np.int64).clip(0, length - 1)
    offset = position - nearest - 0.5
    forward = ((offset >= 0) | (nearest == 0)) & (nearest < length - 1)
    behind, ahead, beyond = (
        (nearest + steps * (2 * forward - 1)).clip(0, length - 1) for steps in (-1, 1, 2)
    )
    return _Axis(nearest, behind, ahead, beyond, np.where(forward, offset, -offset).clip(-0.5, 0.5))


def _depth(depth: Array, y: _Axis, x: _Axis) -> Array:
    nearest = depth[np.ix_(y.nearest, x.nearest)]
    here = 1 / nearest
    tolerance, smooth, slopes = PLANE_TOLERANCE * here, nearest > 0, []
    across = [np.ix_(y.nearest, columns) for columns in (x.behind, x.ahead, x.beyond)]
    down = [np.ix_(rows, x.nearest) for rows in (y.behind, y.ahead, y.beyond)]
    for places in (across, down):
        behind, ahead, beyond = (1 / depth[place] for place in places)
        slopes.append(slope := ahead - here)
        bends = slope, slope - (here - behind), slope - (beyond - ahead)
        smooth &= np.any([abs(bend) <= tolerance for bend in bends], axis=0)
    twist = 1 / depth[np.ix_(y.ahead, x.ahead)] - here - slopes[0] - slopes[1]
    blend = here + x.weight * (slopes[0] + y.weight[:, None] * twist)
    blend = blend + y.weight[:, None] * slopes[1]
    smooth &= (abs(twist) <= tolerance) & (blend > 0)
    return np.asarray(np.where(smooth, 1 / blend, nearest))


def _normals(normals: Array, y: _Axis, x: _Axis) -> Array:
    across, down = x.weight[:, None], y.weight[:, None, None]
    nearest = normals[np.ix_(y.nearest, x.nearest)]
    blend = (1 - across) * (1 - down) * nearest
    smooth = np.ones((*nearest.shape[:2], 1), bool)
    for rows, columns, weight in (
        (y.nearest, x.ahead, across * (1 - down)),
        (y.ahead, x.nearest, (1 - across) * down),
        (y.ahead, x.ahead, across * down),
    ):
        other = normals[np.ix_(rows, columns)]
        smooth = smooth & (_dot(nearest, other) >= SAME_SURFACE_COSINE)
        blend = blend + weight * other
    return np.asarray(np.where(smooth, blend / np.sqrt(_dot(blend, blend)), nearest))


def _dot(a: Array, b: Array) -> Array:
    x, y, z = np.split(a * b, 3, axis=-1)
    return np.asarray(x + y + z)
