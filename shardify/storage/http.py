"""Ranged reads of signed URLs: the read path of both S3 and the Hub."""

import io
import logging
import os
import re
import threading
import time
import urllib.request
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

import urllib3
from urllib3 import BaseHTTPResponse

from shardify.common.errors import StorageError
from shardify.storage.base import Check, Store
from shardify.storage.process import PerProcess
from shardify.storage.ranges import RangeReader
from shardify.storage.retry import TransientError, retrying, timeout_seconds

T = TypeVar("T")

MAX_CONNECTIONS = 128
STREAM_CHUNK = 2**23
SLOWEST_BYTES_PER_SECOND = 50_000


def silence_debug_logs(*names: str) -> None:
    """These libraries log signed URLs and keys. Setting a logger's own level undoes this."""
    for logger in map(logging.getLogger, names):
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.ERROR)


@dataclass(eq=False)
class Target:
    """Where a file's bytes are to be had. It holds secrets, so it is never shown."""

    url: str = field(repr=False)
    renew_at: float
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    region: str | None = None


class _Session:
    def __init__(self) -> None:
        silence_debug_logs("urllib3")
        self.pools: dict[tuple[str, str | None], urllib3.PoolManager] = {}
        self.targets: dict[str, Target] = {}
        self.locks: dict[str, threading.Lock] = {}


class HttpStore(Store):
    def __init__(self) -> None:
        self._session = PerProcess(_Session)

    @abstractmethod
    def _sign(self, path: str) -> Target: ...

    @abstractmethod
    def _refusal(
        self, path: str, target: Target, response: BaseHTTPResponse, *, fresh: bool
    ) -> Exception:
        """Explain a 3xx or 4xx. The URL was `fresh` if it was signed for this very request."""

    def _ca_bundle(self) -> str | None:
        return os.environ.get("REQUESTS_CA_BUNDLE")

    def read(self, path: str, check: Check | None = None) -> bytes:
        return self._get(path, {}, partial(_whole_body, check))[0]

    def read_into(
        self, path: str, offset: int, out: memoryview, check: Check | None = None
    ) -> None:
        if out:
            self._read_range(path, offset, out, check)

    def open(self, path: str) -> BinaryIO:
        size, etag = self._get(path, {"Range": "bytes=0-0"}, _total_size)

        def fill(offset: int, out: memoryview) -> None:
            if self._read_range(path, offset, out, None) != etag:
                raise StorageError(f"{self.locate(path)} changed while it was read. Try again.")

        return io.BufferedReader(RangeReader(fill, size), min(STREAM_CHUNK, max(1, size)))

    def _read_range(
        self, path: str, offset: int, out: memoryview, check: Check | None
    ) -> str | None:
        last = offset + len(out) - 1

        def receive(response: BaseHTTPResponse) -> None:
            if _file_size(response) <= last:
                raise self.cut_short(path, last + 1)
            if not response.headers["Content-Range"].startswith(f"bytes {offset}-{last}/"):
                raise TransientError("the server sent another range")
            body = response.read()
            if len(body) != len(out):
                raise TransientError("the answer was cut short")
            out[:] = body
            if check:
                check(out)

        return self._get(path, {"Range": f"bytes={offset}-{last}"}, receive)[1]

    def _get(
        self, path: str, headers: dict[str, str], receive: Callable[[BaseHTTPResponse], T]
    ) -> tuple[T, str | None]:
        """What `receive` makes of the answer, and the file's ETag."""

        def attempt() -> tuple[T, str | None]:
            target, fresh = self._target(path, headers)
            with self._request("GET", target.url, target.headers | headers) as response:
                if response.status in (200, 206, 416):
                    return receive(response), response.headers.get("ETag")
                targets = self._session.get().targets
                if targets.get(path) is target:
                    targets.pop(path, None)
                raise self._refusal(path, target, response, fresh=fresh)

        return retrying(self.locate(path), attempt)

    def _target(self, path: str, headers: dict[str, str]) -> tuple[Target, bool]:
        session = self._session.get()
        with session.locks.setdefault(path, threading.Lock()):  # one signature serves all threads
            target = session.targets.get(path)
            if target and time.time() < target.renew_at:
                return target, False
            target = session.targets[path] = self._sign(path)
            return target, True

    @contextmanager
    def _request(
        self, method: str, url: str, headers: dict[str, str]
    ) -> Iterator[BaseHTTPResponse]:
        try:
            response = self._pool(url).request(
                method, url, headers=headers, preload_content=False, redirect=False, retries=False
            )
            # A timeout alone never fires on a body that trickles.
            allowed = (
                timeout_seconds() + (response.length_remaining or 0) / SLOWEST_BYTES_PER_SECOND
            )
            watchdog = threading.Timer(allowed, _cut_off, [response])
            watchdog.daemon = True
            watchdog.start()
            try:
                raise_if_transient(response.status, response.headers)
                yield response
            finally:
                watchdog.cancel()
                if response.length_remaining == 0:
                    response.drain_conn()
                else:
                    response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            # Only the kind: the text of these errors may quote the URL.
            raise TransientError(f"the connection failed ({type(error).__name__})") from None

    def _pool(self, url: str) -> urllib3.PoolManager:
        scheme, _, host = url.split("/", 3)[:3]
        pools = self._session.get().pools
        if (scheme, host) not in pools:
            settings: dict[str, Any] = {
                "maxsize": MAX_CONNECTIONS,
                "timeout": timeout_seconds(),
                "ca_certs": self._ca_bundle(),
            }
            proxy = urllib.request.getproxies().get(scheme.rstrip(":"))
            if proxy and not urllib.request.proxy_bypass(host):
                login = unquote(urllib3.util.parse_url(proxy).auth or "") or None
                headers = urllib3.make_headers(proxy_basic_auth=login)
                pool: urllib3.PoolManager = urllib3.ProxyManager(
                    proxy, proxy_headers=headers, **settings
                )
            else:
                pool = urllib3.PoolManager(**settings)
            pools.setdefault((scheme, host), pool)
        return pools[scheme, host]


def raise_if_transient(status: int, headers: Any) -> None:
    if status == 429:
        reset = re.search(r"r=0;t=(\d+)", headers.get("RateLimit", ""))
        pause = reset or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        raise TransientError("the request quota is used up (429)", int(pause[1]) if pause else None)
    if status == 408 or status >= 500:
        raise TransientError(f"the server answers {status}")


def _cut_off(response: BaseHTTPResponse) -> None:
    with suppress(OSError, ValueError, RuntimeError):  # it has just ended by itself
        response.shutdown()


def _whole_body(check: Check | None, response: BaseHTTPResponse) -> bytes:
    body = response.read()
    if check:
        check(memoryview(body))
    return body


def _file_size(response: BaseHTTPResponse) -> int:
    """From the answer to a ranged request; 0 if the range lies past the end."""
    if response.status == 416 or response.length_remaining == 0:
        return 0
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    if response.status != 206 or not total.isdigit():
        raise TransientError("the server ignores the range that it is asked for")
    return int(total)


def _total_size(response: BaseHTTPResponse) -> int:
    size = _file_size(response)
    response.read()
    return size
