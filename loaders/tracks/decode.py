"""From a frame's depth and bindings to where its pixels' points are at other times."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from loaders.augment.rows import runs_on_cpu
from loaders.tracks.follow import TIMES_AT_ONCE, follow_points
from loaders.tracks.views import View
from shardify.kinds.mapping import Points

MESH_KEYS = ("mesh_vertices", "mesh_faces", "mesh_origin")


def decode_tracks(
    batch: Mapping[str, Tensor],
    view: View,
    layers: Tensor,
    plane: Points,
    *,
    out: Tensor,
    times: slice = slice(None),
    places: Tensor | None = None,
) -> Tensor:
    """Fill the contiguous `out` (N, times, 3, P) with world points, and return (N, P) validity.

    They are those of all the `view`'s pixels, or of the flat `places`, and 0 where not valid.
    `layers` are its bindings, and `plane` is where those pixels' rays meet z = 1.
    """
    depth, layers = pick(view.depth, places), pick(layers, places)
    offsets = view.offsets(*plane, depth)
    has_point = (depth > 0).logical_and_(offsets[:, 0].isfinite())

    vertices = batch["mesh_vertices"]
    near_mesh = offsets + (view.position - batch["mesh_origin"][..., None])
    bound = layers[:, 1:] * has_point[:, None]
    views = torch.arange(len(depth), dtype=layers.dtype, device=depth.device)
    # The CPU follows only the bound points. Elsewhere, counting them would wait for the device.
    chosen: Any = (slice(None), slice(None))
    if sparse := runs_on_cpu(depth.device):
        chosen = bound.amax(dim=1).nonzero(as_tuple=True)
    moved, accepted = follow_points(
        near_mesh.transpose(0, 1)[:, chosen[0], chosen[1]],
        bound.transpose(0, 1)[:, chosen[0], chosen[1]],
        vertices[:, view.time],
        vertices[:, times],
        batch["mesh_faces"],
        views[chosen[0]] if sparse else views[:, None],
    )
    valid = (layers[:, 0] > 0).logical_and_(has_point)
    valid[chosen] |= accepted
    world = offsets.add_(view.position).masked_fill_(~valid[:, None], 0)

    if sparse:
        _add_at(out, world, moved, *chosen)
    else:
        for room, steps in zip(out.split(TIMES_AT_ONCE, dim=1), moved, strict=True):
            torch.add(world[:, None], steps.movedim(1, -1), out=room)
    return valid


def _add_at(
    tracks: Tensor, world: Tensor, moved: Iterable[Tensor], views: Tensor, points: Tensor
) -> None:
    """Fill `tracks` with `world`, plus the displacements of the chosen points."""
    axes = torch.arange(3, device=world.device)[:, None]
    flat = (views * tracks.stride(0) + points + axes * world.shape[2]).view(-1)
    steps = (step for piece in moved for step in piece.flatten(1).T.contiguous().split(3))
    for time, step in enumerate(steps):
        tracks[:, time].copy_(world)
        tracks.view(-1)[time * tracks.stride(1) :].scatter_add_(0, flat, step.view(-1))


def pick(maps: Tensor, places: Tensor | None) -> Tensor:
    """(N, ..., H, W) to (N, ..., P)."""
    flat = maps.flatten(-2)
    if places is None:
        return flat
    for_each_map = places.view(len(flat), *[1] * (flat.ndim - 2), -1)
    return flat.gather(-1, for_each_map.expand(*flat.shape[:-1], -1))
