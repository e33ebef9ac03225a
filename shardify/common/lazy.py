"""A cached property for objects that worker threads use side by side."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """Before Python 3.12, `cached_property` has one lock for all instances, so threads queue."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, _: Any = None) -> T:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
