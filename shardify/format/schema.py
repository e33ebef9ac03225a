"""The columns of many groups, perhaps of several datasets, as a reader of them all sees them."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from shardify.common.arrays import Array, Ints
from shardify.common.errors import SettingError
from shardify.common.lazy import lazy
from shardify.format.columns import Column
from shardify.format.fields import TRACK_COLUMNS
from shardify.format.index import Index
from shardify.format.manifest import GroupInfo
from shardify.kinds import Kind, MapKind


def presence_key(field: str) -> str:
    """Of the flag that tells which frames have a field with gaps."""
    return f"{field}_present"


class Schema:
    def __init__(self, groups: Iterable[GroupInfo], only: Sequence[str] | None = None) -> None:
        self.columns: dict[str, Column] = {}
        for group in groups:
            for column in group.columns:
                if only is None or column.name in only:
                    self._add(column)

    def _add(self, column: Column) -> None:
        try:
            self.columns[column.name] = self.columns.get(column.name, column).joined(column)
        except ValueError as error:
            raise SettingError(f"{error}. Leave that field out, or those scenes.") from None

    @lazy
    def kinds(self) -> dict[str, Kind]:
        """For decoded arrays, to which their units no longer apply."""
        return {name: column.make_kind() for name, column in self.columns.items()}

    @lazy
    def array_fields(self) -> list[str]:
        """The maps and the values."""
        return [name for name in self.columns if name not in ("camera", *TRACK_COLUMNS)]

    @lazy
    def map_fields(self) -> list[str]:
        return [name for name in self.array_fields if isinstance(self.kinds[name], MapKind)]

    @lazy
    def value_fields(self) -> list[str]:
        return [name for name in self.array_fields if not isinstance(self.kinds[name], MapKind)]

    def map_kind(self, name: str) -> MapKind:
        return cast(MapKind, self.kinds[name])

    def dtype(self, name: str) -> np.dtype[Any]:
        return self.kinds[name].loaded_dtype(np.dtype(self.columns[name].dtype))

    def read_values(self, name: str, rows_of: Sequence[tuple[Index, Ints]]) -> Array:
        """One for each of the rows, from the indexes' copies."""
        pieces = []
        for index, rows in rows_of:
            values = np.empty((len(rows), *self.columns[name].shape), self.dtype(name))
            if name in index.values:
                values[...] = index.values[name][rows]
            else:
                self.kinds[name].blank(values)
            pieces.append(values)
        return np.concatenate(pieces)
