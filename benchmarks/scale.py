"""Start-up time and memory on manifests of InFlux-Synth's 441,840 frames, and of ten times that.

Every scene points at the same 240 real frames; manifest and indexes have their full size.
"""

import hashlib
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.data import converted, write_synth
from loaders import ClipLoader
from shardify.format import Dataset
from shardify.format.index import Members, PackedArray, decode_index, encode_index
from shardify.format.manifest import StoredFile, encode_manifest

SCENES_PER_GROUP = 36


def tiled(packed: PackedArray, rows: np.ndarray) -> PackedArray:
    return PackedArray.of(packed.array()[rows], packed.dtype)


def enlarge(small: Path, dest: Path, scenes: int) -> None:
    dataset = Dataset(small)
    (group,), (scene,) = dataset.manifest.groups, dataset.scenes
    index, groups = decode_index(dataset.store.read(group.index.path)), []
    for number, first in enumerate(range(0, scenes, SCENES_PER_GROUP)):
        count, name = min(SCENES_PER_GROUP, scenes - first), f"train/{number:05d}"
        rows = np.tile(np.arange(scene.info.frames), count)
        larger = replace(
            index,
            shard=PackedArray.of(np.arange(len(rows)) // 720, "<u4"),
            members={key: Members(tiled(m.spans, rows)) for key, m in index.members.items()},
            cameras={key: tiled(values, rows) for key, values in index.cameras.items()},
        )
        data = encode_index(larger)
        (dest / name).mkdir(parents=True)
        (dest / name / "group.idx").write_bytes(data)
        shards = [replace(group.shards[0], path=f"{name}/{n}.tar", samples=720) for n in range(12)]
        for shard in shards:
            os.link(small / group.shards[0].path, dest / shard.path)
        infos = tuple(replace(scene.info, name=f"scene_{first + n:06d}") for n in range(count))
        file = StoredFile(f"{name}/group.idx", len(data), hashlib.sha256(data).hexdigest())
        groups.append(replace(group, name=name, index=file, shards=tuple(shards), scenes=infos))
    manifest = replace(dataset.manifest, groups=tuple(groups), splits={"train": scenes})
    (dest / "manifest.json").write_bytes(encode_manifest(manifest))


def megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def start_up(dataset: Path) -> None:
    for label, options in {
        "start": {},
        "resume": {},
        "start, shuffle_window": {"shuffle_window": 256},
    }.items():
        start = time.perf_counter()
        loader = ClipLoader(dataset, batch_size=8, dtype=torch.uint8, device="cpu", **options)
        if label == "resume":
            loader.load_state_dict(loader.state_dict() | {"consumed": 400_000})
        next(iter(loader))
        print(f"  {label}: first batch after {time.perf_counter() - start:.2f} s")


def index_memory(dataset: Path) -> None:
    before, opened = megabytes(), Dataset(dataset)
    for group in opened.manifest.groups:
        opened.index(group)
    print(f"  the manifest and all indexes take {megabytes() - before:.0f} MB", flush=True)


def many_epochs(dataset: Path) -> None:
    loader = ClipLoader(
        dataset, batch_size=8, steps_per_epoch=12, augment="influx_pp", device="cpu"
    )
    sizes = [max(megabytes() for _ in loader) for _ in range(30)]
    print("  MB in epochs 5, 10, ... 30:", *(f"{size:.0f}" for size in sizes[4::5]), flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = converted(write_synth(folder / "release", scenes=1), folder / "small")
        for scenes, checks in {
            1841: (start_up, index_memory, many_epochs),
            18_410: (start_up, index_memory),
        }.items():
            enlarge(small, folder / str(scenes), scenes)
            print(f"{240 * scenes:,} frames", flush=True)
            for check in checks:
                process = multiprocessing.get_context("spawn").Process(
                    target=check, args=(folder / str(scenes),)
                )
                process.start()
                process.join()


if __name__ == "__main__":
    main()
