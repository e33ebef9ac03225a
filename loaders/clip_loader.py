"""The loader."""

import itertools
import math
import numbers
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from typing import Any, Literal, NoReturn

import torch

from loaders.assembly import Context
from loaders.augment.augmenter import IMAGE_FIELDS, Augmenter
from loaders.augment.config import Augment
from loaders.batch import Batch
from loaders.buffers import BufferPool
from loaders.decode import decoded_layout
from loaders.fetch import Fetcher, Reads
from loaders.pipeline import CLOSED, Depths, Pipeline
from loaders.plan import Epoch, Layout, Step
from loaders.ranks import Ranks, default_workers, find_device, find_ranks
from loaders.settings import ClipSettings, one_of, parse_fields, parse_stride, whole_number
from loaders.state import Position, load_state, save_state
from loaders.stats import Meter, Stats
from loaders.transfer import make_transfer
from loaders.windows import Windows
from shardify.common.errors import SettingError
from shardify.common.settings import parse_size
from shardify.format import Dataset
from shardify.storage import Location
from shardify.storage.cache import Cache

HUB_SHUFFLE_WINDOW = 256
OVERRUN_SHARE = 0.04
"""The most that a pass reads of the next epoch, which may never come, as a share of itself."""


class ClipLoader:
    """Batches of clips from one dataset, or from `{dataset: weight}`. See docs/loader.md."""

    batch_sampler = None  # Lightning reads it wherever there is a `sampler`

    def __init__(
        self,
        data: Location | Mapping[Any, float],
        split: str | None = "train",
        *,
        batch_size: int = 1,
        clip_length: int = 1,
        clip_stride: int | Sequence[int] = 1,
        clip_hop: int | None = None,
        fields: str | Sequence[str] = ("rgb",),
        scenes: str | Sequence[str] | None = None,
        shuffle: bool | None = None,
        shuffle_window: int | None = None,
        cover_tail: bool = False,
        steps_per_epoch: int | None = None,
        views: int | None = None,
        track_query: int = 0,
        intrinsics: Literal["measured", "extrapolated"] = "measured",
        augment: Augment = None,
        size: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        seed: int = 0,
        workers: int | None = None,
        connections: int = 32,
        prefetch: int | str = "2GB",
        rank: int | None = None,
        world_size: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        cache_dir: Location | None = None,
        cache_size: int | str = "100GB",
    ) -> None:
        length, stride = whole_number("clip_length", clip_length), parse_stride(clip_stride)
        if not -length <= whole_number("track_query", track_query, -length) < length:
            raise SettingError(
                f"track_query={track_query} lies outside clip_length={length}. Lower it."
            )
        self._settings = settings = ClipSettings(
            split=split,
            scenes=(scenes,) if isinstance(scenes, str) else tuple(scenes or ()),
            fields=parse_fields(fields),
            clip_length=length,
            clip_stride=stride,
            clip_hop=length * stride[1] if clip_hop is None else whole_number("clip_hop", clip_hop),
            shuffle=split == "train" if shuffle is None else bool(shuffle),
            cover_tail=bool(cover_tail),
            views=None if views is None else whole_number("views", views),
            track_query=track_query % length,
        )
        self.batch_size = whole_number("batch_size", batch_size)
        self._seed = whole_number("seed", seed, 0)
        self._steps = (
            None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch)
        )
        if self._steps and not settings.shuffle:
            raise SettingError(
                "steps_per_epoch needs shuffle=True: in order, each clip comes once."
            )
        self._augmenter = Augmenter(augment, size, dtype).train(settings.shuffle)
        self._extrapolated = (
            one_of("intrinsics", intrinsics, "measured", "extrapolated") != "measured"
        )
        self._skip_damaged = one_of("on_error", on_error, "raise", "skip") == "skip"
        self._workers = None if workers is None else whole_number("workers", workers)
        self._connections = whole_number("connections", connections)
        self._prefetch = parse_size(prefetch, "prefetch")
        self._given_ranks, self._given_device = (rank, world_size), device

        mix = _parse_mix(data)
        self.datasets = [Dataset(location) for location in mix]
        self._weights = list(mix.values())
        self._sources = [Windows(dataset, settings) for dataset in self.datasets]
        self._sizes = {size for windows in self._sources for size in windows.sizes}
        self._given_window = shuffle_window
        if shuffle_window is None:
            on_hub = any(dataset.store.is_hub for dataset in self.datasets)
            shuffle_window = HUB_SHUFFLE_WINDOW * on_hub
        self._window = whole_number("shuffle_window", shuffle_window, 0)
        capacity = parse_size(cache_size, "cache_size")
        self._caches = {
            d: Cache(cache_dir, capacity, d.manifest.checksum) for d in self.datasets if cache_dir
        }

        self._buffers, self._meter = BufferPool(self._prefetch), Meter()
        self._position = Position()
        self._pipeline: Pipeline | None = None
        self._overrun: Reads = {}
        _ = self.device, len(self)  # refuse a bad set-up now

    # Ranks and device are looked up on use: Lightning starts its ranks after the loader is made.

    @property
    def device(self) -> torch.device:
        return find_device(self._given_device)

    @property
    def ranks(self) -> Ranks:
        return find_ranks(*self._given_ranks)

    @property
    def sampler(self) -> "ClipLoader":
        """Lightning calls `loader.sampler.set_epoch`."""
        return self

    @property
    def epoch(self) -> int:
        """That of the last unfinished pass, or else of the next."""
        return self._position.epoch

    def __len__(self) -> int:
        layout = self._layout()
        whole, rest = divmod(layout.length, layout.slots)
        return whole + bool(rest and not self._settings.shuffle)

    def __getitem__(self, _: object) -> NoReturn:
        raise SettingError(_NO_DATA_LOADER)

    def set_epoch(self, epoch: int) -> None:
        """The next pass gives this epoch: from its start, or from where a loaded state says."""
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self._position.epoch:
            self._position = Position(epoch)
        elif self._position.restart_at is not None:
            self._position.restart_at = epoch

    def state_dict(self) -> dict[str, Any]:
        return save_state(self._identity(), self._position, self._position.layout or self._layout())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, layout = load_state(self._identity(), state)
        if self._given_window not in (None, layout.shuffle_window):
            raise SettingError(
                f"The saved state has shuffle_window={layout.shuffle_window}, and this loader "
                f"{self._given_window}. Leave the argument out, and the state's is used."
            )
        self._position, self._window = position, layout.shuffle_window

    def stats(self) -> Stats:
        """Totals since the loader was made. The wait for each pass's first batch is left out."""
        return self._meter.report()

    def close(self) -> None:
        """Stop a pass that is under way, and free the buffers. The loader stays usable."""
        if self._pipeline:
            self._pipeline.close()
        self._pipeline, self._overrun = None, {}
        self._buffers.clear()

    def __iter__(self) -> Iterator[Batch]:
        # A generator does nothing before its first `next`, which Lightning relies on.
        if torch.utils.data.get_worker_info() is not None:
            raise SettingError(_NO_DATA_LOADER)
        if self._pipeline:  # of a pass that was abandoned, but whose iterator lives on
            self._pipeline.close()
        if self._position.restart_at is not None:
            self._position = Position(self._position.restart_at)
        position, ranks = self._position, self.ranks
        position.layout = position.layout or self._layout()
        position.restart_at = position.epoch + 1
        epoch = self._plan(position.epoch, position.layout)
        global_batch = self.batch_size * ranks.world_size
        starts = epoch.starts(position.consumed, global_batch)

        pipeline = self._pipeline = self._start(epoch, position.consumed, len(starts), ranks)
        try:
            handed = None
            for start in starts:
                if self._pipeline is not pipeline:
                    raise SettingError(CLOSED)
                asked = time.perf_counter()
                batch = pipeline.take(skip_damaged=self._skip_damaged)
                now = time.perf_counter()
                if handed is not None:
                    self._meter.add(seconds=now - handed, waiting_seconds=now - asked)
                self._meter.add(batches=1, frames=batch["frame"].numel())
                handed, position.consumed = now, start + global_batch
                if start == starts[-1]:  # Lightning never asks for more
                    self._overrun = pipeline.finish()
                yield batch
                del batch  # so that its buffers can be used again
        finally:
            pipeline.close()
        if self._position is position:
            self._position = Position(position.restart_at)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipeline": None, "_overrun": {}}

    def _identity(self) -> dict[str, Any]:
        """All that decides which clip is at which position."""
        settings = asdict(self._settings)
        # Fields count only through the scenes and windows that they rule out.
        del settings["fields"]
        shares = [round(weight / sum(self._weights), 9) for weight in self._weights]
        return {
            "data": "+".join(dataset.manifest.checksum[:16] for dataset in self.datasets),
            "weights": str(shares),
            "clips": "+".join(windows.fingerprint for windows in self._sources),
            "seed": self._seed,
        } | {name: repr(value) for name, value in settings.items()}

    def _layout(self) -> Layout:
        """Of an epoch that begins now."""
        slots = self.batch_size * self.ranks.world_size
        clips = sum(map(len, self._sources))
        if self._settings.shuffle and clips < slots and not self._steps:
            raise SettingError(
                f"{self.datasets[0].store.url}: {clips} clips are too few for one step of "
                f"{slots} ({self.batch_size} on each rank). Lower batch_size or clip_hop, use "
                "fewer ranks, or set steps_per_epoch to repeat clips."
            )
        if len(self._sizes) > 1 and slots > 1 and not self._augmenter.sets_size:
            raise SettingError(
                f"The scenes come in several sizes, {sorted(self._sizes)[:4]}, and a step "
                "needs one. Pass size=(H, W), or an augment that resizes."
            )
        return Layout(self._steps * slots if self._steps else clips, slots, self._window)

    def _plan(self, number: int, layout: Layout) -> Epoch:
        shuffle = self._settings.shuffle
        return Epoch(
            self._sources, self._weights, layout, shuffle=shuffle, seed=self._seed, number=number
        )

    def _host_bytes_per_frame(self, device: torch.device) -> int:
        settings, augmenter = self._settings, self._augmenter
        largest = max(self._sizes, key=math.prod)
        layouts = [decoded_layout(f, largest) for f in IMAGE_FIELDS if f in settings.stored_fields]
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts)
        if device.type == "cpu":  # the finished batches wait here too
            resize = augmenter.config.resize
            pixels = (
                resize.area
                if resize and not augmenter.size
                else math.prod(augmenter.size or largest)
            )
            rgb = 3 * augmenter.rgb_dtype.itemsize
            size += pixels * sum(rgb if field == "rgb" else 12 for field in settings.fields)
        return size

    def _start(self, epoch: Epoch, consumed: int, count: int, ranks: Ranks) -> Pipeline:
        device, settings = self.device, self._settings
        frames = self.batch_size * settings.clip_length * (settings.views or 1)
        workers = self._workers or default_workers()
        frame_bytes = self._host_bytes_per_frame(device)
        depths = Depths.within(self._prefetch, frames, frame_bytes, workers, self._connections)

        def make_context(readers: Executor, workers: Executor) -> Context:
            fetcher = Fetcher(readers, self._buffers, self._caches, self._meter, self._overrun)
            transfer = make_transfer(device, self._buffers)
            return Context(
                settings,
                self._augmenter,
                self._extrapolated,
                transfer,
                fetcher,
                workers,
                self._meter,
            )

        def next_epoch() -> Iterator[Step]:
            yield from self._plan(epoch.number + 1, self._layout()).steps(0, self.batch_size, ranks)

        remote = any(dataset.store.remote for dataset in self.datasets)
        overrun = min(depths.fetched, int(OVERRUN_SHARE * count)) * remote
        pipeline = Pipeline(depths, make_context)
        self._overrun = {}
        pipeline.run(
            epoch.steps(consumed, self.batch_size, ranks), itertools.islice(next_epoch(), overrun)
        )
        return pipeline


_NO_DATA_LOADER = (
    "A ClipLoader makes its own batches, with its own threads, and a DataLoader's workers would "
    "each repeat them. Iterate over it directly; for DataLoader workers, use loaders.wds.pipeline."
)


def _parse_mix(data: Location | Mapping[Any, float]) -> dict[Location, float]:
    mix = (
        dict(data)
        if isinstance(data, Mapping)
        else {data: 1.0}
        if isinstance(data, str | os.PathLike)
        else {}
    )
    if not mix or not all(isinstance(w, numbers.Real) and 0 < w < math.inf for w in mix.values()):
        raise SettingError(
            f"{data!r} is neither a dataset, nor {{dataset: weight}} with weights above 0."
        )
    return {location: float(weight) for location, weight in mix.items()}
