"""One dataset's clips: which scenes take part, and where the windows lie in them."""

import logging
import operator
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from loaders.settings import ClipSettings
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.common.settings import matches
from shardify.format import Dataset, StoredScene

log = logging.getLogger("shardify")

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False, slots=True)
class Reel:
    """A scene, or the synchronised views of a sequence, and the places for windows in it."""

    views: Sequence[StoredScene]
    max_stride: int
    starts: Sequence[int]
    """Every start at which a window of `max_stride` is allowed."""
    picks: Sequence[int]
    """The places in `starts` that unshuffled windows take."""


class Windows:
    """Numbers the clips from 0. How many there are never depends on the epoch."""

    def __init__(self, dataset: Dataset, settings: ClipSettings) -> None:
        self.dataset, self._settings = dataset, settings
        sequences = _sequences(dataset, _select(dataset, settings), settings.views)
        self.reels = [reel for views in sequences if (reel := _reel(views, settings)).picks]
        if len(self.reels) < len(sequences):
            span = (settings.clip_length - 1) * settings.clip_stride[0] + 1
            longest = max(min(view.info.frames for view in views) for views in sequences)
            if span > longest:
                raise SettingError(
                    f"{dataset.store.url}: a clip spans {span} frames, and the longest scene has "
                    f"{longest}. Lower clip_length or clip_stride."
                )
            reason = f"have no room for a clip of {span} frames" + " with bindings" * (
                "tracks" in settings.fields
            )
            _left_out(dataset, len(self.reels), len(sequences), reason, "Shorten the clips.")
        self.sizes = {view.info.size for reel in self.reels for view in reel.views}
        self._first = np.cumsum([0, *(len(reel.picks) for reel in self.reels)])

    def __len__(self) -> int:
        return int(self._first[-1])

    @cached_property
    def fingerprint(self) -> str:
        """Tells apart selections that `fields` has narrowed differently."""
        places = [(r.views[0].info.name, len(r.views), len(r.starts)) for r in self.reels]
        return f"{len(self)} ({zlib.crc32(repr(places).encode()):08x})"

    def locate(
        self, clips: Ints, lap_keys: Keys, clip_keys: Keys
    ) -> list[tuple[Sequence[StoredScene], range]]:
        """Each clip's views and frames. A lap, one pass over the dataset, has its own offsets."""
        settings = self._settings
        numbers = self._first.searchsorted(clips, "right") - 1
        offsets = self._offsets(lap_keys, numbers).tolist()
        draws = clip_keys.child("window").uniform(2).T.tolist()
        found = []
        for n, (number, nth) in enumerate(
            zip(numbers.tolist(), (clips - self._first[numbers]).tolist(), strict=True)
        ):
            reel, low = self.reels[number], settings.clip_stride[0]
            # Shifted round in a circle, so that every start is equally likely and none is lost.
            start = reel.starts[
                (reel.picks[nth] + int(offsets[n] * len(reel.starts))) % len(reel.starts)
            ]
            stride = low + int(draws[n][0] * (reel.max_stride - low + 1))
            if "tracks" in settings.fields:  # the query frame stays where it is
                start += settings.track_query * (reel.max_stride - stride)
            elif settings.shuffle:
                start += int(
                    draws[n][1] * ((settings.clip_length - 1) * (reel.max_stride - stride) + 1)
                )
            views = reel.views
            if settings.shuffle and len(views) > 1:
                tickets = clip_keys[n : n + 1].child("views").uniform(len(views))[:, 0]
                views = [views[v] for v in tickets.argsort()]
            found.append(
                (
                    views[: settings.views],
                    range(start, start + settings.clip_length * stride, stride),
                )
            )
        return found

    def shards(self, lap_key: Keys) -> Ints:
        """For each clip, a number for the shard that holds its first frame (in its first view)."""
        first_row, shard_starts, rows = {}, [], 0
        for group in self.dataset.manifest.groups:
            first_row[group.name] = rows
            for shard in group.shards:
                shard_starts.append(rows)
                rows += shard.samples
        offsets = self._offsets(lap_key, np.arange(len(self.reels)))
        starts = []
        for reel, offset in zip(self.reels, offsets.tolist(), strict=True):
            places = (_array(reel.picks) + int(offset * len(reel.starts))) % len(reel.starts)
            scene = reel.views[0]
            starts.append(
                first_row[scene.group.name] + scene.first_row + _array(reel.starts)[places]
            )
        return np.searchsorted(shard_starts, np.concatenate(starts), "right") - 1

    def _offsets(self, lap_keys: Keys, reels: Ints) -> NDArray[np.float64]:
        settings = self._settings
        moves = settings.shuffle and (settings.clip_hop > 1)
        return np.asarray(lap_keys.child("offset").child(reels).uniform()[0] * moves)


def _array(values: Sequence[int]) -> Ints:
    return (
        np.arange(values.start, values.stop, values.step)
        if isinstance(values, range)
        else np.array(values)
    )


def _left_out(dataset: Dataset, kept: int, total: int, reason: str, remedy: str) -> None:
    if not kept:
        raise SettingError(f"{dataset.store.url}: all {total} scenes {reason}. {remedy}")
    if kept < total:
        log.warning(
            "%s: %d of %d scenes %s, and are left out.",
            dataset.store.url,
            total - kept,
            total,
            reason,
        )


def _select(dataset: Dataset, settings: ClipSettings) -> list[StoredScene]:
    groups = {group.name for group in dataset.groups_in(settings.split)}
    scenes = in_split = [scene for scene in dataset.scenes if scene.group.name in groups]
    if globs := settings.scenes:
        scenes = [s for s in scenes if matches(s.info.name, globs)]
        if not scenes:
            raise SettingError(
                f"{dataset.store.url}: no scene of split={settings.split!r} matches {list(globs)}; "
                f"they are named like {in_split[0].info.name}. Change `scenes`, or pass split=None."
            )
    needed = settings.stored_fields
    complete = [scene for scene in scenes if needed.issubset(scene.info.fields)]
    if len(complete) < len(scenes):
        held = {scene.info.fields for scene in scenes}
        lacking = " or ".join(sorted({f for fields in held for f in needed.difference(fields)}))
        richest = max(held, key=len)
        remedy = f"Choose `fields` from {', '.join(richest)}, or another split."
        _left_out(dataset, len(complete), len(scenes), f"lack {lacking}", remedy)
    return complete


def _sequences(
    dataset: Dataset, scenes: list[StoredScene], views: int | None
) -> list[list[StoredScene]]:
    if views is None:
        return [[scene] for scene in scenes]
    sequences = defaultdict(list)
    for scene in scenes:
        sequences[scene.info.sequence or scene.info.name].append(scene)
    enough = [members for members in sequences.values() if len(members) >= views]
    remedy = f"The most is views={max(map(len, sequences.values()))}."
    _left_out(dataset, sum(map(len, enough)), len(scenes), f"have fewer than {views} views", remedy)
    return enough


def _reel(views: Sequence[StoredScene], settings: ClipSettings) -> Reel:
    frames, gaps = min(view.info.frames for view in views), settings.clip_length - 1
    low, high = settings.clip_stride
    stride = max(low, min(high, (frames - 1) // max(1, gaps)))
    starts: Sequence[int] = range(frames - gaps * stride)
    picks: Sequence[int] = range(0, len(starts), settings.clip_hop)
    if "tracks" in settings.fields:
        # A view with no bindings at all has static tracks, from any frame.
        masks = [mask for view in views if (mask := int(view.info.bound_frames or "0", 16))]
        bound = reduce(operator.and_, masks, -1) >> settings.track_query * stride
        if ~bound & ((1 << len(starts)) - 1):
            starts = [start for start in starts if bound >> start & 1]
            picks = _every(settings.clip_hop, starts)
    if settings.cover_tail and not settings.shuffle and picks and picks[-1] != len(starts) - 1:
        picks = [*picks, len(starts) - 1]
    return Reel(views, stride, starts, picks)


def _every(hop: int, starts: Sequence[int]) -> list[int]:
    picks, place = [], 0
    while place < len(starts):
        picks.append(place)
        place = bisect_left(starts, starts[place] + hop)
    return picks
