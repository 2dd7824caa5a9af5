"""A loopback relay with a delay and a speed limit: slow_link.py TARGET_PORT ROUND_TRIP_MS MEGABITS."""

import asyncio
import os
import sys
from contextlib import suppress

_QUEUED_SECONDS = 0.1  # what a router would buffer


async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float, rate: float) -> None:
    loop, busy_until = asyncio.get_running_loop(), 0.0
    with suppress(OSError):
        while packet := await source.read(1 << 15):
            busy_until = max(busy_until, loop.time()) + len(packet) / rate
            loop.call_at(busy_until + delay, _deliver, sink, packet)
            await asyncio.sleep(busy_until - loop.time() - _QUEUED_SECONDS)
            await sink.drain()
    loop.call_at(max(busy_until, loop.time()) + delay + 0.001, sink.close)


def _deliver(sink: asyncio.StreamWriter, packet: bytes) -> None:
    if not sink.is_closing():
        sink.write(packet)


async def main(target: int, round_trip_ms: float, megabits: float) -> None:
    line = round_trip_ms / 2000, megabits * 1e6 / 8

    async def connect(near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        far_in, far_out = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(pump(near_in, far_out, *line), pump(far_in, near_out, *line))

    port = int(os.environ["FEDERATED_SERVER_ADDRESS"].split(":")[1])
    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])))
