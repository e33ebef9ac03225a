"""Where any pixel of any frame is at any time, seen from any camera of its sequence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loaders.augment.render import full_precision
from loaders.augment.rows import Allocate, move, runs_on_cpu
from loaders.tracks.follow import TIMES_AT_ONCE, follow_points
from loaders.tracks.views import CAMERA_KEYS, View
from shardify.common.errors import SettingError
from shardify.kinds.mapping import Points

_VIEW_KEYS = ("depth", *CAMERA_KEYS)
MESH_KEYS = ("bindings", "mesh_vertices", "mesh_faces", "mesh_origin")


@dataclass(frozen=True)
class Tracks:
    """`...` is (H, W), or (P,) for chosen pixels. Only `valid` points mean anything."""

    world: Tensor  # B 3 ...
    camera: Tensor  # B 3 ..., in the reference camera's axes
    pixels: Tensor  # B 2 ..., (x, y) in its distorted image; NaN if behind it
    valid: Tensor  # B ...
    visible: Tensor  # B ..., in the reference view at the target time


def query_tracks(
    batch: Mapping[str, Any],
    *,
    target_time: int,
    source_time: int | None = None,
    source_view: int = 0,
    reference_view: int | None = None,
    reference_time: int | None = None,
    pixels: Tensor | None = None,
) -> Tracks:
    """Follow the pixels of (`source_view`, `source_time`) to `target_time`.

    Times count the clip's frames. `source_time=None` is the loader's query frame, and needs the
    field "tracks"; any other needs "bindings". The reference camera is by default the source
    view's at the target time. `pixels` holds integer (column, row) pairs: (P, 2) or (B, P, 2).
    """
    needed = "tracks" if source_time is None else "bindings"
    if needed not in batch:
        raise SettingError(f"With source_time={source_time}, the loader's fields need {needed!r}.")
    has_views = batch["K"].ndim == 5
    reference_view = source_view if reference_view is None else reference_view
    views, length = batch["K"].shape[1] if has_views else 1, batch["K"].shape[-3]
    for name, value, limit in [
        *(("view", view, views) for view in (source_view, reference_view)),
        *(("time", time or 0, length) for time in (source_time, target_time, reference_time)),
    ]:
        if not -limit <= value < limit:
            raise SettingError(f"There is no {name} {value}: choose from 0 to {limit - 1}.")

    def of_view(view: int, *keys: str) -> dict[str, Tensor]:
        return {key: batch[key][:, view] if has_views else batch[key] for key in keys}

    count, (height, width) = len(batch["K"]), batch["depth"].shape[-2:]
    shape: Sequence[int] = (height, width)
    places = None
    if pixels is not None:
        pixels = pixels if isinstance(pixels, Tensor) else torch.as_tensor(pixels, device="cpu")
        if pixels.is_floating_point() or pixels.shape[-1] != 2:
            raise SettingError(
                "`pixels` must hold integer (column, row) pairs: (P, 2) or (B, P, 2)."
            )
        column, row = move(pixels, batch["K"].device).long().expand(count, -1, 2).unbind(-1)
        places, shape = row.clamp(0, height - 1) * width + column.clamp(0, width - 1), row.shape[1:]

    with torch.no_grad(), full_precision(batch["K"].device):
        if source_time is None:
            own = of_view(source_view, "tracks", "tracks_valid")
            world, valid = (
                _pick(own["tracks"][:, target_time], places),
                _pick(own["tracks_valid"], places),
            )
        else:
            own = of_view(source_view, *_VIEW_KEYS, *MESH_KEYS)
            tracks, valid = decode_tracks(
                own, own["bindings"][:, source_time], source_time, target_time, places
            )
            world = tracks[:, 0]
        if pixels is not None:
            valid = valid & (places == row * width + column) & (column >= 0) & (column < width)
        reference = of_view(reference_view, *_VIEW_KEYS)
        camera = View(reference, target_time if reference_time is None else reference_time)
        points = camera.to_camera(world)
        at_target = reference_time in (None, target_time)
        seen = camera.sees(points) if at_target else visible_in(View(reference, target_time), world)
        found = {
            "world": world,
            "camera": points,
            "pixels": torch.stack(camera.project(points), dim=1),
            "valid": valid,
            "visible": seen & valid,
        }
    return Tracks(**{name: values.unflatten(-1, shape) for name, values in found.items()})


def decode_tracks(
    batch: Mapping[str, Tensor],
    layers: Tensor,
    source_time: int,
    target_time: int | None = None,
    places: Tensor | None = None,
    *,
    plane: Points | None = None,
    empty: Allocate | None = None,
) -> tuple[Tensor, Tensor]:
    """(N, T, 3, P) world points, 0 where not valid, and (N, P) validity. None means all times.

    `plane` is where the pixels' rays meet z = 1, if a warp has found that already.
    """
    view = View(batch, source_time)
    height, width = view.depth.shape[1:]
    depth, layers = _pick(view.depth, places), _pick(layers, places)
    if plane is None:
        pixels = torch.arange(height * width, device=depth.device) if places is None else places
        plane = view.unproject((pixels % width).float(), (pixels // width).float())
    offsets = view.offsets(*plane, depth)
    has_point = (depth > 0).logical_and_(offsets[:, 0].isfinite())

    vertices = batch["mesh_vertices"]
    targets = vertices if target_time is None else vertices[:, target_time, None]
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
        vertices[:, source_time],
        targets,
        batch["mesh_faces"],
        views[chosen[0]] if sparse else views[:, None],
    )
    valid = (layers[:, 0] > 0).logical_and_(has_point)
    valid[chosen] |= accepted
    world = offsets.add_(view.position).masked_fill_(~valid[:, None], 0)

    shape = (len(world), targets.shape[1], *world.shape[1:])
    tracks = empty(shape, world.dtype) if empty else world.new_empty(shape)
    if sparse:
        _add_at(tracks, world, moved, *chosen)
    else:
        for room, steps in zip(tracks.split(TIMES_AT_ONCE, dim=1), moved, strict=True):
            torch.add(world[:, None], steps.movedim(1, -1), out=room)
    return tracks, valid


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


def visible_in(view: View, world: Tensor) -> Tensor:
    return view.sees(view.to_camera(world))


def _pick(maps: Tensor, places: Tensor | None) -> Tensor:
    """(N, ..., H, W) to (N, ..., P)."""
    flat = maps.flatten(-2)
    if places is None:
        return flat
    return flat.gather(
        -1, places.view(len(flat), *[1] * (flat.ndim - 2), -1).expand(*flat.shape[:-1], -1)
    )
