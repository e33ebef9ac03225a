"""Reading scenes again without writing: are they mended, and are they what was converted?"""

import os
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from shardify.convert.encode import Sample
from shardify.convert.group import GroupConverter, Workers
from shardify.convert.job import Job
from shardify.convert.ledger import refusal
from shardify.convert.plan import GroupPlan
from shardify.format.dataset import read_index, scenes_of
from shardify.format.manifest import FORMAT_VERSION, GroupInfo
from shardify.sources import BadSceneError


def discard(_: str = "") -> BinaryIO:
    return Path(os.devnull).open("wb")


def any_mended(job: Job, plan: GroupPlan, workers: Workers, bad: Collection[str]) -> bool:
    """Whether any of the `bad` scenes can now be read."""
    converter = GroupConverter(job.source, plan, job.options, workers, discard)
    with closing(converter.workspace):
        for scene in plan.scenes:
            if scene.name in bad:
                try:
                    converter.reader.read(scene, lambda *_: None)
                except BadSceneError:
                    continue
                return True
    return False


def check_unchanged(
    job: Job,
    plan: GroupPlan,
    workers: Workers,
    group: GroupInfo,
    suspects: Collection[str],
    version: int = FORMAT_VERSION,
) -> None:
    """Refuse to go on unless the `suspects` still encode to the bytes that `group` holds."""
    stored = {scene.info.name: scene for scene in scenes_of(group)}
    index = read_index(job.store, group, version)
    converter = GroupConverter(job.source, plan, job.options, workers, discard)
    found: list[dict[str, int]] = []

    def take(_: str, sample: Sample) -> None:
        found.append(
            {n: cell.checksum for n, cell in sample.cells.items() if cell.data is not None}
        )

    def stored_checksums(row: int) -> dict[str, int]:
        places = {column.name: index.locate(column.name, row) for column in group.columns}
        return {name: p.span.checksum for name, p in places.items() if p and not p.position}

    with closing(converter.workspace):
        for scene in plan.scenes:
            if scene.name not in suspects:
                continue
            found.clear()
            was = stored[scene.name]
            try:
                converter.reader.read(scene, take)
            except BadSceneError as error:
                raise refusal(
                    job.store, "other data", f"{scene.name} has changed: {error}"
                ) from None
            rows = range(was.first_row, was.first_row + was.info.frames)
            if found != [stored_checksums(row) for row in rows]:
                raise refusal(job.store, "other data", f"{scene.name} has changed in the source")
