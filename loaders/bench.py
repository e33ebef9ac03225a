"""Timing a loader with nothing else to do, and reading its stats."""

import time

import torch

from loaders.clip_loader import ClipLoader
from loaders.stages.stats import Stats


def measure(loader: ClipLoader, seconds: float) -> tuple[float, Stats]:
    """Frames a second after the first batch, over at most one pass."""
    start, frames = None, 0
    for batch in loader:
        if start is None:
            start = time.perf_counter()
            continue
        frames += batch["frame"].numel()
        if time.perf_counter() - start >= seconds:
            break
    if loader.device.type == "cuda":
        torch.cuda.synchronize(loader.device)
    return frames / (time.perf_counter() - (start or 0)), loader.stats()


def stage_table(stats: Stats) -> list[tuple[str, str, str]]:
    stages = {
        "reading": stats["reading_seconds"],
        "decoding": stats["decoding_seconds"],
        "augmenting": stats["augmenting_seconds"],
    }
    total = sum(stages.values()) or 1
    rows = [
        (name, f"{1000 * s / stats['frames']:.2f}", f"{s / total:.0%}")
        for name, s in stages.items()
    ]
    return [("Stage", "Thread-ms a frame", "Share"), *rows]


def advise(loader: ClipLoader, stats: Stats) -> str:
    dataset = loader.datasets[0]
    encoding = dataset.manifest.encoding
    if stats["bottleneck"] == "none":
        return "Training does not wait for the loader."
    if stats["bottleneck"] == "reading":
        remote = ["raise `connections`", "set `cache_dir`"]
        changes = remote if dataset.store.remote else ["on a spinning disk, set `shuffle_window`"]
        changes += ["ask for fewer `fields`", "convert with --arrays zstd or --max-side"]
    else:
        changes = ["give each rank more cores and `workers`"]
        if stats["augmenting_seconds"] > stats["decoding_seconds"] and loader.device.type == "cpu":
            changes.append('augment on the GPU, with device="cuda"')
        if encoding.png == "keep":
            changes.append("convert with --png fast, which decodes over twice as fast")
        changes.append("convert with --max-side")
    lines = "".join(f"\n- {change}" for change in changes)
    return f"Training that is faster than this waits on {stats['bottleneck']}. To go faster:{lines}"
