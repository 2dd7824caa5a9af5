"""An event loop in a thread of its own, for callers that block or that keep their own loop busy."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from unpooled.protocol.errors import UsageError
from unpooled.runtime import new_loop


class LoopThread:
    def __init__(self, name: str, loop_factory: Callable[[], asyncio.AbstractEventLoop] = new_loop) -> None:
        self.loop = loop_factory()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        """An interrupted caller cancels the work."""
        if not self._thread.is_alive() or threading.current_thread() is self._thread:
            work.close()  # nothing would ever run it
            raise UsageError("a connection cannot be used from its own progress function, or after a fork")
        running = self.submit(work)
        try:
            return running.result()
        finally:
            running.cancel()

    def close(self, seconds: float | None = None, after: Coroutine[Any, Any, Any] | None = None) -> None:
        """Finishes `after`, cancels what still runs, and waits so long for the thread to end."""
        last = self.submit(after or asyncio.sleep(0))
        last.add_done_callback(lambda _: self.loop.call_soon_threadsafe(self.loop.stop))
        if threading.current_thread() is not self._thread:  # a finalizer may run in any thread
            self._thread.join(seconds)
