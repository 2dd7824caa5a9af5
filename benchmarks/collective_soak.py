"""The long runs behind the limits in docs/collectives.md, all under mutual TLS."""

import argparse
import asyncio
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import harness
import unpooled
from collectives import contender
from unpooled.protocol.messages import Call, Join, Welcome
from unpooled.settings import ClientSettings
from unpooled.transport import fields
from unpooled.transport.dial import dial
from unpooled.transport.http2 import Connection, Pipe

Tls = dict[str, str]


def memory(tls: Tls) -> None:
    with contender("unpooled", tls) as run:
        for mebibytes in (64, 640):
            for method in ("allreduce", "allgather", "broadcast"):
                run.seconds(method, mebibytes << 20, 1)
            print(f"{mebibytes} MiB: tracker peak {harness.megabytes(run.tracker.process.pid):.0f} MB")


def kill(tls: Tls) -> None:
    for client in ("unpooled", "xgboost"):
        for size in (8, 16 << 20):
            with contender("unpooled", tls, client=client) as run:
                run.seconds("allreduce", size, 1)
                run.start("allreduce", size, 10**6)
                time.sleep(0.5)
                start = time.perf_counter()
                run.ranks[0].kill()
                errors = [rank.stdout.readline() for rank in run.ranks[1:] if rank.stdout]
                print(f"{client} ranks, {size} B: the others fail in {time.perf_counter() - start:.3f} s")
                assert all("rank 0" in error for error in errors), errors


def ranks(tls: Tls) -> None:
    for size in (4, 16, 64):
        with contender("unpooled", tls, size=size) as run:
            for method, payload in [("allreduce", 8), ("allreduce", 1 << 16), ("broadcast", 8)]:
                run.seconds(method, payload, 3)
                rounds, pid = 6400 // size, run.tracker.process.pid
                before, seconds = harness.cpu_seconds(pid), run.seconds(method, payload, rounds)
                cpu = (harness.cpu_seconds(pid) - before) / rounds
                print(
                    f"{size} ranks, {method} of {payload} B: {seconds * 1e3:.2f} ms a round; "
                    f"a rank: {seconds / size * 1e6:.0f} us, and {cpu / size * 1e6:.0f} us of tracker CPU"
                )


def rounds(tls: Tls) -> None:
    with contender("unpooled", tls) as run:
        for done, more in [(1000, 1000), (10_000, 9000), (100_000, 90_000)]:
            run.seconds("allreduce", 8, more)
            tracker, rank = (harness.megabytes(p.pid, "VmRSS") for p in (run.tracker.process, run.ranks[0]))
            print(f"after {done} rounds: tracker {tracker:.1f} MB, rank {rank:.1f} MB")


async def _xgboost_call(connection: Connection, rank: int, buffer: bytes) -> Pipe:
    pipe = await connection.open("/xgboost.collective.federated.Federated/AllgatherV", "localhost")
    await pipe.send(fields.number(2, rank), fields.prefix(3, len(buffer)), buffer)
    return pipe


async def _abandon(tracker: harness.Service) -> None:
    settings: dict[str, Any] = tracker.settings
    line, buffer = await dial(ClientSettings.load(**settings | {"world_size": None})), bytes(50_000)
    async with unpooled.communicator(**settings) as first, unpooled.communicator(**settings) as second:
        for done in range(1, 10_001):
            for comm in (first, second):
                with suppress(unpooled.UsageError):
                    await comm.allreduce(1.0, "xor")
            link = await line.call("Collect")
            await link.send(Join(task_id=str(done)))
            await link.expect(Welcome)
            await link.send(Call(sequence=0, method="allgather", size=len(buffer)), buffer)
            cancelled, refused = [await _xgboost_call(line.connection, rank, buffer) for rank in (0, 9)]
            await refused.broken
            for pipe in (link.pipe, cancelled, refused):
                pipe.close()
            if done in (2000, 6000, 10_000):
                size = harness.megabytes(tracker.process.pid, "VmRSS")
                print(f"after {done} cancelled and {done} refused calls to each service: {size:.1f} MB")
        assert all(total == 3 for total in await asyncio.gather(first.allreduce(1), second.allreduce(2)))
    for pipe in [await _xgboost_call(line.connection, rank, b"ok") for rank in (0, 1)]:
        assert bytes(await pipe.receive(9) or b"") == fields.prefix(1, 4) + b"okok"
    print("the same connections still work")
    line.close()


def abandoned(tls: Tls) -> None:
    with harness.serving(harness.TRACKER, world_size=2, **tls) as tracker:
        asyncio.run(_abandon(tracker))


async def _send_largest(tracker: harness.Service) -> None:
    line = await dial(ClientSettings.load(**tracker.settings | {"world_size": None}))
    buffer = bytes(2**31 - 9)  # with its fields, the protocol's limit to the byte
    reply = await (await _xgboost_call(line.connection, 0, buffer)).receive(2**31)
    assert reply is not None and fields.parse(reply)[1][1].nbytes == len(buffer)
    print(f"a message of 2 GiB - 1: tracker peak {harness.megabytes(tracker.process.pid):.0f} MB")
    line.close()


def largest(tls: Tls) -> None:
    with harness.serving(harness.TRACKER, world_size=1, **tls) as tracker:
        asyncio.run(_send_largest(tracker))


def main() -> None:
    runs = {run.__name__: run for run in (memory, kill, ranks, rounds, abandoned, largest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=runs, default=runs)
    with tempfile.TemporaryDirectory() as folder:
        tls = harness.self_signed(Path(folder))
        for name in parser.parse_args().only:
            print(f"\n{name} ({harness.machine()})")
            runs[name](tls)


if __name__ == "__main__":
    main()
