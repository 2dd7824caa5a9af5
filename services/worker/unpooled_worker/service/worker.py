"""A party's worker: it dials the tracker, and dials again whenever the link is lost."""

import asyncio
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Gauge
from pydantic.dataclasses import rebuild_dataclass

from unpooled.analyses.summaries import Summaries
from unpooled.compiled import KERNELS
from unpooled.exact.pool import Offer
from unpooled.protocol.errors import (
    DeadlineError,
    FinalRefusal,
    LinkError,
    MembershipError,
    SettingsError,
    UnpooledError,
)
from unpooled.protocol.messages import Call, Hello, Order, Part, Signed, Welcome
from unpooled.protocol.requests import Question
from unpooled.runtime import DRAIN_SECONDS, VERSION, exporting, log, log_as_json, run_service
from unpooled.security.envelopes import Statement
from unpooled.security.identity import Credentials
from unpooled.transport.collectives import BlockingGroup
from unpooled.transport.dial import backoff, dial
from unpooled.transport.link import Link
from unpooled_worker.disclosure.keeper import PartyTerms
from unpooled_worker.disclosure.state import PartyState, secret_at, write_whole
from unpooled_worker.pages import Watch
from unpooled_worker.sources import Source, watched
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.shard import Shard
from unpooled_worker.tables.schema import ShardSchema
lazy from unpooled_worker.storage.dask_engine import DaskEngine

from . import audit, heartbeat
from .admission import Admission
from .gate import Gate, Note
from .kinds import KINDS, analysis
from .model_store import ModelStore
from .policy_file import PolicyFile
from .saved_rank import SavedRank
from .served import Served
from .settings import WorkerSettings
from .streams import Attachment, RequestStreams

_STOP_SECONDS = 2
_SWEEP_SECONDS = 60


def check(settings: WorkerSettings) -> PolicyFile:
    """What can be found wrong before any connection is made."""
    for path in settings.data.values():
        watched(Source.at(path, settings.split, settings.person))
    folder = settings.cache_dir.expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise SettingsError(f"FEDERATED_CACHE_DIR: cannot write in {existing}")
    if settings.dask_scheduler and not importlib.util.find_spec("distributed"):
        raise SettingsError(
            "FEDERATED_DASK_SCHEDULER: Dask is not installed; install unpooled's extra `dask`"
        )
    return PolicyFile(settings.policy)


def _engine(settings: WorkerSettings) -> Engine:
    if not settings.dask_scheduler:
        return Engine(settings.page_threads)

    return DaskEngine(settings.page_threads, settings.dask_scheduler, settings.cache_dir, settings.timeout)


def _sized(engine: Engine, settings: WorkerSettings) -> Engine:
    engine.memory_limit, engine.page_values = settings.memory_limit, settings.page_values
    return engine


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._policy = check(settings)
        self._credentials = Credentials.of(settings)
        self._engine = _sized(_engine(settings), settings)
        self.sources = {name: Served(path, settings, self._engine) for name, path in settings.data.items()}
        self.registry = CollectorRegistry()
        self._connected = Gauge(
            "unpooled_connected", "1 while enlisted at the tracker.", registry=self.registry
        )
        self._streams = RequestStreams(self.registry)
        self._gate: Gate | None = None
        self._saved_rank: SavedRank | None = None
        self._presence: Link | None = None
        self._state = "dialling the tracker"
        self._accepted = self._draining = False
        self._connected.set_function(lambda: self._presence is not None)

    def start(self) -> None:
        if party := self._credentials.member.name if self._credentials else self._settings.party:
            self._open_gate(party)
        self._beat()
        for name, source in self.sources.items():
            source.start().add_done_callback(partial(_log_loaded, name))

    def _open_gate(self, party: str) -> Gate:
        trail = audit.AuditLog(self._settings.audit_path or audit.default_path(party))
        trail.start(party=party, policy=self._policy.policy.model_dump(mode="json"))
        if self._settings.rank is None and not self._credentials:
            self._saved_rank = SavedRank(trail.path, self._settings.server_address)
        settings, state = self._settings, PartyState(trail.path, party)
        stated = {"split": settings.split, "person": settings.person}
        state.serve(
            {
                name: {"path": os.path.abspath(os.path.expanduser(path))} | stated
                for name, path in settings.data.items()
            }
        )
        # A Dask cluster shares the page cache, and not the folder in which a study's data is frozen.
        own = self._engine if not self._engine.remote else _sized(Engine(settings.page_threads), settings)
        admission = Admission(
            state, self.sources, own, ModelStore(settings.models_dir or state.folder / "models")
        )
        self._gate = Gate(party, self._policy, trail, state, admission, lambda: self._credentials)
        return self._gate

    async def run(self) -> None:
        """Returns once drained. Raises a final refusal, or any other before it is first accepted."""
        tasks = [
            asyncio.create_task(t)
            for t in (
                self._streams.serve(),
                self._keep_beating(),
                self._keep_sweeping(),
                self._stay_connected(),
            )
        ]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _stay_connected(self) -> None:
        pauses = backoff()
        while True:
            try:
                await self._connect_and_serve()
                pauses = backoff()
            except FinalRefusal as error:
                if not self._settings.pulse_path:
                    raise
                # What watches the pulse would restart a worker that exits, and so try again and again.
                self._state = f"not dialling until it is restarted: {error}"
                log("stopped dialling", logging.ERROR, error=error)
                await asyncio.Event().wait()
            except UnpooledError as error:
                passing = isinstance(error, LinkError | DeadlineError)
                if not (self._accepted or (passing and self._settings.retry is None)):
                    raise
                self._state = f"not enlisted: {error}"
                log("cannot enlist", logging.WARNING if passing else logging.ERROR, error=error)
            if self._draining:
                return
            await asyncio.sleep(next(pauses))

    async def _connect_and_serve(self) -> None:
        settings = self._settings
        if self._accepted:  # the files may hold a renewed certificate
            self._credentials = await asyncio.to_thread(Credentials.of, settings)
        line = await dial(settings, again=self._accepted)
        try:
            link = await line.call("Connect")
            hello = Hello(
                version=VERSION,
                party=settings.party,
                rank=settings.rank,
                last_rank=self._saved_rank.rank if self._saved_rank else None,
                world_size=settings.world_size,
                datasets=list(self.sources),
            )
            await link.send(hello)
            welcome = await link.opening(Welcome)
            if settings.world_size not in (None, welcome.world_size):
                raise MembershipError(
                    f"the tracker's world size is {welcome.world_size}, not {settings.world_size}"
                )
            party = welcome.party or "party"
            gate = self._gate or await asyncio.to_thread(self._open_gate, party)
            gate.party = party  # a party without a name is called after its rank
            self._accepted, self._presence = True, link
            self._state = f"{heartbeat.CONNECTED} as {party}, rank {welcome.rank}"
            log("enlisted", party=party, rank=welcome.rank, world_size=welcome.world_size)
            self._streams.move_to(Attachment(line, welcome, partial(self._answer, gate, welcome)))
            with suppress(UnpooledError):
                await link.receive_or_end()
            self._state = "dialling the tracker"
            if not self._draining:
                log("lost the tracker", logging.WARNING, reason=link.pipe.error())
        finally:
            self._presence = None
            line.close()

    def _answer(
        self, gate: Gate, welcome: Welcome, order: Order, group: BlockingGroup, watch: Watch
    ) -> memoryview:
        if self._saved_rank and group.world_size == welcome.world_size:
            self._saved_rank.keep(welcome.rank)
        return gate.answer(order, group, watch)

    def _beat(self) -> None:
        if self._settings.pulse_path:
            heartbeat.beat(self._settings.pulse_path, self._state)

    async def _keep_beating(self) -> None:
        while self._settings.pulse_path:
            await asyncio.sleep(heartbeat.BEAT_SECONDS)
            with suppress(SettingsError):  # the check fails, which is the report
                await asyncio.to_thread(self._beat)
        await asyncio.Event().wait()

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                if self._gate:
                    await asyncio.to_thread(self._gate.sweep)
            except UnpooledError as error:
                log("cannot end studies", logging.ERROR, error=error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def drain(self, running: asyncio.Task[None]) -> None:
        """Any frame asks the tracker for no more requests. It ends the call after those under way."""
        self._draining = True
        if self._presence:
            with suppress(TimeoutError, UnpooledError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    await self._presence.send()
                    await asyncio.wait([running])

    def close(self) -> None:
        for source in self.sources.values():
            source.close()
        self._streams.close()
        self._engine.close()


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
        task = asyncio.create_task(serving.run())
        try:
            yield serving, task
            await serving.drain(task)
        finally:
            task.cancel()
            await asyncio.wait([task])


def serve(settings: WorkerSettings) -> None:
    async def main(stop: asyncio.Event) -> None:
        async with worker(settings) as (_, task):
            task.add_done_callback(lambda _: stop.set())
            await stop.wait()
            # A thread that compiles a kernel or waits on a dead disk cannot be interrupted.
            last_resort = threading.Timer(DRAIN_SECONDS + _STOP_SECONDS, os._exit, [int(task.done())])
            last_resort.daemon = True
            last_resort.start()
            if task.done():
                task.result()

    run_service(main, settings.log_level, settings.memory_limit)


def serve_locally(settings: dict[str, Any], expected: Sequence[str]) -> Callable[[], None]:
    """Checks the settings and loads what most requests need, so that the processes forked next share them."""
    loaded = WorkerSettings.load(**settings)
    if not loaded.models_dir:
        loaded = loaded.model_copy(update={"models_dir": loaded.cache_dir.expanduser() / "models"})
    log_as_json()
    if check(loaded).policy.protect and loaded.audit_path and loaded.party:
        # Its state goes when it ends. With the secret in the cache, asking again gives the same figures.
        secret = secret_at(loaded.cache_dir.expanduser() / "secret")
        write_whole(PartyState(loaded.audit_path, loaded.party).folder / "secret", secret)
        importlib.import_module("unpooled_worker.disclosure.overview")
    for kind in {*expected} & {*KINDS} or ("describe", "aggregate"):
        rebuild_dataclass(analysis(kind).request)  # type: ignore[arg-type]
    engine = _sized(Engine(1), loaded)
    if not all(Served(path, loaded, engine).is_built() for path in loaded.data.values()):
        for module in ("sources.formats", "storage.loading"):
            importlib.import_module(f"unpooled_worker.{module}")
    for module in ("encodings.idna", "filelock", *["uvloop"] * (sys.platform != "win32")):
        importlib.import_module(module)
    for kernel in KERNELS:
        kernel.load()
    for model in (
        Question,
        Signed,
        Offer,
        Note,
        ShardSchema,
        PartyTerms,
        Summaries,
        Statement,
        Hello,
        Call,
        Part,
    ):
        model.model_rebuild()
    return partial(serve, loaded)
