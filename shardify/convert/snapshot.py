"""Keeping what a source has yielded safe from what its generator does next.

Frames are encoded on other threads while the generator runs on, refilling its buffers and moving
its loop variables.
"""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np

from shardify.sources import Camera, Frame
from shardify.sources.base import LazyFrame

SMALL_BYTES = 2**16


class _TooLargeError(Exception):
    pass


def snapshot(item: LazyFrame) -> LazyFrame:
    if not callable(item):
        return _copied(item, limit=None)  # type: ignore[no-any-return]
    try:
        return _bound_now(item)  # type: ignore[no-any-return]
    except _TooLargeError:  # it may be a whole video, too much to copy for each frame
        return _copied(item(), limit=None)  # type: ignore[no-any-return]


def _bound_now(call: Any) -> Any:
    """The same call, with its arguments and its closure's variables as they are now."""
    if isinstance(call, partial):
        arguments = [_copied(value, SMALL_BYTES) for value in call.args]
        keywords = {name: _copied(value, SMALL_BYTES) for name, value in call.keywords.items()}
        return partial(_bound_now(call.func), *arguments, **keywords)
    if not isinstance(call, FunctionType) or not (call.__closure__ or call.__defaults__):
        return call
    defaults = tuple(_copied(value, SMALL_BYTES) for value in call.__defaults__ or ())
    cells = tuple(map(_copied_cell, call.__closure__ or ()))
    bound = FunctionType(call.__code__, call.__globals__, call.__name__, defaults, cells)
    bound.__kwdefaults__ = call.__kwdefaults__
    return bound


def _copied_cell(cell: CellType) -> CellType:
    with suppress(ValueError):  # a variable that has no value yet
        return CellType(_copied(cell.cell_contents, SMALL_BYTES))
    return cell


def _copied(value: Any, limit: int | None) -> Any:
    """Without a `limit`, all that a frame holds; with one, the arrays that a call holds."""
    if isinstance(value, Frame | Camera):
        fields = dataclasses.fields(value)
        return type(value)(**{f.name: _copied(getattr(value, f.name), limit) for f in fields})
    if isinstance(value, np.ndarray):
        if limit and not value.flags.writeable:
            return value
        if limit and value.nbytes > limit:
            raise _TooLargeError
        return value.copy()
    if limit:
        return value
    if isinstance(value, Mapping):
        return {name: _copied(item, limit) for name, item in value.items()}
    return bytes(value) if isinstance(value, bytearray | memoryview) else copy.deepcopy(value)
