"""Tasks that depend on others, run so that no thread ever waits for one."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Task:
    run: Callable[[], None] | None
    waits_for: int
    followers: list["Task"] = field(default_factory=list)


class TaskGraph:
    """A task runs on the thread that ends the last of those before it, while their data is hot."""

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._error: BaseException | None = None
        self._lock, self._done = threading.Lock(), threading.Event()

    def add(self, run: Callable[[], None], after: Sequence[Task] = ()) -> Task:
        task = Task(run, len(after))
        for earlier in after:
            earlier.followers.append(task)
        self._tasks.append(task)
        return task

    def start(self, pool: Executor, last: Callable[[], None]) -> None:
        """`last` runs after all the others."""
        self.add(self._done.set, [self.add(last, list(self._tasks))])
        first, self._tasks = [task for task in self._tasks if not task.waits_for], []
        for task in first:
            pool.submit(self._run, task)

    def wait(self, seconds: float) -> bool:
        done = self._done.wait(seconds)
        if self._error:
            raise self._error
        return done

    def _run(self, task: Task) -> None:
        try:
            if task.run and not self._error:
                task.run()
        except BaseException as error:
            self._error = error
            self._done.set()
        task.run = None  # lets go of its buffers
        for follower in task.followers:
            with self._lock:
                follower.waits_for -= 1
                ready = not follower.waits_for
            if ready:
                self._run(follower)
