import json

import numpy as np
import pandas as pd


def public(shared, name):
    return pd.read_csv(shared / "data" / "clinical" / f"{name}.csv")


def reference(shared, case):
    return json.loads((shared / "data" / "clinical" / "reference.json").read_text())[case]


def by_site(table, column):
    return [rows for _, rows in table.groupby(column)]


def unequal(table, column=None, seed=0):
    """Over three parties, with the rows of each value of the column together."""
    codes = pd.factorize(table[column])[0] if column else np.arange(len(table))
    owner = np.random.default_rng(seed).choice(3, codes.max() + 1, p=[0.55, 0.3, 0.15])[codes]
    return [table[owner == rank] for rank in range(3)]


def figures(terms):
    return np.array([[term["estimate"], term["std_error"]] for term in terms.values()])


def cohort(rows=900, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=rows), "age": rng.uniform(20, 90, rows).round(1)})
    table["arm"] = np.where(rng.logistic(size=rows) < table.x, "b", "a")
    table["stage"], table["w"] = rng.choice(["i", "ii", "iii"], rows), rng.uniform(0.2, 3, rows)
    table["ward"], table["days"] = rng.integers(0, 60, rows), rng.integers(30, 400, rows)
    eta = 0.4 * table.x + 0.5 * (table.arm == "b") + rng.normal(0, 0.4, 60)[table.ward]
    return table.assign(
        score=10 + 2 * eta + rng.normal(size=rows),
        died=(rng.logistic(size=rows) < eta - 1.5) * 1,
        visits=rng.negative_binomial(2, 2 / (2 + np.exp(eta) * table.days / 100)),
        cost=rng.gamma(3, 100 * np.exp(eta / 4)),
    )
