"""Third stage: members' bytes into their slots of a stack, in our convention."""

import time
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from loaders.augment.rows import Allocate, torch_dtype
from loaders.stages.fetch import Reads
from loaders.stages.request import Member, Stack
from loaders.stages.running_sum import sum_rows
from loaders.stages.stats import Meter
from shardify.codecs.png import Png
from shardify.common.arrays import Array
from shardify.common.errors import DamagedDataError
from shardify.format import Column
from shardify.format.dataset import naming_sample
from shardify.format.decoder import Decoder, Decoders
from shardify.format.schema import Schema


class TorchDecoder(Decoder):
    """The same results. torch does two steps over ten times as fast as NumPy."""

    def __init__(self, column: Column) -> None:
        super().__init__(column)
        if isinstance(self.codec, Png):
            self.codec.sum_rows = sum_rows

    def to_convention(self, stored: Array, room: Array) -> None:
        if stored.dtype == np.float16:
            torch.from_numpy(room).copy_(torch.from_numpy(np.require(stored, requirements="W")))
            stored = room
        super().to_convention(stored, room)


def allocate_stack(stack: Stack, schema: Schema, staging: Allocate) -> dict[str, Tensor]:
    """(slots, H, W, [C]) for each map: channels come last, as they are stored."""
    tensors = {}
    for name in schema.map_fields:
        shape = len(stack.slots), *stack.example.size_of(name), *schema.columns[name].shape
        tensors[name] = staging(shape, torch_dtype(schema.dtype(name)))
    for name, slot in stack.gaps:
        schema.kinds[name].blank(tensors[name].numpy()[slot])
    return tensors


def decode_members(
    members: Iterable[Member],
    reads: Reads,
    arrays: Mapping[str, Array],
    decoders: Decoders,
    meter: Meter,
) -> list[tuple[Member, DamagedDataError]]:
    """Fill the stack's `arrays`, and return the members that are damaged."""
    damaged, reading, start = [], 0.0, time.perf_counter()
    for member in members:
        dataset, scene, frame, field, span, slots = member
        try:
            with naming_sample(scene.key(frame)):
                asked = time.perf_counter()
                data = reads[dataset, span].take(span)
                reading += time.perf_counter() - asked
                rooms = {position: arrays[field][slots[position]] for position in sorted(slots)}
                decoders.get(scene, field).decode_into(data, rooms)
        except DamagedDataError as error:
            damaged.append((member, error))
    meter.add(reading_seconds=reading, decoding_seconds=time.perf_counter() - start - reading)
    return damaged
