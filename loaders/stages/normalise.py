"""A clip's world as its first camera's, at unit scale.

The poses move on the host, in float64, so that all that is computed from them lies in the new
world already. Only the scale has to wait for the points.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardify.common.arrays import Floats

LENGTH_KEYS = ("points", "tracks", "mesh_vertices", "mesh_origin")
LEAST_SCALE = 1e-6
"""Less is rounding: of cameras that stand still, for one."""


def from_first_camera(poses: Floats, clips: int) -> tuple[Floats, Floats]:
    """The (rows, 4, 4) poses in the new worlds, and for each row the first camera's old pose.

    That is the first with a pose. A clip that has none begins at the origin, by definition.
    """
    poses = poses.reshape(clips, -1, 4, 4).copy()
    known = np.isfinite(poses.sum(axis=(2, 3)))
    poses[~known.any(axis=1), 0] = np.eye(4)
    first = poses[np.arange(clips), known.argmax(axis=1), None]
    poses[..., :3, 3] -= first[..., :3, 3]  # before the turn, so that equal places stay equal
    poses[..., :3, :] = first[..., :3, :3].swapaxes(-1, -2) @ poses[..., :3, :]
    return poses.reshape(-1, 4, 4), first.repeat(poses.shape[1], axis=1).reshape(-1, 4, 4)


def to_unit_scale(batch: dict[str, Any], depth_fields: Sequence[str]) -> None:
    """In place. A clip without points takes its scale from its depth, or else from its cameras."""
    positions = batch["world_from_camera"][..., :3, 3]
    measures = [positions.square().sum(dim=-1).sqrt().nan_to_num(0)]
    if depth_fields:
        x, y, z = batch["points"].unbind(-3)
        measures += [batch[depth_fields[0]], (x * x).addcmul_(y, y).addcmul_(z, z).sqrt_()]
    scale = positions.new_ones(len(positions))
    for mean in map(_mean_above_zero, measures):  # the last one that serves wins
        scale = mean.where(mean > LEAST_SCALE, scale)
    for lengths in lengths_in(batch, depth_fields):
        lengths.div_(scale.view(-1, *[1] * (lengths.ndim - 1)))
    batch["length_scale"] = scale
    batch["metres_per_unit"] = scale.where(batch["metric"], math.nan)
    batch["metric"] = torch.zeros_like(batch["metric"])


def lengths_in(batch: Mapping[str, Any], depth_fields: Sequence[str]) -> list[Tensor]:
    """Views of all that scales with the world."""
    keys = (key for key in (*LENGTH_KEYS, *depth_fields) if key in batch)
    return [batch["world_from_camera"][..., :3, 3], *(batch[key] for key in keys)]


def _mean_above_zero(lengths: Tensor) -> Tensor:
    """For each clip; NaN if it has none."""
    flat = lengths.flatten(1)
    return flat.sum(dim=1) / flat.sign().sum(dim=1)
