"""Last stage: maps and labels, with a row for each frame, as a batch with its leading axes."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from loaders.augment.geometry import Geometry
from loaders.augment.rows import upload, upload_exact
from loaders.batch import Batch
from loaders.stages.labels import Labels
from loaders.stages.request import Request
from shardify.common.arrays import Array


def by_shot(
    request: Request,
    maps: Mapping[str, Tensor],
    labels: Labels,
    geometry: Geometry | None,
    device: torch.device,
) -> dict[str, Any]:
    """With the leading axes (shots, T). `geometry` is None if the pictures are as stored."""
    count = len(request.shots)

    def split(values: Array) -> Array:
        return values.reshape(count, -1, *values.shape[1:])

    cameras = labels.cameras if geometry is None else geometry.applied_to(labels.cameras)
    return {
        **{name: tensor.unflatten(0, (count, -1)) for name, tensor in maps.items()},
        **{name: upload(split(values), device) for name, values in cameras.items()},
        **{name: upload_exact(split(values), device) for name, values in labels.exact.items()},
        "scene": [shot.scene.info.name for shot in request.shots],
    }


def by_clip(
    request: Request, shots: Mapping[str, Any], views: int | None, device: torch.device
) -> Batch:
    """With B, and V if there are `views`, in place of the axis of shots."""
    clips = request.step.clips
    batch = {name: _grouped(values, views) if views else values for name, values in shots.items()}
    batch["padding"] = upload_exact(np.array([clip.padding for clip in clips]), device)
    batch["dataset"] = upload_exact(np.array([clip.place_in_mix for clip in clips]), device)
    return cast(Batch, batch)


def _grouped(values: Tensor | list[str], views: int) -> Any:
    if isinstance(values, Tensor):
        return values.unflatten(0, (-1, views))
    return [values[first : first + views] for first in range(0, len(values), views)]
