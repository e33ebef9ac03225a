"""Rates taken in turns, so that a noisy machine is as noisy for all contenders."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardify.cli.inspecting import print_table
from shardify.common.settings import available_cores

CORES = available_cores()

Work = Callable[[], int]
"""Does a job once, and returns how many frames that was."""


@dataclass(frozen=True)
class Rate:
    frames_per_second: float
    cpu_ms: float
    """For each frame, with child processes that have ended, and persistent workers."""


def count_frames(batches: Iterable) -> int:
    return sum(batch["frame"].numel() for batch in batches)


def _cpu_seconds() -> float:
    stats = [Path(f"/proc/{w.pid}/stat").read_text() for w in multiprocessing.active_children()]
    ticks = sum(int(n) for stat in stats for n in stat.rpartition(")")[2].split()[11:13])
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")


def time_once(work: Work) -> Rate:
    cpu, start = _cpu_seconds(), time.perf_counter()
    frames = work()
    seconds = time.perf_counter() - start
    return Rate(frames / seconds, 1000 * (_cpu_seconds() - cpu) / frames)


def race(contenders: Mapping[str, Work], rounds: int = 3, warm_up: bool = True) -> dict[str, Rate]:
    """The median of each, after a round that warms the caches."""
    runs = [
        {name: time_once(work) for name, work in contenders.items()}
        for _ in range(rounds + warm_up)
    ][warm_up:]
    return {
        name: Rate(
            statistics.median(run[name].frames_per_second for run in runs),
            statistics.median(run[name].cpu_ms for run in runs),
        )
        for name in contenders
    }


def report(rates: Mapping[str, Rate], **baselines: str) -> None:
    rows = [("", "Frames/s", "CPU-ms", *(f"x {letter}" for letter in baselines))]
    for name, rate in rates.items():
        ratios = (
            f"{rate.frames_per_second / rates[b].frames_per_second:.2f}" for b in baselines.values()
        )
        rows.append((name, f"{rate.frames_per_second:,.1f}", f"{rate.cpu_ms:.2f}", *ratios))
    print_table(rows)
    print(flush=True)


def peak_megabytes(*arguments: object) -> float:
    """Of one `shardify` command. It asks itself, since a child inherits its parent's peak."""
    code = (
        "import atexit, pathlib, re, shardify.cli\n"
        "status = pathlib.Path('/proc/self/status').read_text\n"
        r"atexit.register(lambda: print(re.search(r'VmHWM:\s*(\d+)', status())[1]))"
        "\nshardify.cli.main()"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, *map(str, arguments)], stderr=subprocess.DEVNULL
    )
    return int(output.split()[-1]) * 1024 / 1e6
