"""`--max-side`: a smaller frame, by the loader's rules."""

from collections.abc import Mapping

import numpy as np

from shardify.common.arrays import Array
from shardify.format import Conventions
from shardify.format.fields import DEPTH_FIELDS, NORMAL_FIELDS
from shardify.format.resample import Taps


def reduced_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    height, width = (max(1, round(side * max_side / max(size))) for side in size)
    return height, width


def resize_rgb(pixels: Array, size: tuple[int, int]) -> Array:
    from PIL import Image

    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC))


def resize_arrays(
    arrays: Mapping[str, Array], size: tuple[int, int], conventions: Conventions
) -> dict[str, Array]:
    """Each keeps its type, units and axes. Depth is 0 where there is none."""
    if not arrays:
        return {}
    height, width = next(iter(arrays.values())).shape[:2]
    x = (np.arange(size[1]) + 0.5) * width / size[1]
    y = (np.arange(size[0])[:, None] + 0.5) * height / size[0]
    taps = Taps(np, x, y, 0, (height, width))
    farthest = conventions.max_depth_m * conventions.depth_units_per_metre
    resized = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        for name, array in arrays.items():
            if name in DEPTH_FIELDS:
                depth = array.astype(np.float32)
                values = taps.depth(np.where((depth > 0) & (depth <= farthest), depth, 0))
            elif name in NORMAL_FIELDS:
                values = np.stack(taps.normals(np.nan_to_num(array)), axis=-1)
            else:
                values = taps.nearest(array)
            resized[name] = values.astype(array.dtype)
    return resized
