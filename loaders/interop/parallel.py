"""The data-parallel ranks that a framework has set up. Tensor-parallel peers count as one."""

import math
import sys

from loaders.sampling.ranks import Ranks

SAME_BATCH_AXES = ("tp", "cp")
"""Of Accelerate's device mesh: tensor and context parallelism. They are its innermost."""


def ranks_of_framework() -> Ranks | None:
    """A framework that has not been imported is not in use, and is not imported here."""
    return _from_lightning() or _from_accelerate()


def _from_lightning() -> Ranks | None:
    trainers = getattr(sys.modules.get("shardify_lightning.hooks"), "running_trainers", None)
    if not trainers:
        return None
    trainer = trainers[-1]
    if share := trainer.distributed_sampler_kwargs:
        return Ranks(share["rank"], share["num_replicas"])
    return Ranks(trainer.global_rank, trainer.world_size)


def _from_accelerate() -> Ranks | None:
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    state = module.AcceleratorState()
    mesh = getattr(state, "ds_device_mesh", None) or getattr(state, "device_mesh", None)
    if mesh is None:
        return None
    peers = math.prod(mesh[axis].size() for axis in mesh.mesh_dim_names if axis in SAME_BATCH_AXES)
    return Ranks(state.process_index // peers, state.num_processes // peers)
