"""What each further party costs the tracker (`parties`), and whether services grow with use (`soak`)."""

import argparse
import asyncio
import math
import random
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

import unpooled
from fleet import QUESTIONS, bits, fleet
from harness import cpu_seconds, machine, megabytes


async def parties(count: int, seconds: float) -> str:
    with fleet(count) as services:
        services.start("tracker", *services.parties)
        async with unpooled.connect(**services.settings["analyst"], timeout=600) as federation:
            data = await federation.dataset("data")
            assert list(await data.sum(axis=0)) == [math.fsum(column) for column in services.table.T]
            assert np.array_equal(await data.quantile(0.5), np.quantile(services.table, 0.5, axis=0))
            pids = [services.processes[name].pid for name in ("tracker", "p1")]
            cells: list[object] = [count]
            for question in ("sum", "describe"):
                await bits(question, data)
                federation.stats.clear()
                before, end = np.array([*map(cpu_seconds, pids)]), time.monotonic() + seconds
                while time.monotonic() < end:
                    await bits(question, data)
                (cost,) = federation.stats.values()
                tracker, worker = 1000 * ([*map(cpu_seconds, pids)] - before) / cost.count
                cells += [f"{tracker:.1f}", f"{worker:.1f}", f"{cost.bytes / cost.count / 1000:.0f}"]
            idle = cpu_seconds(pids[0])
            await asyncio.sleep(seconds)
            cells += [f"{100 * (cpu_seconds(pids[0]) - idle) / seconds:.1f}", f"{megabytes(pids[0]):.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


async def soak(requests: int, laps: int) -> None:
    """Four analysts, who connect anew for every 25 requests. Some requests are refused, some cancelled."""
    chance, outcomes = random.Random(1), Counter[str]()
    with fleet(3) as services:
        services.start("tracker", *services.parties)

        async def session(numbers: range) -> None:
            async with unpooled.connect(**services.settings["analyst"]) as federation:
                data = await federation.dataset("data")
                for _ in numbers:
                    question, luck, outcome = chance.choice([*QUESTIONS]), chance.random(), "cancelled"
                    with suppress(TimeoutError):
                        async with asyncio.timeout(0.005 if luck < 0.05 else None):
                            try:
                                answer = await (
                                    data.sum(columns="x") if luck > 0.95 else bits(question, data)
                                )
                                assert answer == clean.setdefault(question, answer)
                                outcome = "identical"
                            except unpooled.DataError, unpooled.UsageError:
                                outcome = "refused"
                    outcomes[outcome] += 1

        async def analyst(numbers: range) -> None:
            for start in range(0, len(numbers), 25):
                await session(numbers[start : start + 25])

        clean: dict[str, bytes] = {}
        print("| Requests |", " | ".join(f"{name}: MB, files" for name in services.processes), "|")
        print("| --- " * 5 + "|")
        for _ in range(laps):
            await asyncio.gather(*(analyst(range(first, requests // laps, 4)) for first in range(4)))
            await asyncio.sleep(0.2)  # for the tracker to see the last analyst leave
            pids = [process.pid for process in services.processes.values()]
            # Anonymous memory: the kernel may drop pages of files at any time, which would hide a leak.
            held = [f"{megabytes(pid, 'RssAnon'):.1f}, {psutil.Process(pid).num_fds()}" for pid in pids]
            print(f"| {outcomes.total():,} | {' | '.join(held)} |", flush=True)
    print(dict(outcomes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["parties", "soak"])
    parser.add_argument("--parties", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    if options.what == "soak":
        asyncio.run(soak(options.requests, laps=10))
    else:
        heads = [f"{q}: {h}" for q in ("sum", "describe") for h in ("tracker ms", "worker ms", "kB")]
        print("| Parties |", " | ".join(heads), "| Idle tracker, % of a core | Tracker peak, MB |")
        print("| --- " * 9 + "|")
        for count in options.parties:
            print(asyncio.run(parties(count, options.seconds)), flush=True)
    print(machine())


if __name__ == "__main__":
    main()
