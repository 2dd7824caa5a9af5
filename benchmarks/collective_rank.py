"""One rank of collectives.py. It reads lines of `METHOD BYTES ROUNDS`, and prints the seconds a round."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Awaitable, Callable

import numpy as np

import bare_sockets
import unpooled
from unpooled.transport.collectives import Array

Caller = Callable[[str, Array], Awaitable[list[Array]]]
RANK, WORLD_SIZE = int(os.environ["FEDERATED_RANK"]), int(os.environ["FEDERATED_WORLD_SIZE"])


async def obey(call: Caller) -> None:
    for line in sys.stdin:
        method, size, rounds = line.split()
        data = np.full(int(size) // 8, RANK + 1.0)
        await call("allreduce", data[:1])  # all ranks start together
        start = time.perf_counter()
        for _ in range(int(rounds)):
            parts = await call(method, data)
        seconds = (time.perf_counter() - start) / int(rounds)
        due: dict[str, list[float]] = {
            "allreduce": [WORLD_SIZE * (WORLD_SIZE + 1) / 2],
            "allgather": [other + 1 for other in range(WORLD_SIZE) if other != RANK],
            "broadcast": [1] if RANK else [],
            "barrier": [],
        }
        for part, value in zip(parts, due[method], strict=True):
            assert part.shape == data.shape and (part == value).all(), f"a wrong {method}"
        print(seconds, flush=True)


async def sdk() -> None:
    async def call(method: str, data: Array) -> list[Array]:
        if method == "allreduce":
            return [await comm.allreduce(data)]
        if method == "allgather":
            return [part for other, part in enumerate(await comm.allgather(data)) if other != RANK]
        if method == "broadcast":
            return [await comm.broadcast(data, root=0)][: bool(RANK)]
        await comm.barrier()
        return []

    async with unpooled.communicator() as comm:
        await obey(call)


async def xgboost() -> None:
    from xgboost import collective, core

    async def call(method: str, data: Array) -> list[Array]:
        if method == "allreduce":
            return [collective.allreduce(data, collective.Op.SUM)]
        # The C function, since the Python one adds a pickle and a second round.
        buffer = np.empty_like(data) if RANK else data
        pointer, size = ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(buffer.nbytes)
        core._check_call(core._LIB.XGCommunicatorBroadcast(pointer, size, 0))
        return [buffer][: bool(RANK)]

    with collective.CommunicatorContext(dmlc_communicator="federated"):
        await obey(call)


async def sockets() -> None:
    rank = bare_sockets.Rank()

    async def call(method: str, data: Array) -> list[Array]:
        return rank.call(method, data)

    await obey(call)


if __name__ == "__main__":
    try:
        asyncio.run({"unpooled": sdk, "xgboost": xgboost, "sockets": sockets}[sys.argv[1]]())
    except (unpooled.UnpooledError, ValueError) as error:  # XGBoost's errors are ValueErrors
        print(" ".join(str(error).split())[:400], flush=True)
        sys.exit(1)
