"""Applying the draws to every map, on any device. The loader and `Augmenter` both end here."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from loaders.augment.photometric import Effect, apply_effects
from loaders.augment.pictures import to_unit_float
from loaders.augment.recipe import Draws, Recipe
from loaders.augment.rows import Allocate, Rows, as_slice, put_rows, take_rows
from loaders.augment.warp import Warp, plan_warps
from shardify.common.arrays import Size
from shardify.kinds import Kind, MapKind


def allocate_outputs(
    recipe: Recipe,
    maps: Mapping[str, Tensor],
    kinds: Mapping[str, Kind],
    shape: tuple[int, int, int],
    empty: Allocate,
    *,
    valid: bool,
    rays: bool,
) -> dict[str, Tensor]:
    """Room for `render`'s results. `shape` is (frames, h, w)."""
    count, *size = shape
    out = {}
    for name, source in maps.items():
        dtype = recipe.dtype_of(kinds[name], source)
        if recipe.is_idle and kinds[name].name == "colour":
            # As decoded: reordering would cost a third more.
            out[name] = empty((count, *size, 3), dtype).permute(0, 3, 1, 2)
        else:
            out[name] = empty((count, *source.shape[1:-2], *size), dtype)
    if valid:
        out["valid"] = empty(shape, torch.bool)
    if rays:
        out["rays"] = empty((count, 3, *size), torch.float32)
    return out


def render(
    maps: Mapping[str, Tensor],
    kinds: Mapping[str, Kind],
    source: Size,
    draws: Draws,
    out: Mapping[str, Tensor],
    targets: Rows,
) -> None:
    """Write the (N, [C,] H, W) `maps`, augmented, to the rows `targets` of `out`.

    `out` may ask for `valid` and `rays` too. A map named `valid` is the source's own.
    """
    device = next(iter(out.values())).device
    with torch.no_grad(), full_precision(device):
        for rows, warp in plan_warps(draws.geometry, source, device):
            own = {name: take_rows(tensor, rows) for name, tensor in maps.items()}
            effects = [effect[rows] for effect in draws.effects]
            _render_alike(
                warp, own, cast(Mapping[str, MapKind], kinds), effects, out, targets[rows]
            )


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    if device.type in ("cpu", "cuda", "xpu"):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def _render_alike(
    warp: Warp,
    maps: Mapping[str, Tensor],
    kinds: Mapping[str, MapKind],
    effects: list[Effect],
    out: Mapping[str, Tensor],
    targets: Rows,
) -> None:
    colours = [name for name in maps if kinds[name].name == "colour"]
    needs_no_positions = warp.is_plain and len(colours) == len(maps) and "rays" not in out
    for_effects: list[tuple[Tensor, Tensor | None]] = []
    for band in [warp] if needs_no_positions else warp.bands():
        results = {name: band.resample(kinds[name], tensor) for name, tensor in maps.items()}
        valid = results.pop("valid", band.valid)
        if effects and "rgb" in results:  # they need the whole picture
            for_effects.append((results.pop("rgb"), valid))
        if "rays" in out:
            results["rays"] = band.rays()
        for name, values in results.items():
            room = out[name][..., band.band, :]
            if name in colours:
                _write_picture(_masked(values, valid, copy=warp.is_plain), room, targets)
            else:
                put_rows(room, targets, values)
        if "valid" in out:
            room = out["valid"][:, band.band]
            flags = room.new_ones(()) if valid is None else valid
            put_rows(room, targets, flags.expand(len(targets), *room.shape[1:]))
    if for_effects:
        pictures, masks = zip(*for_effects, strict=True)
        # A plain warp may return a view of the caller's own tensor, which effects would overwrite.
        rgb = apply_effects(to_unit_float(_joined(pictures), copy=warp.is_plain), effects)
        valid = None if masks[0] is None else _joined(masks)
        _write_picture(_masked(rgb, valid, copy=False), out["rgb"], targets)


def _joined(bands: Any) -> Tensor:
    return cast(Tensor, bands[0]) if len(bands) == 1 else torch.cat(bands, dim=-2)


def _masked(picture: Tensor, valid: Tensor | None, *, copy: bool) -> Tensor:
    return picture if valid is None else to_unit_float(picture, copy=copy).mul_(valid[:, None])


def _write_picture(picture: Tensor, out: Tensor, rows: Rows) -> None:
    if (picture.dtype, out.dtype) == (torch.uint8, torch.float32) and (run := as_slice(rows)):
        out[run].copy_(picture).div_(255)  # no full-size float in between
    elif picture.dtype == out.dtype:
        put_rows(out, rows, picture)
    else:
        unit = picture / 255 if picture.dtype == torch.uint8 else picture
        put_rows(out, rows, (unit * 255).round_() if out.dtype == torch.uint8 else unit)
