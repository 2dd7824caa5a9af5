"""What masks add to a repeated request, split by rows over four workers.

The product cannot turn them off, so a second federation runs workers whose sums are patched to be plain.
"""

import asyncio
import sys
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import unpooled
from harness import TRACKER, machine, serving, started
from pooled_statistics import repeats
from unpooled.render.grid import Grid

MASKED = "from unpooled.cli.app import main; main()"
PLAIN = f"""
from unpooled.exact.pool import MaskedPool
masked = MaskedPool.sum  # sealing the schemas, once, needs it
MaskedPool.sum = lambda pool, part: pool.group.allreduce(part) if part.size else masked(pool, part)
{MASKED}
"""


async def dataset(stack, program, shards):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    address = stack.enter_context(serving(TRACKER, world_size=len(shards))).settings["server_address"]
    for rank, shard in enumerate(shards):
        np.save(path := Path(folder, f"{rank}.npy"), shard)
        settings = {"server_address": address, "rank": rank, "data": f"data={path}", "policy": "open"}
        settings |= {"cache_dir": folder, "audit_path": f"{path}.jsonl", "log_level": "error"}
        stack.enter_context(started([sys.executable, "-c", program, "worker"], settings))
    federation = await stack.enter_async_context(unpooled.connect(server_address=address))
    return await federation.dataset("data")


async def main():
    rows = []
    for shape in (10_000, 128), (1_000_000, 32):
        shards = np.split(np.random.default_rng(0).normal(5, 3, shape), 4)
        async with AsyncExitStack() as stack:
            both = [await dataset(stack, program, shards) for program in (PLAIN, MASKED)]
            for name, arguments in {"sum": [0], "var": [0], "describe": []}.items():
                asks = [partial(getattr(data, name), *arguments) for data in both]
                assert len({str((await ask()).to_dict()) for ask in asks}) == 1
                turns = [[await repeats(ask, 0.4) for ask in asks] for _ in range(5)]
                plain, masked = map(median, zip(*turns, strict=True))
                rows.append([f"{name}, {shape[0]:,} x {shape[1]}", plain, masked, 100 * (masked / plain - 1)])
    print(machine(), Grid(["request", "plain ms", "masked ms", "% more"], rows, digits=3).text(), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
