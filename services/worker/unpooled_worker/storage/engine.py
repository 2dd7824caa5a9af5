"""Where work on pages runs: on this worker's threads, or on the party's own Dask cluster.

What is submitted is a module-level function of paths and arrays, so both run the same code.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.2


class Engine:
    """Threads."""

    remote = False
    page_values = 1 << 21
    memory_limit = 1 << 30  # for an analysis that keeps more than a page's worth

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._threads = ThreadPoolExecutor(threads, "pages")

    def width(self) -> int:
        """How many tasks run at once."""
        return self.threads

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(function, *arguments)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def map[T](
        self,
        function: Callable[..., T],
        calls: Iterable[tuple[Any, ...]],
        check: Callable[[], None],
        reads: Sequence[Path] = (),
    ) -> Iterator[T]:
        """The results in order. Few tasks are in flight, which bounds memory and lets requests take turns.

        `reads` are the files outside the cache that the calls need, which another machine may not see.
        """
        width = self.width()
        flying: deque[Future[T]] = deque()
        try:
            for arguments in calls:
                flying.append(self.submit(function, *arguments))
                if len(flying) > width:
                    yield outcome(flying[0], check)
                    flying.popleft()
            while flying:
                yield outcome(flying[0], check)
                flying.popleft()
        finally:
            for task in flying:
                task.cancel()


def outcome[T](task: Future[T], check: Callable[[], None]) -> T:
    """Wait for a task for as long as `check` does not raise."""
    while not task.done() and not wait([task], _POLL_SECONDS).done:
        check()
    return task.result()
