"""Ask a federation while its processes are killed and paused and its links are cut.

Each answer must have the bits of the undisturbed one, or be an error that names a party or the tracker.
A dead process is started again, as a container's restart policy would; nothing else helps it to heal.
"""

import argparse
import asyncio
import json
import random
import re
import signal
import statistics
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

import unpooled
from fleet import QUESTIONS, Cable, Fleet, bits, cable, fleet
from harness import machine
from unpooled_worker.service.decisions import approve_locally

PING_SECONDS = 1
HANG_SECONDS = 120
NAMING = unpooled.PeerError, unpooled.DeadlineError, unpooled.LinkError
type Question = str | unpooled.Study
FAULTS = [
    *((harm, victim) for harm in ("kill", "terminate", "pause") for victim in ("tracker", "worker")),
    *((harm, victim) for harm in ("reset", "silence") for victim in ("worker", "analyst")),
]


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    midway: int = 0  # faults that struck before the request had ended
    healing: list[float] = field(default_factory=list)  # seconds from the fault to the next clean answer


async def strike(harm: str, name: str, services: Fleet, cables: dict[str, Cable], pause: float) -> None:
    if harm in ("reset", "silence"):
        getattr(cables[name], harm)()
    elif harm == "pause":
        services.processes[name].send_signal(signal.SIGSTOP)
        await asyncio.sleep(pause)
        services.processes[name].send_signal(signal.SIGCONT)
    else:
        getattr(services.processes[name], harm)()
        status = await asyncio.to_thread(services.processes[name].wait, HANG_SECONDS)
        assert status == (0 if harm == "terminate" else -signal.SIGKILL), f"{name} exited with {status}"
        services.start(name)


async def new_study(number: int, data: unpooled.Dataset, services: Fleet) -> unpooled.Study:
    """Approved and not yet run."""
    study = unpooled.Study(f"Study {number}", "A fault run").analysis("all", "describe", "data")
    study.analysis("fit", "glm", "data", formula="c1 ~ c2 + c3").analysis("pairs", "corr", "data")
    while True:
        with suppress(*NAMING):
            id = (await data.federation.studies.propose(study)).id
            for party in services.parties:
                await asyncio.to_thread(approve_locally, services.settings[party]["audit_path"], party, id)
            return study


def first_releases(services: Fleet) -> int:
    """Of studies' answers that were not stored ones, by the audit logs."""
    logs = (services.settings[party]["audit_path"].read_text().splitlines() for party in services.parties)
    entries = [json.loads(line) for log in logs for line in log]
    return sum(e["event"] == "released" and "analysis" in e and not e.get("again") for e in entries)


async def outcome(question: Question, data: unpooled.Dataset, clean: dict[str, bytes]) -> str:
    try:
        if isinstance(question, str):
            answer = await bits(question, data)
        else:
            results = await data.federation.studies.run(question)
            assert not results.failures, results.failures
            found = results.to_dict()
            question, answer = "study", repr(found["analyses"]).replace(found["id"], "").encode()
    except NAMING as error:
        assert re.search(r"\bp\d \(rank \d\)|tracker", str(error)), f"nobody is named: {error}"
        return type(error).__name__
    assert answer == clean.setdefault(question, answer), f"{question}: other bits than the clean answer's"
    return "identical"


async def until_answered(question: Question, data: unpooled.Dataset, clean: dict[str, bytes]) -> float:
    """The seconds that the last try took. With pings this strict, a busy machine is a fault too."""
    while True:
        start = time.monotonic()
        if await outcome(question, data, clean) == "identical":
            return time.monotonic() - start


async def run(requests: int, seed: int, tls: bool, every: int) -> dict[str, Tally]:
    chance, tallies = random.Random(seed), defaultdict[str, Tally](Tally)
    async with AsyncExitStack() as stack:
        services = stack.enter_context(fleet(3, 20_000, tls, ping_timeout=PING_SECONDS))
        cables = {}
        for name in ("analyst", *services.parties):
            cables[name] = await stack.enter_async_context(cable(services.address))
            services.settings[name]["server_address"] = cables[name].address
        services.start(*services.parties, "tracker")
        async with unpooled.connect(**services.settings["analyst"] | {"server_address": services.address}):
            pass  # a first dial takes a relay with nothing behind it for a wrong setting
        federation = await stack.enter_async_context(unpooled.connect(**services.settings["analyst"]))
        data = await federation.dataset("data")
        clean: dict[str, bytes] = {}
        seconds = {}
        for question in [*QUESTIONS] * 2:
            async with asyncio.timeout(HANG_SECONDS):
                seconds[question] = await until_answered(question, data, clean)
        async with asyncio.timeout(HANG_SECONDS):
            seconds["study"] = await until_answered(await new_study(-1, data, services), data, clean)

        deck: list[tuple[str, str]] = []  # so that even a short run meets every fault
        for number in range(requests):
            kind = chance.choice([*QUESTIONS, "study", "study"])
            async with asyncio.timeout(HANG_SECONDS):
                question = await new_study(number, data, services) if kind == "study" else kind
                asking = asyncio.create_task(outcome(question, data, clean))
                if number % every:
                    tallies["none"].outcomes[await asking] += 1
                    continue
                deck = deck or chance.sample(FAULTS, len(FAULTS))
                harm, victim = deck.pop()
                tally = tallies[f"{harm} {victim}"]
                await asyncio.sleep(chance.random() * seconds[kind])
                tally.midway += not asking.done()
                name, start = (
                    chance.choice(services.parties) if victim == "worker" else victim,
                    time.monotonic(),
                )
                await strike(harm, name, services, cables, chance.uniform(0, 3 * PING_SECONDS))
                tally.outcomes[await asking] += 1
                await until_answered("row means", data, clean)
                tally.healing.append(time.monotonic() - start)
                if kind == "study":
                    await until_answered(question, data, clean)
                    released = first_releases(services)
                    await until_answered(question, data, clean)
                    assert 0 < released == first_releases(services), "a study was released twice"
            dead = [name for name, process in services.processes.items() if process.poll() is not None]
            assert not dead, f"{dead} ended unasked"
        for name in services.processes:
            assert "traceback" not in (log := services.log(name).read_text()).lower(), log[-3000:]
    return tallies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every", type=int, default=2, help="one request in this many meets a fault")
    parser.add_argument("--plaintext", action="store_true", help="no TLS, so the tracker assigns the ranks")
    options = parser.parse_args()
    tallies = asyncio.run(run(options.requests, options.seed, not options.plaintext, options.every))
    print(machine(), "", "| Fault | Midway | Outcomes | Healed in, median and worst |", sep="\n")
    print("| --- | --- | --- | --- |")
    for fault, tally in sorted(tallies.items()):
        outcomes = ", ".join(f"{count} {name}" for name, count in tally.outcomes.most_common())
        healed = tally.healing and f"{statistics.median(tally.healing):.1f} s, {max(tally.healing):.1f} s"
        print(f"| {fault} | {tally.midway} | {outcomes} | {healed or '-'} |")


if __name__ == "__main__":
    main()
