"""Every aggregate, quantile, describe and univar over four workers, beside SystemDS and pooled numpy.

python benchmarks/pooled_statistics.py [--shapes 10000x128] [--splits rows] [--peer-budget 0]

"First" runs from launching the processes, with an empty page cache, to the first result. "Repeat" is the
median of the later half of the repeats, as the earlier half warms SystemDS's JIT.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import systemds_federation
import unpooled
from harness import isolate, machine, save_csv
from unpooled.render.grid import Grid

AGGREGATES = {
    "sum": np.sum,
    "sumsq": lambda table, axis: (table * table).sum(axis),
    "count": lambda table, axis: (table == table).sum(axis),
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "var": lambda table, axis: table.var(axis, ddof=1),
    "std": lambda table, axis: table.std(axis, ddof=1),
}
AXES = {"": None, " per column": 0, " per row": 1}
QUARTILES = [0.25, 0.5, 0.75]


def numpy_summary(table):
    """The same figures as describe, by one sort of each column. It returns the medians."""
    columns = np.sort(table.T)
    centred = columns - columns.mean(1, keepdims=True)
    squares = centred * centred
    squares.mean(1), (squares * centred).mean(1), (squares * squares).mean(1)
    rows = len(table)
    columns[:, rows // 4 : rows - rows // 4].mean(1)
    return columns[:, [(rows - 1) // 2, rows // 2]].mean(1)


async def medians_by_describe(data):
    return [column["median"] for column in (await data.describe()).columns.values()]


def operations(width):
    """Each as asked of a dataset, and as numpy computes it."""

    async def medians_by_univar(data):
        return (await data.univar([1] * width))[12]

    found = {
        name + per: (
            lambda data, name=name, axis=axis: data.aggregate(name, axis),
            lambda table, pooled=pooled, axis=axis: pooled(table, axis),
        )
        for per, axis in AXES.items()
        for name, pooled in AGGREGATES.items()
    }
    found["quantile"] = lambda data: data.quantile(QUARTILES), lambda table: np.quantile(table, QUARTILES, 0)
    return found | {
        "describe": (medians_by_describe, numpy_summary),
        "univar": (medians_by_univar, numpy_summary),
    }


def settled(seconds):
    return 1000 * statistics.median(seconds[len(seconds) // 2 :])


async def repeats(work, budget):
    seconds = []
    while len(seconds) < 3 or sum(seconds) < budget:
        start = time.perf_counter()
        if asyncio.iscoroutine(result := work()):
            await result
        seconds.append(time.perf_counter() - start)
    return settled(seconds)


async def ours(ask, expected, shards, split, options):
    with tempfile.TemporaryDirectory() as cache:
        launch = time.perf_counter()
        settings = {"cache_dir": cache, "policy": options.policy, "tls": options.tls}
        async with unpooled.local({"data": shards}, split=split, **settings) as federation:
            data = await federation.dataset("data")
            result = await ask(data)
            first = time.perf_counter() - launch
            if options.policy == "open":
                np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9)
            return first, await repeats(lambda: ask(data), options.budget)


async def compare(shape, split, folder, options):
    table = np.random.default_rng(0).normal(5, 3, shape)
    parts = np.split(table, 4, axis=0 if split == "rows" else 1)
    shards = [folder / f"{rank}.csv" for rank in range(4)]
    for path, part in zip(shards, parts, strict=True):
        save_csv(path, part)
    rows = []
    for name, (ask, pooled) in operations(shape[1]).items():
        if options.only and name not in options.only:
            continue
        first, repeat = await ours(ask, pooled(table), shards, split, options)
        row = [name, first, repeat, await repeats(lambda pooled=pooled: pooled(table), 0.1), *[None] * 4]
        runs = name in systemds_federation.EXPRESSIONS and (name, split) != ("univar", "rows")
        if runs and options.peer_budget:
            peer_first, seconds = systemds_federation.timings(
                name, shards, parts[0].shape, split, options.peer_budget
            )
            row[4:] = peer_first, settled(seconds), peer_first / first, settled(seconds) / repeat
        rows.append(row)
    heads = ["operation", "first s", "repeat ms", "numpy ms", "SystemDS s", "ms", "first x", "repeat x"]
    print(
        Grid(heads, rows, f"{shape[0]:,} x {shape[1]}, split by {split}", digits=3).text(120),
        end="\n\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["10000x128", "1000000x32"])
    parser.add_argument("--splits", nargs="+", choices=["rows", "columns"], default=["columns", "rows"])
    parser.add_argument("--only", nargs="+", choices=list(operations(0)), metavar="OPERATION")
    parser.add_argument("--budget", type=float, default=1, help="seconds of our repeats")
    parser.add_argument(
        "--peer-budget",
        type=float,
        default=10,
        help="seconds of SystemDS's, whose small repeats need 40 to settle; 0: none",
    )
    parser.add_argument("--policy", default="open")
    parser.add_argument("--tls", action="store_true")
    options = parser.parse_args()
    if options.peer_budget and not systemds_federation.available():
        parser.error(
            "SystemDS is absent: pip install --no-deps systemds==3.4.0 (and Java 17), or --peer-budget 0"
        )
    if options.peer_budget:
        isolate()
    print(machine(), end="\n\n")
    for shape in options.shapes:
        for split in options.splits:
            with tempfile.TemporaryDirectory() as folder:
                asyncio.run(compare(tuple(map(int, shape.split("x"))), split, Path(folder), options))


if __name__ == "__main__":
    main()
