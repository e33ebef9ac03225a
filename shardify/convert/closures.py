"""Functions that are made in a loop, and that would all see its variable's last value."""

import os
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

LOOP_ADVICE = (
    "functions that are made in a loop all see its last value. Bind the value with "
    "functools.partial, or as in `lambda ..., i=i:`"
)
_UNSET = object()


def values(function: object) -> list[Any]:
    """What the variables that it takes from its surroundings hold now."""
    return [_value(cell) for cell in _cells(function)]


def as_it_was(function: Callable[..., Any], earlier: Sequence[Any]) -> Callable[..., Any]:
    """The function, with those of its variables that differ from `earlier` set back."""
    if not isinstance(function, FunctionType) or not earlier:
        return function
    cells = tuple(
        cell if value is _UNSET or value is _value(cell) else CellType(value)
        for cell, value in zip(_cells(function), earlier, strict=True)
    )
    return remade(function, cells, function.__defaults__)


def remade(
    function: FunctionType, cells: tuple[CellType, ...], defaults: tuple[Any, ...] | None
) -> FunctionType:
    new = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def are_twins(one: object, other: object) -> bool:
    """Whether two functions were made apart, and yet must do the same."""
    return (
        isinstance(one, FunctionType)
        and isinstance(other, FunctionType)
        and one is not other
        and one.__code__ is other.__code__
        and not (one.__defaults__ or one.__kwdefaults__)
        and bool(_cells(one))
        and all(a is b for a, b in zip(_cells(one), _cells(other), strict=True))
    )


def share_loop_variable(before: object, last: object, name_before: str, last_name: str) -> bool:
    """Whether they are twins with a variable that shows in the last one's name alone."""
    shared = [str(v) for v in values(last) if isinstance(v, str | int | os.PathLike)]

    def shows(text: str, name: str) -> bool:
        return text in name or name in text

    return are_twins(before, last) and any(
        shows(text, last_name) and not shows(text, name_before) for text in shared
    )


def _cells(function: object) -> tuple[CellType, ...]:
    return (function.__closure__ or ()) if isinstance(function, FunctionType) else ()


def _value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET
