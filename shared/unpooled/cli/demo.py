"""`unpooled demo`: a whole federation on this machine, over made-up patients."""

import csv
import random
import sys
import tempfile
from pathlib import Path

from unpooled.cli.asking import Format, ask, show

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
        writer.writerow(["age", "systolic", "bmi", "cost", "ward", "smoker"])
        for _ in range(patients):
            age = min(max(round(chance.gauss(mean_age, 13)), 18), 90)
            systolic = round(chance.gauss(100 + age / 2, 15))
            bmi = round(chance.gauss(27, 4), 1) if chance.random() > 0.07 else "NA"
            ward = chance.choices(
                ["medical", "surgical", "cardiac", "day care", "burns"], [50, 30, 15, 4, 0.5]
            )[0]
            smoker = "yes" if chance.random() < 0.22 else "no"
            writer.writerow([age, systolic, bmi, round(chance.lognormvariate(7.5, 0.4)), ward, smoker])


def demo(*, format: Format = "table", stats: bool = False) -> None:
    """Describe four hospitals' synthetic patients, with TLS, masks and the strict policy.

    Parameters
    ----------
    format
        How to print the result.
    stats
        Show the time, rounds and bytes that it took.
    """
    print(
        "The data is synthetic: four made-up hospitals, each with a file and a worker.",
        "They meet at a tracker over mutual TLS, and send it only masked sums.",
        "Their policy is strict, so an analyst gets an overview: its figures are rounded,",
        "and those that could single out a patient are withheld.\n",
        sep="\n",
        file=sys.stdout if format == "table" else sys.stderr,
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="unpooled-demo-") as folder:
        files = [Path(folder, f"{name}.csv") for name in _HOSPITALS]
        for path, facts in zip(files, _HOSPITALS.values(), strict=True):
            _write_patients(path, *facts)
        options = {"policy": "strict", "tls": True, "cache_dir": f"{folder}/cache", "stats": stats}
        show(ask(files, options, lambda data: data.describe()), format)
    if format == "table":
        print("\nWith your own files, one for each party: unpooled describe a.csv b.csv c.csv")
