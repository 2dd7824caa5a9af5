"""A trial at four clinics, from their files to the report. The data is synthetic: it describes nobody.

python examples/study.py [FOLDER]
"""

import csv
import sys
from pathlib import Path

import numpy as np

import unpooled
from unpooled import Event

CLINICS = {"north": 310, "south": 270, "east": 220, "west": 200}
STUDY = """\
title = "A synthetic trial"
purpose = "Whether the treatment prevents relapse"

[tables]
cohort = "select * from trial where age >= 45"

[analyses.primary]
kind = "glm"
table = "cohort"
outcome = "relapse=yes"
predictors = ["arm", "age"]
family = "binomial"
"""


def make_files(folder: Path) -> list[Path]:
    """Stands in for the clinics, each of which would keep its own file."""
    rng, paths = np.random.default_rng(7), []
    folder.mkdir(parents=True, exist_ok=True)
    for clinic, n in CLINICS.items():
        treated, smoker, stage = rng.random(n) < 0.5, rng.random(n) < 0.3, rng.choice([1, 2, 3], n)
        age, bmi = rng.normal(60, 11, n).round(), rng.normal(27, 4, n).round(1)
        risk = -1.2 - 0.6 * treated + 0.03 * (age - 60) + 0.5 * smoker + 0.4 * (stage - 1)
        columns = {
            "arm": np.where(treated, "treated", "control"),
            "age": age,
            "bmi": np.where(rng.random(n) < 0.06, "", bmi.astype(str)),
            "pressure": (90 + 0.4 * age + 0.6 * bmi - 4 * treated + rng.normal(0, 10, n)).round(),
            "smoker": np.where(smoker, "yes", "no"),
            "stage": stage,
            "transplant": np.where(np.arange(n) < 4, "yes", "no"),
            "relapse": np.where(rng.logistic(size=n) < risk, "yes", "no"),
            "record": [f"{clinic}-{number}" for number in range(n)],
            "blood": np.where(np.arange(n) == 5, "Bombay", np.resize(["O", "A", "O", "B", "A", "AB"], n)),
            "cost": np.where(np.arange(n) == 300, 900_000, (40 * age + 90 * bmi + 800 * stage).round()),
        }
        paths.append(folder / f"{clinic}.csv")
        with paths[-1].open("w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return paths


def main(folder: Path) -> None:
    paths = make_files(folder)
    print(f"Made synthetic files in {folder}.")
    (folder / "study.toml").write_text(STUDY)
    (policy := folder / "policy.toml").write_text('version = 2\ntrusted = ["*"]\n')
    with unpooled.sync.local({"trial": paths}, policy=policy) as federation:
        trial = federation.dataset("trial")
        baseline = ["age", "bmi", "smoker", "stage", "transplant"]
        table = trial.table1("arm", columns=baseline, nominal="stage")
        relapses = trial.crosstab("arm", "relapse")
        adjusted = ["arm", "age", "smoker", "stage"]
        model = trial.glm(Event("relapse", "yes"), adjusted, family="binomial", nominal="stage")
        report = trial.report("arm", nominal="stage", title="A synthetic trial")
    report.save(folder / "study.html")
    print(table, relapses, model, f"The report is {folder / 'study.html'}.", sep="\n\n")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "trial"))
