"""A worker's lanes. Each takes one request at a time from the tracker, and runs it in a thread."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from prometheus_client import CollectorRegistry, Gauge, Histogram

from unpooled.collectives import BlockingGroup, Group
from unpooled.errors import UnpooledError
from unpooled.runtime import log
from unpooled.wire.dial import Line, backoff
from unpooled.wire.link import Link
from unpooled.wire.messages import Failure, Order, Part, Progress, Welcome

from .gate import Gate

LANES = 16
_PROGRESS_SECONDS = 0.25


class Lanes:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._running = 0
        self._threads = ThreadPoolExecutor(LANES, "request")
        self._seconds = Histogram(
            "unpooled_request_seconds", "Requests, by outcome.", ["outcome"], registry=registry
        )
        running = Gauge("unpooled_requests_running", "Requests under way.", registry=registry)
        running.set_function(lambda: self._running)

    def close(self) -> None:
        self._threads.shutdown()

    async def serve(self, line: Line, welcome: Welcome, gate: Gate) -> None:
        """Until the line is lost and the work on it has stopped."""
        await asyncio.gather(*(self._keep_open(line, welcome, gate) for _ in range(LANES)))

    async def _keep_open(self, line: Line, welcome: Welcome, gate: Gate) -> None:
        """The tracker ends a lane with every request that fails, so that no round of it is left over."""
        pauses = backoff()
        while not line.connection.lost.done():
            used = False
            with suppress(UnpooledError):
                link = await line.call("Lane")
                try:
                    while True:
                        order, used = await link.expect(Order), True
                        await self._serve(order, link, welcome, gate)
                finally:
                    link.pipe.close()
            if not used:
                await asyncio.wait([line.connection.lost], timeout=next(pauses))

    async def _serve(self, order: Order, link: Link, welcome: Welcome, gate: Gate) -> None:
        group = BlockingGroup(Group(link, welcome.rank, welcome.world_size, welcome.patience))
        start = told = time.monotonic()

        def watch(text: str, fraction: float | None) -> None:
            nonlocal told
            if link.pipe.broken.done():
                raise link.pipe.error()
            if time.monotonic() - told > _PROGRESS_SECONDS:
                told = time.monotonic()
                group.wait(link.send(Progress(text=f"{gate.party}: {text}"[:500], fraction=fraction)))

        self._running += 1
        self.idle.clear()
        outcome = "released"
        try:
            loop = asyncio.get_running_loop()
            payload = await loop.run_in_executor(self._threads, gate.answer, order, group, watch)
            await link.send_payload(Part(size=len(payload)), payload)
        except UnpooledError as error:
            outcome = type(error).__name__
            await link.send(Failure(error=outcome, message=str(error)))
        finally:
            self._running -= 1
            if not self._running:
                self.idle.set()
            seconds = time.monotonic() - start
            self._seconds.labels(outcome).observe(seconds)
            log("request", id=order.id, outcome=outcome, seconds=round(seconds, 4))
