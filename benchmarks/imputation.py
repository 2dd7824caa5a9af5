"""How often imputation's 95% intervals cover the truth, where values are missing at random.

python benchmarks/imputation.py [STUDIES]
"""

import sys

import numpy as np
import pandas as pd

import unpooled

ROWS, TRUTH = 400, {"intercept": 1.0, "x": 0.5, "smoker[yes]": 0.8, "age": -0.4}


def study(number: int) -> pd.DataFrame:
    rng = np.random.default_rng(number)
    age = rng.normal(size=ROWS)
    x, smoker = 0.5 * age + rng.normal(size=ROWS), rng.logistic(size=ROWS) < age / 2
    y = np.array([*TRUTH.values()]) @ [np.ones(ROWS), x, smoker, age] + rng.normal(size=ROWS)
    table = pd.DataFrame(
        {"study": number, "y": y, "x": x, "smoker": np.where(smoker, "yes", "no"), "age": age}
    )
    gone = rng.logistic(size=(2, ROWS)) < 1.5 * (y - 1.4) - [[0.7], [1.7]]
    return table.assign(x=table.x.mask(gone[0]), smoker=table.smoker.mask(gone[1]))


def main(studies: int) -> None:
    table = pd.concat(map(study, range(studies)), ignore_index=True)
    shards = [table[table.index % 7 // 3 == rank] for rank in range(3)]
    with unpooled.sync.local({"data": shards}) as federation:
        data = federation.dataset("data")
        for name, count in ("complete cases", 0), ("20 imputations", 20):
            fits = [
                data.glm("y ~ x + smoker + age", imputations=count, seed=n, where={"study": n})
                for n in range(studies)
            ]
            print(name)
            for term, truth in TRUTH.items():
                covered = np.mean([fit[term]["ci_low"] < truth < fit[term]["ci_high"] for fit in fits])
                bias = np.mean([fit[term]["estimate"] for fit in fits]) - truth
                print(f"  {term:12} covered {covered:.1%}, bias {bias:+.3f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
