"""A worker's lanes. Each takes one request at a time from the tracker, and runs it in a thread."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge, Histogram

from unpooled.collectives import BlockingGroup, Group
from unpooled.errors import UnpooledError
from unpooled.runtime import log
from unpooled.wire.dial import Line, backoff
from unpooled.wire.link import Link
from unpooled.wire.messages import Failure, Order, Part, Progress, Welcome

from .pages.shard import Watch

LANES = 16
_PROGRESS_SECONDS = 0.25


class Post(NamedTuple):
    """One enlistment."""

    line: Line
    welcome: Welcome
    answer: Callable[[Order, BlockingGroup, Watch], memoryview]


class Lanes:
    """They outlast a line, so work that is slow to stop holds up its own lane and no other."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._post: Post | None = None
        self._posted = asyncio.Event()
        self._threads = ThreadPoolExecutor(LANES, "request")
        self._seconds = Histogram(
            "unpooled_request_seconds", "Requests, by outcome.", ["outcome"], registry=registry
        )
        self._running = Gauge("unpooled_requests_running", "Requests under way.", registry=registry)

    def close(self) -> None:
        self._threads.shutdown()

    def move_to(self, post: Post) -> None:
        self._post = post
        self._posted.set()
        self._posted.clear()

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(LANES):
                lanes.create_task(self._keep_open())

    async def _keep_open(self) -> None:
        """The tracker ends a lane with every request that fails."""
        pauses = backoff()
        while True:
            if (post := self._post) is None or post.line.connection.lost.done():
                await self._posted.wait()
                continue
            used = False
            with suppress(UnpooledError):
                link = await post.line.call("Lane")
                try:
                    while True:
                        order, used = await link.expect(Order), True
                        await self._serve(order, link, post)
                finally:
                    link.pipe.close()
            if used:
                pauses = backoff()
            else:
                await asyncio.wait([post.line.connection.lost], timeout=next(pauses))

    async def _serve(self, order: Order, link: Link, post: Post) -> None:
        welcome = post.welcome
        link.near = order.near
        group = BlockingGroup(Group(link, welcome.rank, welcome.world_size, welcome.patience))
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
            payload = await loop.run_in_executor(self._threads, post.answer, order, group, watch)
            await link.send_payload(Part(size=len(payload)), payload)
            outcome = "released"
        except UnpooledError as error:
            outcome = type(error).__name__
            await link.send(Failure(error=outcome, message=str(error)))
        finally:
            self._running.dec()
            seconds = time.monotonic() - start
            self._seconds.labels(outcome).observe(seconds)
            log("request", id=order.id, outcome=outcome, seconds=round(seconds, 4))
