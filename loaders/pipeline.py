"""The threads of one pass, which keep a bounded number of batches on their way."""

import atexit
import itertools
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch

from loaders.assembly import Assembly, Context
from loaders.batch import Batch
from loaders.fetch import Reads
from loaders.plan import Step
from shardify.common.errors import DamagedDataError, SettingError
from shardify.format import Dataset
from shardify.storage import retry

T = TypeVar("T")
log = logging.getLogger("shardify")

MAX_SUBSTITUTES = 100
CLOSE_SECONDS = 2
CLOSED = "This pass was closed, or a newer one began. Iterate again."


@dataclass(frozen=True)
class Depths:
    workers: int
    connections: int
    decoded: int
    """Batches that are being decoded, or wait for the consumer."""
    fetched: int
    """Batches beyond those, whose bytes are being fetched."""

    @classmethod
    def within(
        cls, budget: int, frames: int, frame_bytes: int, workers: int, connections: int
    ) -> "Depths":
        """Enough batches of `frames` to keep all threads busy, if `budget` bytes allow."""
        affordable = max(1, budget // 2 // max(1, frames * frame_bytes))
        decoded = 2 + math.ceil(2 * workers / frames)
        fetched = 1 + math.ceil(2 * connections / frames)
        return cls(workers, connections, min(decoded, affordable), min(fetched, affordable))


class Pipeline:
    """A feeder thread starts the work. The consumer takes the batches in order."""

    def __init__(
        self,
        depths: Depths,
        make_context: Callable[[ThreadPoolExecutor, ThreadPoolExecutor], Context],
    ) -> None:
        self._depths = depths
        self._closed, self._finished = threading.Event(), False
        self._readers = ThreadPoolExecutor(
            depths.connections, "shardify-read", retry.abandoned.set, (self._closed,)
        )
        self._workers = ThreadPoolExecutor(depths.workers, "shardify-decode", _compute_alone)
        self._context = make_context(self._readers, self._workers)
        self._room = threading.Semaphore(depths.decoded)
        self._started: queue.SimpleQueue[Assembly | BaseException] = queue.SimpleQueue()
        self._overrun: list[Assembly] = []
        self._feeder: threading.Thread | None = None

    def run(self, steps: Iterable[Step], overrun: Iterable[Step]) -> None:
        """The bytes of the steps in `overrun` are fetched for the next pass."""
        self._feeder = threading.Thread(
            target=self._feed, args=(steps, overrun), name="shardify-feed", daemon=True
        )
        self._feeder.start()
        atexit.register(self.close)  # a daemon thread inside torch would abort the exit

    def take(self, *, skip_damaged: bool) -> Batch:
        assembly = self._started.get()
        if isinstance(assembly, BaseException):
            raise assembly
        self._wait(assembly)
        for attempt in itertools.count():
            if not assembly.damaged:
                break
            first = assembly.damaged[min(assembly.damaged)]
            if not skip_damaged:
                raise DamagedDataError(f'{first} To go on without it, pass on_error="skip".')
            if attempt == MAX_SUBSTITUTES:
                raise DamagedDataError(f"{first} So are {attempt} clips tried in its place.")
            assembly = Assembly(self._context, self._substitute(assembly, attempt))
            with torch.inference_mode(False):  # the workers write to its tensors
                assembly.start()
            self._wait(assembly)
        self._room.release()
        return assembly.hand_over()

    def _wait(self, assembly: Assembly) -> None:
        while not assembly.wait(0.2):
            if self._closed.is_set():  # by another thread or a signal handler
                raise SettingError(CLOSED)

    def finish(self) -> Reads:
        """After the last batch: let the overrun's reads run on, for the next pass to take over."""
        if self._feeder:
            self._feeder.join(CLOSE_SECONDS)
        self._workers.shutdown()
        self._readers.shutdown(wait=False)
        self._finished = True
        overrun, self._overrun = self._overrun, []
        return {key: read for assembly in overrun for key, read in assembly.reads.items()}

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._finished:
            return
        self._closed.set()
        self._started.put(SettingError(CLOSED))
        self._room.release()
        # A stalled read ends by itself, and is not worth holding the user up for.
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._workers.shutdown(wait=False, cancel_futures=True)
        own = [self._feeder, *vars(self._workers)["_threads"], *vars(self._readers)["_threads"]]
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in own:
            if thread and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _feed(self, steps: Iterable[Step], overrun: Iterable[Step]) -> None:
        try:
            _compute_alone()
            retry.abandoned.set(self._closed)
            steps = itertools.chain(steps, overrun)
            with_indexes = _ahead(self._request_indexes(steps), self._depths.fetched)
            reading = (Assembly(self._context, _when_ready(*item)) for item in with_indexes)
            epoch = None
            for assembly in _ahead(reading, self._depths.fetched):
                epoch = epoch or assembly.step.epoch
                if assembly.step.epoch is not epoch:
                    self._overrun.append(assembly)
                    continue
                self._room.acquire()
                if self._closed.is_set():
                    return
                assembly.start()
                self._started.put(assembly)
        except BaseException as error:
            self._started.put(error)

    def _request_indexes(self, steps: Iterable[Step]) -> Iterator[tuple[Step, list[Future[Any]]]]:
        requests: dict[tuple[Dataset, str], Future[Any]] = {}
        for step in steps:
            needed = []
            for clip in step.clips:
                for group in (view.group for view in clip.views):
                    if clip.dataset.store.remote and not clip.dataset.has_read_index(group):
                        if (key := (clip.dataset, group.name)) not in requests:
                            requests[key] = self._readers.submit(clip.dataset.index, group)
                        needed.append(requests[key])
            yield step, needed

    def _substitute(self, assembly: Assembly, attempt: int) -> Step:
        step = assembly.step
        clips = list(step.clips)
        for place, error in sorted(assembly.damaged.items()):
            if not attempt and not clips[place].padding:
                log.warning("Skipping a clip. %s", error)
                self._context.meter.add(skipped=1)
            clips[place] = step.epoch.substitute(int(step.positions[place]), attempt)
        return replace(step, clips=clips)


def _when_ready(step: Step, indexes: Sequence[Future[Any]]) -> Step:
    for index in indexes:
        index.result()
    return step


def _ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """Stay up to `depth` items ahead, gaining slowly so that the first comes soon.

    A failure is raised in its turn, after the items before it.
    """
    waiting: deque[T] = deque()
    try:
        for count, item in enumerate(items):
            waiting.append(item)
            if len(waiting) > min(depth, count // 2):
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    yield from waiting


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _compute_alone() -> None:
    """Our threads are the parallelism. OpenMP's limit is per thread, so the user's is untouched."""
    torch.get_num_threads()  # torch sets its own limit in each thread, on first use
    _thread_pools().limit(limits=1, user_api="openmp")
