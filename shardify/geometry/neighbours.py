"""From scores of pairs of frames to a scene's table of neighbours."""

import numpy as np
from numpy.typing import ArrayLike

from shardify.common.arrays import Array, Ints

MAX_NEIGHBOURS = 32
MIN_OVERLAP = 0.25
"""MapAnything's threshold, for the share of their pixels that two frames have in common."""


def neighbour_table(
    frames: int, first: ArrayLike, second: ArrayLike, scores: ArrayLike, above: float = MIN_OVERLAP
) -> Array:
    """`SceneDetails.neighbours`, from the pairs (first, second) that score `above` a threshold.

    A pair counts for both its frames, and by its best score if it is given twice.
    """
    first, second = np.asarray(first, np.int64), np.asarray(second, np.int64)
    scores = np.asarray(scores, np.float64)
    overlap = (scores > above) & (first != second)
    first, second, scores = first[overlap], second[overlap], np.tile(scores[overlap], 2)
    own, other = np.concatenate([first, second]), np.concatenate([second, first])
    order = np.lexsort((other, -scores, own))
    order = order[np.sort(np.unique((own * frames + other)[order], return_index=True)[1])]
    starts = own[order].searchsorted(np.arange(frames + 1))
    width = min(MAX_NEIGHBOURS, max(1, np.diff(starts).max(initial=0)))
    table = np.full((frames, width), -1, np.int32)
    for frame, row in enumerate(table):
        ranked = other[order[starts[frame] : starts[frame + 1]]]
        row[: len(ranked)] = ranked[best_and_spread(len(ranked), MAX_NEIGHBOURS)]
    return table


def best_and_spread(count: int, most: int) -> Ints:
    """At most `most` of `count` ranks: half are the best, and half are spread over the others.

    In a video the very best are all near-copies, which would crowd out every other viewpoint.
    """
    if count <= most:
        return np.arange(count)
    spread = np.linspace(most // 2, count - 1, most - most // 2).round().astype(np.int64)
    return np.concatenate([np.arange(most // 2), spread])
