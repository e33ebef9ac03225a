"""Data that only one stage understands: a source's camera record, and the tables of tracks."""

from shardify.common.arrays import Array
from shardify.kinds.base import Kind, require


class Table(Kind):
    name = "table"

    def checked(self, array: Array) -> Array:
        return require(array, "iuf", array.ndim == 2, "a table of numbers")
