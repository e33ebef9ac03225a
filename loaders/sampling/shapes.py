"""The shapes that a step may have, and the order in which an epoch takes them."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from loaders.sampling.settings import ClipSettings
from shardify.common.arrays import Ints
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.common.settings import whole_number

MAX_SHAPES = 100_000


class Shape(NamedTuple):
    """Of one rank's batch."""

    clips: int
    views: int
    length: int

    @property
    def frames(self) -> int:
        return self.clips * self.views * self.length


def parse_shapes(
    settings: ClipSettings, batch_size: int | None, frames_per_batch: int | None
) -> list[Shape]:
    """Those with the most clips come first."""
    if batch_size is not None and frames_per_batch is not None:
        raise SettingError("frames_per_batch takes the place of batch_size. Pass only one of them.")
    clips = 1 if batch_size is None else whole_number("batch_size", batch_size)
    frames = 0 if frames_per_batch is None else whole_number("frames_per_batch", frames_per_batch)
    if settings.whole_scenes and (clips > 1 or frames):
        raise SettingError(
            'With clip_length="scene", a batch is one scene. Leave out batch_size and '
            'frames_per_batch, or pass sampling="whole" and a number as clip_length.'
        )
    views = range(settings.fewest_views, (settings.views or 1) + 1)
    lengths = range(settings.shortest, settings.clip_length + 1)
    if len(views) * len(lengths) > MAX_SHAPES:
        raise SettingError(f"clip_length and views give over {MAX_SHAPES:,} shapes. Narrow them.")
    shapes = [Shape(max(clips, frames // (v * n)), v, n) for v in views for n in lengths]
    return sorted(shapes, reverse=True)


class Rounds:
    """Steps come in rounds, each of which has every shape once, in an order of its own.

    The first round is cut short, so that an epoch ends with a round. It takes shapes at even
    spaces through the list, from a drawn offset: that is fair, and its clips hardly vary in number.
    """

    def __init__(self, shapes: list[Shape], steps: int, key: Keys) -> None:
        self._shapes, self._key, self._short = shapes, key, steps % len(shapes)
        self._clips = np.array([shape.clips for shape in shapes])
        self._first = _spaced(len(shapes), self._short, key.child("offset").uniform().item())
        self._in_first, self._in_full = int(self._clips[self._first].sum()), int(self._clips.sum())
        self._latest: tuple[int, list[int], list[int]] | None = None

    def at(self, step: int) -> tuple[Shape, int]:
        """Its shape, and the clips that a rank has had before it. Steps go on without end."""
        if len(self._shapes) == 1:
            return self._shapes[0], step * self._in_full
        number, place = (0, step) if step < self._short else self._in_full_round(step)
        latest = self._latest
        if latest is None or latest[0] != number:
            latest = self._latest = number, *self._round(number)
        return self._shapes[latest[1][place]], latest[2][place]

    def _in_full_round(self, step: int) -> tuple[int, int]:
        earlier, place = divmod(step - self._short, len(self._shapes))
        return earlier + 1, place

    def _round(self, number: int) -> tuple[list[int], list[int]]:
        members = np.arange(len(self._shapes)) if number else self._first
        order = members[self._key.child(number).uniform(len(members))[:, 0].argsort()]
        before = self._in_first + (number - 1) * self._in_full if number else 0
        clips = self._clips[order]
        return order.tolist(), (before + clips.cumsum() - clips).tolist()


def steps_within(shapes: list[Shape], clips: int) -> int:
    """The most steps that never give a rank more than so many clips, whatever is drawn."""
    sizes = np.array([shape.clips for shape in shapes])
    rounds, rest = divmod(clips, int(sizes.sum()))

    def most_in(steps: int) -> int:
        return int(sizes[_spaced(len(sizes), steps, 0)].sum())

    return rounds * len(sizes) + bisect_right(range(len(sizes)), rest, key=most_in) - 1


def _spaced(total: int, count: int, offset: float) -> Ints:
    return (np.arange(count) * total + int(offset * total)) // max(1, count)
