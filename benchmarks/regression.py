"""Repeated fits over worker processes, against R's fit of the pooled table.

python benchmarks/regression.py --rscript PATH [--parties 4] [--policy open] [CASE ...]
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import unpooled
from harness import machine

PEER = Path(__file__).resolve().parents[2] / "shared" / "peers" / "r_speed.R"
CASES = {  # rows, predictors, target
    "glm": (10**6, 20, 12),
    "lmer": (10**6, 20, 10),
    "glmer": (10**5, 5, 10),
    "cox": (10**6, 20, 8),
    "cox-distinct": (10**6, 20, 1),
    "survival": (10**6, 1, 8),
}
GROUP_ROWS = 50


def made_up(case: str, rows: int, predictors: int) -> pyarrow.Table:
    rng, group = np.random.default_rng(0), np.arange(rows) // GROUP_ROWS
    x = rng.normal(size=(predictors, rows))
    eta = rng.normal(0, 0.3, predictors) @ x - 0.5 + rng.normal(0, 0.7, rows)[group] * (case != "glm")
    if case.startswith(("cox", "survival")):
        ends = rng.exponential(1000 * np.exp(-eta)), rng.uniform(1, 3650, rows)
        time = np.minimum(*ends) if case == "cox-distinct" else np.ceil(np.minimum(*ends))
        columns = {
            f"x{at}": column for at, column in enumerate(np.sign(x.round()) if case == "survival" else x)
        }
        return pyarrow.table({"y": (ends[0] < ends[1]) * 1, "time": time} | columns)
    y = eta + rng.normal(size=rows) if case == "lmer" else (rng.logistic(size=rows) < eta) * 1
    return pyarrow.table({"y": y, "g": group} | {f"x{at}": column for at, column in enumerate(x)})


async def measure(case: str, rscript: str, parties: int, policy: str, folder: Path) -> None:
    rows, predictors, target = CASES[case]
    table, paths = made_up(case, rows, predictors), [folder / f"{case}{n}.parquet" for n in range(parties)]
    share = -(-rows // GROUP_ROWS // parties) * GROUP_ROWS
    for rank, path in enumerate(paths):
        pyarrow.parquet.write_table(table.slice(rank * share, share), path)
    kind, times = case.partition("-")[0], []
    method, timed = "mixed" if "lmer" in kind else kind, "time" in table.column_names
    terms = " + ".join(table.column_names[2:]) + " + (1 | g)" * (method == "mixed")
    formula = f"{'Surv(time, y)' if timed else 'y'} ~ {terms}"
    options = {"family": "binomial"} if kind in ("glm", "glmer") else {}
    async with unpooled.local({"data": paths}, cache_dir=folder / "cache", policy=policy) as federation:
        data = await federation.dataset("data")
        for _ in range(6):
            federation.stats.clear()
            fit = await getattr(data, method)(formula, **options)
            (cost,) = federation.stats.values()
            times.append(cost.seconds)
    ours = statistics.median(times[1:])
    print(f"{case} {rows:,} x {predictors}: {ours:.2f} s (first {times[0]:.2f} s), {cost.rounds} rounds")
    if rscript:
        pyarrow.csv.write_csv(table, pooled := folder / "pooled.csv")
        peer = json.loads(subprocess.check_output([rscript, PEER, kind, pooled, formula]))
        if kind == "survival":
            gap = abs(fit.log_rank["statistic"] / peer["result"][0] - 1)
        else:
            gap = np.abs(fit.to_pandas()["estimate"][: predictors + 1] - [*peer["result"].values()]).max()
        print(
            f"  R {peer['seconds']:.2f} s: {peer['seconds'] / ours:.1f}x (target {target}x); apart {gap:.0e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES])
    for name, default in {"rscript": "", "parties": 4, "policy": "open"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    print(f"{given.parties} workers, policy {given.policy}; {machine()}")
    with tempfile.TemporaryDirectory() as name:
        for case in given.cases:
            asyncio.run(measure(case, given.rscript, given.parties, given.policy, Path(name)))
