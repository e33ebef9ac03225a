"""The last step of decoding a repacked PNG, in one call that releases the GIL once."""

import math
import threading

import torch

from shardify.common.arrays import Pixels

SIZES_KEPT = 4

_thread = threading.local()


class _RunningSum:
    """A running sum down the rows, as about 2 sqrt(H) wide additions.

    `cumsum` takes ten times as long, and a loop would wait for the GIL after each addition.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        height, width = shape
        band = math.isqrt(height - 1) + 1
        bands = torch.zeros(
            (math.ceil(height / band), band, width), dtype=torch.uint8, device="cpu"
        )
        self._rows = bands.view(-1, width)[:height].numpy()
        # First within all bands at once; then each band adds the last row of the one above.
        across = bands.unbind(1)
        self._targets = [*across[1:], *bands[1:].unbind()]
        self._addends = [*across[:-1], *bands[:-1, -1].unbind()]

    def __call__(self, differences: Pixels, out: Pixels) -> None:
        self._rows[:] = differences
        if self._targets:
            # Documented in spite of its name. That it adds in the lists' order is pinned by a test.
            torch._foreach_add_(self._targets, self._addends)
        out[:] = self._rows


def sum_rows(differences: Pixels, out: Pixels) -> None:
    sums: dict[tuple[int, ...], _RunningSum] = vars(_thread).setdefault("sums", {})
    if out.shape not in sums:
        if len(sums) >= SIZES_KEPT:
            del sums[next(iter(sums))]
        with torch.inference_mode(False):
            sums[out.shape] = _RunningSum(out.shape)
    sums[out.shape](differences, out)
