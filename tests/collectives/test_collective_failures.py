"""Every way to hang is an error at every rank, which names the rank and the cause."""

import asyncio
import subprocess
import sys
import time

import numpy as np
import pytest
from collective_helpers import cuttable, each, failures, joined, raw_rank, served, settled, world

import harness
from unpooled import DeadlineError, LinkError, MismatchError, PeerError, UsageError
from unpooled.protocol.messages import CHUNK_BYTES, Call
from unpooled.transport.http2 import STREAM_WINDOW

ONES = np.ones(4)
WAITING_RANK = """
import asyncio, unpooled

async def main():
    async with unpooled.communicator() as comm:
        await comm.barrier()
        input()

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (lambda c: c.allreduce(ONES), lambda c: c.barrier(), ["method", "rank 1: barrier"]),
        (lambda c: c.allreduce(ONES), lambda c: c.allreduce(ONES, "max"), ["operation", "rank 1: max"]),
        (lambda c: c.allreduce(ONES), lambda c: c.allreduce([1] * 4), ["dtype", "rank 1: int64"]),
        (lambda c: c.allreduce(ONES), lambda c: c.allreduce(np.ones(1 << 21)), ["size", "rank 1: 16777216"]),
        (lambda c: c.allreduce(ONES), lambda c: c.allreduce(np.ones((2, 2))), ["shape", "rank 1: (2, 2)"]),
        (lambda c: c.broadcast(b"x", 0), lambda c: c.broadcast(b"x", 1), ["root", "rank 1: 1"]),
    ],
)
async def test_ranks_that_disagree(usual, odd, words):
    async with served() as settings:
        async with joined(settings) as comms:
            await failures([odd(c) if c.rank == 1 else usual(c) for c in comms], MismatchError, *words)
            await failures([comm.barrier() for comm in comms], MismatchError, *words)
        async with joined(settings) as comms:
            assert await each(comms, lambda comm: comm.allreduce(5)) == [15] * 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.allreduce(ONES, "xor"), "bitwise operation 'xor' does not apply to float64"),
        (lambda c: c.allreduce([1j], "max"), "does not apply to complex128"),
        (lambda c: c.allreduce([1j], "compensated"), "op must be one of"),
        (lambda c: c.allreduce([[1], [1, 2]]), "not an array"),
        (lambda c: c.allreduce(np.broadcast_to(0.0, 1 << 34)), "past the limit"),
        (lambda c: c.allreduce(ONES, "max", masked=True), "masked=True needs"),
        (lambda c: c.allgather("text"), "encode it first"),
        (lambda c: c.allgather({}), "not object"),
        (lambda c: c.broadcast(b"", 3), "root 3 is outside"),
    ],
)
async def test_a_bad_call_spares_the_run_only_if_every_rank_makes_it(call, words):
    async with world() as comms:
        await failures(map(call, comms), UsageError, words)
        assert await each(comms, lambda comm: comm.allreduce(1)) == [3] * 3
        await failures([call(comms[2])], UsageError, words)
        await failures([comm.barrier() for comm in comms], MismatchError, "rank 2 made a bad call", words)


async def test_a_rank_that_leaves_after_a_bad_call_says_why():
    async with served() as settings, joined(settings, [0, 1]) as comms:
        async with joined(settings, [2]) as (leaver,):
            await failures([leaver.allreduce(ONES, "or")], UsageError)
        await failures([comm.barrier() for comm in comms], PeerError, "rank 2", "bitwise")


async def test_a_rank_that_leaves():
    async with served() as settings, joined(settings, [0, 1]) as comms:
        async with joined(settings, [2]) as last:
            await each(comms + last, lambda comm: comm.barrier())
        await failures([comm.barrier() for comm in comms], PeerError, "rank 2 left the run")


@pytest.mark.parametrize("tls", [False, True])
async def test_a_killed_rank(tls):
    async with served(tls=tls, ping_timeout=600) as settings, joined(settings, [0, 2]) as comms:
        command = [sys.executable, "-c", WAITING_RANK]
        with harness.started(command, settings | {"rank": 1}, stdin=subprocess.PIPE) as victim:
            await each(comms, lambda comm: comm.barrier())
            calls = [asyncio.create_task(comm.allreduce(np.ones(1 << 21))) for comm in comms]
            victim.kill()
            await failures(calls, PeerError, "rank 1 was lost")


async def test_a_rank_that_dies_halfway_through_a_payload():
    async with served(2) as settings, joined(settings, [0]) as (comm,):
        call = asyncio.create_task(comm.allgather(b"short"))
        async with raw_rank(settings, 1) as link:
            head = Call(sequence=0, method="allgather", size=1 << 30)
            await link.send(head, bytes(link.chunk_bytes(head)))
            await link.receive()
        await failures([call], PeerError, "rank 1 was lost")


async def test_a_dead_runs_buffer_does_not_enter_the_next():
    async with served(2) as settings:
        async with raw_rank(settings, 0) as link:
            call = Call(sequence=0, method="allreduce", op="sum", dtype="<i8", shape=(), size=8)
            await link.send(call, (1000).to_bytes(8, "little"))
            await settled(link.pipe.connection)
            link.pipe.close()
            await settled(link.pipe.connection)
        async with joined(settings, [1, 0]) as comms:
            assert await each(comms, lambda comm: comm.allreduce(1)) == [2, 2]


@pytest.mark.parametrize(("present", "words"), [(3, "rank 2 stalled"), (2, "rank 2 never joined")])
async def test_a_rank_that_does_not_come(present, words):
    async with served(timeout=1.5) as settings, joined(settings, range(present)) as comms:
        await failures([comm.barrier() for comm in comms[:2]], DeadlineError, words, "1.5 s")


async def test_a_link_that_is_cut_silently_fails_both_sides():
    async with (
        served(ping_timeout=2) as settings,
        cuttable(settings) as (relayed, cut),
        joined(settings, [0, 1]) as comms,
        joined(relayed, [2], ping_timeout=2) as (far,),
    ):
        cut.set()
        await asyncio.gather(
            failures([comm.barrier() for comm in comms], PeerError, "rank 2", "no answer to pings"),
            failures([far.allreduce(np.ones(1 << 21))], LinkError, "no answer to pings"),
        )


async def test_a_rank_that_computes_for_longer_than_the_ping_timeout_is_awaited():
    with harness.serving(harness.TRACKER, world_size=2, ping_timeout=2) as tracker:
        async with joined({"server_address": tracker.settings["server_address"]}, [0, 1]) as comms:
            until = time.monotonic() + 4
            while time.monotonic() < until:  # the caller's loop gets no turn
                pass
            assert await each(comms, lambda comm: comm.allreduce(1)) == [2, 2]
            tracker.process.kill()
            await failures([comm.barrier() for comm in comms], LinkError, "lost the tracker")


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("size", [1, 1 << 21])
async def test_cancelling_a_call_ends_the_run(size, masked):
    async def go_on(comm):
        for _ in range(2):  # the cancelled part may be at the tracker already, and finish the first
            await comm.allreduce(np.ones(size), masked=masked)

    async with served() as settings:
        async with joined(settings) as comms:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(comms[1].allreduce(np.ones(size), masked=masked), 0.05)
            await failures([comms[1].barrier()], UsageError, "cancelled")
            await failures(map(go_on, comms[::2]), PeerError, "rank 1 cancelled its call")
        await failures([comms[0].barrier()], UsageError, "closed")
        async with joined(settings) as comms:
            assert await each(comms, lambda comm: comm.allreduce(1)) == [3] * 3


async def test_cancelling_a_call_that_still_waits_its_turn_changes_nothing():
    async with world(2) as (first, second):
        running, queued = (asyncio.create_task(first.allreduce(n)) for n in (1, 100))
        await asyncio.sleep(0)
        queued.cancel()
        assert await asyncio.gather(running, second.allreduce(1)) == [2, 2]
        assert await each([first, second], lambda comm: comm.allreduce(2)) == [4, 4]


@pytest.mark.parametrize(("sequence", "words"), [(0, "repeated"), (5, "skipped ahead to")])
async def test_a_wrong_sequence_number(sequence, words):
    async with served(2) as settings, joined(settings, [0]) as (comm,), raw_rank(settings, 1) as link:
        await link.send(Call(sequence=0, method="barrier"))
        await asyncio.gather(comm.barrier(), link.receive())
        await link.send(Call(sequence=sequence, method="barrier"))
        await failures([comm.barrier(), link.receive()], MismatchError, f"rank 1 {words} sequence number")


async def test_a_chunk_of_the_wrong_size():
    async with served(2) as settings, joined(settings, [0]) as (comm,), raw_rank(settings, 1) as link:
        await link.send(Call(sequence=0, method="allgather", size=10), b"short")
        await failures([comm.allgather(b"")], PeerError, "rank 1", "5 bytes where 10 were due")


async def test_a_slow_rank_holds_the_others_back_at_their_own_end():
    async with served(2) as settings, raw_rank(settings, 0) as fast, raw_rank(settings, 1):
        call = Call(sequence=0, method="allgather", size=64 << 20)
        upload = asyncio.create_task(fast.send_payload(call, bytes(call.size)))
        moved = None
        while moved != (moved := fast.pipe.bytes_moved):
            await settled(fast.pipe.connection)
        assert not upload.done()
        assert STREAM_WINDOW <= moved <= STREAM_WINDOW + 4 * CHUNK_BYTES
        upload.cancel()
