"""A worker's streams. Each takes one request at a time from the tracker, and runs it in a thread."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge, Histogram

from unpooled.protocol.errors import UnpooledError, name_of
from unpooled.protocol.messages import Failure, Order, Part, Progress, Welcome
from unpooled.runtime import log
from unpooled.settings import REQUEST_BUCKETS
from unpooled.transport.collectives import BlockingGroup, Group
from unpooled.transport.dial import Line, backoff
from unpooled.transport.link import Link
from unpooled_worker.pages import Watch

MAX_REQUESTS = 16
_PROGRESS_SECONDS = 0.25


class Attachment(NamedTuple):
    """One connection to the tracker, and what answers on it."""

    line: Line
    welcome: Welcome
    answer: Callable[[Order, BlockingGroup, Watch], memoryview]


class RequestStreams:
    """They outlast a line, so work that is slow to stop holds up its own stream and no other."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._attachment: Attachment | None = None
        self._attached = asyncio.Event()
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, "request")
        self._seconds = Histogram(
            "unpooled_request_seconds",
            "Requests, by outcome.",
            ["outcome"],
            buckets=REQUEST_BUCKETS,
            registry=registry,
        )
        self._running = Gauge("unpooled_requests_running", "Requests under way.", registry=registry)

    def close(self) -> None:
        self._threads.shutdown()

    def move_to(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._attached.set()
        self._attached.clear()

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as streams:
            for _ in range(MAX_REQUESTS):
                streams.create_task(self._keep_open())

    async def _keep_open(self) -> None:
        """The tracker ends a stream with every request that fails."""
        pauses = backoff()
        while True:
            if (attachment := self._attachment) is None or attachment.line.connection.lost.done():
                await self._attached.wait()
                continue
            used = False
            with suppress(UnpooledError):
                link = await attachment.line.call("Serve")
                try:
                    while True:
                        order, used = await link.expect(Order), True
                        await self._serve(order, link, attachment)
                finally:
                    link.pipe.close()
            if used:
                pauses = backoff()
            else:
                await asyncio.wait([attachment.line.connection.lost], timeout=next(pauses))

    async def _serve(self, order: Order, link: Link, attachment: Attachment) -> None:
        welcome = attachment.welcome
        link.near = order.near
        group = BlockingGroup(Group(link, order.rank, order.world_size, welcome.patience))
        start = told = time.monotonic()

        def watch(text: str, fraction: float | None) -> None:
            nonlocal told
            if link.pipe.broken.done():
                raise link.pipe.error()
            if time.monotonic() - told > _PROGRESS_SECONDS:
                told = time.monotonic()
                group.wait(link.send(Progress(text=f"{welcome.party}: {text}"[:500], fraction=fraction)))

        self._running.inc()
        outcome = "interrupted"
        try:
            loop = asyncio.get_running_loop()
            payload = await loop.run_in_executor(self._threads, attachment.answer, order, group, watch)
            await link.send_payload(Part(size=len(payload)), payload)
            outcome = "released"
        except UnpooledError as error:
            outcome = type(error).__name__
            await link.send(Failure(error=name_of(error), message=str(error)))
        finally:
            self._running.dec()
            seconds = time.monotonic() - start
            self._seconds.labels(outcome).observe(seconds)
            log("request", id=order.id, outcome=outcome, seconds=round(seconds, 4))
