"""A sample of a reconstruction's points and where frames saw them, to check cameras against."""

import numpy as np
from numpy.typing import ArrayLike

from shardify.common.arrays import Floats, Ints

MAX_SIGHTINGS, MAX_PER_FRAME = 256, 32
FRAME, PLACE, POINT, WIDTH = 0, slice(1, 3), slice(3, 6), 6
"""The columns of a table of sightings. A place is (x / W, y / H), which no resizing changes."""


def sightings_table(
    frames: ArrayLike, pixels: ArrayLike, points: ArrayLike, sizes: ArrayLike
) -> Floats:
    """`SceneDetails.sightings`: frame `frames[n]` saw the world's `points[n]` at `pixels[n]`.

    `pixels` are (x, y) with centres at half-integers; `sizes` is the (H, W) of each of the scene's
    frames. Only an even sample is kept, so a caller may thin out its own by `kept_sightings` first.
    """
    numbers, sizes = np.asarray(frames, np.int64), np.reshape(sizes, (-1, 2))
    kept = kept_sightings(len(numbers), len(sizes))
    places = np.reshape(pixels, (-1, 2))[kept] / sizes[numbers[kept], ::-1]
    table = np.column_stack([numbers[kept], places, np.reshape(points, (-1, 3))[kept]])
    return np.asarray(table[np.isfinite(table).all(axis=1)], np.float64)


def kept_sightings(count: int, frames: int) -> Ints:
    kept = min(count, MAX_SIGHTINGS, MAX_PER_FRAME * frames)
    return np.arange(kept) * count // max(kept, 1)
