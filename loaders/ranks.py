"""Which rank this process is, and what its share of the machine is."""

import os
from dataclasses import dataclass

import torch
import torch.distributed

from loaders.settings import whole_number
from shardify.common.errors import SettingError
from shardify.common.settings import available_cores


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int


def find_ranks(rank: int | None = None, world_size: int | None = None) -> Ranks:
    """What is not given comes from torch.distributed, else from the launcher's variables."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found = _from_launcher()
    if rank is None and world_size not in (None, 1, found[1]):
        raise SettingError(f"world_size={world_size} needs a rank. Pass rank= too, or neither.")
    world_size = found[1] if world_size is None else whole_number("world_size", world_size)
    rank = (found[0] if world_size > 1 else 0) if rank is None else rank
    if whole_number("rank", rank, 0) >= world_size:
        raise SettingError(
            f"rank={rank} is outside world_size={world_size}. Pass both, or neither."
        )
    return Ranks(rank, world_size)


def _from_launcher() -> tuple[int, int]:
    # A batch script has Slurm's variables too, but only `srun` starts a process for each task.
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    launchers = [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
    if not in_batch_script:
        launchers += [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("SLURM_PROCID", "SLURM_NTASKS")]
    for rank, size in launchers:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def _variable(*names: str) -> int | None:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdigit()), None)


def default_workers() -> int:
    ranks_here = _variable("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    if not ranks_here and (own := _variable("SLURM_CPUS_PER_TASK")):
        return min(own, available_cores())
    world_size = find_ranks().world_size
    ranks_here = ranks_here or min(world_size, torch.cuda.device_count() or world_size)
    return max(1, available_cores() // ranks_here)


def find_device(device: torch.device | str | int | None) -> torch.device:
    try:
        chosen = torch.device(
            ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        )
    except RuntimeError:
        raise SettingError(
            f'device={device!r} is no device here. Use "cpu", "cuda" or "cuda:1".'
        ) from None
    if chosen.type != "cuda":
        return chosen
    if not torch.cuda.is_available():
        raise SettingError(
            f"device={device!r}, but torch {torch.__version__} sees no GPU. "
            'Leave `device` out, or pass "cpu"; or install a CUDA build of torch.'
        )
    count = torch.cuda.device_count()
    if chosen.index is not None:
        if chosen.index >= count:
            raise SettingError(f"device={device!r}, but there are {count} GPUs. Count from 0.")
        return chosen
    # Asking for the current device would start CUDA, after which ranks cannot be forked.
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    local_rank = _variable("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") or 0
    return torch.device("cuda", current or local_rank % count)
