"""A study of twenty analyses over a link of 40 ms, against a study of each one alone."""

import asyncio
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import harness
import unpooled
from unpooled_worker.service.decisions import approve_locally

PARTIES, ROWS = 3, 3000
ANALYSES: list[dict[str, Any]] = [
    {"kind": "table1", "by": "arm", "median": ["age"]},
    {"kind": "describe"},
    {"kind": "corr"},
    {"kind": "histogram"},
    *({"kind": "crosstab", "row": "arm", "column": name} for name in ("stage", "died", "sex")),
    *({"kind": "glm", "formula": f"score ~ arm + {name}"} for name in ("age", "stage", "sex", "age * sex")),
    *(
        {"kind": "glm", "formula": f"died ~ arm + {name}", "family": "binomial"}
        for name in ("age", "stage", "sex")
    ),
    *({"kind": "survival", "formula": f"Surv(days, died) ~ {name}"} for name in ("arm", "stage")),
    *(
        {"kind": "cox", "formula": f"Surv(days, died) ~ {name} + strata(@party)"}
        for name in ("arm", "arm + age")
    ),
    {"kind": "effect", "outcome": "died", "arm": "arm"},
    {"kind": "subgroups", "formula": "score ~ arm", "by": ["sex"]},
]


def patients(seed: int) -> pd.DataFrame:
    rng, size = np.random.default_rng(seed), ROWS // PARTIES
    levels = {"arm": ["a", "b"], "stage": ["i", "ii", "iii"], "sex": ["f", "m"], "died": [0, 1]}
    numbers = {
        "age": rng.integers(30, 90, size),
        "score": rng.normal(size=size),
        "days": rng.integers(1, 2000, size),
    }
    return pd.DataFrame({name: rng.choice(own, size) for name, own in levels.items()} | numbers)


async def measure(folder: Path, address: str) -> None:
    async with unpooled.connect(server_address=address) as federation:
        await federation.dataset("data")

        async def seconds(title: str, analyses: list[dict[str, Any]]) -> float:
            study = unpooled.Study(title, "A benchmark")
            for at, keys in enumerate(analyses):
                study.analysis(f"a{at}", table="data", **keys)
            id = (await federation.studies.propose(study)).id
            for rank in range(PARTIES):
                approve_locally(folder / f"{rank}.jsonl", f"p{rank}", id)
            start = time.perf_counter()
            assert not (await federation.studies.run(study)).failures
            return time.perf_counter() - start

        await seconds("first", ANALYSES)  # loads the code
        whole = await seconds("all", ANALYSES)
        alone = [await seconds(f"one {at}", [keys]) for at, keys in enumerate(ANALYSES)]
    print(f"twenty together {whole:.2f} s; one by one {sum(alone):.2f} s; the slowest {max(alone):.2f} s")
    print(f"{whole / max(alone):.2f} times the slowest (target 2)")


if __name__ == "__main__":
    print(harness.machine())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tracker = stack.enter_context(harness.serving(harness.TRACKER, world_size=PARTIES))
        far = stack.enter_context(harness.slow_link(tracker)).settings | {
            "cache_dir": folder,
            "log_level": "warning",
        }
        for rank in range(PARTIES):
            patients(rank).to_csv(path := folder / f"{rank}.csv", index=False)
            own = {"party": f"p{rank}", "data": f"data={path}", "audit_path": folder / f"{rank}.jsonl"}
            stack.enter_context(harness.started([*harness.TRACKER[:-1], "worker"], far | own))
        asyncio.run(measure(folder, far["server_address"]))
