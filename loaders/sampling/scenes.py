"""Which of a dataset's scenes take part, and which of them are views of one sequence."""

import logging
from collections import defaultdict

from loaders.sampling.contents import Contents
from loaders.sampling.settings import ClipSettings
from shardify.common.errors import SettingError
from shardify.common.settings import matches
from shardify.format import Dataset, StoredScene

log = logging.getLogger("shardify")

Views = list[StoredScene]
"""The synchronised cameras of a sequence, or a scene by itself."""


def choose_sequences(dataset: Dataset, settings: ClipSettings) -> list[Views]:
    scenes = _with_fields(dataset, _named(dataset, settings), settings.contents)
    if settings.views is None:
        return [[scene] for scene in scenes]
    sequences = defaultdict(list)
    for scene in scenes:
        sequences[scene.info.sequence or scene.info.name].append(scene)
    if dataset.manifest.format_version > 1:  # saved states pin the stored order of older datasets
        for views in sequences.values():
            views.sort(key=lambda scene: scene.info.name)  # groups part those with other fields
    enough = [views for views in sequences.values() if len(views) >= settings.views]
    reason = f"have fewer than {settings.views} views"
    remedy = f"The most is views={max(map(len, sequences.values()))}."
    report_left_out(dataset, sum(map(len, enough)), len(scenes), reason, remedy)
    return enough


def report_left_out(dataset: Dataset, kept: int, total: int, reason: str, remedy: str) -> None:
    url = dataset.store.url
    if not kept:
        raise SettingError(f"{url}: all {total} scenes {reason}. {remedy}")
    if kept < total:
        log.warning("%s: %d of %d scenes %s, and are left out.", url, total - kept, total, reason)


def _named(dataset: Dataset, settings: ClipSettings) -> list[StoredScene]:
    groups = {group.name for group in dataset.groups_in(settings.split)}
    in_split = [scene for scene in dataset.scenes if scene.group.name in groups]
    if not settings.scenes:
        return in_split
    if scenes := [scene for scene in in_split if matches(scene.info.name, settings.scenes)]:
        return scenes
    elsewhere = {s.group.split for s in dataset.scenes if matches(s.info.name, settings.scenes)}
    hint = f"they are named like {in_split[0].info.name}"
    if elsewhere:
        hint = f"those scenes are in {' and '.join(sorted(elsewhere))}"
    raise SettingError(
        f"{dataset.store.url}: no scene of split={settings.split!r} matches "
        f"{list(settings.scenes)}; {hint}. Change `scenes`."
    )


def _with_fields(
    dataset: Dataset, scenes: list[StoredScene], contents: Contents
) -> list[StoredScene]:
    held = {scene.info.fields for scene in scenes}
    lacks = {fields: contents.lacking(fields, contents.required) for fields in held}
    complete = [scene for scene in scenes if not lacks[scene.info.fields]]
    if len(complete) < len(scenes):
        lacking = sorted({name for names in lacks.values() for name in names})
        richest = max(held, key=len)
        remedy = (
            f"Choose `fields` from {', '.join(richest)}, or move the rest to `optional_fields`."
        )
        report_left_out(dataset, len(complete), len(scenes), f"lack {' or '.join(lacking)}", remedy)
    return complete
