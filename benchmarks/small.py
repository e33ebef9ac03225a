"""Small shards: what `--arrays compact`, `zstd` and JPEG take in bytes, and cost in CPU."""

import argparse
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zstandard

from benchmarks import peers
from benchmarks.data import GEOMETRY_HELP, Rendered, converted
from benchmarks.timing import CORES, Work, count_frames, race, report
from loaders import ClipLoader
from shardify.cli.inspecting import print_table
from shardify.codecs.compact import HEADER
from shardify.codecs.png_file import PngFile
from shardify.format.dataset import Dataset
from shardify.format.frames import Frames

FIELDS = "rgb depth_sharp normal_sharp"
ALL_FIELDS = "rgb depth depth_sharp normal normal_sharp"
A = "A: stock webdataset, RGB alone"
A_THIRD = 240, 426


def ours(dataset: Path, frames: int, device: str = "cpu", **options: object) -> Work:
    options |= {"batch_size": 8, "steps_per_epoch": frames // 8, "dtype": torch.uint8}
    return partial(count_frames, ClipLoader(dataset, device=device, **options))


def sizes(folder: Path, files: list[Path]) -> None:
    rows = [("Frame", "Array", "npy, MB", "zstd", "compact", "Greatest error")]
    for number, file in enumerate(files or [None]):
        source = Rendered(1, [file] if file else [])
        datasets = [
            Dataset(converted(source, folder / f"{number}-{codec}", arrays=codec))
            for codec in ("npy", "zstd", "compact")
        ]
        truth, _, found = (Frames(dataset)["scene", 0] for dataset in datasets)
        label, totals = file.stem if file else "generated", np.zeros(3)
        for name in ALL_FIELDS.split()[1:]:
            megabytes = [d.locate(d.scenes[0], 0, name).span.size / 1e6 for d in datasets]
            error = greatest_error(found[name].astype(float), truth[name].astype(float))
            rows.append((label, name, *(f"{size:.2f}" for size in megabytes), error))
            totals += megabytes
        rows.append((label, "all four", *(f"{size:.2f}" for size in totals), ""))
    print_table(rows)
    print()


def greatest_error(found: np.ndarray, truth: np.ndarray) -> str:
    assert np.array_equal(*(np.atleast_3d(each).any(-1) for each in (found, truth)))
    if truth.ndim == 2:
        return f"{np.abs(found[truth > 0] / truth[truth > 0] - 1).max():.5%}"
    sines = np.linalg.norm(np.cross(found, truth), axis=-1)
    return f"{np.degrees(np.arctan2(sines, (found * truth).sum(-1))).max():.4f} degrees"


def bare_decompression(dataset: Path, laps: int) -> Work:
    """The inflate and zstd of FIELDS, from memory."""
    members = {".png": [], "_sharp.npyc": []}
    for shard in dataset.rglob("*.tar"):
        with tarfile.open(shard) as archive:
            for member in archive:
                for suffix in filter(member.name.endswith, members):
                    members[suffix].append(memoryview(archive.extractfile(member).read()))
    pngs = [PngFile.parse(data, check_crc=False) for data in members[".png"]]
    frames = [data[HEADER.size + HEADER.unpack_from(data)[-1] :] for data in members["_sharp.npyc"]]

    def work() -> int:
        for png in pngs * laps:
            png.filtered_rows()
        for frame in frames * laps:
            zstandard.decompress(frame)
        return len(pngs) * laps

    return work


def geometry(folder: Path, files: list[Path], frames: int = 32) -> None:
    shards = peers.shards_for_each_core(Rendered(240), folder / "kept", fields="rgb", png="keep")
    compact, zstd = (
        converted(Rendered(frames, files), folder / codec, arrays=codec)
        for codec in ("compact", "zstd")
    )
    bare, host = "bare inflate and zstd, one thread", "compact, the host's share"
    rates = race(
        {
            A: peers.stock_webdataset(shards),
            f"compact, {FIELDS}": ours(compact, 240, fields=FIELDS),
            # The meta device holds no data, so all that is timed is the host's work.
            host: ours(compact, 480, "meta", fields=FIELDS),
            bare: bare_decompression(compact, 4),
            "compact, all fields": ours(compact, 120, fields=ALL_FIELDS),
            "zstd, all fields": ours(zstd, 120, fields=ALL_FIELDS),
            "zstd, all fields, the host's share": ours(zstd, 120, "meta", fields=ALL_FIELDS),
        }
    )
    report(rates, A=A)
    print(f"The host's share is {rates[host].cpu_ms / rates[bare].cpu_ms:.2f} x the bare work.\n")


def jpeg(folder: Path, _: list[Path], frames: int = 320) -> None:
    shards = peers.shards_for_each_core(Rendered(frames), folder / "jpeg", fields="rgb", jpeg=95)
    megabytes = sum(shard.stat().st_size for shard in shards) / frames / 1e6
    print(f"JPEG at quality 95 takes {megabytes:.2f} MB a frame")
    peer = "webdataset and Pillow, to a third"
    contenders = {
        peer: peers.resizing_webdataset(shards, A_THIRD),
        "ours, to a third": ours(folder / "jpeg", frames, size=A_THIRD),
        "ours, to a sixth": ours(folder / "jpeg", frames, size=(120, 213)),
        "ours, at full size": ours(folder / "jpeg", frames),
    }
    report(race(contenders), Pillow=peer)


def main() -> None:
    parts = {part.__name__: part for part in (sizes, geometry, jpeg)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("geometry", nargs="*", type=Path, help=GEOMETRY_HELP)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    print(f"1280 x 720, {CORES} cores, batches of 8\n")
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), args.geometry)


if __name__ == "__main__":
    main()
