"""A party's worker: it dials the tracker, and dials again whenever the link is lost."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Gauge

from unpooled.errors import AccessError, DeadlineError, LinkError, MembershipError, UnpooledError
from unpooled.identity import Credentials
from unpooled.runtime import DRAIN_SECONDS, VERSION, exporting, log, run_service
from unpooled.wire.dial import Line, backoff, dial
from unpooled.wire.messages import Hello, Welcome

from . import audit
from .engine import Engine
from .gate import Gate, analysis
from .lanes import Lanes
from .pages.cache import CachedSource
from .pages.shard import Shard
from .policy import Policy
from .settings import WorkerSettings
from .sources import Source


def check(settings: WorkerSettings) -> tuple[Policy, dict[str, Source]]:
    """What can be found wrong before any connection is made."""
    sources = {name: Source.at(path, settings.split) for name, path in settings.data.items()}
    for source in sources.values():
        source.files()
    return Policy.load(settings.policy), sources


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._policy, sources = check(settings)
        self._credentials = Credentials.of(settings)
        self._engine = Engine(settings.page_threads)
        self.sources = {
            name: CachedSource(source, settings.cache_dir, settings.page_values, self._engine)
            for name, source in sources.items()
        }
        self.registry = CollectorRegistry()
        self._connected = Gauge(
            "unpooled_connected", "1 while enlisted at the tracker.", registry=self.registry
        )
        self._lanes = Lanes(self.registry)
        self._audit: audit.AuditLog | None = None
        self._gate: Gate | None = None
        self._welcome: Welcome | None = None
        self._line: Line | None = None
        self._serving: asyncio.Task[None] | None = None

    def start(self) -> None:
        if party := self._credentials.member.name if self._credentials else self._settings.party:
            self._open_gate(party)
        for name, source in self.sources.items():
            source.start().add_done_callback(partial(_log_loaded, name))

    def _open_gate(self, party: str) -> Gate:
        self._audit = audit.AuditLog(self._settings.audit_path or audit.default_path(party))
        self._audit.claim()
        self._audit.write("started", party=party, policy=self._policy.model_dump(mode="json"))
        self._gate = Gate(party, self._policy, self._audit, self.sources, lambda: self._credentials)
        return self._gate

    async def stay_enlisted(self) -> None:
        """Raises only for what waiting cannot mend, before the tracker has ever accepted this worker."""
        pauses = backoff()
        while True:
            try:
                await self._enlist_and_serve()
                pauses = backoff()
            except UnpooledError as error:
                passing = isinstance(error, LinkError | DeadlineError) and self._settings.retry is None
                if self._welcome is None and not passing:
                    raise
                level = logging.ERROR if isinstance(error, AccessError | MembershipError) else logging.WARNING
                log("cannot enlist", level, error=error)
            await asyncio.sleep(next(pauses))

    async def _enlist_and_serve(self) -> None:
        settings, earlier = self._settings, self._welcome
        if earlier:  # the files may hold a renewed certificate
            self._credentials = await asyncio.to_thread(Credentials.of, settings)
        self._line = line = await dial(settings)
        try:
            link = await line.call("Enlist")
            hello = Hello(
                version=VERSION,
                party=earlier.party if earlier else settings.party,
                rank=earlier.rank if earlier else settings.rank,
                world_size=settings.world_size,
                datasets=list(self.sources),
            )
            await link.send(hello)
            welcome = await link.opening(Welcome)
            gate = self._gate or await asyncio.to_thread(self._open_gate, welcome.party or "party")
            self._welcome = welcome
            log("enlisted", party=welcome.party, rank=welcome.rank, world_size=welcome.world_size)
            self._connected.set(1)
            self._serving = asyncio.create_task(self._lanes.serve(line, welcome, gate))
            with suppress(UnpooledError):
                await link.receive_or_end()
            log("lost the tracker", logging.WARNING, reason=link.pipe.error())
        finally:
            self._connected.set(0)
            line.close()
            if self._serving:
                await asyncio.shield(self._serving)

    async def drain(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._lanes.idle.wait(), DRAIN_SECONDS)
            if self._line:  # once it answers, the tracker has all that was sent before
                await asyncio.wait_for(self._line.connection.alive(), 1)

    def close(self) -> None:
        for part in (*self.sources.values(), self._lanes, self._engine, self._audit):
            if part:
                part.close()


def _log_loaded(dataset: str, loading: Future[Shard]) -> None:
    if loading.cancelled():
        return
    if error := loading.exception():
        told = error if isinstance(error, UnpooledError) else type(error).__name__
        log("cannot load", logging.WARNING, dataset=dataset, error=told)
    else:
        log("loaded", dataset=dataset, version=loading.result().version)


@asynccontextmanager
async def worker(settings: WorkerSettings) -> AsyncIterator[tuple[Worker, asyncio.Task[None]]]:
    """Serve while the block runs. The task ends only if the worker cannot go on."""
    async with AsyncExitStack() as stack:
        serving = await asyncio.to_thread(Worker, settings)
        stack.push_async_callback(asyncio.to_thread, serving.close)
        stack.enter_context(exporting(serving.registry, settings.metrics_address))
        await asyncio.to_thread(serving.start)
        task = asyncio.create_task(serving.stay_enlisted())
        try:
            yield serving, task
            await serving.drain()
        finally:
            task.cancel()
            await asyncio.wait([task])


def serve(settings: WorkerSettings) -> None:
    async def main(stop: asyncio.Event) -> None:
        async with worker(settings) as (_, task):
            task.add_done_callback(lambda _: stop.set())
            await stop.wait()
            if task.done():
                task.result()

    run_service(main, settings.log_level)


def serve_locally(settings: dict[str, Any]) -> Callable[[], None]:
    """Checks the settings and loads the usual kernels, so that the processes forked next share them."""
    loaded = WorkerSettings.load(**settings)
    check(loaded)
    for kind in ("describe", "aggregate", "per_row"):
        analysis(kind)
    return partial(serve, loaded)
