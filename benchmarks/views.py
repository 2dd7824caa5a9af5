"""A first `describe` of CSV files against polars, what a view adds to it, and a large join's memory.

Each time is of a whole run, from starting the federation, with an empty cache. The join needs 3 GB of
temporary space. Its memory is the peak anonymous memory of the worker and its child processes together.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars
import psutil

import unpooled
from harness import machine, megabytes
from unpooled.render.grid import Grid

RUNS = 5
POLARS = "import polars, sys; print(polars.read_csv(sys.argv[1]).describe())"
VIEW = ["--derive", "ratio = x1 / x2", "--filter", "x0 > -1"]


def table(rows, width):
    """As a clinical export: measurements, counts, flags, labels and a date, with gaps."""
    chance = np.random.default_rng(0)
    makers = [
        lambda: chance.normal(0, 1, rows).round(4),
        lambda: polars.Series(chance.gamma(9, 8, rows).round(1)).scatter(np.arange(0, rows, 17), None),
        lambda: chance.integers(1, 100, rows),
        lambda: chance.integers(0, 2, rows),
        lambda: chance.choice(["north", "south", "east", "west"], rows),
    ]
    columns = {f"x{at}": makers[at % 5]() for at in range(width - 1)}
    return polars.DataFrame(columns | {"day": np.datetime64("2015-01-01") + chance.integers(0, 3000, rows)})


def shards(folder, whole):
    paths = [Path(folder, f"party{rank}.csv") for rank in range(4)]
    for path, part in zip(paths, whole.iter_slices(len(whole) // 4), strict=True):
        part.write_csv(path)
    time.sleep(1)  # or the workers wait to see whether more is written
    return paths


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def by_command(paths, flags=()):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "unpooled", "describe", *paths, "--cache-dir", cache, *flags]
        return [timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(2)]


def by_sdk(paths, viewed=False):
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        with unpooled.sync.local({"data": paths}, cache_dir=cache) as federation:
            data = federation.dataset("data")
            data = data.derive(ratio="x1 / x2").filter("x0 > -1") if viewed else data
            data.describe()
            return [time.perf_counter() - start, statistics.median(timed(data.describe) for _ in range(5))]


def medians(**cases):
    """In turn, so that a noisy moment hits each alike."""
    runs = [{name: case() for name, case in cases.items()} for _ in range(RUNS)]
    return {name: np.median([run[name] for run in runs], axis=0) for name in cases}


def first_describe(folder):
    (whole := table(1_000_000, 25)).write_csv(pooled := Path(folder, "pooled.csv"))
    paths = shards(folder, whole)
    found = medians(
        command=lambda: by_command(paths)[0],
        polars_command=lambda: timed(lambda: subprocess.check_output([sys.executable, "-c", POLARS, pooled])),
        sdk=lambda: by_sdk(paths)[0],
        polars_sdk=lambda: timed(lambda: polars.read_csv(pooled).describe()),
    )
    rows = [
        [way, found[way], found[f"polars_{way}"], found[way] / found[f"polars_{way}"]]
        for way in ("command", "sdk")
    ]
    return Grid(["4 x 250,000 x 25", "ours s", "polars s", "ratio"], rows, digits=3)


def view_cost(folder):
    paths = shards(folder, table(1_000_000, 20))
    found = medians(
        command=lambda: by_command(paths),
        command_view=lambda: by_command(paths, VIEW),
        sdk=lambda: by_sdk(paths),
        sdk_view=lambda: by_sdk(paths, viewed=True),
    )
    rows = [
        [f"{way}, {turn}", plain, viewed, viewed / plain]
        for way in ("command", "sdk")
        for turn, plain, viewed in zip(("first", "repeat"), found[way], found[f"{way}_view"], strict=True)
    ]
    return Grid(["1,000,000 x 20", "plain s", "view s", "ratio"], rows, digits=3)


async def join(folder, rows=20_000_000, people=2_000_000):
    chance = np.random.default_rng(0)
    ids, costs, ages = (
        chance.integers(0, people, rows),
        chance.integers(0, 999, rows),
        chance.integers(0, 99, people),
    )
    visits = {"id": ids, "cost": costs, "day": np.datetime64("2015-01-01") + chance.integers(0, 3000, rows)}
    patients = {"id": np.arange(people), "age": ages, "sex": chance.choice(["f", "m"], people)}
    paths = {name: Path(folder, f"{name}.parquet") for name in ("visits", "patients")}
    for path, columns in zip(paths.values(), (visits, patients), strict=True):
        polars.DataFrame(columns).write_parquet(path)
    used = []

    async def watch(worker):
        while True:
            with suppress(OSError, KeyError, psutil.Error):
                used.append(sum(megabytes(p.pid, "RssAnon") for p in [worker, *worker.children()]))
            await asyncio.sleep(0.02)

    settings = {"person": "id", "memory_limit": "512MB", "cache_dir": f"{folder}/cache"}
    async with unpooled.local(paths, **settings) as federation:
        worker = max(psutil.Process().children(recursive=True), key=lambda child: child.pid)
        watching, start = asyncio.create_task(watch(worker)), time.perf_counter()
        for name in paths:
            await (await federation.dataset(name)).schema()
        loaded = time.perf_counter()
        view = federation.sql("select *, age * cost as weighed from visits join patients using (id)")
        assert await view.sum(columns="weighed") == int(ages[ids] @ costs)
        watching.cancel()
    figures = [loaded - start, time.perf_counter() - loaded, round(used[0]), round(max(used))]
    heads = ["join under 512MB", "load s", "join s", "MB at start", "peak MB"]
    return Grid(heads, [[f"{rows:,} to {people:,}", *figures]], digits=3)


def main():
    print(machine())
    cases = {"describe": first_describe, "view": view_cost, "join": lambda folder: asyncio.run(join(folder))}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as folder:
            print(cases[name](folder).text(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
