"""`unpooled demo`: a study from start to end, on this machine, over made-up patients."""

import asyncio
import csv
import math
import random
import sys
import tempfile
import textwrap
from pathlib import Path

from unpooled.cli.asking import Format, costs, show
from unpooled.client.federation import Federation
from unpooled.client.local import local
from unpooled.protocol.errors import PolicyError
from unpooled.runtime import run
from unpooled.study.file import Study
from unpooled.study.results import check_writable

_HOSPITALS = {
    "north": (420, 61),
    "east": (180, 48),
    "south": (95, 55),
    "west": (305, 67),
}  # patients, mean age


def _write_patients(path: Path, patients: int, mean_age: int) -> None:
    chance = random.Random(path.name)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["age", "systolic", "bmi", "cost", "ward", "smoker", "readmitted"])
        for _ in range(patients):
            age = min(max(round(chance.gauss(mean_age, 13)), 18), 90)
            systolic = round(chance.gauss(100 + age / 2, 15))
            bmi = round(chance.gauss(27, 4), 1) if chance.random() > 0.07 else "NA"
            ward = chance.choices(
                ["medical", "surgical", "cardiac", "day care", "burns"], [50, 30, 15, 4, 0.5]
            )[0]
            smoker = "yes" if chance.random() < 0.22 else "no"
            cost, risk = (
                round(chance.lognormvariate(7.5, 0.4)),
                1 / (1 + math.exp(3 - age / 35 - 0.8 * (smoker == "yes"))),
            )
            writer.writerow([age, systolic, bmi, cost, ward, smoker, int(chance.random() < risk)])


_STUDY = """\
title = "Smoking and readmission"
purpose = "A demonstration on synthetic patients"

[tables]
cohort = "select * from patients where age >= 40"

[analyses.baseline]
kind = "table1"
table = "cohort"
by = "smoker"
columns = ["age", "systolic", "bmi"]

[analyses.primary]
kind = "glm"
table = "cohort"
outcome = "readmitted"
predictors = ["smoker", "age"]
family = "binomial"
"""


async def _tour(federation: Federation, out: Path, format: Format, stats: bool) -> None:
    def say(text: str) -> None:
        print(text, end="\n\n", file=sys.stdout if format == "table" else sys.stderr, flush=True)

    say(
        "1. Any analyst gets an overview. Its figures are rounded, and those that could\n"
        "single out a patient are withheld."
    )
    data, studies, study = await federation.dataset("patients"), federation.studies, Study.parse(_STUDY)
    show(await data.describe(), format)
    say("\n2. Anything more is refused.")
    try:
        await data.glm("readmitted", ["smoker", "age"], family="binomial")
    except PolicyError as error:
        say(textwrap.fill(f"PolicyError: {error}", 80))
    say(f"3. So the analyst proposes a study.\n\n{textwrap.indent(_STUDY.strip(), '    ')}")
    say(repr(status := await studies.propose(study)))
    say(f"4. Each party reads it with `unpooled review {status.id}`, and approves.")
    assert federation.approve
    await asyncio.to_thread(federation.approve, status.id)
    say(repr(await studies.status(study)))
    say("5. It runs once, on frozen data. A figure with no mark is the pooled table's.")
    for result in (results := await studies.run(study)).values():
        say(repr(result))
    results.save(out)
    say(f"6. The report is {out / 'report.html'}\nCheck its signatures with: unpooled verify {out}")
    if stats:
        print(costs(federation.stats).text(), file=sys.stderr)


def demo(*, out: Path | None = None, format: Format = "table", stats: bool = False) -> None:
    """Run a study over four hospitals' synthetic patients, with TLS, masks and the strict policy.

    Parameters
    ----------
    out
        A folder for the study's results; unless set, a new temporary one.
    format
        How to print the overview. With another than table, all else goes to standard error.
    stats
        Show the time, rounds and bytes that it took.
    """
    check_writable(out := out or Path(tempfile.mkdtemp(prefix="unpooled-results-")))
    print(
        "The data is synthetic: four made-up hospitals, each with a file and a worker.",
        "They meet at a tracker over mutual TLS, and send it only masked sums.",
        "Their policy is strict.\n",
        sep="\n",
        file=sys.stdout if format == "table" else sys.stderr,
        flush=True,
    )

    async def main(folder: str) -> None:
        files = [Path(folder, f"{name}.csv") for name in _HOSPITALS]
        for path, facts in zip(files, _HOSPITALS.values(), strict=True):
            _write_patients(path, *facts)
        async with local(
            {"patients": files}, policy="strict", tls=True, cache_dir=f"{folder}/cache"
        ) as federation:
            await _tour(federation, out, format, stats)

    with tempfile.TemporaryDirectory(prefix="unpooled-demo-") as folder:
        run(main(folder))
    if format == "table":
        print("With your own files, one for each party: unpooled describe a.csv b.csv c.csv")
