"""S3 with 30 ms of latency, beside webdataset with `pipe:aws s3 cp`. Needs `minio` on the PATH."""

import fcntl
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import boto3
import torch

from benchmarks import peers
from benchmarks.converting import ALL_KINDS
from benchmarks.data import converted, write_synth
from benchmarks.timing import CORES, count_frames, race, report
from loaders import ClipLoader
from shardify.format import Dataset
from shardify.manage.copy import copy


def relay(listener: socket.socket, upstream: int, latency: object, sent: object) -> None:
    """Holds each request back, and passes answers on inside the kernel, to use little CPU."""

    def requests(client: socket.socket, server: socket.socket) -> None:
        with suppress(OSError):
            while data := client.recv(2**16):
                time.sleep(latency.value)
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)

    def answers(client: socket.socket, server: socket.socket) -> None:
        pipe = os.pipe()
        fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, 2**20)
        with suppress(OSError), client, server:
            while left := os.splice(server.fileno(), pipe[1], 2**20):
                with sent.get_lock():
                    sent.value += left
                while left:
                    left -= os.splice(pipe[0], client.fileno(), left)
        for end in pipe:
            os.close(end)

    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", upstream))
        for end, direction in zip(ends, (requests, answers), strict=True):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=direction, args=ends, daemon=True).start()


@contextmanager
def minio(folder: Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummykey",
        AWS_SECRET_ACCESS_KEY="dummysecret",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        MINIO_ROOT_USER="dummykey",
        MINIO_ROOT_PASSWORD="dummysecret",
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
    )
    command = [
        "minio",
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        folder / "certs",
        folder / "minio",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(3)
            boto3.client("s3").create_bucket(Bucket="bench")
            yield port
        finally:
            server.kill()


def upload(folder: Path, name: str, frames: int, kinds: tuple[str, ...]) -> list[str]:
    """Ours as `name`, and the peer's, whose URLs are returned, in one shard for each core."""
    release = write_synth(folder / name, 1, frames, kinds)
    fast = converted(release, folder / f"{name}-fast")
    size = sum(path.stat().st_size for path in fast.rglob("*.tar"))
    kept = converted(
        release, folder / f"{name}-kept", png="keep", shard_size=int(size / CORES * 1.03)
    )
    for dataset in (fast, kept):
        copy(dataset, f"s3://bench/{dataset.name}", progress=False)
    aws = f"{sys.executable} -m awscli s3 cp s3://bench/{kept.name}"
    return [f"pipe:{aws}/{path.relative_to(kept)} -" for path in sorted(kept.rglob("*.tar"))]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, minio(Path(name)) as port:
        cases = {"rgb": (960, ()), "full": (64, ALL_KINDS)}
        urls = {case: upload(Path(name), case, *shape) for case, shape in cases.items()}
        latency, sent = multiprocessing.Value("d"), multiprocessing.Value("q")
        listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        multiprocessing.Process(
            target=relay, args=(listener, port, latency, sent), daemon=True
        ).start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def delayed(seconds: float, work: partial) -> int:
            latency.value = seconds
            return work()

        for case in cases:
            url = f"s3://bench/{case}-fast"
            loader = ClipLoader(
                url, batch_size=8, steps_per_epoch=120, dtype=torch.uint8, device="cpu"
            )
            ours, peer = partial(count_frames, loader), peers.stock_webdataset(urls[case])
            print(f"RGB out of shards that hold {'all fields' if cases[case][1] else 'RGB'}")
            works = {
                "webdataset, 30 ms": (0.03, peer),
                "ours, 0 ms": (0, ours),
                "ours, 30 ms": (0.03, ours),
            }
            rates = race({label: partial(delayed, *work) for label, work in works.items()})
            report(rates, theirs="webdataset, 30 ms", undelayed="ours, 0 ms")

            dataset, sent.value = Dataset(url), 0
            (scene,) = dataset.scenes
            count_frames(ClipLoader(url, batch_size=8, dtype=torch.uint8, device="cpu"))
            time.sleep(1)
            fetched = sent.value
            asked = sum(
                dataset.span(scene, frame, "png").size for frame in range(scene.info.frames)
            )
            print(
                f"One epoch, from a cold start, fetched {fetched / asked:.3f} x its PNGs' bytes.\n"
            )


if __name__ == "__main__":
    main()
