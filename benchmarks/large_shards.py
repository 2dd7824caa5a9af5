"""Describes shards that are long, wide and sparse under MEMORY_LIMIT=256MB, and checks them against numpy.

It needs about 5 GB of temporary space. The memory shown is the worker's peak anonymous memory.
"""

import asyncio
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse

import unpooled
from harness import machine, megabytes, save_csv
from unpooled.render.grid import Grid


def dense(path, rows, columns):
    table = np.random.default_rng(0).normal(5, 3, (columns, rows))
    save_csv(path.with_suffix(".csv"), table.T)
    return path.with_suffix(".csv"), {f"c{at + 1}": table[at].copy() for at in (0, columns - 1)}


def sparse(path, rows, columns, per_row=20):
    chance, step = np.random.default_rng(0), columns // per_row
    places = chance.integers(0, step, (rows, per_row)) + step * np.arange(per_row)
    values = chance.normal(size=places.shape)
    with path.with_suffix(".svm").open("w") as file:
        for row, own in zip(places.tolist(), values.tolist(), strict=True):
            print(0, *(f"{place + 1}:{value}" for place, value in zip(row, own, strict=True)), file=file)
    table = scipy.sparse.csr_array((values.ravel(), places.ravel(), np.arange(rows + 1) * per_row))
    return path.with_suffix(".svm"), {f"c{at + 1}": table[:, [at]].toarray()[:, 0] for at in places[0, :2]}


async def describe(paths, expected, cache):
    peak, start = 0.0, time.perf_counter()

    async def watch():
        nonlocal peak
        workers = sorted(psutil.Process().children(recursive=True), key=lambda child: child.pid)[2:]
        while True:
            peak = max(peak, *(megabytes(worker.pid, "RssAnon") for worker in workers))
            await asyncio.sleep(0.02)

    async with unpooled.local({"data": paths}, memory_limit="256MB", cache_dir=cache) as federation:
        watching = asyncio.create_task(watch())
        data, seconds = await federation.dataset("data"), []
        for _ in range(2):
            described = await data.describe()
            seconds.append(time.perf_counter() - start)
            start = time.perf_counter()
        sums = await data.sum(0, columns=list(expected))
        watching.cancel()
    for total, (name, values) in zip(sums, expected.items(), strict=True):
        figures = [described[name][key] for key in ("min", "q1", "median", "q3", "max")]
        assert figures == np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist() and total == math.fsum(values)
    return [*seconds, round(peak)]


def main():
    print(machine())
    cases = [(dense, 350_000, 32), (dense, 3_500_000, 32), (dense, 5000, 5000)]
    cases += [(sparse, 20_000, 100_000), (sparse, 200_000, 100_000)]
    rows = []
    for make, *shape in cases:
        with tempfile.TemporaryDirectory() as folder:
            path, expected = make(Path(folder, "shard"), *shape)
            figures = asyncio.run(describe([path], expected, f"{folder}/cache"))
            rows.append(
                [f"{shape[0]:,} x {shape[1]:,}, {make.__name__}", path.stat().st_size // 10**6, *figures]
            )
    print(Grid(["shard", "file MB", "first s", "repeat s", "memory MB"], rows, digits=3).text())


if __name__ == "__main__":
    main()
