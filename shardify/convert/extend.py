"""Putting more scenes into a finished dataset: in new groups, and then a new manifest."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from shardify.convert.finish import write_manifest
from shardify.convert.job import Job
from shardify.convert.ledger import DestinationError
from shardify.convert.resume import convert_groups, results_of
from shardify.format import Manifest
from shardify.format.manifest import FORMAT_VERSION
from shardify.manage.publish import CARD, dataset_card
from shardify.sources.base import stand_in_for


def check_extendable(job: Job, manifest: Manifest, names: Collection[str]) -> None:
    lead = f"{job.store.url} lacks scenes that are sound now, such as {min(names)}"
    if manifest.format_version < FORMAT_VERSION:
        raise DestinationError(
            f"{lead}, and its format version, {manifest.format_version}, takes no more. "
            "It is whole otherwise. Convert to a new destination to have them."
        )
    if job.options.part_numbers[1] > 1:
        raise DestinationError(f"{lead}. Run the command once without --part to add them.")


def extend(job: Job, manifest: Manifest, names: Collection[str]) -> Manifest:
    """Needs the job's lock. No stored file changes, so whoever reads the dataset can go on."""
    numbers: Counter[str] = Counter()
    for group in manifest.groups:
        numbers[group.split] = max(numbers[group.split], int(group.name.partition("/")[2]) + 1)
    plans = []
    for plan in job.plans:
        if (new := plan.narrowed(names)).scenes:
            plans.append(replace(new, name=f"{plan.split}/{numbers[plan.split]:05d}"))
            numbers[plan.split] += 1

    convert_groups(job, plans, job.ledger.records(), job.files())
    results = results_of(plans, job.ledger.records())
    replaced = {*names, *map(stand_in_for, names)}
    skipped = {name: cause for name, cause in manifest.skipped.items() if name not in replaced}
    skipped |= {name: cause for result in results for name, cause in result.bad.items()}
    extended = write_manifest(job, results, skipped, manifest)
    # A card names every group. One that its owner has written or edited is kept.
    if job.store.is_hub and job.store.read(CARD) == dataset_card(manifest).encode():
        job.store.write(CARD, dataset_card(extended).encode())
    return extended
