"""Every analysis through the SDK and the command: features.py ROWS loopback|slow open|strict [NAME ...]."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import harness
import unpooled.sync
from unpooled.render.grid import Grid

PARTIES = 3
COMMAND = harness.TRACKER[:-1]
TERMS = "arm + age + sex + stage + crp"
COLUMNS = ["arm", "age", "sex", "stage", "crp"]
# By name: the method, and its keywords. A model is named by the row that fits it.
FEATURES: dict[str, tuple[str, dict[str, Any]]] = {
    "schema": ("schema", {}),
    "describe": ("describe", {}),
    "describe by group": ("describe", {"by": "stage"}),
    "describe a view": ("describe", {"filter": "age >= 50"}),
    "histogram": ("histogram", {}),
    "corr": ("corr", {}),
    "Spearman": ("corr", {"method": "spearman", "columns": ["age", "crp", "score"]}),
    "table1": ("table1", {"by": "arm", "columns": COLUMNS[1:], "median": ["crp"]}),
    "crosstab": ("crosstab", {"row": "stage", "column": "died"}),
    "effect": ("effect", {"outcome": "died", "arm": "arm"}),
    "balance": ("balance", {"by": "arm", "weights": "weight", "columns": COLUMNS[1:]}),
    "linear": ("glm", {"formula": f"score ~ {TERMS}"}),
    "logistic": ("glm", {"formula": f"died ~ {TERMS}", "family": "binomial"}),
    "imputed": ("glm", {"formula": f"score ~ {TERMS}", "imputations": 5}),
    "mixed": ("mixed", {"formula": f"score ~ {TERMS} + (1 | ward)"}),
    "logistic mixed": ("mixed", {"formula": f"died ~ {TERMS} + (1 | ward)", "family": "binomial"}),
    "subgroups": ("subgroups", {"formula": "score ~ arm", "by": ["sex", "stage"]}),
    "meta": ("meta", {"formula": "score ~ arm"}),
    "survival": ("survival", {"formula": "Surv(days, died) ~ arm"}),
    "cox": ("cox", {"formula": f"Surv(days, died) ~ {TERMS} + strata(@party)"}),
    "boost": ("boost", {"label": "died", "columns": COLUMNS, "trees": 10, "max_depth": 4}),
    "scorecard": ("scorecard", {"outcome": "died", "columns": COLUMNS}),
    "evaluate": ("evaluate", {"model": "boost"}),
    "evaluate a glm": ("evaluate", {"model": "logistic"}),
    "explain": ("explain", {"model": "boost"}),
    "stability": ("stability", {"baseline": "data", "columns": COLUMNS}),
}


def patients(rows: int, rank: int) -> pd.DataFrame:
    """With gaps and a rare level, so that the rules have work to do."""
    rng = np.random.default_rng(rank)
    age, ward = rng.integers(30, 90, rows), rng.integers(0, 20, rows)
    return pd.DataFrame(
        {
            "arm": rng.choice(["a", "b"], rows),
            "age": age,
            "sex": rng.choice(["f", "m"], rows),
            "stage": rng.choice(["i", "ii", "iii"], rows),
            "blood": ["rare", *rng.choice(["a", "o"], rows - 1)],
            "crp": np.where(rng.random(rows) < 0.05, np.nan, rng.lognormal(1, 1, rows).round(2)),
            "ward": [f"w{rank}.{own}" for own in ward],
            "score": rng.normal(age / 20 + ward / 10),
            "weight": rng.uniform(1, 3, rows),
            "days": rng.integers(1, 2000, rows),
            "died": (rng.logistic(size=rows) < (age - 70) / 15 + ward / 20) * 1,
        }
    )


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start, found = time.perf_counter(), work()
    return time.perf_counter() - start, found


def measure(federation: Any, address: str, folder: Path, name: str, fits: dict[str, Any]) -> list[Any]:
    method, stated = FEATURES[name]
    data, keywords, flags = federation.dataset("data"), dict(stated), dict(stated)
    if "filter" in stated:
        data = data.filter(keywords.pop("filter"))
    if "model" in stated:
        keywords["model"], flags["model"] = fits[stated["model"]], folder / "fit.json"
        keywords["model"].save(flags["model"])
    first, fits[name] = timed(ask := partial(getattr(data, method), **keywords))
    federation.stats.clear()
    repeat, rounds = timed(ask)[0], sum(cost.rounds for cost in federation.stats.values())
    line = [*COMMAND, method, "--dataset", "data", "--server-address", address]
    for key, value in flags.items():
        line += [f"--{key.replace('_', '-')}", ",".join(value) if isinstance(value, list) else str(value)]
    if method == "schema":  # it has no command
        return [name, first, repeat, rounds, None]
    command = timed(partial(subprocess.run, line, check=True, cwd=folder, stdout=subprocess.DEVNULL))[0]
    return [name, first, repeat, rounds, command]


def main(rows: str, link: str, policy: str, *names: str) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "strict").write_text('version = 2\ntrusted = ["*"]\n')
        tracker = stack.enter_context(harness.serving(harness.TRACKER, world_size=PARTIES))
        near = stack.enter_context(harness.slow_link(tracker)) if link == "slow" else tracker
        common = near.settings | {
            "cache_dir": folder,
            "log_level": "warning",
            "models_dir": folder / "models",
        }
        common |= {"policy": folder / "strict" if policy == "strict" else policy}
        for rank in range(PARTIES):
            patients(int(rows) // PARTIES, rank).to_csv(path := folder / f"{rank}.csv", index=False)
            own = {"party": f"p{rank}", "data": f"data={path}", "audit_path": folder / f"{rank}.jsonl"}
            stack.enter_context(harness.started([*COMMAND, "worker"], common | own))
        federation = stack.enter_context(unpooled.sync.connect(server_address=common["server_address"]))
        fits: dict[str, Any] = {}
        lines = [
            measure(federation, common["server_address"], folder, name, fits) for name in names or FEATURES
        ]
    print(f"{int(rows):,} rows, {link}, {policy}; {harness.machine()}")
    print(Grid(["feature", "first, s", "repeat, s", "rounds", "command, s"], lines, digits=2).text())


if __name__ == "__main__":
    main(*sys.argv[1:])
