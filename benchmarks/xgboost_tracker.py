"""Train with three stock XGBoost 3.2.0 clients, through Unpooled's tracker and through XGBoost's own."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

import harness

PARTIES, ROWS, COLUMNS, TREES = 3, 300_000, 28, 50


def party(split: str) -> None:
    import xgboost

    random = np.random.default_rng(0)
    features = random.standard_normal((ROWS, COLUMNS), np.float32)
    labels = features[:, :7].sum(1) + features[:, 12] * features[:, 25] > random.logistic(size=ROWS)
    with xgboost.collective.CommunicatorContext(dmlc_communicator="federated"):
        rank = xgboost.collective.get_rank()
        xgboost.collective.broadcast("start", 0)
        start = time.perf_counter()
        if split == "rows":
            own = xgboost.DMatrix(features[rank::PARTIES].copy(), labels[rank::PARTIES], nthread=1)
        else:
            columns = np.array_split(features, PARTIES, axis=1)[rank].copy()
            own = xgboost.DMatrix(columns, None if rank else labels, data_split_mode=1, nthread=1)
        model = xgboost.train({"objective": "binary:logistic", "max_depth": 6, "nthread": 1}, own, TREES)
        seconds, predictions = time.perf_counter() - start, model.predict(own)
    print(json.dumps([seconds, predictions.tolist()]))


def train(command: list[str], split: str) -> tuple[float, NDArray[np.float64]]:
    """The slowest party's seconds, and every party's predictions."""
    with harness.serving(command, world_size=PARTIES) as tracker, ExitStack() as stack:
        program = [sys.executable, __file__, "--party", split]
        parties = [
            stack.enter_context(
                harness.started(program, tracker.settings | {"rank": r}, stdout=subprocess.PIPE)
            )
            for r in range(PARTIES)
        ]
        outputs = [process.communicate(timeout=600)[0] for process in parties]
        assert not any(process.returncode for process in parties)
    seconds, predictions = zip(*(json.loads(output.splitlines()[-1]) for output in outputs), strict=True)
    return max(seconds), np.array(predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--party", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.party:
        return party(args.party)
    harness.isolate()
    print(harness.machine())
    for split in ("rows", "columns"):
        runs = [
            train(t, split) for _ in range(args.turns) for t in (harness.TRACKER, harness.XGBOOST_TRACKER)
        ]
        ours, theirs = (statistics.median(seconds for seconds, _ in runs[side::2]) for side in (0, 1))
        gap = np.ptp([predictions for _, predictions in runs], axis=0).max()
        print(f"{split}: unpooled {ours:.2f} s, xgboost {theirs:.2f} s, {theirs / ours:.2f}x", end="; ")
        print(f"predictions differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
