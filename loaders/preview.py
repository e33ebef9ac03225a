"""A labelled contact sheet of what the loader delivers."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from loaders.augment.config import Augment, load_config
from loaders.clip_loader import ClipLoader
from loaders.tracks.views import View
from shardify.common.settings import matches, parse_names
from shardify.format import Dataset
from shardify.format.schema import Schema
from shardify.lenses import OpenCv, lens_models
from shardify.storage import Location

TILE_WIDTH, GAP, LABEL_HEIGHT = 280, 6, 18
GRID_CELLS = 10
TRACKED_POINTS = 300
SUPERSEDED = {"depth": "depth_sharp", "normal": "normal_sharp"}
"""By default, a field is left out if its sharp version is shown."""

Tile = tuple[Image.Image, str]


def preview_png(
    location: Location,
    split: str | None,
    scenes: str | None,
    fields: str | None,
    augment: Augment,
    clips: int,
    clip_length: int,
    views: int | None,
    seed: int,
) -> bytes:
    """By default: the richest scenes, with clips that span most of the shortest of them."""
    dataset = Dataset(location)
    infos = [
        s for g in dataset.groups_in(split) for s in g.scenes if matches(s.name, [scenes or "*"])
    ]
    infos = infos or [scene.info for scene in dataset.scenes]  # the loader explains the mismatch
    richest = max((info.fields for info in infos), key=len)
    schema = Schema(dataset.manifest.groups)
    shown = {*schema.array_fields, "tracks"}
    chosen = [f for f in richest if f in shown and SUPERSEDED.get(f) not in richest]
    wanted = chosen if fields is None else parse_names(fields)
    # Views may differ in their fields, and the loader leaves out those that lack one.
    stored = set(wanted) & set(dataset.manifest.fields)
    sequences = [info.sequence for info in infos if info.sequence and stored <= set(info.fields)]
    if views is None and len(set(sequences)) < len(sequences):
        views = 2
    shortest = min(info.frames for info in infos if info.fields == richest)
    length = min(clip_length, shortest)
    height, width = infos[0].size
    size = max(1, 2 * TILE_WIDTH * height // width), 2 * TILE_WIDTH
    loader = ClipLoader(
        location,
        split,
        scenes=scenes,
        fields=("rgb", "rays", *wanted),
        batch_size=clips,
        clip_length=length,
        clip_stride=max(1, min(20, shortest // length)),
        shuffle=True,
        steps_per_epoch=1,
        views=views,
        augment=augment,
        size=None if load_config(augment).resize else size,
        dtype=torch.uint8,
        device="cpu",
        seed=seed,
        rank=0,
        world_size=1,
    )
    out = io.BytesIO()
    contact_sheet(next(iter(loader)), schema).save(out, "png")
    return out.getvalue()


def contact_sheet(batch: Mapping[str, Any], schema: Schema) -> Image.Image:
    """For each clip and view: its frames, then the other fields. It needs `rgb`, as uint8."""
    names = np.ravel(batch["scene"]).tolist()
    lead = batch["K"].ndim - 3
    tensors = {
        k: v.cpu().flatten(0, lead - 1)
        for k, v in batch.items()
        if torch.is_tensor(v) and v.ndim > lead
    }
    rows = [list(_tiles({k: v[n] for k, v in tensors.items()}, schema)) for n in range(len(names))]
    height = round(TILE_WIDTH * batch["rgb"].shape[-2] / batch["rgb"].shape[-1])
    step_x, step_y = TILE_WIDTH + GAP, height + 2 * LABEL_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + step_x * len(rows[0]), GAP + step_y * len(rows)), (24, 24, 28))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, (name, tiles) in enumerate(zip(names, rows, strict=True)):
        top = GAP + row * step_y
        values = [f"{n} {_brief(tensors[n][row, 0])}" for n in schema.value_fields if n in tensors]
        draw.text((GAP, top), "   ".join([name, *values]), (255, 255, 255), font)
        for column, (picture, label) in enumerate(tiles):
            left = GAP + column * step_x
            sheet.paste(
                picture.resize((TILE_WIDTH, height), Image.Resampling.LANCZOS),
                (left, top + LABEL_HEIGHT),
            )
            draw.text((left, top + LABEL_HEIGHT + height + 1), label, (180, 180, 190), font)
    return sheet


def _brief(value: Tensor) -> str:
    numbers = " ".join(f"{number:.6g}" for number in value.flatten()[:4].tolist())
    return numbers + " ..." * (value.numel() > 4)


def _tiles(clip: dict[str, Tensor], schema: Schema) -> Iterator[Tile]:
    pictures = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in clip["rgb"]]
    for time, picture in enumerate(pictures):
        focal, model = clip["K"][time, 0, 0], lens_models()[clip["lens_model"][time]]
        lens = f"{model.parameter_names()[0]} {clip['lens_parameters'][time, 0]:+.3f}"
        lens = lens if model is OpenCv else f"{model.name} {lens}"
        camera = "no camera" if focal.isnan() else f"f {focal:.0f} px   {lens}"
        yield picture, f"frame {clip['frame'][time]}   {camera}"
    if "rays" in clip:
        yield _lens_grid(pictures[0], clip["rays"][0]), "straight lines through the lens"
    for name in schema.map_fields:
        if name in clip and name != "rgb":
            first = clip[name][0]
            array = (first.movedim(0, -1) if first.ndim == 3 else first).numpy()
            colours, remark = schema.map_kind(name).paint(array)
            yield Image.fromarray(colours), f"{name}, {remark}" if remark else name
    if "tracks" in clip:
        yield _tracks(pictures[-1], clip), "tracks of moving points, in the last frame"


def _lens_grid(picture: Image.Image, rays: Tensor) -> Image.Image:
    """The grid lies on a cube around the camera, so that it serves past 180 degrees too."""
    cube = (rays / rays.abs().amax(dim=0)).nan_to_num(0)
    cells = (cube * GRID_CELLS / (cube[0].max() - cube[0].min() + 1e-9) + 0.45).floor()
    lines = ((cells != cells.roll(2, 1)) | (cells != cells.roll(2, 2))).any(0).numpy()
    lines[:2] = lines[:, :2] = False
    return Image.fromarray(
        np.where(lines[..., None], np.array([255, 235, 60], np.uint8), np.asarray(picture) // 2)
    )


def _tracks(picture: Image.Image, clip: dict[str, Tensor]) -> Image.Image:
    tracks = clip["tracks"].flatten(2)
    moving = (tracks != tracks[0]).flatten(0, 1).any(0).nonzero()[:, 0]
    chosen = tracks[..., moving[:: max(1, len(moving) // TRACKED_POINTS) | 1]]
    view = View({key: value[None] for key, value in clip.items()}, -1)
    paths = torch.stack(view.project(view.to_camera(chosen)), dim=-1).transpose(0, 1)
    canvas = picture.point(lambda value: value * 0.6)
    draw = ImageDraw.Draw(canvas)
    for path in paths[paths.isfinite().flatten(1).all(1)].tolist():
        draw.line([tuple(point) for point in path], (90, 220, 255))
        x, y = path[-1]
        draw.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), (255, 255, 255))
    return canvas
