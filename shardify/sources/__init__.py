"""One adapter per dataset. A module here that subclasses `Release` is found by itself."""

import importlib
import pkgutil

from shardify.common.errors import SettingError
from shardify.format.manifest import MANIFEST
from shardify.sources.base import (
    BadSceneError,
    Camera,
    Frame,
    Release,
    Request,
    Scene,
    Source,
    SourceError,
)
from shardify.sources.files import is_clutter
from shardify.storage import Location, open_store

__all__ = [
    "BadSceneError",
    "Camera",
    "Frame",
    "Request",
    "Scene",
    "Source",
    "SourceError",
    "open_source",
]


def open_source(location: Location, kind: str | None = None) -> Source:
    """The release at `location`, of the given kind or of the one that its files suggest."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    kinds = {release.name: release for release in Release.__subclasses__()}
    names = ", ".join(sorted(kinds))
    if kind is not None and kind not in kinds:
        raise SettingError(f"--source {kind} is unknown. Choose one of {names}.")

    store = open_store(location)
    files = [file for file in store.list_files() if not is_clutter(file.path)]
    if not files:
        raise SourceError(f"{store.url} is not a folder with files in it. Check the path.")
    matches = [kind] if kind else [name for name, r in kinds.items() if r.recognises(files)]
    if not matches and any(file.path == MANIFEST for file in files):
        raise SourceError(f"{store.url} is converted already. The order is SOURCE, then DEST.")
    if not matches:
        raise SourceError(
            f"{store.url} holds no release that shardify knows ({names}); its first file is "
            f"{files[0].path}. Give the folder that you downloaded a release to."
        )
    if len(matches) > 1:
        raise SourceError(
            f"{store.url} holds several releases ({', '.join(matches)}). "
            "Give the folder of one, or choose with --source."
        )
    return kinds[matches[0]](store, files)
