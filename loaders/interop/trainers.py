"""What training frameworks expect of a DataLoader."""

from loaders.sampling.cursor import Cursor
from shardify.common.settings import whole_number


class EpochSampler:
    """Lightning never calls the loader's own `set_epoch`, but that of its `sampler`."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def set_epoch(self, epoch: int) -> None:
        self._cursor.set_epoch(whole_number("epoch", epoch, 0), by_trainer=True)
