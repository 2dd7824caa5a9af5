"""Time every collective beside XGBoost 3.2.0's client and tracker, and beside bare sockets.

Three ranks and a tracker, each a process. The contenders take turns, and each cell is the median of
its turns. Needs Linux and `pip install --no-deps xgboost==3.2.0`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import harness
from bare_sockets import METHODS

WORLD_SIZE = 3
SIZES = {"8B": 8, "64KiB": 1 << 16, "1MiB": 1 << 20, "16MiB": 1 << 24, "64MiB": 1 << 26}
TRACKERS = {
    "unpooled": harness.TRACKER,
    "xgboost": harness.XGBOOST_TRACKER,
    "sockets": [sys.executable, str(harness.HERE / "bare_sockets.py")],
}
_TURN_SECONDS = 0.25


@dataclass(frozen=True)
class Contender:
    tracker: harness.Service
    ranks: list[subprocess.Popen[str]]

    def start(self, method: str, size: int, rounds: int) -> None:
        for rank in self.ranks:
            print(method, size, rounds, file=rank.stdin, flush=True)

    def seconds(self, method: str, size: int, rounds: int) -> float:
        """A round's time at the slowest rank."""
        self.start(method, size, rounds)
        return max(float(rank.stdout.readline()) for rank in self.ranks if rank.stdout)


@contextmanager
def contender(
    name: str, tls: dict[str, str], slow: bool = False, size: int = WORLD_SIZE, client: str = ""
) -> Iterator[Contender]:
    """A tracker and its ranks, which are of the same make unless `client` names another."""
    with ExitStack() as stack:
        tracker = stack.enter_context(harness.serving(TRACKERS[name], world_size=size, **tls))
        if slow:
            tracker = stack.enter_context(harness.slow_link(tracker))
        command = [sys.executable, str(harness.HERE / "collective_rank.py"), client or name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        ranks = [harness.started(command, tracker.settings | {"rank": r}, **pipes) for r in range(size)]
        yield Contender(tracker, [stack.enter_context(rank) for rank in ranks])


def compare(contenders: dict[str, Contender], method: str, size: int, turns: int) -> dict[str, float]:
    # XGBoost's Python and C interfaces have no allgather and no barrier.
    able = {n: c for n, c in contenders.items() if n != "xgboost" or method in ("allreduce", "broadcast")}
    rounds = {}
    for name, one in able.items():
        warm_up = one.seconds(method, size, 3 if size <= 1 << 20 else 1)
        rounds[name] = max(1, round(_TURN_SECONDS / warm_up))
    times = [{n: one.seconds(method, size, rounds[n]) for n, one in able.items()} for _ in range(turns)]
    return {name: statistics.median(turn[name] for turn in times) for name in able}


def table(contenders: dict[str, Contender], args: argparse.Namespace, turns: int) -> None:
    print(f"{'ms a round':17}{''.join(f'{name:>10}' for name in contenders)}  xgboost / unpooled")
    for method in args.methods:
        ratios = []
        for size in ["8B"] if method == "barrier" else args.sizes:
            seconds = compare(contenders, method, SIZES[size], args.turns or turns)
            cells = "".join(
                f"{1000 * seconds[n]:10.2f}" if n in seconds else f"{'-':>10}" for n in contenders
            )
            if "xgboost" in seconds:
                ratios.append(seconds["xgboost"] / seconds["unpooled"])
                cells += f"{ratios[-1]:10.2f}"
            print(f"{method:10}{'' if method == 'barrier' else size:>7}{cells}", flush=True)
        if len(ratios) > 1:
            print(f"{method + ', geometric mean':47}{statistics.geometric_mean(ratios):10.2f}")
    peaks = "".join(f"{harness.megabytes(one.tracker.process.pid):10.0f}" for one in contenders.values())
    print(f"{'tracker peak, MB':17}{peaks}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {
        "methods": METHODS,
        "sizes": [*SIZES],
        "security": ["plain", "tls"],
        "links": ["loopback", "slow"],
    }
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument("--turns", type=int, help="unless set, 7 on loopback and 1 on the slow link")
    args = parser.parse_args()
    harness.isolate()
    for link in args.links:
        for security in args.security:
            with ExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                tls = harness.self_signed(folder) if security == "tls" else {}
                line = "40 ms and 100 Mbit/s" if link == "slow" else link
                print(f"\n{security}, {line} ({harness.machine()})")
                contenders = {n: stack.enter_context(contender(n, tls, link == "slow")) for n in TRACKERS}
                table(contenders, args, turns=1 if link == "slow" else 7)


if __name__ == "__main__":
    main()
