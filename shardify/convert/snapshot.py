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

from shardify.convert.closures import remade
from shardify.sources import Camera, Frame
from shardify.sources.base import LazyFrame

SMALL_BYTES = 2**16
FEW_ITEMS = 64
_UNCHANGING = (int, float, str, bytes)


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
    if not isinstance(call, FunctionType) or not (
        call.__closure__ or call.__defaults__ or call.__kwdefaults__
    ):
        return call
    defaults = tuple(_copied(value, SMALL_BYTES) for value in call.__defaults__ or ())
    cells = tuple(map(_copied_cell, call.__closure__ or ()))
    bound = remade(call, cells, defaults)
    keywords = call.__kwdefaults__ or {}
    bound.__kwdefaults__ = {name: _copied(value, SMALL_BYTES) for name, value in keywords.items()}
    return bound


def _copied_cell(cell: CellType) -> CellType:
    with suppress(ValueError):  # a variable that has no value yet
        return CellType(_copied(cell.cell_contents, SMALL_BYTES))
    return cell


def _copied(value: Any, limit: int | None) -> Any:
    """Without a `limit`, all that a frame holds; with one, the arrays that a call holds."""
    if value is None or isinstance(value, _UNCHANGING):
        return value
    if isinstance(value, Frame | Camera):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(value, **{n: _copied(getattr(value, n), limit) for n in fields})
    if isinstance(value, np.ndarray):
        if limit and not value.flags.writeable:
            return value
        if limit and value.nbytes > limit:
            raise _TooLargeError
        return value.copy()
    if limit and (_is_array_like(value) or isinstance(value, bytearray)):
        raise _TooLargeError
    if limit and not _holds_arrays(value):
        return value
    if isinstance(value, Mapping):
        return {name: _copied(item, limit) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, None if _is_row(item) else limit) for item in value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    with suppress(TypeError, ValueError, RuntimeError):  # the encoder refuses those by name
        # A deep copy of a tensor's slice would copy the whole tensor.
        return np.asarray(value).copy() if hasattr(value, "__array__") else copy.deepcopy(value)
    return value


def _is_array_like(value: Any) -> bool:
    """Such as a tensor or a Pillow image."""
    has_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return has_array and not isinstance(value, np.generic)


def _is_row(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], int | float)


def _holds_arrays(value: Any) -> bool:
    """Whether it is a few arrays, or a matrix of lists. Other containers may be meant to change."""
    if type(value) not in (dict, list, tuple) or len(value) > FEW_ITEMS:
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(_is_array_like(item) or _is_row(item) for item in items)
