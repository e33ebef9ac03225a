"""The Hub as it really answers."""

import logging
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shardify import ShardifyError
from shardify.format import Dataset
from shardify.manage.copy import copy
from shardify.manage.verify import verify
from shardify.storage import open_store
from tests.helpers import Numbered, convert, digests, run
from tests.servers import xet
from tests.servers.base import Server
from tests.servers.hub import QUOTA, TOKEN

URL = "hf://datasets/lab/shards"


def commit_limit(words):
    said = f"You have exceeded the rate limit for repository commits (128 per hour). {words}"
    return 429, {"X-Error-Message": said, "RateLimit": '"api";r=990;t=200'}


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which take no time."""
    asked = []
    monkeypatch.setattr("shardify.storage.retry.pause", asked.append)
    monkeypatch.setenv("SHARDIFY_RETRY_SECONDS", "0")
    return asked


def test_parts_that_commit_at_once_all_finish_in_few_commits(hub, tmp_path):
    hub.commit_seconds = 0.05
    source = Numbered([6] * 6, (4, 6))
    options = {"shard_size": 8000, "split": "0.4,0.3,0.3"}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: convert(source, URL, part=f"{n}/3", **options), (1, 2, 3)))

    assert hub.conflicts and len(hub.history) <= 3 * 4 + 3
    copy(URL, tmp_path / "copy", progress=False)
    assert digests(tmp_path / "copy") == digests(convert(source, tmp_path / "local", **options))
    assert not any(path.startswith(".unfinished") for path in hub.files("lab/shards"))


def test_ray_workers_leave_the_commits_to_the_driver(hub, tmp_path, monkeypatch):
    def sent(value):
        return pickle.loads(pickle.dumps(value))

    def remote(function):
        def submit(task, plan):
            (future := Future()).set_result(sent(function(pickle.loads(task), plan)))
            return future

        return SimpleNamespace(remote=submit)

    ray_in_this_process = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [{"Alive": True, "Resources": {"CPU": 1}}],
        put=pickle.dumps,
        remote=lambda **_: remote,
        wait=lambda futures: (futures[:1], futures[1:]),
        get=Future.result,
    )
    monkeypatch.setitem(sys.modules, "ray", ray_in_this_process)
    source, options = Numbered([20] * 10), {"shard_size": 20_000, "split": "0.4,0.3,0.3"}
    convert(source, URL, executor="ray", **options)

    manifest = Dataset(URL).manifest
    assert manifest == Dataset(convert(source, tmp_path, **options)).manifest
    assert len(manifest.groups) >= 3
    assert sum(any(path.endswith(".tar") for path in paths) for paths in hub.history) == 1
    assert not verify(URL, progress=False)


@pytest.mark.parametrize(
    ("refusal", "seconds"),
    [
        (commit_limit("You can retry this action in about 1 hour."), 3600),
        (commit_limit("You can retry this action in 23 minutes."), 23 * 60),
        (commit_limit(""), 300),
        ((409, {}), 0.1),
    ],
)
def test_refused_commit_is_waited_out(hub, numbered, pauses, caplog, refusal, seconds):
    refusals = iter([None, refusal, refusal])
    hub.refusal = lambda request: next(refusals, None) if "/commit/" in request.path else None
    copy(numbered, URL, progress=False)

    assert pauses == pytest.approx([seconds] * 2, abs=0.1)
    assert ("commit limit" in caplog.text) == (refusal[0] == 429)
    assert not verify(URL, progress=False)


def test_commit_limit_that_never_ends_is_named(hub, numbered, pauses):
    refusal = commit_limit("You can retry this action in about 1 hour.")
    hub.refusal = lambda request: refusal if "/commit/" in request.path else None
    with pytest.raises(ShardifyError, match=r"commit limit is used up .*128 per hour") as raised:
        copy(numbered, URL, progress=False)
    assert "network" not in str(raised.value)


def test_full_account_is_named_and_left_unlocked(hub, numbered):
    hub.is_full = True
    with pytest.raises(ShardifyError, match=rf"storage quota .*{QUOTA}.* 100 GB") as raised:
        copy(numbered, URL, progress=False)
    assert "token" not in str(raised.value)

    hub.is_full = False
    copy(numbered, URL, progress=False)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("public", "gigabytes", "warns"), [(False, 101, True), (False, 99, False), (True, 101, False)]
)
def test_private_upload_past_a_free_quota_is_announced(
    hub, caplog, exists, public, gigabytes, warns
):
    store = open_store(URL, writable=True, public=public)
    if exists:  # then its own setting counts
        store.write("a", b"")
        store = open_store(URL, writable=True, public=not public)
    store.check_room(gigabytes * 10**9)
    assert ("a free account has 100 GB" in caplog.text) == warns


@pytest.mark.parametrize("route", ["/revision/", "/resolve/"])
def test_refusal_gives_the_hubs_own_reason_and_no_secret(hub, numbered, route):
    hub.publish("lab/shards", numbered)
    refusal = 403, {"X-Error-Message": f"Access to this resource is disabled. {TOKEN}"}
    hub.refusal = lambda request: refusal if route in request.path else None
    with pytest.raises(ShardifyError, match="403: Access to this resource is disabled") as raised:
        open_store(URL).read("manifest.json")
    assert "token" not in str(raised.value)


@pytest.mark.parametrize(
    ("branch", "written"),
    [
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("refs/pr/3", "refs/pr/3"),
        ("try/small", "try/small"),
        ("try/small", "try%2Fsmall"),
    ],
)
def test_revision_with_slashes(hub, numbered, branch, written):
    hub.commit("lab/shards", {})
    hub.commit("lab/shards", {}, branch)
    copy(numbered, f"{URL}@{written}/v1", progress=False)

    assert "v1/manifest.json" in hub.files("lab/shards", branch) and not hub.files("lab/shards")
    assert not verify(f"{URL}@{written}/v1", progress=False)


def use_mirror(monkeypatch, mirror):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", mirror.url)


def test_mirror_that_redirects_to_another_host(hub, numbered, monkeypatch):
    hub.publish("lab/shards", numbered)
    logins = set()
    hub.refusal = lambda request: logins.add(request.headers["Authorization"])
    with Server(lambda r: r.reply(308, headers={"Location": hub.url + r.path})) as mirror:
        use_mirror(monkeypatch, mirror)
        assert not verify(URL, progress=False)

    assert {count for path, count in hub.resolved.items() if path.endswith(".tar")} == {1}
    assert logins == {None}


def test_token_follows_a_mirror_to_the_hub_itself(hub, numbered, tunnel, monkeypatch):
    hub.publish("lab/shards", numbered)
    hub.private["lab/shards"], tunnel.serve = True, hub.route

    def send_files_on(request):
        if "/resolve/" not in request.path:
            return hub.route(request)
        return request.reply(308, headers={"Location": f"https://huggingface.co{request.path}"})

    with Server(send_files_on) as mirror:
        use_mirror(monkeypatch, mirror)
        with pytest.raises(ShardifyError, match="certificate is not trusted") as raised:
            verify(URL, progress=False)
        variable = re.search(r"set (\w+) to", str(raised.value))[1]
        monkeypatch.setenv(variable, str(tunnel.ca_bundle))
        assert not verify(URL, progress=False)
    assert hub.tokens_at_storage == 0


def test_reads_and_writes_trust_the_same_certificates(hub, numbered, tunnel):
    tunnel.serve = hub.route
    settings = os.environ | {"HF_ENDPOINT": "https://hub.invalid"}
    refused = run("copy", numbered, URL, env=settings)
    variable = re.search(r"certificate is not trusted .* set (\w+) to", refused.stderr)[1]

    assert run("copy", numbered, URL, env=settings | {variable: tunnel.ca_bundle}).returncode == 0
    assert hub.resolved and "manifest.json" in hub.files("lab/shards")


def test_logs_of_uploads_and_reads_stay_on_but_hold_no_secret(hub, numbered, caplog):
    with caplog.at_level(logging.DEBUG):
        copy(numbered, URL, progress=False)
        verify(URL, progress=False)

    assert "/upload?" in caplog.text and "/blob?" in caplog.text
    assert not any(secret in caplog.text for secret in (TOKEN, "=secret", *hub.signed))


def copy_in_a_fresh_process(source, tmp_path, *, with_xet):
    """With the library's own defaults, and nothing of it imported before."""
    script = f"""
from shardify import ShardifyError
from shardify.manage.copy import copy
try:
    copy({str(source)!r}, {URL!r}, progress=False)
except ShardifyError as error:
    print(error)
from huggingface_hub.utils import are_progress_bars_disabled
assert not are_progress_bars_disabled()
"""
    settings = os.environ | {
        "HF_HUB_DISABLE_XET": str(int(not with_xet)),
        "HF_XET_CACHE": str(tmp_path),
        "HTTPS_PROXY": "http://127.0.0.1:1",
        "TQDM_POSITION": "-1",  # draws bars without a terminal
    }
    del settings["HF_HUB_DISABLE_PROGRESS_BARS"]
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=settings, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("with_xet", [True, False])
def test_upload_is_whole_and_draws_no_bars(hub, synth, tmp_path, with_xet):
    result = copy_in_a_fresh_process(synth, tmp_path, with_xet=with_xet)

    assert (result.stdout, result.stderr) == ("", "")
    assert not verify(URL, progress=False)
    assert hub.xet.files == (len(hub.blobs) if with_xet else 0)
    assert hub.xet.logins <= {f"Bearer {xet.TOKEN}"}


def test_full_account_is_named_with_xet(hub, numbered, tmp_path):
    hub.is_full = True
    said = copy_in_a_fresh_process(numbered, tmp_path, with_xet=True).stdout
    assert "storage quota" in said and QUOTA in said


def test_refusal_by_xets_storage_is_not_blamed_on_the_network(hub, numbered, tmp_path):
    hub.xet.refusal = 400
    said = copy_in_a_fresh_process(numbered, tmp_path, with_xet=True).stdout
    assert "400" in said and "network" not in said and xet.TOKEN not in said
