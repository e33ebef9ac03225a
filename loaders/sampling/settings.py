"""The arguments that decide which clips there are, checked once."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loaders.sampling.contents import Contents, parse_limit, stored_for
from shardify.common.errors import SettingError
from shardify.common.settings import one_of, parse_names, plain, whole_number
from shardify.storage import Location

OWN_TO_A_DATASET = (
    "split",
    "scenes",
    "clip_stride",
    "clip_hop",
    "sampling",
    "max_depth",
    "depth_quantile",
)
NOT_IN_A_STATE = ("contents", "sampling", "max_depth", "depth_quantile")
"""These decide no clip, or count through the samplers' fingerprints."""

Mix = Location | Mapping[Any, Any]


@dataclass(frozen=True)
class ClipSettings:
    split: str | None
    scenes: tuple[str, ...]
    """Globs; none for all scenes."""
    contents: Contents
    clip_length: int
    clip_stride: tuple[int, int]
    clip_hop: int
    shuffle: bool
    cover_tail: bool
    views: int | None
    track_query: int
    sampling: str
    max_depth: float
    depth_quantile: float

    @property
    def fields(self) -> tuple[str, ...]:
        """The optional ones too."""
        return self.contents.fields

    @property
    def stored_fields(self) -> list[str]:
        return stored_for(self.fields)


def parse_clip_settings(
    *,
    contents: Contents,
    shuffle: bool,
    split: str | None,
    clip_length: int,
    clip_stride: int | Sequence[int],
    clip_hop: int | None,
    scenes: str | Sequence[str] | None = None,
    cover_tail: bool = False,
    views: int | None = None,
    track_query: int = 0,
    sampling: str = "windows",
    max_depth: float | None = None,
    depth_quantile: float | None = None,
) -> ClipSettings:
    if not isinstance(split, str | None):
        raise SettingError(f'split={split!r} is not the name of one split, such as "train".')
    length, stride = whole_number("clip_length", clip_length), _parse_stride(clip_stride)
    query = whole_number("track_query", track_query, -length)
    if query >= length:
        raise SettingError(f"track_query={query} lies outside clip_length={length}. Lower it.")
    return ClipSettings(
        split=split if split is None else str(split),
        scenes=_parse_scenes(scenes),
        contents=contents,
        clip_length=length,
        clip_stride=stride,
        clip_hop=length * stride[1] if clip_hop is None else whole_number("clip_hop", clip_hop),
        shuffle=bool(shuffle),
        cover_tail=bool(cover_tail),
        views=None if views is None else whole_number("views", views),
        track_query=query % length,
        sampling=sampling,
        max_depth=parse_limit("max_depth", max_depth),
        depth_quantile=parse_limit("depth_quantile", depth_quantile, 1),
    )


def parse_mix(data: Mix) -> dict[Location, tuple[float, dict[str, Any]]]:
    """Each dataset's weight, and the settings that are its own."""
    entries = {data: 1} if isinstance(data, str | os.PathLike) else data
    if not isinstance(entries, Mapping) or not entries:
        raise SettingError(f"{data!r} is neither a dataset, nor {{dataset: weight}}.")
    mix = {}
    for location, entry in entries.items():
        own = dict(entry) if isinstance(entry, Mapping) else {"weight": entry}
        weight = own.pop("weight", 1)
        if not isinstance(location, str | os.PathLike):
            raise SettingError(f"{location!r} is not a dataset. Give its path or its address.")
        if not (isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf):
            raise SettingError(f"{location}: its weight is {weight!r}. Give a number above 0.")
        for name in own:
            one_of(f"{location}: the setting", name, "weight", *OWN_TO_A_DATASET)
        mix[location] = float(weight), own
    return mix


def _parse_scenes(scenes: str | Sequence[str] | None) -> tuple[str, ...]:
    if scenes is None:
        return ()
    globs = [scenes] if isinstance(scenes, str) else parse_names(scenes)
    if not globs:
        raise SettingError("`scenes` is empty, and selects nothing. For all scenes, pass None.")
    return tuple(map(str, globs))


def _parse_stride(stride: int | Sequence[int]) -> tuple[int, int]:
    """A number, an inclusive (low, high) pair, or a `range`."""
    if isinstance(stride, range) and len(stride) and stride.step == 1:
        stride = stride[0], stride[-1]
    given = plain(stride)
    pair = given if isinstance(given, list) else [given, given]
    bounds = [whole_number("clip_stride", bound) for bound in pair]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise SettingError(f"clip_stride={stride!r} must be a number, or a pair (low, high).")
    return bounds[0], bounds[1]
