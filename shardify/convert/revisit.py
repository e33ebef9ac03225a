"""A finished destination: see that it is this job's, and rebuild the files that it has lost."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from shardify.convert.executors import start_workers
from shardify.convert.group import GroupConverter, Workers
from shardify.convert.job import Job
from shardify.convert.ledger import Identity, refusal
from shardify.convert.options import Options
from shardify.convert.plan import GroupPlan
from shardify.convert.recheck import check_unchanged, discard
from shardify.format import Manifest, version1
from shardify.format.fields import field_of
from shardify.format.index import encode_index
from shardify.format.manifest import MANIFEST, UNFINISHED, GroupInfo, missing_files
from shardify.sources import Source
from shardify.storage import FileInfo, Store


def revisit(job: Job, manifest: Manifest, files: dict[str, FileInfo]) -> bool:
    """Returns whether anything was rebuilt."""
    _check_same_job(job, manifest)
    part, parts = job.options.part_numbers
    plans = [(group, _plan_of(job, group)) for group in manifest.groups[part::parts]]
    missing = missing_files(manifest.files(), files)
    digests = {file.path: file.sha256 for file in missing}
    _check_same_data(
        job,
        [(g, plan) for g, plan in plans if g.index.path not in digests],
        files[MANIFEST],
        manifest.format_version,
    )
    lost_mesh = any(mesh.path in digests for mesh in manifest.meshes)
    damaged = [
        plan
        for group, plan in plans
        if lost_mesh or any(file.path in digests for file in (*group.shards, group.index))
    ]
    if damaged or any(path.startswith(f"{UNFINISHED}/") for path in files):
        with job.locked():
            strays = files.keys() - {file.path for file in manifest.files()}
            job.ledger.remove_leftovers(strays, {plan.name for plan in damaged})
            job.store.check_room(sum(file.size for file in missing))
            job.execute(
                partial(
                    _rebuild, job.source, job.store, job.options, digests, manifest.format_version
                ),
                damaged,
            )
            job.ledger.end()
    if parts == 1 and (lost := missing_files(manifest.files(), job.files())):
        raise refusal(job.store, "other data", f"the source no longer gives {lost[0].path}")
    return bool(damaged)


def _plan_of(job: Job, group: GroupInfo) -> GroupPlan:
    """The group as it was stored, which skipped or mended scenes cannot shift."""
    plans = [job.plan_of_scene[info.name] for info in group.scenes]
    scenes = tuple(
        plan.scenes[plan.scene_names.index(info.name)]
        for plan, info in zip(plans, group.scenes, strict=True)
    )
    size = sum(shard.size for shard in group.shards)
    return dataclasses.replace(plans[0], name=group.name, scenes=scenes, estimated_bytes=size)


def _check_same_job(job: Job, manifest: Manifest) -> None:
    converted = {n: split for n, split in job.identity.scenes.items() if n not in manifest.skipped}
    now = msgspec.structs.replace(job.identity, scenes=converted)
    if differences := Identity.of(manifest).differences(now):
        raise refusal(job.store, "another dataset", "; ".join(differences))
    job.check_still_there(manifest.groups)
    for group in manifest.groups:
        stored = {field_of(column.name) for column in group.columns}
        for scene in group.scenes:
            plan = job.plan_of_scene[scene.name]
            fields = plan.fields
            # A source's own fields may be absent from any scene.
            if not set(fields) - {"caption", *job.source.kinds} <= stored <= set(plan.wanted):
                reason = f"the fields of {scene.name} were {scene.fields}, now {fields}"
                raise refusal(job.store, "another dataset", reason)


def _check_same_data(
    job: Job, plans: list[tuple[GroupInfo, GroupPlan]], manifest: FileInfo, version: int
) -> None:
    """The manifest holds no file times, so compare the scenes that are newer than it, or one."""
    scenes = [scene for _, plan in plans for scene in plan.scenes]
    written = manifest.modified or math.inf
    suspects = {s.name for s in scenes if any((file.modified or 0) > written for file in s.files)}
    if scenes and not suspects:
        suspects = {min(scenes, key=lambda scene: sum(file.size for file in scene.files)).name}
    with start_workers(job.options.threads) as workers:
        for group, plan in plans:
            if suspects.intersection(plan.scene_names):
                check_unchanged(job, plan, workers, group, suspects, version)


def _rebuild(
    source: Source,
    store: Store,
    options: Options,
    digests: dict[str, str],
    version: int,
    plan: GroupPlan,
    workers: Workers,
) -> None:
    @contextmanager
    def create(path: str) -> Iterator[Any]:
        """Write only the missing files, and only with their old bytes."""
        with store.create(path) if path in digests else discard() as file:
            hashing = _Hashing(file)
            yield hashing
            if path in digests and hashing.digest.hexdigest() != digests[path]:
                reason = f"the source, or a library, no longer gives the bytes of {path}"
                raise refusal(store, "other data", reason)

    encode = version1.encode_index if version == 1 else encode_index
    GroupConverter(source, plan, options, workers, create, encode).run()
    store.flush()


class _Hashing:
    def __init__(self, file: Any) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.digest.update(data)
