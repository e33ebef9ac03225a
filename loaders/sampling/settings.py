"""The arguments that decide which clips there are, checked once."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loaders.sampling.contents import Contents, parse_limit, stored_for
from shardify.common.errors import SettingError
from shardify.common.settings import one_of, parse_flag, parse_names, plain, whole_number
from shardify.storage import Location

OWN_TO_A_DATASET = (
    "split",
    "scenes",
    "clip_stride",
    "clip_hop",
    "sampling",
    "where",
    "weight_by",
    "fill_views",
    "max_depth",
    "depth_quantile",
)
WHOLE_SCENE = "scene"

Mix = Location | Mapping[Any, Any]
Bounds = int | Sequence[int]
"""A number, an inclusive (low, high) pair, or a `range`."""


@dataclass(frozen=True)
class ClipSettings:
    split: str | None
    scenes: tuple[str, ...]
    """Globs; none for all scenes."""
    contents: Contents
    clip_length: int
    """The most. Each step has its own, from `shortest` up."""
    shortest: int
    whole_scenes: bool
    """If so, a clip is as long as its scene, and both lengths above are 1."""
    clip_stride: tuple[int, int]
    clip_hop: int | None
    shuffle: bool
    cover_tail: bool
    views: int | None
    """The most. Each step has its own, from `fewest_views` up. None for no axis of views."""
    fewest_views: int
    fill_views: bool
    track_query: int
    """Modulo a step's length."""
    sampling: str
    weight_by: str
    max_depth: float
    depth_quantile: float

    @property
    def fields(self) -> tuple[str, ...]:
        """The optional ones too."""
        return self.contents.fields

    @property
    def stored_fields(self) -> list[str]:
        return stored_for(self.fields)

    def identity(self) -> dict[str, object]:
        """For a saved state. All else decides no clip, or counts through the clips' fingerprint."""
        length = WHOLE_SCENE if self.whole_scenes else _as_given(self.shortest, self.clip_length)
        return {
            "split": self.split,
            "scenes": self.scenes,
            "clip_length": length,
            "clip_stride": self.clip_stride,
            "clip_hop": self.clip_hop or self.clip_length * self.clip_stride[1],
            "shuffle": self.shuffle,
            "cover_tail": self.cover_tail,
            "views": self.views and _as_given(self.fewest_views, self.views),
            "track_query": self.track_query,
        }


def parse_clip_settings(
    *,
    contents: Contents,
    shuffle: bool,
    split: str | None,
    clip_length: Bounds | str,
    clip_stride: Bounds,
    clip_hop: int | None,
    scenes: str | Sequence[str] | None = None,
    cover_tail: bool = False,
    views: Bounds | None = None,
    fill_views: bool = False,
    track_query: int = 0,
    sampling: str = "windows",
    weight_by: str = "clip",
    max_depth: float | None = None,
    depth_quantile: float | None = None,
) -> ClipSettings:
    if not isinstance(split, str | None):
        raise SettingError(f'split={split!r} is not the name of one split, such as "train".')
    whole_scenes = isinstance(clip_length, str) and clip_length == WHOLE_SCENE
    shortest, length = (1, 1) if whole_scenes else _parse_bounds("clip_length", clip_length)
    fewest, most = (1, 1) if views is None else _parse_bounds("views", views)
    if not shuffle:  # so that no result depends on the number of ranks
        shortest, fewest = length, most
    query = whole_number("track_query", track_query, -shortest)
    if query >= shortest:
        raise SettingError(f"track_query={query} lies outside clip_length={clip_length}. Lower it.")
    if whole_scenes and parse_flag("fill_views", fill_views):
        raise SettingError('clip_length="scene" leaves no frames for fill_views. Leave one out.')
    if whole_scenes and sampling not in ("windows", "whole"):
        raise SettingError(f'clip_length="scene" leaves sampling={sampling!r} no choice. Drop one.')
    return ClipSettings(
        split=split if split is None else str(split),
        scenes=_parse_scenes(scenes),
        contents=contents,
        clip_length=length,
        shortest=shortest,
        whole_scenes=whole_scenes,
        clip_stride=_parse_bounds("clip_stride", clip_stride),
        clip_hop=None if clip_hop is None else whole_number("clip_hop", clip_hop),
        shuffle=shuffle,
        cover_tail=parse_flag("cover_tail", cover_tail),
        views=None if views is None else most,
        fewest_views=fewest,
        fill_views=parse_flag("fill_views", fill_views),
        track_query=query % length if shortest == length and not whole_scenes else query,
        sampling="whole" if whole_scenes else sampling,
        weight_by=one_of("weight_by", weight_by, "clip", "scene"),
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
        given = {} if entry is None else entry  # a name alone on its line of YAML
        own = dict(given) if isinstance(given, Mapping) else {"weight": given}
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


def _parse_bounds(name: str, value: Bounds | str) -> tuple[int, int]:
    if isinstance(value, range):
        given = [value[0], value[-1]] if value and value.step == 1 else []
    else:
        given = plain(value)
    if isinstance(given, str):
        scene = f'; or "{WHOLE_SCENE}"' * (name == "clip_length")
        raise SettingError(
            f"{name}={value!r} is text. Give a number, or a pair such as [2, 8]{scene}."
        )
    pair = given if isinstance(given, list) else [given, given]
    bounds = [whole_number(name, bound) for bound in pair]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise SettingError(f"{name}={value!r} must be a number, or a pair (low, high).")
    return bounds[0], bounds[1]


def _as_given(low: int, high: int) -> int | tuple[int, int]:
    return high if low == high else (low, high)
