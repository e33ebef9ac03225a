"""Keeping what a source has yielded safe from what its generator does next.

Frames are encoded on other threads while the generator runs on, refilling its buffers and moving
its loop variables.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shardify.convert.closures import remade
from shardify.convert.watching import COPIED_BYTES, WatchedVariables
from shardify.sources import Camera, Frame
from shardify.sources.base import LazyFrame, SettledCall

FEW_ITEMS = 64
_UNCHANGING = (int, float, str, bytes, type, ModuleType)


class _CannotCopyError(Exception):
    pass


def snapshot(item: LazyFrame) -> Any:
    if isinstance(item, SettledCall):
        return item
    if callable(item):
        with suppress(_CannotCopyError):
            return _BoundCall(item)
        item = item()
    return _copied(item)


def _copied(value: Any, copy_item: Callable[[Any], Any] | None = None) -> Any:
    """All that a frame holds."""
    copy_item = copy_item or _copied
    if value is None or isinstance(value, _UNCHANGING):
        return value
    if isinstance(value, Frame | Camera):
        names = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(value, **{n: copy_item(getattr(value, n)) for n in names})
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {name: copy_item(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_item, value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    with suppress(TypeError, ValueError, RuntimeError):  # the encoder refuses those by name
        # A deep copy of a tensor's slice would copy the whole tensor.
        return np.asarray(value).copy() if hasattr(value, "__array__") else copy.deepcopy(value)
    return value


class _BoundCall:
    """A call with its arguments and its closure's variables as they are now.

    Other objects that it holds cannot be copied, nor can globals, so they are watched instead.
    """

    def __init__(self, call: Callable[[], Frame]) -> None:
        self._functions: dict[FunctionType, Any] = {}
        self._reached: list[FunctionType] = []
        self._owners: list[object] = []
        self._call = self._bound(call)
        self._watch = WatchedVariables(self._reached, self._owners)

    def __call__(self) -> Any:
        frame = self._call()
        self._watch.check()
        return frame

    def _bound(self, value: Any) -> Any:
        if value is None or isinstance(value, _UNCHANGING):
            return value
        if isinstance(value, partial):
            function = self._bound(value.func)
            keywords = {name: self._bound(item) for name, item in value.keywords.items()}
            return partial(function, *map(self._bound, value.args), **keywords)
        if isinstance(value, FunctionType):
            self._reached.append(value)
            return self._bound_function(value)
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return value
        if isinstance(value, np.ndarray) and value.nbytes <= COPIED_BYTES:
            return value.copy()
        if _is_array_like(value) or isinstance(value, bytearray):
            raise _CannotCopyError
        if isinstance(value, Frame | Camera) or _holds_numbers(value):
            return _copied(value, self._bound)
        method = value.__func__ if isinstance(value, MethodType) else type(value).__call__
        if isinstance(method, FunctionType):
            self._reached.append(method)
        self._owners.append(value.__self__ if isinstance(value, MethodType) else value)
        return value

    def _bound_function(self, function: FunctionType) -> Any:
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return function
        if function not in self._functions:
            self._functions[function] = function  # for one that refers to itself
            cells = tuple(map(self._bound_cell, function.__closure__ or ()))
            bound = remade(function, cells, tuple(map(self._bound, function.__defaults__ or ())))
            keywords = function.__kwdefaults__ or {}
            bound.__kwdefaults__ = {name: self._bound(item) for name, item in keywords.items()}
            self._functions[function] = bound
        return self._functions[function]

    def _bound_cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # a variable that has no value yet
            return CellType(self._bound(cell.cell_contents))
        return cell


def _is_array_like(value: Any) -> bool:
    """Such as a tensor or a Pillow image."""
    has_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return has_array and not isinstance(value, np.generic)


def _holds_numbers(value: Any, depth: int = 2) -> bool:
    """A few numbers or arrays, or a matrix. Other containers may be meant to change."""
    if type(value) not in (dict, list, tuple) or len(value) > FEW_ITEMS or not depth:
        return False
    return any(
        isinstance(item, int | float | np.number)
        or _is_array_like(item)
        or _holds_numbers(item, depth - 1)
        for item in (value.values() if isinstance(value, dict) else value)
    )
