"""A `wds.DataPipeline` that gives every rank the same number of steps."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from random import Random
from typing import Any

import numpy as np
import torch
import webdataset

from loaders.fetch import join_spans
from loaders.ranks import find_ranks
from loaders.settings import ClipSettings, whole_number
from loaders.wds.stages import Sample, collate, decode, image_fields
from loaders.windows import Ints, Windows
from shardify.common.errors import DamagedDataError, SettingError
from shardify.common.keyed import Keys
from shardify.format import Dataset, StoredScene
from shardify.format.dataset import naming_sample
from shardify.format.fields import MEMBERS_OF_FIELD
from shardify.storage import Location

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
        # Shared with the workers: the last `set_epoch`; and the last pass's id, above a count.
        self._shared = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._own_passes = 0

    def set_epoch(self, epoch: int) -> None:
        self._shared.copy_(torch.tensor([whole_number("epoch", epoch, 0), 0]))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask."""
        ranks = find_ranks(*self._given_ranks)
        return vars(self) | ({"_given_ranks": astuple(ranks)} if ranks.world_size > 1 else {})

    def _count_pass(self, worker_seed: int) -> int:
        """Passes since `set_epoch`. The workers of one pass all read, and write, the same."""
        self._own_passes += 1
        pass_id = 1 + (worker_seed + self._own_passes) % 2**30
        last_id, count = divmod(int(self._shared[1]), 2**32)
        count += last_id != pass_id
        self._shared[1] = pass_id * 2**32 + count
        return count

    def steps(self) -> int:
        slots = self._batch_size * find_ranks(*self._given_ranks).world_size
        if len(self._windows) < slots:
            raise SettingError(
                f"{len(self._windows)} clips are too few for one step of {slots}. "
                "Lower batch_size or clip_hop, or use fewer ranks."
            )
        if self._batch_size > 1 and len(self._windows.sizes) > 1:
            raise SettingError(
                "The scenes differ in size. Use batch_size=1, or ClipLoader's size=."
            )
        return len(self._windows) // slots

    def __iter__(self) -> Iterator[list[Sample]]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        ranks = find_ranks(*self._given_ranks)
        epoch_key = Keys.of(self._seed).child(int(self._shared[0]))
        key = epoch_key.child(self._count_pass(info.seed - info.id if info else 0))

        # The epoch deals the scenes out, and the pass only reorders a rank's own, so ranks stay
        # disjoint even if one of them has made more passes.
        reels, steps, random = self._windows.reels, self.steps(), key.child(ranks.rank).generator()
        scene_of_clip = np.repeat(np.arange(len(reels)), [len(reel.picks) for reel in reels])
        dealt = _by_scene(np.arange(len(scene_of_clip)), scene_of_clip, epoch_key.generator())
        own = _by_scene(np.array_split(dealt, ranks.world_size)[ranks.rank], scene_of_clip, random)
        own = np.roll(own, random.randint(len(own)))  # so that any clip may be left over
        first, end = (steps * n // workers * self._batch_size for n in (worker, worker + 1))
        seed = key.child("buffer").child(ranks.rank).child(worker).values.item()
        shuffle = webdataset.shuffle(self._buffer, initial=self._buffer // 4, rng=Random(seed))
        yield from shuffle(self._clips(own[first:end], key))

    def _clips(self, order: Ints, key: Keys) -> Iterator[list[Sample]]:
        windows = self._windows
        per_read = max(1, FRAMES_PER_READ // self._settings.clip_length)
        held: dict[tuple[StoredScene, int], Sample] = {}
        for start in range(0, len(order), per_read):
            numbers = order[start : start + per_read]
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


def _by_scene(clips: Ints, scene_of_clip: Ints, random: np.random.RandomState) -> Ints:
    """With the scenes shuffled, and each one's clips still in order."""
    turn = random.permutation(scene_of_clip[-1] + 1)[scene_of_clip[clips]]
    return clips[np.argsort(turn, kind="stable")]


class Pipeline(webdataset.DataPipeline):  # type: ignore[misc]
    def __len__(self) -> int:
        """Batches for each rank."""
        return int(self.pipeline[0].steps())

    def set_epoch(self, epoch: int) -> None:
        self.pipeline[0].set_epoch(epoch)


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
