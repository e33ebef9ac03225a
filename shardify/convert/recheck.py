"""Reading scenes again without writing: are they mended, and are they what was converted?"""

import os
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from shardify.convert.encode import Sample
from shardify.convert.group import Crew, GroupConverter
from shardify.convert.job import Job
from shardify.convert.ledger import refusal
from shardify.convert.plan import GroupPlan
from shardify.format.dataset import read_index, scenes_of
from shardify.format.manifest import GroupInfo
from shardify.sources import BadSceneError


def discard(_: str = "") -> BinaryIO:
    return Path(os.devnull).open("wb")


def any_mended(job: Job, plan: GroupPlan, crew: Crew, bad: Collection[str]) -> bool:
    """Whether any of the `bad` scenes can now be read."""
    converter = GroupConverter(job.source, plan, job.options, crew, discard)
    with closing(converter.workspace):
        for scene in plan.scenes:
            if scene.name in bad:
                try:
                    converter.read_scene(scene, lambda *_: None)
                except BadSceneError:
                    continue
                return True
    return False


def check_unchanged(
    job: Job, plan: GroupPlan, crew: Crew, group: GroupInfo, suspects: Collection[str]
) -> None:
    """Refuse to go on unless the `suspects` still encode to the bytes that `group` holds."""
    stored = {scene.info.name: scene for scene in scenes_of(group)}
    checksums = read_index(job.store, group).members[..., 2]
    converter = GroupConverter(job.source, plan, job.options, crew, discard)
    found: list[list[int]] = []

    def take(_: str, sample: Sample) -> None:
        found.append(sample.checksums)

    with closing(converter.workspace):
        for scene in plan.scenes:
            if scene.name not in suspects:
                continue
            found.clear()
            was = stored[scene.name]
            try:
                converter.read_scene(scene, take)
            except BadSceneError as error:
                raise refusal(
                    job.store, "other data", f"{scene.name} has changed: {error}"
                ) from None
            if found != checksums[was.first_row :][: was.info.frames].tolist():
                raise refusal(job.store, "other data", f"{scene.name} has changed in the source")
