"""Holds a request at a chosen worker, and waits for things to come true."""

import asyncio
import threading
from contextlib import asynccontextmanager

import numpy as np

from cluster import cluster
from fleet import cable

SHARDS = [np.arange(10.0 * rank, 10.0 * rank + 6).reshape(3, 2) for rank in range(3)]
TOTAL = sum(shard.sum() for shard in SHARDS)


async def until(condition):
    """For what no event tells, such as another process's file."""
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


class Hold:
    """Requests for the dataset "slow" stay at this worker, as in a long load, until `go` is set."""

    def __init__(self, worker):
        self.reached, self.stopped, self.go = asyncio.Event(), asyncio.Event(), threading.Event()
        source, loop = worker.sources["slow"], asyncio.get_running_loop()
        current = source.current

        def held(watch):
            loop.call_soon_threadsafe(self.reached.set)
            try:
                while not self.go.wait(0.01):
                    watch("held", None)
            finally:
                loop.call_soon_threadsafe(self.stopped.set)
            return current(watch)

        source.current = held

    async def ask(self, federation):
        asking = asyncio.create_task((await federation.dataset("slow")).sum())
        await self.reached.wait()
        return asking


@asynccontextmanager
async def staged(**settings):
    """A cluster whose workers dial through `running.cable`."""
    cables = []

    @asynccontextmanager
    async def via(address):
        async with cable(address) as relay:
            cables.append(relay)
            yield relay.address

    async with cluster({"data": SHARDS, "slow": SHARDS}, via=via, **settings) as running:
        running.cable = cables[0]
        yield running
