import asyncio
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path

import harness
import unpooled
from unpooled.protocol.messages import Join, Welcome
from unpooled.settings import ClientSettings
from unpooled.transport.dial import dial
from unpooled_tracker.server import tracker
from unpooled_tracker.settings import TrackerSettings

ROOT = Path(__file__).resolve().parents[2]


@cache
def _folder(name):
    return tempfile.TemporaryDirectory()


@cache
def certificates(name="trusted"):
    return harness.self_signed(Path(_folder(name).name))


@asynccontextmanager
async def served(world_size=3, tls=False, port=0, **settings):
    """A tracker on this loop; gives its clients' settings. No task may outlive it."""
    paths, before = certificates() if tls else {}, asyncio.all_tasks()
    own = {name: path for name, path in paths.items() if name != "client_key_path"}
    own = TrackerSettings.load(server_address=f"127.0.0.1:{port}", world_size=world_size, **own, **settings)
    async with tracker(own) as address:
        theirs = {name: path for name, path in paths.items() if name != "server_key_path"}
        yield {"server_address": f"localhost:{address.port}", **theirs}
    if left := {task for task in asyncio.all_tasks() - before if "grpc/aio" not in repr(task)}:
        assert not (await asyncio.wait(left, timeout=5))[1]


@asynccontextmanager
async def joined(settings, ranks=range(3), **more):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(unpooled.communicator(**settings, **more, rank=r)) for r in ranks
        ]


@asynccontextmanager
async def world(size=3, **settings):
    async with served(size, **settings) as theirs, joined(theirs, range(size)) as comms:
        yield comms


async def each(comms, call):
    return await asyncio.gather(*map(call, comms))


async def failures(calls, kind, *words):
    """Every call must fail with this kind of error, and all these words in its message."""
    for outcome in await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 20):
        assert isinstance(outcome, kind), outcome
        for word in words:
            assert word in str(outcome)


@asynccontextmanager
async def dialled(settings):
    line = await dial(ClientSettings.load(**settings))
    try:
        yield line
    finally:
        line.close()


@asynccontextmanager
async def raw_rank(settings, rank):
    """A rank's link, for sending what the SDK would not."""
    async with dialled(settings) as line:
        link = await line.call("Collect")
        await link.send(Join(rank=rank))
        link.near = (await link.expect(Welcome)).near
        yield link


async def settled(connection):
    """The tracker has read all that was sent, and its handlers have had their turn."""
    for _ in range(3):
        assert await connection.alive()


@asynccontextmanager
async def cuttable(settings):
    """Settings that lead through a relay, and an event that makes it drop all bytes without a word."""
    cut, ends, port = asyncio.Event(), [], int(settings["server_address"].split(":")[1])

    async def pump(source, sink):
        with suppress(OSError):
            while data := await source.read(1 << 16):
                if not cut.is_set():
                    sink.write(data)

    async def connect(near_in, near_out):
        far_in, far_out = await asyncio.open_connection("127.0.0.1", port)
        ends.extend([near_out, far_out])
        await asyncio.gather(pump(near_in, far_out), pump(far_in, near_out))

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as relay:
        try:
            yield settings | {"server_address": f"localhost:{relay.sockets[0].getsockname()[1]}"}, cut
        finally:
            for end in ends:
                end.transport.abort()
