import errno
import multiprocessing
import os
import time

import pytest

from loaders import ClipLoader
from shardify.manage.copy import copy
from shardify.storage.cache import Cache
from tests.helpers import assert_same_batches, flip_byte, numbered_dataset
from tests.video.films import film, kept


def used(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_second_epoch_needs_no_store(s3, on_s3, numbered, tmp_path):
    assert_same_batches(ClipLoader(on_s3, cache_dir=tmp_path), ClipLoader(numbered))
    s3.fault_for = lambda request: "403" if ".tar" in request.path else None
    assert_same_batches(ClipLoader(on_s3, seed=1, cache_dir=tmp_path), ClipLoader(numbered, seed=1))


def test_hit_rate_is_cap_over_size(numbered, tmp_path):
    size = ClipLoader(numbered, None)
    list(size)
    cap = size.stats()["bytes_read"] // 2
    loader = ClipLoader(numbered, cache_dir=tmp_path, cache_size=cap)
    for _ in range(5):
        list(loader)
    assert loader.stats()["bytes_from_cache"] / (4 * 2 * cap) == pytest.approx(0.5, abs=0.04)
    assert used(tmp_path) <= cap


def test_damaged_cache_is_mended(numbered, tmp_path):
    list(ClipLoader(numbered, cache_dir=tmp_path))
    flip_byte(next(tmp_path.glob("*pack")), 5000)
    for requests in (1, 0):
        loader = ClipLoader(numbered, cache_dir=tmp_path)
        assert_same_batches(loader, ClipLoader(numbered))
        assert loader.stats()["requests"] == requests


def test_other_data_at_the_same_paths_is_never_served(tmp_path):
    for size in [(18, 32), (32, 18)]:
        dataset = numbered_dataset(tmp_path / str(size), [5], size)
        assert_same_batches(ClipLoader(dataset, cache_dir=tmp_path / "cache"), ClipLoader(dataset))


def test_only_datasets_that_no_one_uses_make_way(tmp_path):
    old, out = Cache(tmp_path, 1000, "old"), memoryview(bytearray(800))
    old.put("key", bytes(800))
    blocked = Cache(tmp_path, 1000, "new")
    blocked.put("key", b"n" * 800)
    assert old.get("key", out) and not blocked.get("key", out)

    del old
    new = Cache(tmp_path, 1000, "new")
    new.put("key", b"n" * 800)
    assert new.get("key", out) and out == b"n" * 800 and used(tmp_path) <= 1000


def test_full_disk_costs_only_speed(numbered, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    assert_same_batches(ClipLoader(numbered, cache_dir=tmp_path, workers=1), ClipLoader(numbered))
    assert caplog.text.count("No space left") == 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", ["data half written", "record half written", "any"])
def test_four_processes_share_a_cold_cache_while_one_is_killed(on_s3, numbered, tmp_path, moment):
    cap, context = 40_000, multiprocessing.get_context("fork")

    def read(seed):
        real = os.pwrite

        def die_in_write(descriptor, data, offset):
            if (len(data) == 32) == (moment == "record half written"):
                real(descriptor, data[: len(data) // 2], offset)
                os.kill(os.getpid(), 9)
            return real(descriptor, data, offset)

        if seed == 0 and moment != "any":
            os.pwrite = die_in_write
        options = {"batch_size": 4, "seed": seed, "device": "cpu"}
        assert_same_batches(
            ClipLoader(on_s3, cache_dir=tmp_path, cache_size=cap, **options),
            ClipLoader(numbered, **options),
        )
        time.sleep(60 * (seed == 0))  # it must not end before it is killed

    processes = [context.Process(target=read, args=(seed,)) for seed in range(4)]
    processes[0].start()
    if moment != "any":
        processes[0].join()
    for process in processes[1:]:
        process.start()
    while any(process.is_alive() for process in processes):
        assert used(tmp_path) <= cap
        if used(tmp_path) > cap // 4:
            processes[0].kill()
        time.sleep(0.002)

    assert [process.exitcode for process in processes] == [-9, 0, 0, 0]
    after = ClipLoader(on_s3, None, cache_dir=tmp_path, cache_size=cap)
    assert_same_batches(after, ClipLoader(numbered, None))
    assert after.stats()["bytes_from_cache"] > 0.9 * cap


@pytest.mark.parametrize("shuffle", [True, False])
def test_kept_video_streams_into_the_cache(s3, tmp_path, shuffle):
    videos = film(), film(settings="keyint=10:open-gop=1", seed=1)
    copy(kept(tmp_path, *videos), s3.root, progress=False)
    options = {"clip_length": 4, "batch_size": 2, "shuffle": shuffle}
    expected = list(ClipLoader(kept(tmp_path, *videos, video="png"), **options))
    assert_same_batches(ClipLoader(s3.root, cache_dir=tmp_path / "cache", **options), expected)
    s3.fault_for = lambda request: "403" if ".tar" in request.path else None
    assert_same_batches(ClipLoader(s3.root, cache_dir=tmp_path / "cache", **options), expected)
