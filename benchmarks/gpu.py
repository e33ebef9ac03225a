"""On a GPU: the augmented rate against the plain one, and the GPU's time for each frame."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.data import converted, write_synth
from benchmarks.timing import CORES, count_frames, race, report
from loaders import ClipLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this script out")
    device = parser.parse_args().device
    on_gpu = device != "cpu"
    with tempfile.TemporaryDirectory() as name:
        dataset = converted(write_synth(Path(name, "release"), scenes=1), Path(name, "shards"))
        options = {"batch_size": 32, "steps_per_epoch": 4 * CORES, "device": device}
        plain = ClipLoader(dataset, dtype=torch.uint8, **options)
        recipe = ClipLoader(dataset, augment="influx_pp", fields="rgb rays", **options)
        print(
            torch.cuda.get_device_name(plain.device) if on_gpu else "CPU", f"with {CORES} cores\n"
        )

        def finished(loader: ClipLoader) -> int:
            frames = count_frames(loader)
            if on_gpu:
                torch.cuda.synchronize(loader.device)
            return frames

        report(
            race({"plain": partial(finished, plain), "influx_pp": partial(finished, recipe)}),
            plain="plain",
        )
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as trace:
            frames = finished(recipe)
        kernels = [
            e for e in trace.events() if e.device_type.name == "CUDA" and "Memcpy" not in e.name
        ]
        if kernels:
            print(f"GPU time: {sum(e.device_time for e in kernels) / 1000 / frames:.3f} ms a frame")
        print(trace.key_averages().table("self_device_time_total", row_limit=15))


if __name__ == "__main__":
    main()
