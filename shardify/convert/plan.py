"""From a source's listing to groups of scenes. Nothing here depends on how the work is run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from shardify.common.errors import SettingError
from shardify.convert.options import Options
from shardify.convert.rescale import reduced_size
from shardify.convert.splitting import assign_splits
from shardify.format.fields import DEPTH_FIELDS, FIELDS, NORMAL_FIELDS
from shardify.format.manifest import Encoding
from shardify.sources import Request, Scene, Source, SourceError
from shardify.sources.base import UNLISTED

SHARDS_PER_GROUP = 12
"""Ten, and a margin for the estimate's error."""
MAX_GROUPS = 5000

BYTES_PER_PIXEL = (
    {"rgb": 1.5, "tracks": 1.3} | dict.fromkeys(DEPTH_FIELDS, 4) | dict.fromkeys(NORMAL_FIELDS, 12)
)
PACKED_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class GroupPlan:
    name: str
    split: str
    fields: tuple[str, ...]
    scenes: tuple[Scene, ...]
    estimated_bytes: int

    @property
    def scene_names(self) -> tuple[str, ...]:
        return tuple(scene.name for scene in self.scenes)


def plan_groups(source: Source, options: Options) -> list[GroupPlan]:
    scenes = _chosen_scenes(source, options)
    splits = assign_splits(scenes, options)
    if options.only_split not in (None, *splits):
        raise SettingError(
            f"--only-split {options.only_split}: the source has no such scenes. "
            f"Choose one of {', '.join(sorted(set(splits)))}."
        )
    kinds: dict[tuple[str, tuple[str, ...]], list[Scene]] = defaultdict(list)
    for scene, split in zip(scenes, splits, strict=True):
        if options.only_split in (None, split):
            kinds[split, tuple(f for f in options.wanted_fields if f in scene.fields)].append(scene)
    _check_fields({field for _, fields in kinds for field in fields}, options)

    estimates = {
        scene: estimate_bytes(scene, fields, options.encoding)
        for (_, fields), members in kinds.items()
        for scene in members
    }
    target = max(SHARDS_PER_GROUP * options.shard_bytes, sum(estimates.values()) // MAX_GROUPS)
    groups: list[GroupPlan] = []
    numbers: Counter[str] = Counter()
    for (split, fields), members in sorted(kinds.items(), key=lambda item: item[0]):
        for run in _runs(members, estimates, target):
            size = sum(estimates[scene] for scene in run)
            groups.append(
                GroupPlan(f"{split}/{numbers[split]:05d}", split, fields, tuple(run), size)
            )
            numbers[split] += 1
    return groups


def estimate_bytes(scene: Scene, fields: Iterable[str], encoding: Encoding) -> int:
    per_pixel = 0.0
    for field in fields:
        size = float(BYTES_PER_PIXEL.get(field, 0))
        if field in NORMAL_FIELDS and encoding.normals == "float16":
            size /= 2
        per_pixel += size * (PACKED_SHARE if field != "rgb" and encoding.arrays == "zstd" else 1)
    height, width = reduced_size(scene.expected_size, encoding.max_side)
    return max(1, round(scene.expected_frames * height * width * per_pixel))


def _chosen_scenes(source: Source, options: Options) -> list[Scene]:
    only_split = None if options.split else options.only_split
    request = Request(
        options.wanted_fields, options.split_seed, only_split, options.selects, options.may_select
    )
    listed = list(source.scenes(request))
    scenes = [
        s
        for s in listed
        if s.name.endswith(UNLISTED)
        or options.selects(s.name, s.split_id or s.name, s.alias or s.name)
    ]
    if not scenes:
        hint = f"; scenes are named like {listed[0].name}" if listed else ""
        raise SourceError(
            f"No scene of the source matches --scenes {options.scenes}{hint}. Correct the pattern."
            if options.scenes
            else f"The source holds no {source.name} scenes. Check the path and --source."
        )
    seen: dict[str, Scene] = {}
    for scene in scenes:
        parts = scene.name.split("/")
        if (
            {"", ".", ".."} & set(parts)
            or not scene.name.isprintable()
            or parts[0].startswith("__")
        ):
            raise SourceError(f"{scene.name!r} cannot be the start of a sample's key. Rename it.")
        if seen.setdefault(scene.name, scene) is not scene:
            places = " and ".join(f.path for s in (seen[scene.name], scene) for f in s.files[:1])
            raise SourceError(
                f"Two scenes are named {scene.name} ({places or 'in this source'}). "
                "Give a folder that holds only one of them, or rename one."
            )
        if unknown := set(scene.fields) - set(FIELDS):
            raise SourceError(f"{scene.name} has the fields {unknown}. Use those of {FIELDS}.")
    return sorted(scenes, key=lambda scene: (scene.bundle or scene.name, scene.name))


def _check_fields(present: set[str], options: Options) -> None:
    absent = [field for field in options.wanted_fields if field not in present]
    if absent and options.fields is not None:
        raise SourceError(
            f"--fields: none of the chosen scenes has {', '.join(absent)}. "
            f"Download it, or choose from {', '.join(f for f in FIELDS if f in present)}."
        )
    if "tracks" in present and options.max_side:
        raise SettingError(
            "--max-side cannot be used with tracks, whose bindings need the exact depth. "
            "Drop it, or leave tracks out with --fields rgb,camera,depth."
        )
    if "tracks" in present and "depth" not in present:
        raise SettingError("--fields: tracks are computed from depth. Add depth.")


def _runs(
    scenes: Sequence[Scene], estimates: dict[Scene, int], target: int
) -> Iterator[list[Scene]]:
    """Consecutive scenes of `target` bytes or more, unless all of them are fewer."""
    left = sum(estimates[scene] for scene in scenes)
    run: list[Scene] = []
    size = 0
    for _, bundle in groupby(scenes, key=lambda scene: scene.bundle or scene.name):
        for scene in bundle:
            run.append(scene)
            size += estimates[scene]
        if size >= target and left - size >= target:
            yield run
            run, left, size = [], left - size, 0
    yield run
