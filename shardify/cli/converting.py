"""The commands that write datasets."""

import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

import shardify
from shardify.cli.inspecting import Workers, print_table
from shardify.common.settings import format_size
from shardify.convert.estimate import Estimate
from shardify.convert.plan import GroupPlan
from shardify.manage.copy import copy as copy_dataset
from shardify.manage.describe import describe

PLACE = "A path, s3://bucket/prefix or hf://datasets/owner/name[@revision]."
Scratch = Annotated[
    str | None, Option(metavar="DIR", help="For unpacked archives and uploads.  [default: TMPDIR]")
]
Public = Annotated[bool, Option("--public", help="Make a new Hub repository public.")]
Restricted = Annotated[
    bool, Option("--allow-restricted", help="Put restricted meshes on the Hub, if you may.")
]


def convert(
    release: Annotated[str, Argument(metavar="SOURCE", help=PLACE)],
    dest: Annotated[str, Argument(metavar="DEST", help="Likewise; new or empty.")],
    fields: Annotated[
        str | None, Option(metavar="A,B", help="Such as rgb,camera,depth.  [default: all]")
    ] = None,
    scenes: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Only these; may be repeated.")
    ] = None,
    shard_size: Annotated[str | None, Option(metavar="SIZE", help="[default: 1GB]")] = None,
    workers: Workers = None,
    png: Annotated[
        str | None,
        Option(metavar="fast|keep", help="Repack losslessly, or copy the bytes.  [default: fast]"),
    ] = None,
    jpeg: Annotated[
        int | None, Option(metavar="QUALITY", help="Store pictures as JPEG, such as 95.")
    ] = None,
    arrays: Annotated[
        str | None,
        Option(
            metavar="npy|zstd|compact",
            help="zstd is lossless; compact rounds depth and normals a little.  [default: npy]",
        ),
    ] = None,
    normals: Annotated[
        str | None, Option(metavar="source|float16", help="float16 halves them.  [default: source]")
    ] = None,
    video: Annotated[
        str | None,
        Option(metavar="png|keep", help="Decode videos, or copy their packets.  [default: png]"),
    ] = None,
    max_side: Annotated[
        int | None, Option(metavar="PX", help="Shrink larger frames, with their cameras.")
    ] = None,
    ordered: Annotated[
        bool, Option("--ordered", help="A capture's pictures are a video, in their names' order.")
    ] = False,
    metric: Annotated[bool, Option("--metric", help="A capture's poses are in metres.")] = False,
    covisibility: Annotated[
        bool, Option("--covisibility", help="Store which frames see the same things.")
    ] = False,
    split: Annotated[
        str | None, Option(metavar="0.8,0.1,0.1|FILE.json", help="[default: the official one]")
    ] = None,
    split_seed: Annotated[int | None, Option(help="[default: 42]")] = None,
    only_split: Annotated[str | None, Option(metavar="NAME", help="Convert one split.")] = None,
    add: Annotated[bool, Option("--add", help="Add new scenes to a finished DEST.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Finish without the bad scenes.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan and its size; write nothing.")
    ] = False,
    part: Annotated[str | None, Option(metavar="K/N", help="Do one of N jobs' share.")] = None,
    executor: Annotated[str | None, Option(metavar="local|ray", help="[default: local]")] = None,
    source: Annotated[
        str | None,
        Option(metavar="KIND", help="Such as influx-synth.  [default: detected]"),
    ] = None,
    layout: Annotated[
        str | None,
        Option(metavar="FILE.yaml|NAME", help="Describes any other tree; or such as cut3r:spring."),
    ] = None,
    scratch: Scratch = None,
    public: Public = False,
    allow_restricted: Restricted = False,
    config: Annotated[
        str | None, Option(metavar="FILE.yaml", help="These options, by name.")
    ] = None,
) -> None:
    """Convert a release, or a dataset, into shards. Run it again to finish or mend them."""
    # A flag that is not given leaves the config file's value alone.
    options = {
        k: v
        for k, v in locals().items()
        if v is not False and v != [] and k not in ("release", "dest")
    }
    try:
        outcome = shardify.convert(release, dest, **options)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        sys.exit(130)
    if outcome.estimate:
        _print_plan(outcome.groups, outcome.estimate)
    elif outcome.manifest is None:
        print(f"This part is done. The last to finish writes the manifest of {dest}.")
    else:
        summary = describe(outcome.manifest)
        lead = {
            "converted": f"Converted to {dest}",
            "rebuilt": f"Rebuilt the missing files of {dest}",
            "extended": f"Added scenes to {dest}",
            "unchanged": f"Nothing to do; {dest} is already complete",
        }[outcome.status]
        print(
            f"{lead}. Scenes: {summary['scenes']:,}, frames: {summary['frames']:,}, "
            f"shards: {summary['shards']:,} ({format_size(summary['bytes'])})."
        )
        for name, cause in outcome.manifest.skipped.items():
            print(f"Skipped {name}: {cause}", file=sys.stderr)


def _print_plan(groups: Sequence[GroupPlan], estimate: Estimate) -> None:
    if not groups:
        print("There is no scene to add.")
        return
    print_table(
        [
            ("Scene", "Split", "Fields"),
            *((n, g.split, ", ".join(g.fields)) for g in groups for n in g.scene_names),
        ]
    )
    scenes = [scene for group in groups for scene in group.scenes]
    size, tried = format_size(estimate.size), estimate.frames_tried
    basis = f"from encoding {tried:,} frames" if tried else "a rough guess, from the listing"
    scratch = format_size(max(scene.scratch_bytes for scene in scenes))
    print(
        f"\n{len(scenes):,} scenes in {len(groups):,} groups: about {size} of shards ({basis}), "
        f"and {scratch} of scratch space or more."
    )


def copy(
    source: Annotated[str, Argument(metavar="FROM", help=PLACE)],
    dest: Annotated[str, Argument(metavar="TO", help="Likewise.")],
    workers: Annotated[int | None, Option(min=1, help="Files at once.  [default: 8]")] = None,
    public: Public = False,
    allow_restricted: Restricted = False,
    scratch: Scratch = None,
) -> None:
    """Copy a dataset, checking every file, with the manifest last. Run it again to finish."""
    count = copy_dataset(
        source,
        dest,
        workers=workers,
        public=public,
        allow_restricted=allow_restricted,
        scratch=scratch,
    )
    print(f"Copied {count:,} files; {dest} is complete.")
