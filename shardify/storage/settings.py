"""Settings files that users type."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shardify.storage.errors import SettingError

T = TypeVar("T")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a YAML file; an empty file is an empty mapping."""
    from ruamel.yaml import YAML, YAMLError

    try:
        with Path(path).expanduser().open("rb") as file:
            settings = YAML(typ="safe", pure=True).load(file)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except YAMLError as error:
        raise SettingError(f"{path} is not valid YAML. Correct this: {error}") from None
    if settings is not None and not isinstance(settings, dict):
        raise SettingError(f"{path} holds no settings. Write one `name: value` on each line.")
    return settings or {}


def parse_settings(settings: object, kind: type[T], place: str) -> T:
    """Turn plain values into the struct `kind`, or name the key that is unknown or wrong."""
    try:
        return msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SettingError(f"{place}: {error}. Correct or remove that setting.") from None
