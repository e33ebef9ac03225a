import fcntl
import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import boto3
import pytest

from shardify.common.errors import BusyError, LockLostError
from shardify.storage import open_store
from shardify.storage.s3.swap import TICKETS
from tests.servers import aws

URL = "hf://datasets/lab/shards"
STRANGER = json.dumps({"host": "elsewhere", "pid": 1, "token": "theirs", "until": 4e9}).encode()


def writer(url):
    return open_store(url, writable=True)


def paths(url):
    return {file.path for file in writer(url).list_files()} - {".gitattributes"}


def take_over(url):
    other = writer(url)
    other.write("lock", STRANGER)
    other.flush()


def winners_of_a_race(url):
    decided = threading.Barrier(2)

    def contend(store):
        try:
            with store.lock("lock"):
                decided.wait(20)
                return True
        except BusyError:
            decided.wait(20)
            return False

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(contend, [writer(url), writer(url)]))


def in_step(is_step):
    """Holds up the first such request until a second one comes, so that the two jobs collide."""
    together, calls = threading.Barrier(2), iter(range(2))

    def wait(request):
        if is_step(request) and next(calls, None) is not None:
            together.wait(20)

    return wait


@pytest.mark.parametrize("kind", ["aws", "ceph", "gcs", "r2", "unconditional"])
def test_one_of_two_jobs_gets_the_lock_and_a_dead_ones_is_taken_over(s3, kind):
    s3.handle = aws.look_alike(s3.forward, kind)
    s3.fault_for = in_step(lambda request: request.command == "PUT")
    assert winners_of_a_race(s3.root) == 1

    writer(s3.root).write("lock", STRANGER.replace(b"4000000000.0", b"1.0"))
    with writer(s3.root).lock("lock"):
        pass
    assert not boto3.Session().client("s3").list_objects_v2(Bucket=s3.bucket)["KeyCount"]


def test_one_of_two_jobs_gets_the_lock_on_the_hub(hub):
    hub.commit("lab/shards", {})
    hub.refusal = in_step(lambda request: "/commit/" in request.path)
    route, one_at_a_time = hub.route, threading.Lock()

    def without_409(request):
        hub.refusal(request)
        with one_at_a_time:
            route(request)

    hub.handle = without_409
    assert winners_of_a_race(URL) == 1
    assert hub.conflicts == {412: 1}


def test_ticket_of_a_killed_job_lapses(s3, monkeypatch):
    monkeypatch.setattr("shardify.storage.s3.swap.TICKET_SECONDS", 0.9)
    writer(s3.root).write(f"lock{TICKETS}dead", b"")
    assert not paths(s3.root)
    with writer(s3.root).lock("lock"):
        pass
    assert ("DELETE", "dead") in [(method, path[-4:]) for method, path, *_ in s3.log]


def test_lease_is_renewed_while_held(remote):
    store = writer(remote)
    store._lease_seconds = 4  # a busy machine may stall the renewal for a second
    with store.lock("lock"):
        time.sleep(4.5)
        with pytest.raises(BusyError), writer(remote).lock("lock"):
            pass
    assert not paths(remote)


def test_job_that_lost_its_lease_changes_nothing_more(remote):
    store = writer(remote)
    with pytest.raises(LockLostError, match="has stopped writing"), store.lock("lock"):
        store.write("early.tar", b"")
        store.flush()
        worker = pickle.loads(pickle.dumps(store))
        take_over(remote)
        for late in (store, worker):
            with pytest.raises(LockLostError):
                late.write("late.tar", b"late")
                late.flush()
            with pytest.raises(LockLostError):
                late.delete("early.tar")
                late.flush()
    with pytest.raises(LockLostError):
        store.write("later.tar", b"")

    assert paths(remote) == {"lock", "early.tar"}
    assert open_store(remote).read("lock") == STRANGER


def test_upload_in_parts_is_not_completed_once_the_lease_is_lost(s3):
    store = writer(s3.root)
    s3.fault_for = lambda request: take_over(s3.root) if "partNumber=2" in request.path else None
    with pytest.raises(LockLostError), store.lock("lock"):
        store.write("late.tar", bytes(2**24 + 1))
    assert paths(s3.root) == {"lock"}


def test_job_whose_local_lock_was_deleted_leaves_the_next_one_alone(tmp_path):
    store, successor = writer(tmp_path), writer(tmp_path)
    successors_lock = successor.lock("lock")
    with pytest.raises(LockLostError), store.lock("lock"):
        (tmp_path / "lock").unlink()
        successors_lock.__enter__()
        store.write("late.tar", b"")

    assert paths(tmp_path) == {"lock"}
    successors_lock.__exit__(None, None, None)


def test_ctrl_c_does_not_wait_for_a_silent_store(s3, monkeypatch):
    monkeypatch.setattr("shardify.storage.lease.INTERRUPTED_RELEASE_SECONDS", 0.2)
    back = threading.Event()
    with pytest.raises(KeyboardInterrupt), writer(s3.root).lock("lock"):
        s3.fault_for, start = lambda _: back.wait(10) and None, time.monotonic()
        raise KeyboardInterrupt
    assert time.monotonic() - start < 2
    back.set()


def test_local_lock_whose_file_was_replaced_while_taking_it_is_busy(tmp_path, monkeypatch):
    flock = fcntl.flock
    with ExitStack() as successor:

        def overtaken(*arguments):
            monkeypatch.undo()
            (tmp_path / "lock").unlink()
            successor.enter_context(writer(tmp_path).lock("lock"))
            flock(*arguments)

        monkeypatch.setattr(fcntl, "flock", overtaken)
        with pytest.raises(BusyError), writer(tmp_path).lock("lock"):
            pass
