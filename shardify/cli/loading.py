"""The commands that run the loader. They import torch, so only when they run."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import shardify
from shardify.cli.inspecting import Dest, Workers, print_table
from shardify.common.errors import SettingError

Split = Annotated[str | None, Option(help="[default: all scenes]")]
Fields = Annotated[str | None, Option(metavar="A,B", help="Such as rgb,depth,rays.")]
Augment = Annotated[str, Option(metavar="PRESET|FILE.yaml|none")]


def preview(
    dest: Annotated[
        str, Argument(metavar="DEST", help="A dataset, or a ClipLoader's arguments in FILE.yaml.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.png")] = Path("preview.png"),
    split: Split = None,
    scenes: Annotated[str | None, Option(metavar="GLOB")] = None,
    fields: Fields = None,
    augment: Annotated[
        str | None, Option(metavar="PRESET|FILE.yaml|none", help="[default: influx_pp]")
    ] = None,
    clips: Annotated[int, Option(min=1, max=32)] = 3,
    clip_length: Annotated[int | None, Option(min=1, max=16, help="[default: 4]")] = None,
    views: Annotated[int | None, Option(min=1, help="[default: 2, where there are views]")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Save a picture of some augmented clips.

    It shows the lens's grid, depth, normals, tracks and any other fields.
    """
    if output.suffix.lower() != ".png":
        raise SettingError(f"-o {output}: a preview is a PNG. Give a name that ends in .png.")
    from loaders.preview import preview_file_png, preview_png
    from shardify.storage import LocalStore

    chosen: dict[str, Any] = {
        "split": split,
        "scenes": scenes,
        "fields": fields,
        "views": views,
        "clips": clips,
        "seed": seed,
    }
    recipe: Any = {} if augment == "none" else augment
    if dest.lower().endswith((".yaml", ".yml")):
        picture = preview_file_png(dest, augment=recipe, clip_length=clip_length, **chosen)
    else:
        recipe = "influx_pp" if recipe is None else recipe
        picture = preview_png(dest, augment=recipe, clip_length=clip_length or 4, **chosen)
    LocalStore(output.parent).write(output.name, picture)
    print(f"Saved {output}.")
    if recipe:
        print(f"It is augmented by {recipe}; `preview --augment none` shows what is stored.")


def bench(
    dest: Dest,
    split: Split = None,
    fields: Fields = "rgb",
    augment: Augment = "none",
    batch_size: Annotated[int, Option(min=1)] = 8,
    clip_length: Annotated[int, Option(min=1)] = 1,
    size: Annotated[
        tuple[int, int] | None, Option(metavar="H W", help="[default: that of most frames]")
    ] = None,
    device: Annotated[str | None, Option(help="[default: the GPU, else the CPU]")] = None,
    workers: Workers = None,
    connections: Annotated[int, Option(min=1, help="Remote reads in flight.")] = 32,
    seconds: Annotated[float, Option(min=0.1)] = 5,
) -> None:
    """Time the loader stage by stage, and say what to change."""
    import torch

    from loaders import ClipLoader
    from loaders.augment.config import load_config
    from loaders.bench import advise, advise_on_video, common_size, measure, stage_table
    from shardify.format import Dataset

    recipe = None if augment == "none" else augment
    if not (size or load_config(recipe).resize) and (size := common_size(Dataset(dest), split)):
        print(f"The frames differ in size, so this uses --size {size[0]} {size[1]}.")
    loader = ClipLoader(
        dest,
        split,
        shuffle=True,
        steps_per_epoch=max(2, 50_000 // batch_size),
        fields=fields or "rgb",
        augment=recipe,
        batch_size=batch_size,
        clip_length=clip_length,
        size=size,
        dtype=torch.uint8 if augment == "none" else torch.float32,
        device=device,
        workers=workers,
        connections=connections,
    )
    rate, stats = measure(loader, seconds)
    megabytes = stats["bytes_read"] / stats["frames"] / 1e6
    print(f"{rate:,.0f} frames/s to {loader.device}, at {megabytes:.2f} MB a frame\n")
    print_table(stage_table(stats))
    print(f"\n{advise(loader, stats)}")
    if warning := advise_on_video(stats, clip_length):
        print(f"\n{warning}")


def demo(
    folder: Annotated[Path, Argument(help="For the shards and the picture.")] = Path(
        "shardify-demo"
    ),
) -> None:
    """Try shardify without any data.

    It renders a small release, converts it, and saves a picture of distorted clips.
    """
    from shardify.demo.release import write_release

    shards = folder / "shards"
    with tempfile.TemporaryDirectory() as release:
        print("Rendering four zooming videos, and packing them as a release ...", flush=True)
        write_release(Path(release))
        print(f"Converting them to {shards} ...", flush=True)
        shardify.convert(release, shards, split="0.75,0.25", shard_size="20MB")
    print("Streaming distorted clips ...", flush=True)
    preview(str(shards), folder / "clips.png", augment="distort")
    print(f"Next: shardify info {shards}")
