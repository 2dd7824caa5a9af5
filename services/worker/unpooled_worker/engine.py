"""Where work on pages runs: on this worker's threads, or on the party's own Dask cluster.

What is submitted is a module-level function of paths and arrays, so both run the same code.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.2


class Engine:
    """Threads."""

    remote = False

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._threads = ThreadPoolExecutor(threads, "pages")

    def executor(self) -> tuple[Executor, int]:
        """What to submit to, and how many tasks it runs at once."""
        return self._threads, self.threads

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def map(
        self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]], check: Callable[[], None]
    ) -> Iterator[T]:
        """The results in order. Few tasks are in flight, which bounds memory and lets requests take turns."""
        executor, width = self.executor()
        flying: deque[Future[T]] = deque()
        try:
            for arguments in calls:
                flying.append(executor.submit(function, *arguments))
                if len(flying) > width:
                    yield outcome(flying[0], check)
                    flying.popleft()
            while flying:
                yield outcome(flying[0], check)
                flying.popleft()
        finally:
            for task in flying:
                task.cancel()


def outcome(task: Future[T], check: Callable[[], None]) -> T:
    """Wait for a task for as long as `check` does not raise."""
    while not task.done() and not wait([task], _POLL_SECONDS).done:
        check()
    return task.result()
