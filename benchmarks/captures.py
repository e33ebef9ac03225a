"""Converting captures of JPEGs: against a copy with hashing, and at ten times the usual size."""

import hashlib
import json
import os
import shutil
import struct
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.converting import convert_once
from benchmarks.data import converted, renders
from benchmarks.timing import peak_megabytes, race, report
from shardify.codecs.jpeg import encode_jpeg
from shardify.sources.support.captures.colmap_files import KEYPOINT

NEW_POINTS = 200
"""In each frame; it shares its others with the frames before it."""


def write_capture(folder: Path, frames: int, size: tuple[int, int], keypoints: int = 4000) -> Path:
    """With a COLMAP model and a transforms.json."""
    (model := folder / "sparse/0").mkdir(parents=True)
    (folder / "images").mkdir()
    height, width = size
    jpegs = [encode_jpeg(np.tile(own, (5, 4, 1))[:height, :width]) for _, own, _, _ in renders()]
    camera = struct.pack("<QIiQQ3d", 1, 1, 0, width, height, width, width / 2, height / 2)
    (model / "cameras.bin").write_bytes(camera)
    seen = np.zeros(keypoints, KEYPOINT)
    with (model / "images.bin").open("wb") as file:
        file.write(struct.pack("<Q", frames))
        for frame in range(frames):
            (folder / f"images/{frame}.jpg").write_bytes(jpegs[frame % len(jpegs)])
            seen["point"] = frame * NEW_POINTS + np.arange(keypoints)
            file.write(struct.pack("<I7dI", frame, 1, 0, 0, 0, frame, 0, 0, 1))
            file.write(f"{frame}.jpg\0".encode() + struct.pack("<Q", keypoints) + seen.tobytes())
    with (model / "points3D.bin").open("wb") as file:
        file.write(struct.pack("<Q", points := frames * NEW_POINTS + keypoints))
        for point in range(points):
            file.write(struct.pack("<Q3d3xdQ32x", point, 0, 0, 1, 0, 4))
    pose = np.eye(4).tolist()
    rows = [{"file_path": f"images/{n}.jpg", "transform_matrix": pose} for n in range(frames)]
    (folder / "transforms.json").write_text(json.dumps({"fl_x": width, "frames": rows}))
    return folder


def speed(folder: Path) -> None:
    against_a_copy(folder / "1080p", 300, (1080, 1920))
    against_a_copy(folder / "12mp", 60, (3000, 4000))


def against_a_copy(folder: Path, frames: int, size: tuple[int, int]) -> None:
    capture = write_capture(folder / "capture", frames, size)
    pictures = sorted(capture.glob("images/*"))

    def copy() -> int:
        """Into one file, on one thread. As a conversion here, it syncs and is then deleted."""
        digest = hashlib.sha256()
        with (folder / "copy").open("wb") as file:
            for path in pictures:
                digest.update(data := path.read_bytes())
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (folder / "copy").unlink()
        return frames

    sources = {
        s: partial(convert_once, capture, frames, source=s) for s in ("colmap", "nerfstudio")
    }
    report(race({"copy with SHA-256": copy, **sources}, rounds=5), copy="copy with SHA-256")
    given = sum(path.stat().st_size for path in pictures)
    dataset = converted(capture, folder / "shards", source="colmap", covisibility=True)
    stored = sum(path.stat().st_size for path in dataset.rglob("*") if path.is_file())
    print(f"JPEGs of {given / frames / 1e3:.0f} kB take {stored / given:.3f} x their size.\n")


def scale(folder: Path) -> None:
    for frames in (1000, 10_000):
        capture = write_capture(folder / "job/capture", frames, (48, 64), keypoints=2000)
        for source in ("colmap", "nerfstudio"):
            cpu, start = sum(os.times()[2:4]), time.perf_counter()
            options = "--source", source, "--covisibility"
            peak = peak_megabytes("convert", capture, folder / "job" / source, *options)
            cpu, seconds = sum(os.times()[2:4]) - cpu, time.perf_counter() - start
            print(f"{source}, {frames:,} frames: {seconds:.1f} s, {cpu:.1f} CPU-s, {peak:.0f} MB")
        shutil.rmtree(folder / "job")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, scale)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
