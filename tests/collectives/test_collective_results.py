"""The SDK's collectives give what numpy gives."""

import asyncio
import functools
import math
import threading

import numpy as np
import pytest
from collective_helpers import each, failures, joined, served, world

import unpooled
from unpooled.protocol.messages import CHUNK_BYTES
from unpooled_tracker import collect

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
UFUNCS |= {op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor")}
OPERATIONS = {
    **dict.fromkeys(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", ">i4"], tuple(UFUNCS)),
    **dict.fromkeys(["f2", "f4", "f8", "g", ">f8"], ("sum", "min", "max")),
    **dict.fromkeys(["c8", "c16", "G"], ("sum",)),
    "?": ("min", "max", "and", "or", "xor"),
}


async def check_allreduce(comms, parts, due, **options):
    kept = [np.array(part) for part in parts]
    for result in await each(comms, lambda comm: comm.allreduce(parts[comm.rank], **options)):
        np.testing.assert_array_equal(result, due, strict=True)
        assert result.flags.writeable
    np.testing.assert_array_equal(parts, kept)


@pytest.mark.parametrize("tls", [False, True])
async def test_three_ranks_stay_in_step(tls):
    async def program(comm):
        for turn in range(10):
            assert b"".join(await comm.allgather(b"hello %d " % comm.rank)) == b"hello 0 hello 1 hello 2 "
            total = await comm.allreduce(np.arange(1, 6, dtype="i4"))
            assert (total.tolist(), total.dtype) == ([3, 6, 9, 12, 15], np.int32)
            news = b"news %d" % turn
            assert await comm.broadcast(news if comm.rank == turn % 3 else None, root=turn % 3) == news
            await comm.barrier()

    threads = {thread for thread in threading.enumerate() if thread.name == "unpooled"}
    async with world(tls=tls) as comms:
        await each(comms, program)
    assert {thread for thread in threading.enumerate() if thread.name == "unpooled"} == threads


async def test_every_dtype_and_operation():
    random = np.random.default_rng(0)
    async with world() as comms:
        for dtype, operations in OPERATIONS.items():
            parts = (random.integers(-999, 999, (3, 4, 700)) * random.integers(0, 2, 700)).astype(dtype)
            parts = parts * (0.1 + 0.3j) if parts.dtype.kind == "c" else parts
            for op in operations:
                await check_allreduce(comms, parts, functools.reduce(UFUNCS[op], parts), op=op)


@pytest.fixture(params=["near", "far"])
def distance(request, monkeypatch):
    monkeypatch.setattr(collect, "NEAR_SECONDS", {"near": 60, "far": 0}[request.param])


@pytest.mark.parametrize("tls", [False, True])
async def test_sizes_around_every_boundary(tls, distance):
    edges = [4096, 80 << 10, *(n * CHUNK_BYTES for n in (1, 2, 4, 8, 24))]
    async with world(tls=tls) as comms:
        for size in [0, 1, *(edge + more for edge in edges for more in (-1, 0, 1))]:
            parts = np.random.default_rng(size).integers(0, 256, (3, size), np.uint8)
            await check_allreduce(comms, parts, parts.sum(0, np.uint8))


async def test_shapes_and_layouts_are_kept():
    block = np.arange(24.0).reshape(2, 3, 4)
    async with world() as comms:
        for part in [
            2.5,
            [1, 2],
            np.empty((0, 3)),
            block,
            block.T,
            block[:, ::-2],
            np.broadcast_to(1, (2, 2)),
        ]:
            await check_allreduce(comms, [part] * 3, 3 * np.asarray(part))


async def test_floats_add_in_rank_order_whoever_comes_first():
    parts = [1e16, 1.0, -1e16]
    assert (parts[0] + parts[1]) + parts[2] != (parts[0] + parts[2]) + parts[1]
    async with world() as comms:
        for order in ([0, 2, 1], [2, 0, 1], [2, 1, 0]):
            await check_allreduce([comms[rank] for rank in order], parts, np.float64(0))


async def test_allgather_and_broadcast_of_unequal_payloads(distance):
    random = np.random.default_rng(0)
    cases = [
        [b"", b"", b""],
        [random.bytes(size) for size in (18 << 20, 0, CHUNK_BYTES + 1)],
        [random.normal(size=(300, 400)).T, np.array(["a", "bcd"]), np.array("2020-01-02", "M8[D]")],
        [np.empty((0, 2), "i2"), b"mixed", np.array([True])],
    ]
    async with world() as comms:
        for parts in cases:
            results = await each(comms, lambda comm, parts=parts: comm.allgather(parts[comm.rank]))
            spread = [await each(comms, lambda c, r=r, p=parts: c.broadcast(p[c.rank], r)) for r in range(3)]
            for result in [*results, *zip(*spread, strict=True)]:
                for got, sent in zip(result, parts, strict=True):
                    assert type(got) is type(sent)
                    if isinstance(sent, bytes):
                        assert got == sent
                    else:
                        np.testing.assert_array_equal(got, sent, strict=True)
                        assert not np.shares_memory(got, sent)


async def test_concurrent_calls_go_in_the_order_they_were_made():
    async with world() as comms:
        results = await each(comms, lambda comm: asyncio.gather(*(comm.allreduce(n) for n in range(20))))
    assert results == [list(range(0, 60, 3))] * 3


@pytest.mark.parametrize("size", [1, 64])
async def test_world_sizes(size):
    parts = np.random.default_rng(0).normal(size=(size, 20_000))
    async with world(size) as comms:
        await check_allreduce(comms, parts, functools.reduce(np.add, parts))
        names = [b"%d" % rank for rank in range(size)]
        assert await each(comms, lambda comm: comm.allgather(names[comm.rank])) == [names] * size
        assert await each(comms, lambda comm: comm.broadcast(names[comm.rank], size - 1)) == names[-1:] * size


async def test_tasks_share_a_tracker():
    async with served() as settings, joined(settings, task_id="a") as a, joined(settings, task_id="b") as b:
        mixed = [comm for pair in zip(a, b, strict=True) for comm in pair]
        assert await each(mixed, lambda comm: comm.allreduce(1 if comm in a else 10)) == [3, 30] * 3


async def test_run_after_run_without_waiting_for_each_other():
    async def runs(rank):
        for run in range(15):
            async with unpooled.communicator(**settings, rank=rank) as comm:
                assert await comm.allreduce(run) == 3 * run

    async with served() as settings:
        await each(range(3), runs)


async def test_masked_float_sums_are_exact():
    random = np.random.default_rng(0)
    parts = random.normal(size=(3, 50, 8)) * 10.0 ** random.integers(-300, 300, (3, 50, 8))
    parts[2, :25] = -parts[0, :25]
    parts[:, 0, 0] = 5e-324
    due = np.apply_along_axis(math.fsum, 0, parts)
    assert (due != parts.sum(0)).any()
    odd = np.array([[np.inf, np.inf, np.nan, 1e308, 0], [1, -np.inf, 1, 1e308, 0], [1, 1, 1, -1e308, 0]])
    async with world(tls=True) as comms:
        await check_allreduce(comms, parts, due, masked=True)
        await check_allreduce(comms, odd, np.array([np.inf, np.nan, np.nan, 1e308, 0]), masked=True)
        await check_allreduce(comms, parts + 1j * parts[::-1], due + 1j * due, masked=True)
        await check_allreduce(comms, np.array([1e8, 1, -1e8], "f4"), np.float32(1), masked=True)


@pytest.mark.parametrize("size", [1, 3])
async def test_masked_sums_keep_dtype_and_shape(size):
    random = np.random.default_rng(0)
    async with world(size) as comms:
        for dtype in ["i1", "u2", "i4", "i8", "u8", "f2", "f8"]:
            for shape in [(), (0, 2), (3, 1, 5), (70_001,)]:
                parts = random.integers(-120, 120, (size, *shape)).astype(dtype)
                await check_allreduce(comms, parts, parts.sum(0, dtype), masked=True)


@pytest.mark.parametrize("odd", [np.zeros((3, 2)), np.zeros((2, 3), "i8"), np.zeros(7)])
async def test_masked_sums_that_disagree(odd):
    async with world() as comms:
        calls = [comm.allreduce(odd if comm.rank == 1 else np.zeros((2, 3)), masked=True) for comm in comms]
        await failures(calls, unpooled.MismatchError, f"rank 1 has {odd.dtype} of shape {odd.shape}")


async def test_a_masked_sum_does_not_pair_with_a_plain_one():
    async with world() as comms:
        await failures([comm.allreduce(1, masked=comm.rank > 0) for comm in comms], unpooled.MismatchError)
