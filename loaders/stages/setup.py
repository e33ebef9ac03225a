"""From a plan and a user's choices to what the stages need."""

from loaders.augment.recipe import Recipe
from loaders.sampling.plan import Plan
from loaders.stages.buffers import BufferPool
from loaders.stages.context import Setup
from loaders.stages.decode import TorchDecoder
from loaders.stages.stats import Meter
from shardify.format.decoder import Decoders
from shardify.format.schema import Schema
from shardify.storage import Location
from shardify.storage.cache import Cache


def make_setup(
    plan: Plan,
    recipe: Recipe,
    memory: int,
    *,
    cache_dir: Location | None = None,
    cache_bytes: int = 0,
    extrapolated: bool = False,
    skip_damaged: bool = False,
) -> Setup:
    # All groups, so that a batch's keys and types are the same for every split.
    groups = [group for dataset in plan.datasets for group in dataset.manifest.groups]
    caches = {
        dataset: Cache(cache_dir, cache_bytes, dataset.manifest.first_checksum)
        for dataset in plan.datasets
        if cache_dir
    }
    return Setup(
        settings=plan.settings,
        schema=Schema(groups, plan.settings.stored_fields),
        decoders=Decoders(TorchDecoder),
        recipe=recipe,
        buffers=BufferPool(memory // 2),
        meter=Meter(),
        caches=caches,
        extrapolated=extrapolated,
        skip_damaged=skip_damaged,
        has_video=plan.has_video,
    )
