"""Finding the kinds, codecs, lenses, samplers and sources: defining one is all that it takes."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any, Generic, TypeVar

from shardify.common.errors import SettingError

T = TypeVar("T")


class Registry(Generic[T]):
    """The subclasses of `base` with a `name` of their own, in `package` or in a user's code."""

    def __init__(self, base: Any, package: str, noun: str) -> None:
        self._base, self._package, self._noun = base, package, noun

    def all(self) -> dict[str, type[T]]:
        _import_modules(self._package)
        named = {cls.name: cls for cls in _descendants(self._base) if "name" in vars(cls)}
        return {name: cls for name, cls in sorted(named.items()) if not inspect.isabstract(cls)}

    def find(self, name: str) -> type[T]:
        known = self.all()
        if not isinstance(name, str) or name not in known:
            raise SettingError(
                f"The {self._noun} {name!r} is unknown. Choose one of {', '.join(known)}, or "
                "import the module that defines it."
            )
        return known[name]


def _descendants(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


@cache
def _import_modules(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
