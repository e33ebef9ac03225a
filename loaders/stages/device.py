"""Which device this rank's batches go to."""

import torch

from loaders.sampling.ranks import local_rank
from shardify.common.errors import SettingError


def find_device(device: torch.device | str | int | None) -> torch.device:
    try:
        chosen = torch.device(
            ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        )
    except (RuntimeError, TypeError):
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
    return torch.device("cuda", current or local_rank() % count)
