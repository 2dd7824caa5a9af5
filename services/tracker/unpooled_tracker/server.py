"""Puts the tracker's services on one port."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from unpooled.protocol.errors import AccessError, SettingsError
from unpooled.runtime import DRAIN_SECONDS, exporting, log, run_service
from unpooled.settings import Address
from unpooled.transport import tls
from unpooled.transport.http2 import Method, Server
from unpooled.transport.link import path
from unpooled_tracker import health
from unpooled_tracker.access import Access
from unpooled_tracker.collect import Collect
from unpooled_tracker.metrics import Metrics
from unpooled_tracker.parties import Parties
from unpooled_tracker.relay import Relay
from unpooled_tracker.settings import TrackerSettings
from unpooled_tracker.xgboost import Federated

_RECHECK_SECONDS = 2


@asynccontextmanager
async def tracker(settings: TrackerSettings) -> AsyncIterator[Address]:
    """Serve while the block runs. On the way out, work in progress gets a few seconds to finish."""
    context = tls.context(settings)
    access, metrics, stopping = Access(settings), Metrics(), asyncio.Event()
    parties = Parties(settings, access, metrics)
    collect, federated = Collect(settings, access, metrics), Federated(settings, access, metrics)
    relay = Relay(settings, access, metrics, parties)
    methods: dict[str, Method] = {
        path("Collect"): collect.serve,
        path("Connect"): parties.serve_connect,
        path("Serve"): parties.serve_stream,
        path("Status"): parties.serve_status,
        path("Ask"): relay.serve,
    }
    methods |= {**federated.methods(), **health.methods(stopping)}
    server = Server(methods, settings.ping_timeout, settings.token)
    with exporting(metrics.registry, settings.metrics_address):
        try:
            await server.start(*settings.server_address, ssl=context, backlog=1024)
        except OSError as error:
            raise SettingsError(
                f"FEDERATED_SERVER_ADDRESS: cannot listen on {settings.server_address} ({error.strerror})"
            ) from None
        recheck = asyncio.create_task(_drop_revoked(server, access))
        try:
            yield Address(settings.server_address.host, server.port)
            stopping.set()
            relay.draining = True
            server.stop_listening()
            with suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    await asyncio.sleep(0.01)
                    while relay.busy or collect.busy or federated.busy:
                        await asyncio.sleep(0.05)
        finally:
            recheck.cancel()
            server.close()
            await server.wait_closed()


async def _drop_revoked(server: Server, access: Access) -> None:
    """A certificate can be revoked, or expire, while its connection is open."""
    while True:
        await asyncio.sleep(_RECHECK_SECONDS)
        faults = set()
        for connection in list(server.connections):
            try:
                access.member(connection)
            except AccessError as error:
                connection.abort(str(error))
            except SettingsError as error:  # new calls are refused until the list is usable again
                faults.add(str(error))
        for fault in faults:
            log("cannot check revocations", logging.ERROR, error=fault)


def serve(settings: TrackerSettings, listening: Callable[[Address], object] = lambda _: None) -> None:
    async def main(stop: asyncio.Event) -> None:
        async with tracker(settings) as address:
            log("listening", address=str(address), world_size=settings.world_size, tls=settings.uses_tls)
            # A closed connection is a cycle that holds large buffers until a full collection. With the
            # modules' objects set aside, those are cheap enough to be frequent.
            gc.freeze()
            gc.set_threshold(700, 10, 1)
            listening(address)
            await stop.wait()

    run_service(main, settings.log_level)


def serve_locally(settings: dict[str, Any], listening: Callable[[Address], object]) -> None:
    serve(TrackerSettings.load(**settings), listening)
