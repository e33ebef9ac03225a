"""`shardify preview`: a batch of a dataset, or of a loader's file, as a picture."""

import io
from typing import Any

import torch

from loaders.augment.config import Augment, load_config
from loaders.clip_loader import ClipLoader
from loaders.contact_sheet import TILE_WIDTH, contact_sheet
from shardify.common.errors import SettingError
from shardify.common.settings import matches, parse_names
from shardify.format import Dataset
from shardify.format.schema import Schema
from shardify.storage import Location

SUPERSEDED = {"depth": "depth_sharp", "normal": "normal_sharp"}
"""By default, a field is left out if its sharp version is shown."""
ONE_BATCH: dict[str, Any] = {
    "shuffle": True,
    "steps_per_epoch": 1,
    "dtype": torch.uint8,
    "device": "cpu",
    "rank": 0,
    "world_size": 1,
}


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
        views=views,
        augment=augment,
        size=None if load_config(augment).resize else size,
        seed=seed,
        **ONE_BATCH,
    )
    return _first_batch_png(loader)


def preview_file_png(path: str, clips: int, **changes: Any) -> bytes:
    """A batch of the loader that a YAML file describes. `changes` that are not None override it."""
    given = {name: value for name, value in changes.items() if value is not None}
    return _first_batch_png(ClipLoader.from_file(path, batch_size=clips, **given, **ONE_BATCH))


def _first_batch_png(loader: ClipLoader) -> bytes:
    batch = next(iter(loader))
    if "rgb" not in batch:
        raise SettingError("A preview needs pictures. Add rgb to `fields`.")
    groups = [group for dataset in loader.datasets for group in dataset.manifest.groups]
    out = io.BytesIO()
    contact_sheet(batch, Schema(groups, list(batch))).save(out, "png")
    return out.getvalue()
