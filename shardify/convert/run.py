"""A conversion from start to finish, wherever an earlier run left it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shardify.common.errors import StorageError
from shardify.convert.arguments import check_place, checked_source
from shardify.convert.finish import bad_scenes, write_manifest
from shardify.convert.job import Job
from shardify.convert.listing import chosen_scenes
from shardify.convert.options import load_options
from shardify.convert.plan import GroupPlan, plan_groups
from shardify.convert.resume import check_records, convert_groups, results_of
from shardify.convert.revisit import check_same_job, revisit
from shardify.convert.splitting import assign_splits, former_splits, report_empty
from shardify.format import Manifest
from shardify.format.dataset import read_manifest
from shardify.format.manifest import MANIFEST
from shardify.sources import Source
from shardify.sources.blame import blame
from shardify.storage import FileInfo, Location, open_store


@dataclass(frozen=True)
class Outcome:
    status: Literal["planned", "converted", "part done", "unchanged", "rebuilt", "extended"]
    groups: Sequence[GroupPlan] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)


def convert(
    source: Location | Source,
    dest: Location,
    /,
    *,
    config: Location | Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Outcome:
    """Convert a release, or a `Source` of your own, into shards at `dest`.

    The options are those of `shardify convert`, with `_` for `-`. Run again, it finishes what an
    earlier run left undone.
    """
    settings = load_options(config, options)
    check_place("DEST", dest)
    try:
        opened = checked_source(source, settings.source)
        scenes = chosen_scenes(opened, settings)
    except OSError as error:
        raise blame(error, "the source's list of scenes") from error
    splits = assign_splits(opened, scenes, settings)
    plans = plan_groups(opened, scenes, splits.of_scenes, settings)
    if settings.dry_run:
        report_empty(splits, {plan.split for plan in plans}, settings)
        return Outcome("planned", plans)
    store = open_store(dest, writable=True, public=settings.public, scratch=settings.scratch)
    try:
        files = {file.path: file for file in store.list_files()}
        manifest = read_manifest(store) if MANIFEST in files else None
        if manifest and manifest.format_version == 1:
            plans = plan_groups(opened, scenes, former_splits(opened, scenes, settings), settings)
        outcome = _complete(Job(opened, store, plans, settings, progress), files, manifest)
    finally:
        store.flush()
    if outcome.manifest and outcome.status == "converted":
        report_empty(splits, outcome.manifest.splits, settings)
    return outcome


def _complete(job: Job, files: dict[str, FileInfo], manifest: Manifest | None) -> Outcome:
    if manifest:
        status, manifest = revisit(job, manifest, files)
        return Outcome(status, job.plans, manifest)
    job.ledger.check_vacant(files)
    try:
        with job.locked(), job.ledger.claimed(job.identity, *job.options.part_numbers):
            files = job.files()  # another job may have come and gone since the first look
            if MANIFEST not in files:
                job.ledger.check_vacant(files)
                return _work(job)
    except StorageError:
        # Two parts may end together, and one then clears away the other's files.
        if job.options.part is None or MANIFEST not in job.files():
            raise
        return _finished_by_another(job)
    return _complete(job, job.files(), read_manifest(job.store))


def _work(job: Job) -> Outcome:
    records = job.ledger.records()
    files = job.files()
    # The records go only after the manifest has come, so without one they were all there.
    if MANIFEST in files:
        return _finished_by_another(job)
    job.ledger.begin(job.identity, files)
    job.check_still_there(r.result.info for r in records.values() if r.result.info)
    convert_groups(job, job.plans, records, files)
    return _finish(job)


def _finished_by_another(job: Job) -> Outcome:
    job.ledger.end()
    manifest = read_manifest(job.store)
    check_same_job(job, manifest)
    return Outcome("converted", job.plans, manifest)


def _finish(job: Job) -> Outcome:
    records = job.ledger.records()
    results = results_of(job.plans, records)
    complete = len(results) == len(job.plans)
    if not complete and MANIFEST in job.files():
        return _finished_by_another(job)
    own = {plan.name for plan in job.share_of(job.plans)}
    bad = {n: why for r in results if complete or r.name in own for n, why in r.bad.items()}
    if bad and (not job.options.skip_bad or (complete and not any(r.info for r in results))):
        raise bad_scenes(bad, len(job.plan_of_scene))
    if not complete:
        return Outcome("part done", job.plans)

    check_records(job, job.plans, records, unstamped_too=False)  # other parts may be days old
    manifest = write_manifest(job, results, bad)
    job.ledger.end()
    return Outcome("converted", job.plans, manifest)
