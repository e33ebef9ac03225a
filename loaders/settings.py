"""The arguments that decide which clips there are, checked once."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loaders.augment.augmenter import IMAGE_FIELDS
from shardify.common.errors import SettingError
from shardify.common.settings import parse_names

STORED_FIELDS_OF = {
    **{field: (field,) for field in (*IMAGE_FIELDS, "caption")},
    "rays": (),
    "tracks": ("tracks", "depth"),
    "bindings": ("tracks", "depth"),
}
ALWAYS_THERE = ("camera", "valid")


@dataclass(frozen=True)
class ClipSettings:
    split: str | None
    scenes: tuple[str, ...]
    fields: tuple[str, ...]
    clip_length: int
    clip_stride: tuple[int, int]
    clip_hop: int
    shuffle: bool
    cover_tail: bool = False
    views: int | None = None
    track_query: int = 0

    @property
    def stored_fields(self) -> set[str]:
        return {stored for field in self.fields for stored in STORED_FIELDS_OF[field]}


def whole_number(name: str, value: Any, least: int = 1) -> int:
    try:
        if operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise SettingError(f"{name}={value!r} must be a whole number, {least} or more.")


def one_of(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise SettingError(f"{name}={value!r} is unknown. Choose one of {', '.join(choices)}.")
    return value


def parse_fields(fields: str | Sequence[str]) -> tuple[str, ...]:
    names = parse_names(fields)
    for name in names:
        one_of("fields", name, *STORED_FIELDS_OF, *ALWAYS_THERE)
    return tuple(field for field in STORED_FIELDS_OF if field in names)


def parse_stride(stride: int | Sequence[int]) -> tuple[int, int]:
    """A number, an inclusive (low, high) pair, or a `range`."""
    if isinstance(stride, range) and len(stride) and stride.step == 1:
        stride = stride[0], stride[-1]
    bounds = [
        whole_number("clip_stride", s)
        for s in (stride if isinstance(stride, list | tuple) else [stride] * 2)
    ]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise SettingError(f"clip_stride={stride!r} must be a number, or a pair (low, high).")
    return bounds[0], bounds[1]
