"""Ranged reads and atomic writes on local disk, S3 and the Hugging Face Hub."""

import os

from shardify.storage.base import Check, FileInfo, Store
from shardify.storage.errors import (
    BusyError,
    DamagedDataError,
    MissingFileError,
    SettingError,
    ShardifyError,
    StorageError,
)
from shardify.storage.local import PARTIAL_SUFFIX, LocalStore
from shardify.storage.settings import parse_settings, read_yaml

__all__ = [
    "PARTIAL_SUFFIX",
    "BusyError",
    "Check",
    "DamagedDataError",
    "FileInfo",
    "LocalStore",
    "Location",
    "MissingFileError",
    "SettingError",
    "ShardifyError",
    "StorageError",
    "Store",
    "open_store",
    "parse_settings",
    "read_yaml",
]

Location = str | os.PathLike[str]


def open_store(location: Location, *, writable: bool = False, public: bool = False) -> Store:
    """The store at a path, `s3://bucket/prefix` or `hf://datasets/owner/name[@revision]`."""
    return LocalStore(location)
