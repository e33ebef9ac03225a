"""A batch on its way from a DataLoader worker to the main process."""

from typing import Any

import torch

from loaders.stages.buffers import BufferPool

_masks = BufferPool(2**26)


class WorkerBatch(dict[str, Any]):
    """It arrives as a plain dict. A `valid` that is all true is made anew there, not sent."""

    def __copy__(self) -> "WorkerBatch":
        return WorkerBatch(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        batch, valid = dict(self), self.get("valid")
        is_mask = isinstance(valid, torch.Tensor) and valid.is_cpu and valid.dtype == torch.bool
        if is_mask and batch["valid"].numpy().all():
            return _with_valid, (batch, tuple(batch.pop("valid").shape))
        return dict, (batch,)


def _with_valid(batch: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    valid = _masks.tensor(shape, torch.bool)
    valid.numpy().fill(True)
    return batch | {"valid": valid}
