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
from loaders.settings import parse_fields
from loaders.tracks.views import View
from shardify.common.settings import matches
from shardify.format import Dataset
from shardify.format.fields import DEPTH_FIELDS, NORMAL_FIELDS
from shardify.storage import Location

TILE_WIDTH, GAP, LABEL_HEIGHT = 280, 6, 18
GRID_CELLS = 10
TRACKED_POINTS = 300
DEPTH_COLOURS = np.array([[30, 20, 80], [50, 110, 160], [60, 190, 140], [250, 230, 60]])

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
    if fields is None:
        kinds = DEPTH_FIELDS[::-1], NORMAL_FIELDS[::-1], ("tracks",)
        fields = " ".join(next((field for field in kind if field in richest), "") for kind in kinds)
    sequences = [info.sequence for info in infos if info.sequence]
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
        fields=("rgb", "rays", *parse_fields(fields)),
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
    contact_sheet(next(iter(loader))).save(out, "png")
    return out.getvalue()


def contact_sheet(batch: Mapping[str, Any]) -> Image.Image:
    """For each clip and view: its frames, then the other fields. It needs `rgb`, as uint8."""
    names = np.ravel(batch["scene"]).tolist()
    lead = batch["K"].ndim - 3
    tensors = {
        k: v.cpu().flatten(0, lead - 1)
        for k, v in batch.items()
        if torch.is_tensor(v) and v.ndim > lead
    }
    rows = [list(_tiles({k: v[n] for k, v in tensors.items()})) for n in range(len(names))]
    height = round(TILE_WIDTH * batch["rgb"].shape[-2] / batch["rgb"].shape[-1])
    step_x, step_y = TILE_WIDTH + GAP, height + 2 * LABEL_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + step_x * len(rows[0]), GAP + step_y * len(rows)), (24, 24, 28))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, (name, tiles) in enumerate(zip(names, rows, strict=True)):
        top = GAP + row * step_y
        draw.text((GAP, top), name, (255, 255, 255), font)
        for column, (picture, label) in enumerate(tiles):
            left = GAP + column * step_x
            sheet.paste(
                picture.resize((TILE_WIDTH, height), Image.Resampling.LANCZOS),
                (left, top + LABEL_HEIGHT),
            )
            draw.text((left, top + LABEL_HEIGHT + height + 1), label, (180, 180, 190), font)
    return sheet


def _tiles(clip: dict[str, Tensor]) -> Iterator[Tile]:
    pictures = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in clip["rgb"]]
    for time, picture in enumerate(pictures):
        focal, k1 = clip["K"][time, 0, 0], clip["distortion"][time, 0]
        camera = "no camera" if focal.isnan() else f"f {focal:.0f} px   k1 {k1:+.3f}"
        yield picture, f"frame {clip['frame'][time]}   {camera}"
    if "rays" in clip:
        yield _lens_grid(pictures[0], clip["rays"][0]), "straight lines through the lens"
    for name in DEPTH_FIELDS:
        if name in clip:
            yield _depth(clip[name][0].numpy(), name)
    for name in NORMAL_FIELDS:
        if name in clip:
            normals = clip[name][0].permute(1, 2, 0)
            colours = (
                (normals * torch.tensor([1, -1, -1]) + 1) * 127.5 * normals.any(-1, keepdim=True)
            )
            yield Image.fromarray(colours.byte().numpy()), name
    if "tracks" in clip:
        yield _tracks(pictures[-1], clip), "tracks of moving points, in the last frame"


def _lens_grid(picture: Image.Image, rays: Tensor) -> Image.Image:
    plane = (rays[:2] / rays[2]).nan_to_num(0)
    cells = (plane * GRID_CELLS / (plane[0].max() - plane[0].min() + 1e-9) + 0.5).floor()
    lines = ((cells != cells.roll(2, 1)) | (cells != cells.roll(2, 2))).any(0).numpy()
    lines[:2] = lines[:, :2] = False
    return Image.fromarray(
        np.where(lines[..., None], np.array([255, 235, 60], np.uint8), np.asarray(picture) // 2)
    )


def _depth(depth: Any, name: str) -> Tile:
    known = depth > 0
    near, far = np.quantile(depth[known], [0, 0.98]) if known.any() else (1, 1)
    closeness = np.log(far / depth.clip(near)) / max(np.log(far / near), 1e-6)
    stops = np.linspace(0, 1, len(DEPTH_COLOURS))
    colours = np.stack(
        [np.interp(closeness, stops, channel) for channel in DEPTH_COLOURS.T], axis=-1
    )
    return Image.fromarray(
        (colours * known[..., None]).astype(np.uint8)
    ), f"{name}, {near:.1f} to {far:.0f} m"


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
        draw.circle(path[-1], 1.5, (255, 255, 255))
    return canvas
