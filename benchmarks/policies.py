"""What the release step adds: requests under `open`, for a trusted analyst, and from the overview."""

import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import unpooled
from harness import machine
from pooled_statistics import repeats
from unpooled.render.grid import Grid

MEASURES = [f"c{number}" for number in range(3, 23)]
REQUESTS = {
    "describe": lambda data: data.describe(),
    "mean per column": lambda data: data.mean(0),
    "Table 1": lambda data: data.table1("c1", columns=MEASURES),
    "corr": lambda data: data.corr(columns=MEASURES),
    "logistic model": lambda data: data.glm("c2", MEASURES, family="binomial"),
}


def shards(folder, rows):
    """With a rare group and a few gaps, so that the rules have work to do."""
    rng = np.random.default_rng(0)
    table = rng.normal(5, 3, (rows, 22))
    table[:, 0], table[:, 1] = rng.integers(0, 3, rows), rng.logistic(size=rows) < (table[:, 2] - 5) / 3
    table[:4, 0], table[:3, 5] = 3, np.nan
    for rank, part in enumerate(np.split(table, 4)):
        np.save(path := folder / f"{rank}.npy", part)
        yield path


async def measured(federation, ask):
    """The first call's seconds, and a repeat's milliseconds and rounds."""
    data, start = await federation.dataset("data"), time.perf_counter()
    try:
        await ask(data)
    except unpooled.PolicyError:
        return [None] * 3
    first = time.perf_counter() - start
    federation.stats.clear()
    repeat = await repeats(partial(ask, data), 1)
    (cost,) = federation.stats.values()
    return first, repeat, cost.rounds // cost.count


async def main():
    print(machine())
    for rows in 10_000, 1_000_000:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (trusting := folder / "policy.toml").write_text('version = 2\ntrusted = ["*"]\n')
            paths, lines = [*shards(folder, rows)], {name: [name] for name in REQUESTS}
            for number, policy in enumerate(("open", trusting, "strict")):
                settings = {"policy": policy, "cache_dir": folder / f"cache{number}"}
                async with unpooled.local({"data": paths}, **settings) as federation:
                    for name, ask in REQUESTS.items():
                        lines[name] += await measured(federation, ask)
        heads = [head for name in ("open", "trusted", "overview") for head in (f"{name} s", "ms", "rounds")]
        print(Grid(["request", *heads], [*lines.values()], f"{rows:,} x 22", digits=3).text(120))


if __name__ == "__main__":
    asyncio.run(main())
