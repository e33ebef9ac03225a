"""Large buffers that are used again, since a fresh one costs a page fault every 4 KB."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SMALL_BYTES = 2**16
ALIGNMENT = 64


class BufferPool:
    """A buffer comes back only when the last array or tensor that views it is gone."""

    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        # No lock: a buffer may come back from any thread, even in the midst of `take`.
        self._idle: defaultdict[int, deque[NDArray[np.uint8]]] = defaultdict(deque)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size < SMALL_BYTES:
            return np.empty(size, np.uint8)
        step = 1 << (size.bit_length() - 3)
        capacity = -(-size // step) * step
        idle = self._idle[capacity]
        try:
            memory = idle.pop()
        except IndexError:
            if sum(c * len(q) for c, q in list(self._idle.items())) > self._max_idle_bytes:
                self.clear()  # the sizes in demand have changed
            memory = np.empty(capacity + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :]
        # Through a memoryview, so that views of the loan keep the loan alive, not only its base.
        loan = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(loan, idle.append, memory).atexit = False
        return loan

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.from_numpy(self.take(size)).view(dtype).view(shape)

    def clear(self) -> None:
        for idle in list(self._idle.values()):
            idle.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._max_idle_bytes,)
