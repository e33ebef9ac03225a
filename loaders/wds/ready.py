"""A `wds.DataPipeline` that gives every rank the same number of steps."""

from collections.abc import Iterator, Sequence
from random import Random

import numpy as np
import torch
import webdataset

from loaders.augment.keyed import Keys
from loaders.fetch import join_spans
from loaders.ranks import Ranks, find_ranks
from loaders.settings import ClipSettings, whole_number
from loaders.wds.stages import Sample, collate, decode, image_fields
from loaders.windows import Windows
from shardify.format import Dataset, StoredScene
from shardify.format.dataset import naming_sample
from shardify.format.fields import MEMBERS_OF_FIELD
from shardify.storage import DamagedDataError, Location, SettingError

MAX_WORKERS = 1024
FRAMES_PER_READ = 8


class ClipStream(torch.utils.data.IterableDataset[list[Sample]]):
    """The first stage: this worker's share of the epoch, as undecoded clips, scene by scene.

    Shares are cut by counting clips, not shards, and each member is read by its place in the
    index, so a short shard is an error and not an early end.
    """

    def __init__(
        self,
        windows: Windows,
        settings: ClipSettings,
        batch_size: int,
        seed: int,
        ranks: tuple[int | None, int | None],
        buffer: int,
    ) -> None:
        self._windows, self._settings, self._batch_size, self._seed = (
            windows,
            settings,
            batch_size,
            seed,
        )
        self._given_ranks, self._buffer = ranks, buffer
        # Shared, so that persistent workers see `set_epoch`, and fresh ones count their passes.
        self.epochs = torch.zeros(MAX_WORKERS, dtype=torch.int64).share_memory_()

    def steps(self) -> int:
        slots = self._batch_size * find_ranks(*self._given_ranks).world_size
        if len(self._windows) < slots:
            raise SettingError(
                f"{len(self._windows)} clips are too few for one step of {slots}. "
                "Lower batch_size or clip_hop, or use fewer ranks."
            )
        return len(self._windows) // slots

    def __iter__(self) -> Iterator[list[Sample]]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch = int(self.epochs[worker])
        self.epochs[worker] += 1
        key, ranks = Keys.of(self._seed).child(epoch), find_ranks(*self._given_ranks)
        seed = key.child("buffer").child(ranks.rank).child(worker).values.item()
        shuffle = webdataset.shuffle(self._buffer, initial=self._buffer // 4, rng=Random(seed))
        yield from shuffle(self._clips(key, ranks, worker, workers))

    def _clips(self, key: Keys, ranks: Ranks, worker: int, workers: int) -> Iterator[list[Sample]]:
        windows, steps, random = self._windows, self.steps(), key.generator()
        by_scene = np.split(
            np.arange(len(windows)), np.cumsum([len(r.picks) for r in windows.reels])[:-1]
        )
        order = np.concatenate([by_scene[n] for n in random.permutation(len(by_scene))])
        order = np.roll(order, random.randint(len(order)))  # so that any clip may be left over
        first, end = (
            (ranks.rank * steps + steps * n // workers) * self._batch_size
            for n in (worker, worker + 1)
        )
        per_read = max(1, FRAMES_PER_READ // self._settings.clip_length)
        held: dict[tuple[StoredScene, int], Sample] = {}
        for start in range(first, end, per_read):
            numbers = order[start : min(end, start + per_read)]
            found = [
                (views[0], frames)
                for views, frames in windows.locate(numbers, key, key.child(numbers))
            ]
            wanted = dict.fromkeys((scene, frame) for scene, frames in found for frame in frames)
            held = {id_: held[id_] for id_ in wanted if id_ in held}  # overlapping clips read once
            held |= self._read([id_ for id_ in wanted if id_ not in held])
            yield from ([held[scene, frame] for frame in frames] for scene, frames in found)

    def _read(self, frames: list[tuple[StoredScene, int]]) -> dict[tuple[StoredScene, int], Sample]:
        dataset = self._windows.dataset
        samples: dict[tuple[StoredScene, int], Sample] = {
            (s, f): {"__key__": s.key(f)} for s, f in frames
        }
        members = [MEMBERS_OF_FIELD[field][0] for field in self._settings.fields]
        owners = {
            dataset.span(*id_, member): (samples[id_], member)
            for id_ in frames
            for member in members
        }
        for run in join_spans(owners):
            try:
                pieces = dataset.read(run)
            except DamagedDataError:
                pieces = []
                for span in run:  # which of them?
                    with naming_sample(owners[span][0]["__key__"]):
                        pieces += dataset.read([span])
            for span, data in zip(run, pieces, strict=True):
                sample, member = owners[span]
                sample[dataset.stored_name(member)] = data
        return samples


class Pipeline(webdataset.DataPipeline):  # type: ignore[misc]
    def __len__(self) -> int:
        """Batches for each rank."""
        return int(self.pipeline[0].steps())

    def set_epoch(self, epoch: int) -> None:
        self.pipeline[0].epochs.fill_(epoch)


def pipeline(
    dataset: Location,
    split: str | None = "train",
    *,
    batch_size: int = 1,
    clip_length: int = 1,
    clip_stride: int = 1,
    clip_hop: int | None = None,
    fields: Sequence[str] = ("rgb",),
    shuffle_buffer: int = 256,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> Pipeline:
    """Training batches, for `DataLoader(pipeline, batch_size=None, num_workers=N)`.

    `shuffle_buffer` counts the undecoded clips that each worker holds.
    """
    length, stride = (
        whole_number("clip_length", clip_length),
        whole_number("clip_stride", clip_stride),
    )
    hop = length * stride if clip_hop is None else whole_number("clip_hop", clip_hop)
    settings = ClipSettings(
        split, (), tuple(image_fields(fields)), length, (stride, stride), hop, shuffle=True
    )
    opened = Dataset(dataset)
    stream = ClipStream(
        Windows(opened, settings),
        settings,
        whole_number("batch_size", batch_size),
        seed,
        (rank, world_size),
        whole_number("shuffle_buffer", shuffle_buffer),
    )
    stream.steps()  # refuse too small a dataset now
    return Pipeline(
        stream,
        decode(opened, settings.fields),
        webdataset.batched(batch_size, collate, partial=False),
    )
