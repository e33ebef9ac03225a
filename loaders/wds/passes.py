"""The epoch and the pass, as DataLoader workers learn them, persistent or not."""

from typing import Any

import torch

MAX_WORKERS = 1024
_EPOCH, _LATEST_PASS, _FIRST_WORKER = range(3)
_COUNT_BITS = 32


class PassCounter:
    def __init__(self) -> None:
        # A pass is one number, its id above its count, so that no worker reads half a write.
        # After the latest one comes the last that each worker began.
        size = _FIRST_WORKER + MAX_WORKERS
        self._shared = torch.zeros(size, dtype=torch.int64, device="cpu").share_memory_()
        self._passes_here = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # a copy has its own count, which its workers must share

    def set_epoch(self, epoch: int) -> None:
        self._shared.zero_()[_EPOCH] = epoch

    def begin(self, worker: int, base_seed: int) -> tuple[int, int]:
        """The epoch, and the passes since it was set. All workers of a pass get the same.

        Fresh workers share a `base_seed`, which is new unless the user has reset torch's seed.
        Persistent ones have begun equally many passes.
        """
        self._passes_here += 1
        pass_id = 1 + (base_seed + self._passes_here) % 2**30
        latest, own = int(self._shared[_LATEST_PASS]), _FIRST_WORKER + worker
        latest_id, count = divmod(latest, 2**_COUNT_BITS)
        count += latest_id != pass_id or latest == int(self._shared[own])
        self._shared[_LATEST_PASS] = self._shared[own] = (pass_id << _COUNT_BITS) + count
        return int(self._shared[_EPOCH]), count
