"""Boosted trees over three parties, with masks, against federated XGBoost 3.2.0 on the same table."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import harness

PARTIES, ROWS, COLUMNS = 3, 300_000, 28
PARAMETERS: dict[str, Any] = {"objective": "binary:logistic", "max_depth": 6, "max_bin": 256}
LINKS = {"loopback": (50, 2.0), "slow": (20, 2.5)}  # trees, and the ratio to reach
WORKER = [*harness.TRACKER[:-1], "worker"]


def table(seed: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    x = np.random.default_rng(seed).normal(size=(ROWS, COLUMNS)).astype(np.float32)
    signal = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + 0.3 * x[:, 3:10].sum(axis=1)
    return x, (signal + np.random.default_rng(seed + 1).normal(size=ROWS) / 2 > 0).astype(np.float32)


def xgboost_party(folder: Path, trees: int) -> None:
    import xgboost

    with xgboost.collective.CommunicatorContext(dmlc_communicator="federated"):
        shard = np.load(folder / f"{xgboost.collective.get_rank()}.npy")
        x, y = shard[:, :-1].copy(), shard[:, -1].copy()
        xgboost.collective.broadcast("start", 0)
        start = time.perf_counter()
        model = xgboost.train(PARAMETERS | {"nthread": 1}, xgboost.DMatrix(x, y, nthread=1), trees)
        seconds = time.perf_counter() - start
        if not xgboost.collective.get_rank():
            model.save_model(folder / "xgboost.json")
    print(json.dumps(seconds))


def reached(stack: ExitStack, command: list[str], link: str) -> tuple[harness.Service, dict[str, Any]]:
    """A tracker, and the settings that its parties dial it with."""
    tracker = stack.enter_context(harness.serving(command, world_size=PARTIES))
    return tracker, (stack.enter_context(harness.slow_link(tracker)) if link == "slow" else tracker).settings


def theirs(folder: Path, link: str, trees: int) -> float:
    with ExitStack() as stack:
        _, settings = reached(stack, harness.XGBOOST_TRACKER, link)
        program = [sys.executable, __file__, "--party", str(folder), str(trees)]
        parties = [
            stack.enter_context(harness.started(program, settings | {"rank": rank}, stdout=subprocess.PIPE))
            for rank in range(PARTIES)
        ]
        return max(float(party.communicate(timeout=600)[0].splitlines()[-1]) for party in parties)


async def ours(folder: Path, link: str, trees: int, folds: int | None = None) -> tuple[float, str]:
    """The first request on a loaded table, so it includes sorting, the cut points and the gradient index."""
    import unpooled

    with ExitStack() as stack:
        tracker, settings = reached(stack, harness.TRACKER, link)
        own = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        common = settings | {"policy": "open", "threads": 1, "cache_dir": own, "log_level": "warning"}
        processes = [tracker.process]
        for rank in range(PARTIES):
            served = f"table={folder}/{rank}.npy,tiny={folder}/tiny.npy"
            party = {"rank": rank, "party": f"p{rank}", "data": served, "audit_path": own / f"{rank}.jsonl"}
            processes.append(stack.enter_context(harness.started(WORKER, common | party)))
        async with unpooled.connect(server_address=tracker.settings["server_address"]) as federation:
            data, label = await federation.dataset("table"), f"c{COLUMNS + 1}"
            await data.schema()
            await (await federation.dataset("tiny")).boost(label, trees=1, **PARAMETERS)  # loads the kernels
            federation.stats.clear()
            spent, start = sum(harness.cpu_seconds(p.pid) for p in processes), time.perf_counter()
            model = await data.boost(label, trees=trees, folds=folds, **PARAMETERS)
            seconds = time.perf_counter() - start
            spent = sum(harness.cpu_seconds(p.pid) for p in processes) - spent
    model.save(folder / "unpooled.json")
    cost = federation.stats["boost"]
    sent = cost.bytes / PARTIES / 2 / trees / 1e6
    return seconds, f"{spent:.2f} s of CPU; a tree: {cost.rounds / trees:.1f} rounds, {sent:.2f} MB each way"


def log_loss(path: Path) -> float:
    import xgboost

    x, y = table(seed=2)
    margins = xgboost.Booster(model_file=path).inplace_predict(x, predict_type="margin")
    return float(np.logaddexp(0, np.where(y, -margins, margins), dtype=float).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--link", choices=LINKS, help="only this one; slow is 40 ms and 100 Mbit/s")
    parser.add_argument("--party", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.party:
        return xgboost_party(Path(args.party[0]), int(args.party[1]))
    harness.isolate()
    print(harness.machine())
    with tempfile.TemporaryDirectory() as name:
        folder, whole = Path(name), np.column_stack(table())
        np.save(folder / "tiny.npy", whole[:100])
        for rank in range(PARTIES):
            np.save(folder / f"{rank}.npy", whole[rank::PARTIES])
        for link in [args.link] if args.link else LINKS:
            trees, target = LINKS[link]
            runs = [
                (*asyncio.run(ours(folder, link, trees)), theirs(folder, link, trees))
                for _ in range(args.turns)
            ]
            own, peer = (statistics.median(float(run[side]) for run in runs) for side in (0, 2))
            print(f"{link}, {trees} trees: unpooled {own:.2f} s, xgboost {peer:.2f} s", end=", ")
            print(f"{peer / own:.2f}x (target {target}x)\n  unpooled: {runs[-1][1]}")
            losses = [f"{side} {log_loss(folder / f'{side}.json'):.4f}" for side in ("unpooled", "xgboost")]
            print(f"  held-out log loss: {', '.join(losses)}", flush=True)
            folded = asyncio.run(ours(folder, link, trees, 5))[0]
            print(f"  five folds and the whole fit: {folded:.2f} s, {folded / own:.2f} times one fit")


if __name__ == "__main__":
    main()
