"""Which split each scene goes to."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from shardify.common.errors import SettingError
from shardify.common.settings import parse_settings
from shardify.convert.options import Options
from shardify.sources import Scene
from shardify.sources.splits import split_by_digest, split_by_rank


def assign_splits(scenes: Sequence[Scene], options: Options) -> list[str]:
    ids = [scene.split_id or scene.name for scene in scenes]
    if options.split is None:
        splits = [
            scene.split or split_by_digest(id_, options.split_seed)
            for scene, id_ in zip(scenes, ids, strict=True)
        ]
    elif isinstance(options.split, str) and not re.fullmatch(r"[-\d.,\s]+", options.split):
        splits = _from_file(options.split, scenes, ids)
    else:
        by_id = split_by_rank(ids, _ratios(options.split), options.split_seed)
        splits = [by_id[id_] for id_ in ids]
    for split in set(splits):
        if not re.fullmatch(r"\w+", split, re.ASCII) or split == "meshes":
            raise SettingError(f"{split!r} cannot name a split. Use letters, digits and `_`.")
    return splits


def _ratios(split: str | tuple[float, ...]) -> list[float]:
    try:
        ratios = [float(ratio) for ratio in (split.split(",") if isinstance(split, str) else split)]
    except ValueError:
        ratios = []
    if not 1 <= len(ratios) <= 3 or min(ratios) < 0 or not math.isclose(sum(ratios), 1):
        raise SettingError(
            f"--split {split} is not the shares of train, val and test. "
            "Give numbers that add up to 1, such as 0.8,0.1,0.1, or a JSON file."
        )
    return ratios


def _from_file(path: str, scenes: Sequence[Scene], ids: Sequence[str]) -> list[str]:
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise SettingError(
            f"Cannot read the split file {path}: {error}. "
            'It should hold {"train": [ids], "val": [ids], "test": [ids]}.'
        ) from None
    listed: dict[str, set[str]] = {}
    for split, names in parse_settings(content, dict[str, list[str]], path).items():
        for name in names:
            listed.setdefault(name.strip(), set()).add(split)
    splits = []
    for scene, id_ in zip(scenes, ids, strict=True):
        found = listed.get(id_, set()) | listed.get(scene.name, set())
        if not found:
            raise SettingError(
                f"{path} does not list {id_}. Add it, or leave it out with --scenes."
            )
        if len(found) > 1:
            raise SettingError(f"{path} lists {id_} under {' and '.join(sorted(found))}. Keep one.")
        splits.append(found.pop())
    return splits
