"""Random numbers that are a function of a key, and of nothing else."""

import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


class Keys:
    """An array of keys. `child` derives independent ones."""

    def __init__(self, values: NDArray[np.uint64]) -> None:
        self.values = values

    @classmethod
    def of(cls, seed: int) -> "Keys":
        return cls(_mix(np.array([seed % 2**64], np.uint64) + _GOLDEN))

    def __getitem__(self, index: Any) -> "Keys":
        return Keys(self.values[index])

    def child(self, label: str | ArrayLike) -> "Keys":
        """`label` is a name, or integers that broadcast against the keys."""
        number = zlib.crc32(label.encode()) + 2**40 if isinstance(label, str) else label
        step = np.atleast_1d(number).astype(np.uint64) + np.uint64(1)
        return Keys(_mix(self.values + step * _GOLDEN))

    def uniform(self, count: int = 1) -> Floats:
        """(count, *keys) numbers strictly between 0 and 1."""
        counter = np.arange(count).reshape(-1, *[1] * self.values.ndim)
        return ((self.child(counter).values >> np.uint64(12)) + 0.5) / 2.0**52

    def generator(self) -> np.random.RandomState:
        """For whole permutations. NumPy never changes this legacy class's streams."""
        return np.random.RandomState(np.random.PCG64(int(self.values.item())))


def between(uniform: Floats, bounds: tuple[float, float]) -> Floats:
    return bounds[0] + uniform * (bounds[1] - bounds[0])


def normal(uniform: Floats) -> Floats:
    return np.asarray(torch.special.ndtri(torch.from_numpy(uniform)).numpy())


def truncated_normal(
    uniform: Floats, mean: ArrayLike, std: float, bounds: tuple[float, float]
) -> Floats:
    centre = np.broadcast_to(np.asarray(mean, np.float64), uniform.shape)
    low, high = torch.special.ndtr(
        torch.from_numpy(np.stack([(b - centre) / std for b in bounds]))
    ).numpy()
    return np.asarray(np.clip(centre + std * normal(low + uniform * (high - low)), *bounds))
