"""The globals and attributes that a waiting callable may read, and that must not change."""

import dis
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from inspect import getattr_static
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from shardify.format.index import checksum
from shardify.sources import BadSceneError

COPIED_BYTES = 2**23
"""A larger array that a callable holds may be a whole video, too much to copy for each frame."""


class _Variable(NamedTuple):
    place: str
    namespace: Mapping[str, Any]
    name: str


class _Names(NamedTuple):
    globals_read: set[str]
    attributes_read: set[str]
    assigned: set[str]


class WatchedVariables:
    """Those of a callable's functions and objects, as they are now."""

    def __init__(self, functions: list[FunctionType], owners: list[object]) -> None:
        """The first of the `functions` is the callable's own."""
        arrays = (v for v in _attributes(owners) if isinstance(_value(v), np.ndarray))
        variables = {(id(v.namespace), v.name): v for v in (*arrays, *_read(functions, owners))}
        self._seen = [(v, _value(v), _digest(_value(v))) for v in variables.values()]

    def check(self) -> None:
        for variable, was, digest in self._seen:
            now = _value(variable)
            is_plain = isinstance(was, int | float | str) and type(now) is type(was)
            same = now is was or digest is not None or (is_plain and now == was)
            if not same or _digest(now) != digest:
                raise BadSceneError(
                    f"{variable.place}.{variable.name} changed while a callable that may read it "
                    "was waiting. Pass it as an argument, or yield the Frame itself"
                )


def _read(functions: list[FunctionType], owners: list[object]) -> list[_Variable]:
    """What their code names, through the helpers of the same package, and does not itself assign.

    A callable's own counters and caches may change, and a library's state is not the source's.
    """
    if not functions or (package := _package(functions[0])) == "shardify":
        return []
    reached = {id(thing): thing for thing in (*functions, *owners)}
    while True:
        own = [f for f in reached.values() if isinstance(f, FunctionType)]
        names = {f: _names(f.__code__) for f in own if _package(f) == package}
        attributes = {name for used in names.values() for name in used.attributes_read}
        holders = [t for t in reached.values() if not isinstance(t, FunctionType | ModuleType)]
        variables = [v for v in _attributes(holders) if v.name in attributes]
        for function, used in names.items():
            variables += [
                _Variable(function.__module__, function.__globals__, n) for n in used.globals_read
            ]
        methods = (getattr_static(type(h), name, None) for h in holders for name in attributes)
        found = [*map(_value, variables), *(m for m in methods if callable(_function_of(m)))]
        new = {id(t): t for t in map(_function_of, found) if hasattr(t, "__dict__")}
        if new.keys() <= reached.keys():
            assigned = {name for used in names.values() for name in used.assigned}
            return [v for v in variables if v.name not in assigned and v.name in v.namespace]
        reached |= new


def _function_of(value: Any) -> Any:
    """Of a method or a property. Anything else is returned as it is."""
    if isinstance(value, property):
        return value.fget
    return value.__func__ if isinstance(value, MethodType | staticmethod | classmethod) else value


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> _Names:
    steps = list(_instructions(code))

    def of(*operations: str) -> set[str]:
        return {step.argval for step in steps if step.opname in operations}

    return _Names(
        of("LOAD_GLOBAL"), of("LOAD_ATTR", "LOAD_METHOD"), of("STORE_GLOBAL", "STORE_ATTR")
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _attributes(owners: Iterable[object]) -> Iterator[_Variable]:
    for owner in owners:
        namespace = getattr(owner, "__dict__", {})
        place = (owner if isinstance(owner, type) else type(owner)).__name__
        yield from (_Variable(place, namespace, name) for name in list(namespace))


def _package(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


def _value(variable: _Variable) -> Any:
    return variable.namespace.get(variable.name)


def _digest(value: Any) -> int | None:
    if isinstance(value, np.ndarray) and value.nbytes <= COPIED_BYTES:
        return checksum(value.tobytes())
    return None
