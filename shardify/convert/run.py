"""A conversion from start to finish, wherever an earlier run left it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from shardify.common.errors import StorageError
from shardify.convert import recheck
from shardify.convert.executors import Writing, start_workers
from shardify.convert.group import GroupConverter, GroupResult, Workers
from shardify.convert.job import Job
from shardify.convert.ledger import Ledger, Record, group_of, stamp
from shardify.convert.options import Options, load_options
from shardify.convert.plan import GroupPlan, plan_groups
from shardify.convert.revisit import revisit
from shardify.format import Manifest
from shardify.format.dataset import read_manifest
from shardify.format.manifest import FORMAT_VERSION, MANIFEST, encode_manifest, missing_files
from shardify.format.schema import Schema
from shardify.manage.publish import check_publishable, seal
from shardify.sources import Source, SourceError, open_source
from shardify.storage import FileInfo, Location, Store, open_store

log = logging.getLogger("shardify")


@dataclass(frozen=True)
class Outcome:
    status: Literal["planned", "converted", "part done", "unchanged", "rebuilt"]
    groups: Sequence[GroupPlan] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)


def convert(
    source: Location | Source,
    dest: Location,
    /,
    *,
    config: Location | None = None,
    progress: bool = True,
    **options: Any,
) -> Outcome:
    """Convert a release, or a `Source` of your own, into shards at `dest`.

    The options are those of `shardify convert`, with `_` for `-`. Run again, it finishes what an
    earlier run left undone.
    """
    settings = load_options(config, options)
    opened = source if isinstance(source, Source) else open_source(source, settings.source)
    plans = plan_groups(opened, settings)
    if settings.dry_run:
        return Outcome("planned", plans)
    store = open_store(dest, writable=True, public=settings.public, scratch=settings.scratch)
    try:
        return _complete(Job(opened, store, plans, settings, progress))
    finally:
        store.flush()


def _complete(job: Job) -> Outcome:
    files = job.files()
    if MANIFEST in files:
        manifest = read_manifest(job.store)
        return Outcome(
            "rebuilt" if revisit(job, manifest, files) else "unchanged", job.plans, manifest
        )
    job.ledger.check_vacant(files)
    try:
        with job.locked():
            files = job.files()  # another job may have come and gone since the first look
            if MANIFEST not in files:
                job.ledger.check_vacant(files)
                return _work(job)
    except StorageError:
        # Two parts may end together, and one then clears away the other's files.
        if job.options.part is None or MANIFEST not in job.files():
            raise
        return _finished_by_another(job)
    return _complete(job)


def _work(job: Job) -> Outcome:
    job.ledger.begin(job.identity, job.files())
    records = job.ledger.records()
    files = job.files()
    # The records go only after the manifest has come, so without one they were all there.
    if MANIFEST in files:
        return _finished_by_another(job)
    job.check_still_there(r.result.info for r in records.values() if r.result.info)
    with start_workers(job.options.threads) as workers:
        todo = [
            p for p in job.own_plans if not _is_done(job, p, records.get(p.name), files, workers)
        ]
    names = {plan.name for plan in todo}
    job.ledger.forget(names, files)
    job.ledger.remove_leftovers(files, names)

    # The other parts fill the same disk.
    unfinished = {
        p.name: p.estimated_bytes for p in job.plans if p.name in names or p.name not in records
    }
    elsewhere = unfinished.keys() - names
    written = sum(file.size for path, file in files.items() if group_of(path) in elsewhere)
    job.store.check_room(sum(unfinished.values()) - written)
    task = partial(_convert_group, job.source, job.store, job.options)
    job.execute(Writing(job.store, task), todo)
    return _finish(job)


def _finished_by_another(job: Job) -> Outcome:
    job.ledger.end()
    return Outcome("converted", job.plans, read_manifest(job.store))


def _is_done(
    job: Job, plan: GroupPlan, record: Record | None, files: dict[str, FileInfo], workers: Workers
) -> bool:
    if record is None or record.result.planned != plan.scene_names:
        return False
    result = record.result
    if result.info:
        stored = (*result.info.shards, result.info.index, *result.meshes)
        if missing_files(stored, files):
            return False
        touched = {s.name for s in plan.scenes if stamp(s) != record.stamps[s.name]}
        if suspects := touched - result.bad.keys():
            recheck.check_unchanged(job, plan, workers, result.info, suspects)
    return not recheck.any_mended(job, plan, workers, result.bad)


def _finish(job: Job) -> Outcome:
    job.store.flush()
    records = job.ledger.records()
    results = [
        records[plan.name].result
        for plan in job.plans
        if plan.name in records and records[plan.name].result.planned == plan.scene_names
    ]
    complete = len(results) == len(job.plans)
    if not complete and MANIFEST in job.files():
        return _finished_by_another(job)
    own = {plan.name for plan in job.own_plans}
    bad = {n: why for r in results if complete or r.name in own for n, why in r.bad.items()}
    if bad and (not job.options.skip_bad or (complete and not any(r.info for r in results))):
        raise _bad_scenes(bad, len(job.plan_of_scene))
    if not complete:
        return Outcome("part done", job.plans)

    manifest = _manifest(job, results, bad)
    job.ledger.remove_leftovers(
        job.files().keys() - {MANIFEST, *(f.path for f in manifest.files())}
    )
    seal(job.store, encode_manifest(manifest))
    job.ledger.end()
    _report_gaps(results)
    return Outcome("converted", job.plans, read_manifest(job.store))


def _manifest(job: Job, results: Sequence[GroupResult], bad: dict[str, str]) -> Manifest:
    groups = tuple(result.info for result in results if result.info)
    fields = {field for group in groups for scene in group.scenes for field in scene.fields}
    Schema(groups)  # refuses a field whose shape differs from group to group
    meshes = {mesh.name: mesh for result in results for mesh in result.meshes}
    return Manifest(
        format_version=FORMAT_VERSION,
        source=job.source.name,
        credit=job.source.credit,
        encoding=job.options.encoding,
        shard_size=job.options.shard_bytes,
        fields=tuple(field for field in job.plans[0].wanted if field in fields),
        splits=dict(Counter(group.split for group in groups for _ in group.scenes)),
        groups=groups,
        meshes=tuple(meshes[name] for name in sorted(meshes)),
        skipped=dict(sorted(bad.items())),
        extras=job.source.extras(),
    )


def _convert_group(
    source: Source, store: Store, options: Options, plan: GroupPlan, workers: Workers
) -> None:
    converter = GroupConverter(source, plan, options, workers, store.create)
    converter.workspace.check_mesh = partial(check_publishable, store, options.allow_restricted)
    result = converter.run()
    Ledger(store).record(plan, result)


def _bad_scenes(bad: dict[str, str], total: int) -> SourceError:
    lines = "".join(f"\n  {name}: {cause}" for name, cause in sorted(bad.items()))
    return SourceError(
        f"{len(bad)} of {total} scenes cannot be converted, so no manifest was written:{lines}\n"
        "Mend or download those files and run the same command again, which keeps the finished "
        "work; or add --skip-bad to go on without them."
    )


def _report_gaps(results: Sequence[GroupResult]) -> None:
    gaps: dict[str, set[str]] = {}
    for result in results:
        for kind, items in result.gaps.items():
            gaps.setdefault(kind, set()).update(items)
    for kind, names in gaps.items():
        log.warning("%s: %d, such as %s.", kind, len(names), min(names))
