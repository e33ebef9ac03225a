"""Converting at full size: normals, real video, the storage options, and peak memory."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import av
import torch
import webdataset as wds

from benchmarks import peers
from benchmarks.data import converted, write_real, write_synth
from benchmarks.timing import CORES, count_frames, peak_megabytes, race, report
from loaders import ClipLoader
from shardify.cli.inspecting import print_table

ALL_KINDS = ("Depth", "DepthSharp", "SurfaceNormal", "SurfaceNormalSharp")
ALL_FIELDS = "rgb depth depth_sharp normal normal_sharp"


def convert_once(release: Path, frames: int, **options: object) -> int:
    shutil.rmtree(converted(release, release.with_name("out"), **options))
    return frames


def normals(folder: Path, frames: int = 24) -> None:
    release = write_synth(folder / "release", 1, frames, ["SurfaceNormal"])

    def bare() -> int:
        with av.open(next(release.rglob("*.mkv"))) as video:
            video.streams.video[0].codec_context.thread_count = 1
            return sum(1 for _ in video.decode())

    contenders = {
        "bare FFV1 decode, one thread": bare,
        "convert RGB": partial(convert_once, release, frames, fields="rgb"),
        "convert RGB and normals": partial(convert_once, release, frames),
    }
    rates = race(contenders, warm_up=False)
    report(rates)
    floor, without, with_normals = (rate.cpu_ms for rate in rates.values())
    print(f"Normals cost {(with_normals - without) / floor:.2f} x the bare decode.\n")


def storage_options(folder: Path, frames: int = 32) -> None:
    release = write_synth(folder / "release", 1, frames, ALL_KINDS)
    rows = [("Option", "MB a frame", "Frames/s, all fields", "CPU-ms")]
    small = {"arrays": "zstd", "normals": "float16"}
    for number, options in enumerate(
        [{}, {"arrays": "zstd"}, {"normals": "float16"}, small, {"max_side": 640}]
    ):
        dataset = converted(release, folder / str(number), **options)
        loader = ClipLoader(
            dataset,
            batch_size=4,
            steps_per_epoch=24,
            fields=ALL_FIELDS,
            dtype=torch.uint8,
            device="cpu",
        )
        (rate,) = race({"": partial(count_frames, loader)}).values()
        size = sum(path.stat().st_size for path in dataset.rglob("*.tar")) / frames / 1e6
        rows.append(
            (str(options), f"{size:.1f}", f"{rate.frames_per_second:.0f}", f"{rate.cpu_ms:.1f}")
        )
    print_table(rows)
    print()


def real_video(folder: Path, frames: int = 32) -> None:
    release, pngs = write_real(folder / "release", frames), folder / "pngs"
    pngs.mkdir()

    def ffmpeg() -> int:
        command = ["ffmpeg", "-v", "error", "-y", "-i", release / "video.mp4", "-pix_fmt", "rgb24"]
        subprocess.run([*command, pngs / "%06d.png"], check=True)
        return frames

    report(
        race(
            {"ffmpeg to PNG": ffmpeg, "convert": partial(convert_once, release, frames)},
            warm_up=False,
        ),
        ffmpeg="ffmpeg to PNG",
    )
    with wds.ShardWriter(str(folder / "%d.tar"), maxcount=frames // CORES, verbose=0) as writer:
        for path in sorted(pngs.iterdir()):
            writer.write({"__key__": path.stem, "png": path.read_bytes(), "npz": {}})
    loader = ClipLoader(
        converted(release, folder / "fast"), batch_size=2, dtype=torch.uint8, device="cpu"
    )
    stock = peers.stock_webdataset(sorted(folder.glob("*.tar")), batch_size=2)
    report(
        race({"A on ffmpeg's PNGs": stock, "ClipLoader": partial(count_frames, loader)}),
        A="A on ffmpeg's PNGs",
    )


def memory(folder: Path) -> None:
    releases = {
        "a scene of 240 frames with all fields": partial(write_synth, scenes=1, kinds=ALL_KINDS),
        "RGB, 240 frames": partial(write_synth, scenes=1),
        "RGB, 2,400 frames": partial(write_synth, scenes=1, frames=2400),
        "7.5-megapixel video, 32 frames": partial(write_real, frames=32),
        "7.5-megapixel video, 160 frames": partial(write_real, frames=160),
    }
    for name, write in releases.items():
        peak = peak_megabytes("convert", write(folder / "job/release"), folder / "job/out")
        print(f"Peak memory with {CORES} workers, {name}: {peak:.0f} MB", flush=True)
        shutil.rmtree(folder / "job")


if __name__ == "__main__":
    import sys

    parts = {part.__name__: part for part in (normals, storage_options, real_video, memory)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
