import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from shardify import ShardifyError
from shardify.format import Dataset
from shardify.manage.copy import copy
from shardify.manage.verify import verify
from shardify.storage import LocalStore, open_store
from tests.helpers import Numbered, convert, digests, numbered_dataset


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two datasets whose files have the same names."""
    return [
        numbered_dataset(tmp_path_factory.mktemp(name), [4, 4], prefix=name, shard_size="15KB")
        for name in ("one", "two")
    ]


def first_shard(dataset):
    return Dataset(dataset).manifest.groups[0].shards[0].path


def spoil(dest, path):
    store = open_store(dest, writable=True)
    store.write(path, store.read(path)[::-1])
    store.flush()


def succeeds(job):
    try:
        job()
    except ShardifyError:
        return False
    return True


@pytest.mark.parametrize("rival", ["copy", "convert"])
@pytest.mark.parametrize("order", ["together", "rival first", "copy first"])
def test_of_two_jobs_that_both_found_the_place_empty_one_succeeds(
    twins, tmp_path, monkeypatch, rival, order
):
    jobs = [partial(copy, twin, tmp_path, progress=False) for twin in twins]
    if rival == "convert":
        jobs[1] = partial(convert, Numbered([4, 4], prefix="two"), tmp_path, shard_size="15KB")
    late = {"rival first": 0, "copy first": 1}.get(order)
    both_looked, one_ended, mine = threading.Barrier(2), threading.Event(), threading.local()
    lock = LocalStore.lock

    def delayed_lock(store, path):
        if not vars(mine).setdefault("waited", False):
            mine.waited = True
            both_looked.wait(10)
            if mine.number == late:
                one_ended.wait(10)
        return lock(store, path)

    def run(number):
        mine.number = number
        outcome = succeeds(jobs[number])
        one_ended.set()
        return outcome

    monkeypatch.setattr(LocalStore, "lock", delayed_lock)
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(run, range(2)))

    assert sum(outcomes) == 1
    assert digests(tmp_path) == digests(twins[outcomes.index(True)])


def test_copy_is_refused_beside_a_running_part(twins, tmp_path):
    with (
        LocalStore(tmp_path).lock(".unfinished/part-2-of-3.lock"),
        pytest.raises(ShardifyError, match="Another job is converting or copying"),
    ):
        copy(twins[0], tmp_path, progress=False)


def test_wrong_shard_of_the_right_size_is_replaced(twins, tmp_path):
    copy(twins[0], tmp_path, progress=False)
    spoil(tmp_path, first_shard(twins[0]))

    assert copy(twins[0], tmp_path, progress=False) == 1
    assert digests(tmp_path) == digests(twins[0])


def test_resumed_copy_checks_what_it_left(twins, tmp_path):
    broken, dest = shutil.copytree(twins[0], tmp_path / "broken"), tmp_path / "dest"
    spoil(broken, Dataset(broken).manifest.files()[-1].path)
    with pytest.raises(ShardifyError, match="SHA-256"):
        copy(broken, dest, workers=1, progress=False)
    spoil(dest, first_shard(broken))

    assert copy(twins[0], dest, progress=False) == 2
    assert digests(dest) == digests(twins[0])


def test_unclaimed_files_with_other_bytes_are_kept(twins, tmp_path):
    shutil.copytree(twins[1], tmp_path, dirs_exist_ok=True)
    (tmp_path / "manifest.json").unlink()
    before = digests(tmp_path)
    with pytest.raises(ShardifyError, match="already holds other bytes"):
        copy(twins[0], tmp_path, progress=False)
    assert digests(tmp_path) == before


def test_remote_copy_is_checked_without_downloading_sound_files(twins, remote, monkeypatch):
    copy(twins[0], remote, progress=False)
    spoil(remote, first_shard(twins[0]))
    kind, opened = type(open_store(remote)), set()
    open_file = kind.open
    monkeypatch.setattr(kind, "open", lambda s, path: opened.add(path) or open_file(s, path))

    assert copy(twins[0], remote, progress=False) == 1
    assert opened == {first_shard(twins[0])}
    assert copy(twins[0], remote, progress=False) == 0
    assert not verify(remote, progress=False)
