"""A dataset repository on the Hugging Face Hub, read within its request quotas."""

import logging
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import parse_qs, quote, unquote, urljoin, urlsplit

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError
from urllib3 import BaseHTTPResponse

from shardify.common.errors import (
    MissingFileError,
    SettingError,
    ShardifyError,
    StorageError,
    staging,
)
from shardify.storage.base import FileInfo
from shardify.storage.http import HttpStore, Target, raise_if_transient, silence_debug_logs
from shardify.storage.lease import lease
from shardify.storage.process import PerProcess
from shardify.storage.retry import TransientError, retry_seconds, retrying, timeout_seconds

T = TypeVar("T")
log = logging.getLogger("shardify")

FILES_PER_COMMIT = 100
COMMIT_SECONDS = 900
"""Finished uploads are committed at least this often, so that a killed job loses little."""
LEASE_SECONDS = 1800
QUOTA_WINDOW_SECONDS = 300
SMALL_FILE_BYTES = 2**24
"""The Hub may want a small file inside the commit, so it is held in memory until then."""
REFUSALS_BEFORE_FALLBACK = 2

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")


class _NoRepositoryError(StorageError):
    pass


class _Queue:
    """Changes that wait for a commit."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes: dict[str, hub.CommitOperationAdd | None] = {}
        self.since = 0.0


class HubStore(HttpStore):
    is_hub = True

    def __init__(
        self, url: str, scratch: str | None = None, *, writable: bool = False, public: bool = False
    ) -> None:
        super().__init__()
        self.url = url.rstrip("/")
        if not (match := _ADDRESS.fullmatch(self.url)):
            raise SettingError(f"{url} is not hf://datasets/owner/name[@revision][/folder].")
        self._repo, self._branch = match[1], unquote(match[2] or "main")
        self.prefix = f"{match[3]}/" if match[3] else ""
        self._scratch, self._writable, self._public = scratch, writable, public
        self._queue = PerProcess(_Queue)
        self._refusals = 0
        self._commit: str | None = None
        self._pin()

    def _pin(self) -> None:
        try:
            self._commit = self._call(
                "",
                lambda api: api.dataset_info(self._repo, revision=self._branch, expand=["sha"]).sha,
            )
        except _NoRepositoryError:
            if not self._writable:
                raise
        self._session.get().targets.clear()

    # Reading

    def list_files(self, folder: str = "") -> list[FileInfo]:
        if self._writable:  # other parts of a job commit too
            self.flush()
            self._pin()
        return self._list(folder)

    def _list(self, folder: str) -> list[FileInfo]:
        def tree(api: hub.HfApi) -> list[Any]:
            path = (self.prefix + folder).rstrip("/") or None
            return list(
                api.list_repo_tree(
                    self._repo, path, recursive=True, revision=self._commit, repo_type="dataset"
                )
            )

        try:
            entries = self._call(folder, tree, _patience()) if self._commit else []
        except MissingFileError:
            return []
        # A large file's blob is a pointer that holds its hash, so the blob's id serves for all.
        return sorted(
            FileInfo(entry.path.removeprefix(self.prefix), entry.size, version=entry.blob_id)
            for entry in entries
            if hasattr(entry, "size")
        )

    def _target(self, path: str, headers: dict[str, str]) -> tuple[Target, bool]:
        if self._refusals >= REFUSALS_BEFORE_FALLBACK:
            return self._sign(path, headers), True
        return super()._target(path, headers)

    def _sign(self, path: str, headers: dict[str, str] | None = None) -> Target:
        """Without a Range header, the Hub signs a URL that serves every range."""
        if self._commit is None:
            raise MissingFileError(f"{self.locate(path)} does not exist.")
        endpoint = hub.constants.ENDPOINT
        url = f"{endpoint}/datasets/{self._repo}/resolve/{self._commit}/{quote(self.prefix + path)}"
        token = hub.get_token()
        login = {"Authorization": f"Bearer {token}"} if token else {}
        for _ in range(5):
            with self._request("HEAD", url, login | (headers or {})) as response:
                location = response.get_redirect_location()
                if response.status in (200, 206):  # a small file, served by the Hub itself
                    return Target(url, float("inf"), login)
                if not location:
                    raise self._explain(path, response.status, response.headers)
            url = urljoin(url, location)
            if urlsplit(url)[:2] != urlsplit(endpoint)[:2]:  # the token goes no further
                return Target(url, _renewal_time(url))
        raise TransientError("the Hub redirects in a circle")

    def _refusal(
        self, path: str, target: Target, response: BaseHTTPResponse, *, fresh: bool
    ) -> Exception:
        if response.status != 403 or "X-Error-Code" in response.headers:
            return self._explain(path, response.status, response.headers)
        if fresh and b"range" in response.read().lower():
            self._refusals += 1
            if self._refusals == REFUSALS_BEFORE_FALLBACK:
                log.warning(
                    "%s: the Hub ties its URLs to one range, so each read now costs a request of "
                    "your quota. Use cache_dir, or `shardify copy` the dataset.",
                    self.url,
                )
        return TransientError("the Hub's storage refuses its own signed URL (403)")

    # Writing

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with staging(self.locate(path)), tempfile.NamedTemporaryFile(dir=self._scratch) as file:
            yield cast(BinaryIO, file)
            file.flush()
            small = file.tell() <= SMALL_FILE_BYTES
            content = Path(file.name).read_bytes() if small else file.name
            change = hub.CommitOperationAdd(self.prefix + path, content)
            self._make_repository()
            self._call(
                path,
                lambda api: api.preupload_lfs_files(
                    self._repo, [change], repo_type="dataset", revision=self._branch
                ),
                patience=_patience() + file.tell() / 200_000,
            )
        self._enqueue(path, change)

    def delete(self, path: str) -> None:
        self._enqueue(path, None)

    def _enqueue(self, path: str, change: hub.CommitOperationAdd | None) -> None:
        queue = self._queue.get()
        with queue.lock:
            if not queue.changes:
                queue.since = time.monotonic()
            queue.changes[path] = change
            if (
                len(queue.changes) >= FILES_PER_COMMIT
                or time.monotonic() > queue.since + COMMIT_SECONDS
            ):
                self.flush()

    def flush(self) -> None:
        queue = self._queue.get()
        with queue.lock:
            changes: list[Any] = [change for change in queue.changes.values() if change]
            if deleted := [path for path, change in queue.changes.items() if change is None]:
                self._pin()  # the Hub refuses to delete what is not there
                present = {file.path for file in self._list("")}
                changes += [
                    hub.CommitOperationDelete(self.prefix + p) for p in deleted if p in present
                ]
            if changes:
                try:
                    self._commit_changes(changes)
                except MissingFileError:  # a commit that timed out had gone through
                    self._pin()
                    if not deleted or {file.path for file in self._list("")} & set(deleted):
                        raise
            queue.changes.clear()

    def _commit_changes(self, changes: list[Any]) -> None:
        def commit(api: hub.HfApi) -> str:
            return api.create_commit(
                self._repo,
                changes,
                commit_message=f"Update {len(changes)} files with shardify",
                repo_type="dataset",
                revision=self._branch,
            ).oid

        self._commit = self._call("", commit, retry_seconds())
        self._session.get().targets.clear()

    def lock(self, path: str) -> AbstractContextManager[None]:
        def swap(change: Callable[[bytes | None], bytes]) -> None:
            self._make_repository()
            with self._queue.get().lock:
                self._pin()
                try:
                    current = self.read(path)
                except MissingFileError:
                    current = None
                self._commit_changes([hub.CommitOperationAdd(self.prefix + path, change(current))])

        return lease(self, path, swap, LEASE_SECONDS)

    def _make_repository(self) -> None:
        with self._queue.get().lock:
            if self._commit is None:
                self._call(
                    "",
                    lambda api: api.create_repo(
                        self._repo, repo_type="dataset", private=not self._public, exist_ok=True
                    ),
                )
                self._pin()

    # Errors

    def _call(self, path: str, call: Callable[[hub.HfApi], T], patience: float | None = None) -> T:
        silence_debug_logs("httpx", "httpx2", "httpcore", "httpcore2")

        def attempt() -> T:
            try:
                return _within(patience or timeout_seconds(), lambda: call(hub.HfApi()))
            except Exception as error:
                answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
                if isinstance(answer, HfHubHTTPError):
                    raise_if_transient(answer.response.status_code, answer.response.headers)
                    raise self._explain(
                        path, answer.response.status_code, answer.response.headers
                    ) from None
                if isinstance(error, ValueError | TypeError):
                    raise StorageError(f"{self.locate(path)}: {error}") from None
                # Only the kind: the text of these errors may quote a signed URL.
                raise TransientError(f"the connection failed ({type(error).__name__})") from None

        return retrying(self.locate(path), attempt)

    def _explain(self, path: str, status: int, headers: Any) -> ShardifyError:
        code, place = headers.get("X-Error-Code"), self.locate(path)
        if status == 402:
            return StorageError(
                f"{place}: your Hub download allowance is used up (402). Wait for it to renew, "
                "raise it, or read a copy elsewhere."
            )
        if code == "GatedRepo":
            return StorageError(
                f"{self.url} is gated. Ask for access on its page, then run `hf auth login`."
            )
        if code == "RevisionNotFound":
            return StorageError(
                f"{self.url} has no revision {self._branch}. Check what follows the @."
            )
        if code == "RepoNotFound" or status == 401:
            return _NoRepositoryError(
                f"{self.url} does not exist, or is private and your token is missing or wrong. "
                "Check the name, or run `hf auth login`."
            )
        if status == 404:
            return MissingFileError(f"{place} does not exist.")
        return StorageError(f"The Hub refuses {place} ({status}). Check what your token may do.")


def _patience() -> float:
    """For calls in which huggingface_hub itself waits out a 429."""
    return retry_seconds() + QUOTA_WINDOW_SECONDS


def _renewal_time(url: str) -> float:
    expires = parse_qs(urlsplit(url).query).get("Expires", [""])[0]
    life = int(expires) - time.time() if expires.isdigit() else 3600
    # A clock that is off must not make every read resolve; a 403 renews the URL anyway.
    return time.time() + (0.9 * life if life > 0 else 600)


def _within(seconds: float, call: Callable[[], T]) -> T:
    """huggingface_hub sets no timeout on most of its calls."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardify-hub", daemon=True).start()
    return future.result(seconds)
