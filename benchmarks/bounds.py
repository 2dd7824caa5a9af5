"""Large requests under MEMORY_LIMIT=64MB: a worker's peak memory, the time and the bytes, each on
new workers.
"""

import re
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import harness
import unpooled.sync
from unpooled import UnpooledError

PARTIES = 3
RNG = np.random.default_rng(0)


def numbers(rows: int, columns: int, groups: int = 2) -> pd.DataFrame:
    table = pd.DataFrame(RNG.normal(size=(rows, columns))).add_prefix("x")
    more = {
        "g": RNG.integers(0, groups, rows),
        "y": RNG.integers(0, 2, rows),
        "t": RNG.integers(1, 9999, rows),
        "u": RNG.random(rows),
    }
    return table.join(pd.DataFrame(more))


def labels(rows: int, columns: int, levels: int, length: int) -> pd.DataFrame:
    names = np.array([f"n{level}".ljust(length, "x") for level in range(levels)], object)
    table = pd.DataFrame(names[RNG.integers(0, levels, (rows, columns))]).add_prefix("x")
    return table.assign(g=RNG.integers(0, 40, rows))


def first(count: int) -> list[str]:
    return [f"x{at}" for at in range(count)]


def terms(count: int) -> str:
    return " + ".join(first(count))


def cox(data: Any, predictors: str, time: str = "t") -> None:
    data.cox(f"Surv({time}, y) ~ {predictors}", waive="pooled_values")


def each_kind(data: Any) -> None:
    (
        data.table1("g"),
        data.corr(),
        data.survival("Surv(t, y) ~ g"),
        data.cox("Surv(t, y) ~ x0 + strata(@party)"),
    )
    data.mixed("x0 ~ x1 + (1 | @party)"), data.scorecard("y", columns=first(3)), data.boost("y", trees=3)


CASES: dict[str, tuple[Callable[[], pd.DataFrame], Callable[[Any], Any]]] = {
    "the program, after each kind of request on 300 rows": (lambda: numbers(100, 3), each_kind),
    "101 quantiles of 50 columns by 1,000 groups": (
        lambda: numbers(40_000, 50, 1000),
        lambda data: data.quantile(np.linspace(0, 1, 101).tolist(), columns=first(50), by="g"),
    ),
    "describe of 48 columns by 1,000 groups": (
        lambda: numbers(40_000, 44, 1000),
        lambda data: data.describe(by="g"),
    ),
    "describe of long labels by 40 groups": (
        lambda: labels(40_000, 5, 5000, 500),
        lambda data: data.describe(by="g"),
    ),
    "ten text columns of 90,000 labels": (
        lambda: labels(200_000, 10, 90_000, 60),
        lambda data: data.describe(),
    ),
    "one of 100 text columns of 90,000 labels": (
        lambda: labels(100_000, 100, 90_000, 20),
        lambda data: data.describe(columns=["x0"]),
    ),
    "100,000 notes of 2,000 characters": (
        lambda: labels(100_000, 1, 300_000, 2000),
        lambda data: data.describe(),
    ),
    "Table 1 of 200 columns": (lambda: numbers(20_000, 200), lambda data: data.table1("g")),
    "correlations of 200 columns": (lambda: numbers(30_000, 200), lambda data: data.corr(columns=first(200))),
    "correlations of 120 columns": (lambda: numbers(30_000, 120), lambda data: data.corr(columns=first(120))),
    "logistic with 120 terms": (
        lambda: numbers(30_000, 200),
        lambda data: data.glm(f"y ~ {terms(120)}", family="binomial"),
    ),
    "Cox with 100 terms": (lambda: numbers(30_000, 100), lambda data: cox(data, terms(100))),
    "Cox with 20 terms": (lambda: numbers(50_000, 20), lambda data: cox(data, terms(20))),
    "Cox with 90,000 distinct times": (lambda: numbers(60_000, 5), lambda data: cox(data, terms(4), "u")),
    "curves of 50 groups": (lambda: numbers(300_000, 1, 50), lambda data: data.survival("Surv(t, y) ~ g")),
    "curves of 10 groups": (lambda: numbers(100_000, 1, 10), lambda data: data.survival("Surv(t, y) ~ g")),
    "mixed with 20 terms": (
        lambda: numbers(200_000, 21),
        lambda data: data.mixed(f"x20 ~ {terms(20)} + (1 | @party)"),
    ),
    "boost on 20,000 columns": (lambda: numbers(300, 20_000), lambda data: data.boost("y", trees=3)),
    "boost on 500 columns": (lambda: numbers(10_000, 500), lambda data: data.boost("y", trees=3)),
    "boost on 200 columns": (lambda: numbers(30_000, 200), lambda data: data.boost("y", trees=3)),
    "evaluate on 900,000 rows": (
        lambda: numbers(300_000, 3),
        lambda data: data.evaluate(score="u", outcome="y"),
    ),
    "evaluate on 300,000 rows": (
        lambda: numbers(100_000, 3),
        lambda data: data.evaluate(score="u", outcome="y"),
    ),
    "a view of 3,000,000 rows": (
        lambda: numbers(1_000_000, 5),
        lambda data: data.derive(z="x0 * x1").describe(),
    ),
    "scorecard on 120 columns": (
        lambda: numbers(20_000, 200),
        lambda data: data.scorecard("y", columns=first(120)),
    ),
}


def measure(name: str, policy: str) -> str:
    make, ask = CASES[name]
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), harness.free_port()
        (folder / "strict").write_text('version = 2\ntrusted = ["*"]\n')
        tracker = stack.enter_context(
            harness.serving(harness.TRACKER, world_size=PARTIES, metrics_address=f"127.0.0.1:{port}")
        )
        common = {
            "server_address": tracker.settings["server_address"],
            "memory_limit": "64MB",
            "log_level": "warning",
        }
        common |= {"cache_dir": folder, "policy": folder / "strict" if policy == "strict" else policy}
        for rank in range(PARTIES):
            make().to_parquet(path := folder / f"{rank}.parquet")
            own = {"party": f"p{rank}", "data": f"data={path}", "audit_path": folder / f"{rank}.jsonl"}
            worker = stack.enter_context(harness.started([*harness.TRACKER[:-1], "worker"], common | own))
        data = stack.enter_context(unpooled.sync.connect(server_address=common["server_address"])).dataset(
            "data"
        )
        peak, done = [0.0], threading.Event()

        def watch() -> None:  # mapped pages are left out: the system drops them when it needs the room
            while not done.wait(0.01):
                peak[0] = max(peak[0], harness.megabytes(worker.pid, "RssAnon"))

        (watcher := threading.Thread(target=watch)).start()
        start, outcome = time.perf_counter(), ""
        try:
            data.schema()  # the load counts for the memory, and not for the time
            start = time.perf_counter()
            ask(data)
        except UnpooledError as error:
            outcome = f"; refused: {error}"
        finally:
            seconds = time.perf_counter() - start
            done.set()
            watcher.join()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as page:
            calls, sent = map(
                float,
                re.findall(r'^unpooled_call\w+_total{client="worker"} (.+)', page.read().decode(), re.M),
            )
    traffic = f"{calls / PARTIES:.0f} rounds, {sent / PARTIES / 1e6:.0f} MB sent"
    return f"{peak[0]:.0f} MB, {seconds:.1f} s, {traffic}{outcome}"


if __name__ == "__main__":
    print(harness.machine())
    policy, *words = sys.argv[1:] or ["open"]
    for name in CASES:
        if not words or any(word in name for word in words):
            print(f"{name}: {measure(name, policy)}", flush=True)
