"""`bf16-true` and `16-true` cast a whole batch, and would turn a focal length of 1001 into 1000."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

IN_EVERY_BATCH = frozenset({"K", "lens_parameters", "image_from_original"})


@dataclass(frozen=True)
class CastOnlyPictures:
    """Casts our batches' `rgb`, and all that comes from other loaders."""

    cast: Callable[[Any], Any]

    def __call__(self, data: Any) -> Any:
        if isinstance(data, dict) and data.keys() >= IN_EVERY_BATCH:
            return {key: self.cast(value) if key == "rgb" else value for key, value in data.items()}
        # These are the collections in which Lightning combines several loaders' batches.
        if type(data) in (dict, OrderedDict):
            return type(data)((key, self(value)) for key, value in data.items())
        if type(data) in (list, tuple):
            return type(data)(map(self, data))
        if isinstance(data, tuple) and hasattr(data, "_fields"):
            return type(data)(*map(self, data))
        return self.cast(data)


def protect_geometry(plugin: Any) -> None:
    """No hook sees a batch before the cast, so the plugin's own method is wrapped."""
    cast = plugin.convert_input
    if isinstance(cast, CastOnlyPictures):
        return
    if cast(torch.zeros(1, dtype=torch.float32)).dtype in (torch.float16, torch.bfloat16):
        plugin.convert_input = CastOnlyPictures(cast)


def unprotect_geometry(plugin: Any) -> None:
    if isinstance(wrapper := getattr(plugin, "convert_input", None), CastOnlyPictures):
        plugin.convert_input = wrapper.cast
