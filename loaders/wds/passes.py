"""The epoch and the pass, as DataLoader workers learn them, persistent or not."""

import torch

_EPOCH, _PASS = 0, 1
_COUNT_BITS = 32


class PassCounter:
    def __init__(self) -> None:
        # The pass is one number, its id above its count, so that no worker reads half a write.
        self._shared = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()
        self._passes_here = 0

    def set_epoch(self, epoch: int) -> None:
        self._shared.copy_(torch.tensor([epoch, 0], device="cpu"))

    def begin(self, base_seed: int) -> tuple[int, int]:
        """The epoch, and the passes since it was set. All workers of a pass get the same.

        Fresh workers share a new `base_seed`; persistent ones have begun equally many passes.
        """
        self._passes_here += 1
        pass_id = 1 + (base_seed + self._passes_here) % 2**30
        last_id, count = divmod(int(self._shared[_PASS]), 2**_COUNT_BITS)
        count += last_id != pass_id
        self._shared[_PASS] = (pass_id << _COUNT_BITS) + count
        return int(self._shared[_EPOCH]), count
