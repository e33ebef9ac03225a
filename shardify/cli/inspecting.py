"""The commands that only read a dataset's files."""

import json
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from shardify.common.errors import DamagedDataError
from shardify.common.settings import format_size
from shardify.format.dataset import read_manifest
from shardify.manage.describe import describe
from shardify.manage.verify import verify as verify_dataset
from shardify.storage import open_store

Dest = Annotated[str, Argument(metavar="DEST", help="A dataset: a path, s3://... or hf://...")]
Workers = Annotated[int | None, Option(min=1, help="Threads.  [default: all cores]")]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain and never wrapped, so that it can be piped and searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def info(
    dest: Dest, as_json: Annotated[bool, Option("--json", help="For programs.")] = False
) -> None:
    """Describe a dataset."""
    summary = describe(read_manifest(open_store(dest)))
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    sizes = ", ".join(f"{width} x {height}" for height, width in summary["sizes"])
    encoding = ", ".join(f"{key} {value}" for key, value in summary["encoding"].items() if value)
    print(f"{dest}: {summary['source']}, format version {summary['format_version']}")
    print(f"Frames of {sizes}; {encoding}\n")
    rows = [("Split", "Scenes", "Frames", "Shards", "Size", "Fields (scenes, if not all)")]
    for name, part in [*summary["splits"].items(), ("(all)", summary)]:
        fields = (f if n == part["scenes"] else f"{f} ({n:,})" for f, n in part["fields"].items())
        scenes, frames, shards = (f"{part[key]:,}" for key in ("scenes", "frames", "shards"))
        rows.append((name, scenes, frames, shards, format_size(part["bytes"]), ", ".join(fields)))
    print_table(rows)
    for name, cause in summary["skipped"].items():
        print(f"Skipped {name}: {cause}")


def verify(
    dest: Dest,
    deep: Annotated[bool, Option("--deep", help="Also decode every member.")] = False,
    workers: Workers = None,
) -> None:
    """Check sizes, checksums, and that indexes and shards agree."""
    if faults := verify_dataset(dest, deep=deep, workers=workers):
        lines = "".join(f"\n  {fault}" for fault in faults.values())
        raise DamagedDataError(
            f"{len(faults)} files are damaged or missing:{lines}\nDelete the damaged ones. Then "
            "copy them again, or run `shardify convert` again, which rebuilds what is missing."
        )
    print(f"{dest} is sound.")
