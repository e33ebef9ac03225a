"""Making one batch: read, decode each distinct frame once, augment, and hand over."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from loaders.augment.augmenter import IMAGE_FIELDS, Augmenter, Draws, camera_labels
from loaders.augment.lazy import lazy
from loaders.augment.rows import Rows, take_rows, upload
from loaders.batch import Batch
from loaders.decode import decode_into, decoded_layout
from loaders.fetch import Fetcher
from loaders.labels import Window, best_caption, by_clip, gather_cameras
from loaders.plan import Step
from loaders.settings import ClipSettings
from loaders.stats import Meter
from loaders.tasks import TaskGraph
from loaders.tracks.stage import TrackStage
from loaders.transfer import Tensors, Transfer
from shardify.common.errors import DamagedDataError
from shardify.format import Dataset, StoredScene
from shardify.format.dataset import naming_sample
from shardify.format.fields import MEMBERS_OF_FIELD

TASK_PIXELS = 250_000
"""Small frames are worked on several at a time, so that Python's share stays small."""

FrameId = tuple[Dataset, StoredScene, int]


@dataclass(frozen=True)
class Context:
    """What all batches of a pass share."""

    settings: ClipSettings
    augmenter: Augmenter
    extrapolated: bool
    transfer: Transfer
    fetcher: Fetcher
    workers: Executor
    meter: Meter


@dataclass
class _Part:
    """The frames of one source size."""

    size: tuple[int, int]
    slots: dict[FrameId, int] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)
    slot_of_row: list[int] = field(default_factory=list)


class Assembly:
    def __init__(self, context: Context, step: Step) -> None:
        """Starts the reads."""
        self._context, self.step = context, step
        settings = context.settings
        self._fields = [name for name in IMAGE_FIELDS if name in settings.stored_fields]
        self._windows: list[Window] = [
            (c.dataset, v, c.frames) for c in step.clips for v in c.views
        ]
        parts: dict[tuple[int, int], _Part] = {}
        row = 0
        for dataset, scene, frames in self._windows:
            part = parts.setdefault(scene.info.size, _Part(scene.info.size))
            part.rows += range(row, row := row + len(frames))
            part.slot_of_row += [
                part.slots.setdefault((dataset, scene, f), len(part.slots)) for f in frames
            ]
        self._parts = list(parts.values())

        members = [MEMBERS_OF_FIELD[name][0] for name in self._fields]
        self._spans = {
            (dataset, scene, frame): [dataset.span(scene, frame, member) for member in members]
            for part in self._parts
            for dataset, scene, frame in part.slots
        }
        self.reads = context.fetcher.start(
            (id_[0], s) for id_, spans in self._spans.items() for s in spans
        )
        self._tracks = None
        if "tracks" in settings.stored_fields:
            self._tracks = TrackStage(settings, self._windows, context.fetcher)

        self.damaged: dict[int, DamagedDataError] = {}
        """By the clip's place in the batch."""
        self._graph = TaskGraph()
        self._receive: Callable[[], Tensors] = list

    def start(self) -> None:
        """Starts the decoding."""
        context = self._context
        self._cameras = gather_cameras(self._windows, extrapolated=context.extrapolated)
        self._size = self._parts[0].size if context.augmenter.is_idle else self._draws.geometry.size
        self._staged: Tensors = []
        for part in self._parts:
            layouts = {name: decoded_layout(name, part.size) for name in self._fields}
            self._staged.append(
                {
                    n: context.transfer.staging((len(part.slots), *s), d)
                    for n, (s, d) in layouts.items()
                }
            )
        if context.transfer.renders_in_workers:
            self._allocate(self._staged)

        graph = self._graph
        for part, staged in zip(self._parts, self._staged, strict=True):
            frames, per_task = list(part.slots.items()), max(1, TASK_PIXELS // math.prod(part.size))
            arrays = [tensor.numpy() for tensor in staged.values()]
            decodes = [
                graph.add(partial(self._decode, frames[n : n + per_task], arrays))
                for n in range(0, len(frames), per_task)
            ]
            if context.transfer.renders_in_workers and self._to_render:
                for chunk in self._chunks(part):
                    earlier = [
                        decodes[n] for n in {slot // per_task for slot in part.slot_of_row[chunk]}
                    ]
                    graph.add(partial(self._render, part, staged, chunk), earlier)
        if self._tracks:
            for window in range(len(self._windows)):
                graph.add(partial(self._load_surface, self._tracks, window))
        graph.start(context.workers, self._seal)

    @lazy
    def _draws(self) -> Draws:
        """Never made for frames that go out as they were decoded."""
        return self._context.augmenter.draw(
            self.step.clip_keys,
            self.step.batch_key,
            self._context.settings.views or 1,
            np.array([scene.info.size for _, scene, _ in self._windows]),
            self._cameras["K"],
            self._cameras["distortion"],
        )

    def wait(self, seconds: float) -> bool:
        """Whether there is a batch to hand over, or `damaged` clips."""
        return self._graph.wait(seconds)

    def hand_over(self) -> Batch:
        """On the consumer's thread, and so on its CUDA stream."""
        if not self._context.transfer.renders_in_workers:
            received = self._receive()
            staged, surfaces = received[: len(self._parts)], received[len(self._parts) :]
            self._allocate(staged)
            for part, images in zip(self._parts, staged, strict=True):
                if self._to_render:
                    self._render(part, images, slice(None))
            self._batch = self._complete(surfaces)
        return self._batch

    def _decode(self, frames: list[tuple[FrameId, int]], arrays: list[Any]) -> None:
        reading = 0.0
        start = time.perf_counter()
        for (dataset, scene, frame), slot in frames:
            try:
                with naming_sample(scene.key(frame)):
                    for name, span, out in zip(
                        self._fields, self._spans[dataset, scene, frame], arrays, strict=True
                    ):
                        asked = time.perf_counter()
                        data = self.reads[dataset, span].take(span)
                        reading += time.perf_counter() - asked
                        decode_into(
                            out[slot],
                            name,
                            data,
                            dataset.manifest.conventions,
                            packed=dataset.packed,
                        )
            except DamagedDataError as error:
                for place, clip in enumerate(self.step.clips):
                    if scene in clip.views and frame in clip.frames:
                        self.damaged[place] = error
        self._context.meter.add(
            reading_seconds=reading, decoding_seconds=time.perf_counter() - start - reading
        )

    def _load_surface(self, tracks: TrackStage, window: int) -> None:
        start = time.perf_counter()
        try:
            tracks.load(window)
        except DamagedDataError as error:
            self.damaged[window // (self._context.settings.views or 1)] = error
        self._context.meter.add_since("decoding_seconds", start)

    def _chunks(self, part: _Part) -> list[slice]:
        """Within clips, so that no rounding depends on what else is in the batch."""
        per_task = max(1, TASK_PIXELS // math.prod(self._size))
        exact = self._context.augmenter.is_idle and "rays" not in self._to_render
        run = len(part.rows) if exact else self._context.settings.clip_length
        return [
            slice(first + n, first + min(n + per_task, run))
            for first in range(0, len(part.rows), run)
            for n in range(0, run, per_task)
        ]

    def _allocate(self, staged: Tensors) -> None:
        context, part = self._context, self._parts[0]
        images = {name: _channels_first(tensor) for name, tensor in staged[0].items()}
        names = [*images, "valid", *(["rays"] if "rays" in context.settings.fields else [])]
        self._out: dict[str, Tensor] = {}
        if context.augmenter.is_idle:
            self._out["valid"] = context.transfer.empty((len(part.rows), *part.size), torch.bool)
            if len(part.slots) == len(part.rows):  # the decoders' buffers are the batch
                same_type = context.augmenter.rgb_dtype == torch.uint8
                self._out |= {name: t for name, t in images.items() if name != "rgb" or same_type}
        rest = [name for name in names if name not in self._out]
        count = len(self._windows) * context.settings.clip_length
        self._to_render = context.augmenter.allocate(
            rest, count, self._size, images, context.transfer.empty
        )
        self._out |= self._to_render

    def _render(self, part: _Part, staged: dict[str, Tensor], chunk: slice) -> None:
        if self.damaged:
            return
        start = time.perf_counter()
        rows: Rows = np.array(part.rows[chunk])
        slots: Rows = np.array(part.slot_of_row[chunk])
        images = {
            n: _channels_first(take_rows(t, slots))
            for n, t in staged.items()
            if n in self._to_render
        }
        self._context.augmenter.render(images, part.size, self._draws[rows], self._to_render, rows)
        self._context.meter.add_since("augmenting_seconds", start)

    def _seal(self) -> None:
        if not self.damaged:
            transfer = self._context.transfer
            surfaces = (
                self._tracks.stage(self._draws.geometry, transfer.staging) if self._tracks else []
            )
            if transfer.renders_in_workers:
                self._batch = self._complete(surfaces)
            else:
                self._receive = transfer.send(self._staged + surfaces)
        self._staged = []

    def _complete(self, surfaces: Tensors) -> Batch:
        context, settings, clips = self._context, self._context.settings, self.step.clips
        device, out = context.transfer.device, self._out
        if "valid" not in self._to_render:
            out["valid"].fill_(True)
        cameras = {name: v.reshape(-1, *v.shape[2:]) for name, v in self._cameras.items()}
        if not context.augmenter.is_idle:
            poses, scaling = cameras["world_from_camera"], cameras["image_from_original"]
            cameras |= camera_labels(self._draws.geometry, poses, scaling)
        out |= {name: upload(values, device) for name, values in cameras.items()}
        out["frame"] = upload(
            np.array([frames for *_, frames in self._windows]).reshape(-1), device
        )
        out = {name: tensor.unflatten(0, (len(self._windows), -1)) for name, tensor in out.items()}
        if self._tracks:
            start = time.perf_counter()
            out |= self._tracks.finish(out, surfaces, self._draws.geometry, context.transfer.empty)
            context.meter.add_since("augmenting_seconds", start)
        if settings.views:
            out = {name: tensor.unflatten(0, (len(clips), -1)) for name, tensor in out.items()}
        batch: dict[str, Any] = {
            **out,
            "scene": by_clip([scene.info.name for _, scene, _ in self._windows], settings.views),
            "padding": upload(np.array([clip.padding for clip in clips]), device),
            "dataset": upload(np.array([clip.source for clip in clips]), device),
        }
        if "caption" in settings.fields:
            batch["caption"] = by_clip(
                [best_caption(window) for window in self._windows], settings.views
            )
        return cast(Batch, batch)


def _channels_first(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2) if frames.ndim == 4 else frames
