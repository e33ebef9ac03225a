"""How many threads and batches fit in the memory that the user allows."""

import math
from dataclasses import dataclass

import torch

from loaders.augment.warp import BAND_PIXELS
from loaders.stages.context import Setup
from shardify.common.arrays import Size

BAND_BYTES_PER_PIXEL = 250
"""A warp's temporaries, with depth and normals."""
PICTURE_BYTES_PER_PIXEL = 12


@dataclass(frozen=True)
class Budget:
    workers: int
    connections: int
    decoded: int
    """Batches that are being decoded, or wait for the consumer."""
    fetched: int
    """Batches beyond those, whose bytes are being fetched."""


def divide_memory(
    allowed: int,
    setup: Setup,
    source: Size,
    device: torch.device,
    *,
    batch_size: int,
    workers: int,
    connections: int,
) -> Budget:
    """Half for decoded batches, a quarter for fetched bytes, and a quarter for the workers."""
    settings, schema, recipe = setup.settings, setup.schema, setup.recipe
    frames = batch_size * settings.clip_length * (settings.views or 1)
    channels = {name: math.prod(schema.columns[name].shape) for name in schema.map_fields}
    pixels = math.prod(source)
    stored = pixels * sum(count * schema.dtype(name).itemsize for name, count in channels.items())
    held, scratch = stored, 2 * stored
    if device.type == "cpu":  # it renders too, and the finished batches wait in its memory
        output = recipe.output_pixels(source)
        colour = 3 * recipe.rgb_dtype.itemsize
        fields = {*settings.fields, *channels}
        held += output * sum(colour if f == "rgb" else 4 * channels.get(f, 3) for f in fields)
        if not recipe.is_idle:
            pictures = 6 if recipe.config.photometric else 2
            scratch += BAND_BYTES_PER_PIXEL * min(output, BAND_PIXELS)
            scratch += PICTURE_BYTES_PER_PIXEL * pictures * output

    def affordable(share: float, each: int, least: int = 1) -> int:
        return max(least, int(share * allowed) // max(1, each))

    workers = min(workers, affordable(1 / 4, scratch, least=2))
    tasks = frames // settings.clip_length if setup.has_video else frames  # a clip decodes as one
    decoded = min(2 + math.ceil(2 * workers / tasks), affordable(1 / 2, frames * held))
    fetched = min(1 + math.ceil(2 * connections / frames), affordable(1 / 4, frames * stored))
    return Budget(workers, connections, decoded, fetched)
