"""Clips of evenly spaced frames, whose starts lie `clip_hop` apart."""

import logging
import operator
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from loaders.sampling.sampler import Choice, Sampler
from loaders.sampling.scenes import Views, report_left_out
from loaders.sampling.settings import ClipSettings
from shardify.common.arrays import Floats, Ints
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.common.lazy import lazy
from shardify.format import Dataset

log = logging.getLogger("shardify")


@dataclass(frozen=True, eq=False, slots=True)
class Timeline:
    """A sequence, and the places for windows in it."""

    views: Views
    max_stride: int
    starts: Sequence[int]
    """Every start at which a window of `max_stride` is allowed."""
    picks: Sequence[int]
    """The places in `starts` that unshuffled windows take."""

    @property
    def leaves_tail(self) -> bool:
        return self.picks[-1] != len(self.starts) - 1


class Windows(Sampler):
    name = "windows"

    def __init__(self, dataset: Dataset, settings: ClipSettings) -> None:
        super().__init__(dataset, settings)
        timelines = (_timeline(views, settings) for views in self.sequences)
        self._timelines = [timeline for timeline in timelines if timeline.picks]
        if len(self._timelines) < len(self.sequences):
            self._report_short_scenes()
        if not settings.shuffle:
            self._report_tails()
        self.sequences = [timeline.views for timeline in self._timelines]
        self._first_clips = np.cumsum([0, *(len(line.picks) for line in self._timelines)])

    def __len__(self) -> int:
        return int(self._first_clips[-1])

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @lazy
    def _fingerprint(self) -> str:
        places = [(t.views[0].info.name, len(t.views), len(t.starts)) for t in self._timelines]
        return f"{len(self)} ({zlib.crc32(repr(places).encode()):08x})"

    @property
    def overlap(self) -> int:
        settings = self.settings
        longest = (settings.clip_length - 1) * settings.clip_stride[1]
        return longest // settings.clip_hop + settings.cover_tail

    def locate(self, clips: Ints, cycle_keys: Keys, clip_keys: Keys) -> list[Choice]:
        lines = self._first_clips.searchsorted(clips, "right") - 1
        places = (clips - self._first_clips[lines]).tolist()
        shifts = self._shifts(cycle_keys, lines).tolist()
        draws = clip_keys.child("window").uniform(2).T.tolist()
        choices = []
        for n, line in enumerate(lines.tolist()):
            timeline = self._timelines[line]
            starts, views = timeline.starts, timeline.views
            # Shifted round in a circle, so that every start is equally likely and none is lost.
            start = starts[(timeline.picks[places[n]] + int(shifts[n] * len(starts))) % len(starts)]
            if len(views) > 1:
                views = self.choose_views(views, clip_keys[n : n + 1])
            choices.append(Choice(views, self._frames(start, timeline.max_stride, *draws[n])))
        return choices

    def _frames(self, start: int, max_stride: int, stride_draw: float, place_draw: float) -> range:
        """A window with a drawn stride, somewhere within that of `max_stride` at `start`."""
        settings = self.settings
        lowest = settings.clip_stride[0]
        stride = lowest + int(stride_draw * (max_stride - lowest + 1))
        if "tracks" in settings.fields:  # the query frame stays where it is
            start += settings.track_query * (max_stride - stride)
        elif settings.shuffle:
            slack = (settings.clip_length - 1) * (max_stride - stride)
            start += int(place_draw * (slack + 1))
        return range(start, start + settings.clip_length * stride, stride)

    def first_rows(self, cycle_key: Keys) -> Ints:
        shifts = self._shifts(cycle_key, np.arange(len(self._timelines)))
        rows = []
        for timeline, shift in zip(self._timelines, shifts.tolist(), strict=True):
            count = len(timeline.starts)
            places = (_array(timeline.picks) + int(shift * count)) % count
            rows.append(self.dataset.row(timeline.views[0], 0) + _array(timeline.starts)[places])
        return np.concatenate(rows)

    def _shifts(self, cycle_keys: Keys, lines: Ints) -> Floats:
        """From 0 to 1; new for each cycle through the dataset."""
        moves = self.settings.shuffle and self.settings.clip_hop > 1
        return np.asarray(cycle_keys.child("offset").child(lines).uniform()[0] * moves)

    def _report_short_scenes(self) -> None:
        settings = self.settings
        span = (settings.clip_length - 1) * settings.clip_stride[0] + 1
        longest = max(min(view.info.frames for view in views) for views in self.sequences)
        if span > longest:
            raise SettingError(
                f"{self.dataset.store.url}: a clip spans {span} frames, and the longest scene has "
                f"{longest}. Lower clip_length or clip_stride."
            )
        reason = f"have no room for a clip of {span} frames"
        if "tracks" in settings.fields:
            reason += " with bindings"
        kept, total = len(self._timelines), len(self.sequences)
        report_left_out(self.dataset, kept, total, reason, "Shorten the clips.")

    def _report_tails(self) -> None:
        if count := sum(timeline.leaves_tail for timeline in self._timelines):
            log.warning(
                "%s: the last frames of %d of %d scenes are in no clip. cover_tail=True adds them.",
                *(self.dataset.store.url, count, len(self._timelines)),
            )


def _array(values: Sequence[int]) -> Ints:
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    return np.array(values)


def _timeline(views: Views, settings: ClipSettings) -> Timeline:
    frames, gaps = min(view.info.frames for view in views), settings.clip_length - 1
    low, high = settings.clip_stride
    stride = max(low, min(high, (frames - 1) // max(1, gaps)))
    starts: Sequence[int] = range(frames - gaps * stride)
    if "tracks" in settings.fields:
        starts = _with_bound_query(starts, views, settings.track_query * stride)
    picks = _every(settings.clip_hop, starts)
    if settings.cover_tail and not settings.shuffle and picks and picks[-1] != len(starts) - 1:
        picks = [*picks, len(starts) - 1]
    return Timeline(views, stride, starts, picks)


def _with_bound_query(starts: Sequence[int], views: Views, query: int) -> Sequence[int]:
    """Those after which frame `query` has bindings, in every view that has any."""
    masks = [int(view.info.bound_frames or "0", 16) for view in views]
    bound = reduce(operator.and_, filter(None, masks), -1) >> query
    all_starts = (1 << len(starts)) - 1
    if bound & all_starts == all_starts:
        return starts
    return [start for start in starts if bound >> start & 1]


def _every(hop: int, starts: Sequence[int]) -> Sequence[int]:
    """The places of starts that are at least `hop` apart."""
    if isinstance(starts, range):
        return range(0, len(starts), hop)
    picks, place = [], 0
    while place < len(starts):
        picks.append(place)
        place = bisect_left(starts, starts[place] + hop)
    return picks
