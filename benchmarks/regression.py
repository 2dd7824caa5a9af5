"""A repeated logistic fit over worker processes, against statsmodels' GLM on the pooled array.

python benchmarks/regression.py [--rows 1000000] [--predictors 20] [--parties 4] [--policy open]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import statsmodels.api as sm

import unpooled
from harness import machine


async def main(rows: int, predictors: int, parties: int, repeats: int, policy: str) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, predictors))
    y = (rng.logistic(size=rows) < x @ rng.normal(0, 0.3, predictors) - 0.5).astype(float)
    design, names = sm.add_constant(x), [f"c{number}" for number in range(2, predictors + 2)]
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"party{rank}.npy") for rank in range(parties)]
        for path, shard in zip(paths, np.array_split(np.column_stack([y, x]), parties), strict=True):
            np.save(path, shard)
        async with unpooled.local(
            {"data": paths}, cache_dir=Path(folder, "cache"), policy=policy
        ) as federation:
            data = await federation.dataset("data")
            for _ in range(repeats + 1):
                federation.stats.clear()
                fit = await data.glm("c1", names, family="binomial")
                ours.append(federation.stats["glm"].seconds)
                start = time.perf_counter()
                peer = sm.GLM(y, design, sm.families.Binomial()).fit()
                errors, iterations = peer.bse, peer.fit_history["iteration"]
                theirs.append(time.perf_counter() - start)
            rounds = federation.stats["glm"].rounds

    # Untimed, and one step further: statsmodels takes its errors from the weights before its last step.
    peer = peer.model.fit(start_params=peer.params)
    found, errors = fit.to_pandas(), peer.bse
    gaps = [
        np.abs(found[key] / wanted - 1).max()
        for key, wanted in (("estimate", peer.params), ("std_error", errors))
    ]
    repeated, peers = statistics.median(ours[1:]), statistics.median(theirs[1:])
    print(f"{rows:,} x {predictors} over {parties} workers, policy {policy}; {machine()}")
    print(
        f"unpooled     {repeated:.2f} s (first {ours[0]:.2f} s), {fit.iterations} iterations, {rounds} rounds"
    )
    print(f"statsmodels  {peers:.2f} s, {iterations} iterations")
    print(f"ratio        {repeated / peers:.2f} (target: at most 0.5)")
    print(f"largest relative difference: estimates {gaps[0]:.0e}, standard errors {gaps[1]:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "rows": 10**6,
        "predictors": 20,
        "parties": 4,
        "repeats": 3,
        "policy": "open",
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    asyncio.run(main(**vars(parser.parse_args())))
