"""Work on pages on the party's own Dask cluster, which sees the sources and the cache at the same paths."""

import asyncio
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker
from distributed.comm import CommClosedError

from unpooled.bridge import LoopThread
from unpooled.protocol.errors import StorageError
from unpooled.runtime import VERSION
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled_worker.disk import storing

from .engine import Engine

_ANSWER_SECONDS = 10
_RECOUNT_SECONDS = 1


def _fault(what: str) -> StorageError:
    """It leaves the party, so it holds no address or path."""
    return StorageError(f"FEDERATED_DASK_SCHEDULER: {what}")


def _look(path: Path) -> tuple[int, int] | None:
    """What every machine sees alike in a shared file. Opening it makes NFS ask its server."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns
    return None


async def _on_loop(call: Callable[[], Any]) -> Any:
    """A task's future, awaited so that cancelling drops it."""
    return await call()


def _run[T](release: str, marker: Path, files: dict[Path, object], work: Callable[[], T]) -> T:
    """At a Dask worker. Checked for each task, since workers come and go."""
    if release != VERSION:
        raise _fault(f"a Dask worker has unpooled {VERSION}, not {release}")
    if _look(marker) is None:
        raise _fault("a Dask worker does not see FEDERATED_CACHE_DIR; it needs the same path and user")
    if any(_look(path) != seen for path, seen in files.items()):
        raise _fault("a Dask worker does not see the files of FEDERATED_DATA; share them under the same path")
    return work()


class DaskEngine(Engine):
    """Dials the scheduler on first need, and again after losing it. Dask runs a dead worker's tasks again."""

    remote = True

    def __init__(self, threads: int, address: str, cache_dir: Path, timeout: float | None) -> None:
        super().__init__(threads)
        self._address = address
        self._absence, self._longest = timeout or ABSENT_SECONDS, max(timeout or 0, BUSY_SECONDS)
        self._answer = min(self._absence, _ANSWER_SECONDS)
        self._marker = cache_dir.expanduser().absolute() / f"dask-{secrets.token_hex(8)}"
        self._lock = threading.Lock()
        self._client: Any = None
        self._counted, self._count, self._failure = -float("inf"), 0, ""
        # A client with a loop of its own has no deadline for its handshake, and leaks the loop if that fails.
        self._bridge = LoopThread("dask client", asyncio.new_event_loop)

    def close(self) -> None:
        with self._lock:
            self._counted, self._failure = float("inf"), "the worker is stopping"
            self._bridge.wait(self._hang_up())
        self._bridge.close(1)
        with suppress(OSError):
            self._marker.unlink()

    def width(self) -> int:
        return max(self._cluster()[1], 1)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        client, _ = self._cluster()
        # As one opaque call, or Dask would search the arguments for tasks.
        task = partial(client.submit, partial(function, *arguments), key=f"unpooled-{secrets.token_hex(8)}")
        return self._bridge.submit(_on_loop(task))

    def map[T](
        self,
        function: Callable[..., T],
        calls: Iterable[tuple[Any, ...]],
        check: Callable[[], None],
        reads: Sequence[Path] = (),
    ) -> Iterator[T]:
        with storing():
            self._marker.touch(0o600)
        client, files = self._cluster()[0], {path: _look(path) for path in reads}
        advanced = manned = time.monotonic()

        def attend() -> None:
            nonlocal manned
            check()
            current, threads = self._cluster()
            now = time.monotonic()
            manned = now if threads else max(manned, advanced)
            if current is not client:
                raise CancelledError
            if now - manned > self._absence:
                raise _fault(f"the Dask cluster has had no workers for {self._absence:g} s")
            if now - advanced > self._longest:
                raise _fault(f"a task took over {self._longest:g} s; FEDERATED_TIMEOUT allows more")

        tasks = ((VERSION, self._marker, files, partial(function, *call)) for call in calls)
        try:
            for result in super().map(_run, tasks, attend):
                yield result
                advanced = time.monotonic()
        except KilledWorker, ImportError:
            raise _fault(
                f"the Dask workers die at a task; do they have the memory, and unpooled {VERSION}?"
            ) from None
        except CancelledError, CommClosedError:
            raise _fault("the connection to the Dask scheduler broke") from None

    def _cluster(self) -> tuple[Any, int]:
        """The client and the cluster's threads. Those who waited for one attempt share its outcome."""
        with self._lock:
            if time.monotonic() - self._counted > _RECOUNT_SECONDS:
                self._failure = self._bridge.wait(self._recount())
                if self._failure:
                    self._bridge.wait(self._hang_up())
                self._counted = time.monotonic()
            if self._failure:
                raise _fault(self._failure)
            return self._client, self._count

    async def _recount(self) -> str:
        try:
            async with asyncio.timeout(self._answer):
                if self._client is None or self._client.status != "running":
                    await self._hang_up()
                    self._client = Client(
                        self._address, timeout=self._answer, asynchronous=True, set_as_default=False
                    )
                    await self._client
                    if await self._client.run_on_scheduler(version, "unpooled") != VERSION:
                        raise ImportError
                self._count = sum((await self._client.scheduler.ncores()).values())
        except ImportError:
            return f"the Dask scheduler and every Dask worker need unpooled {VERSION} installed"
        except OSError, asyncio.CancelledError:
            return f"the Dask scheduler did not answer within {self._answer:g} s"
        except Exception as error:  # Dask has no class for these
            return (
                f"cannot talk to a Dask scheduler ({type(error).__name__}); check the port and, "
                "for tls://, Dask's own settings under distributed.comm.tls"
            )
        return ""

    async def _hang_up(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(OSError):
                await client.close(timeout=1)
