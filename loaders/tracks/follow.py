"""On the device: where surface points go. N is the number of clips' views, P of points."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

MAX_HEIGHT = 0.1
"""Metres from its triangle's plane, beyond which a binding is wrong."""
MIN_AREA_SQUARED = 1e-12
TIMES_AT_ONCE = 4


def follow_points(
    points: Tensor, layers: Tensor, at_source: Tensor, at_targets: Tensor, faces: Tensor
) -> tuple[tuple[Tensor, Tensor], Iterator[Tensor], Tensor]:
    """Each bound point's displacement, with its triangle, from the source time to T targets.

    `points` (N, 3, P) and the vertices, `at_source` (N, M, 3) and `at_targets` (N, T, M, 3), share
    an origin. `layers` is (N, L, P), with faces counted from 1, and `faces` (N, F, 3).
    Returns S places (view, point); their (3, S) displacements, time by time; and which are sound.
    """
    count, _, per_view = points.shape
    device = points.device
    if device.type == "cpu":
        places = layers.amax(dim=1).flatten().nonzero()[:, 0]
    else:  # counting the bound points would wait for the device; the others are never accepted
        places = torch.arange(count * per_view, device=device)
    view, point = places // per_view, places % per_view
    position = points[view, :, point]

    corners = (
        faces + torch.arange(count, device=device)[:, None, None] * at_source.shape[1]
    ).flatten(0, 1)
    source, targets = at_source.flatten(0, 1), at_targets.transpose(1, 2).flatten(0, 1)
    origin, edge1, edge2, cross = _triangles(source, corners)
    area = (cross * cross).sum(-1, keepdim=True)
    normal = _unit(cross)
    # Dotted with a point's offset from the first corner, these give b1, b2 and the height.
    duals = torch.stack(
        [edge2.cross(cross, -1) / area, cross.cross(edge1, -1) / area, normal], dim=1
    )
    table = torch.cat(
        [targets - source[:, None], _unit(_triangles(targets, corners)[3]) - normal[:, None]]
    ).flatten(1)
    sound = (area[:, 0] > MIN_AREA_SQUARED) & table[len(source) :].isfinite().all(dim=1)

    face = torch.zeros_like(places)
    weights, accepted = torch.zeros_like(position), torch.zeros_like(places, dtype=torch.bool)
    for layer in layers.unbind(1):
        number = layer[view, point]
        candidate = (number - 1).clamp(min=0) + view * faces.shape[1]
        offset = position - origin.index_select(0, candidate)
        found = (duals.index_select(0, candidate) * offset[:, None]).sum(-1)
        fits = (number > 0) & sound[candidate] & (found[:, 2].abs() <= MAX_HEIGHT)
        face, weights = candidate.where(fits, face), found.where(fits[:, None], weights)
        accepted |= fits

    rows = torch.cat([corners.index_select(0, face), face[:, None] + len(source)], dim=1)
    weights = torch.cat([1 - weights[:, :1] - weights[:, 1:2], weights], dim=1) * accepted[:, None]
    # A few times at once: enough to share the look-ups, and few enough to stay in cache.
    pieces = (
        functional.embedding_bag(rows, piece.contiguous(), mode="sum", per_sample_weights=weights)
        for piece in table.nan_to_num(0, 0, 0).split(3 * TIMES_AT_ONCE, dim=1)
    )
    moved = (step for piece in pieces for step in piece.T.contiguous().split(3))
    return (view, point), moved, accepted


def _triangles(vertices: Tensor, corners: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, b, c = (vertices.index_select(0, corner) for corner in corners.unbind(1))
    edge1, edge2 = b - a, c - a
    return a, edge1, edge2, edge1.cross(edge2, -1)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (vectors * vectors).sum(-1, keepdim=True).sqrt().clamp(min=1e-6)
