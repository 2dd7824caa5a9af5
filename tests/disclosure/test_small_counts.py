"""No withheld count follows from all that is shown, for a reader who knows the rules and every step."""

import numpy as np
import pandas as pd
import pytest
from marks import LEAST, dealt, moment_steps
from scipy.optimize import Bounds, LinearConstraint, milp

from cluster import TRUSTING, cluster

TABLES_A_DATASET = 25


def random_dataset(rng):
    """Columns of a few numeric levels, some rare and some with gaps, in groups of which one may be small."""
    sizes = rng.integers(12, rng.choice([40, 150, 600]), rng.integers(2, 5))
    sizes[0] = rng.integers(1, 11) if rng.random() < 0.2 else sizes[0]
    columns = {"group": np.repeat([f"g{n}" for n in range(len(sizes))], sizes)}
    for number in range(TABLES_A_DATASET):
        levels = np.append(np.arange(rng.integers(2, 5)), np.nan)
        shares = rng.dirichlet(np.full(len(levels), 0.9)) * np.append(
            np.ones(len(levels) - 1), rng.choice([0, 0.2])
        )
        columns[f"x{number}"] = rng.choice(levels, sizes.sum(), p=shares / shares.sum())
    return pd.DataFrame(columns)


class Reader:
    """The unknowns are the people in each group and level, with missing as the last level."""

    def __init__(self, table, name, by_level, by_moment):
        self.levels = np.sort(table[name].dropna().unique())
        self.groups = sorted(table.group.unique())
        cells = pd.crosstab(table.group, table[name].fillna(-1)).reindex(
            columns=[*self.levels, -1], fill_value=0
        )
        self.true, self.rows, self.spreads, self.hidden = cells.to_numpy().ravel(), [], [], []
        for group in [None, *self.groups]:
            inside = np.array([group in (None, other) for other in self.groups])
            of = lambda weights, inside=inside: np.outer(inside, weights).ravel()  # noqa: E731
            each, valued = np.eye(len(self.levels) + 1), np.append(np.ones(len(self.levels)), 0)
            size = by_level.groups.get(group) if group else by_level.rows
            self.count(of(each.sum(0)), size, ("groups" if group else "rows") in by_level.rounded)
            counted, measured = (
                t[name]["groups"].get(group) if group else t[name]["overall"] for t in (by_level, by_moment)
            )
            counted = counted or {"count": None, "missing": None, "levels": None, "rounded": []}
            self.count(of(valued), counted["count"], "count" in counted["rounded"])
            self.count(of(each[-1]), counted["missing"], "missing" in counted["rounded"])
            listed = by_level[name]["overall"]["levels"] or {}
            for level, weights in zip(self.levels, each, strict=False):
                label = f"{level:g}"
                shown = (
                    counted["levels"].get(label, 0)
                    if counted["levels"] is not None and label in listed
                    else None
                )
                self.count(of(weights), shown, "levels" in counted["rounded"] and shown != 0)
            if measured and measured["mean"] is not None:
                self.moments(of, valued, measured)

    def count(self, weights, shown, rounded):
        true = weights @ self.true
        if shown is None:
            small = 0 < true < LEAST  # the reader is even told which withheld counts are the small ones
            self.rows.append((weights, small * 1, LEAST - 1 if small else np.inf))
            self.hidden += [weights] * int(small)
            return
        assert not 0 < true < LEAST
        self.rows.append(
            (weights, max(shown - 4 * rounded, LEAST) if shown else 0, shown + 4 * rounded * bool(shown))
        )

    def moments(self, of, valued, figures):
        values = np.append(self.levels, 0)
        steps = moment_steps(
            np.repeat(np.tile(values, len(self.groups)), (self.true * of(valued)).astype(int)), True
        )
        mean, std = (
            step * (key in figures["rounded"]) + 1e-9
            for step, key in zip(steps, ("mean", "std"), strict=True)
        )
        self.rows.append((of(values - (figures["mean"] - mean) * valued), 0, np.inf))
        self.rows.append((of(values - (figures["mean"] + mean) * valued), -np.inf, 0))
        if figures["std"] is not None:
            self.spreads.append((of(valued), of(values), of(values**2), figures["std"], std))

    def fits(self, cells):
        if not all(low - 1e-9 <= weights @ cells <= high + 1e-9 for weights, low, high in self.rows):
            return False
        sums = [(*(part @ cells for part in parts), std, step) for *parts, std, step in self.spreads]
        return all(
            abs(np.sqrt(abs(two - one**2 / n) / (n - 1)) - std) <= step for n, one, two, std, step in sums
        )

    def other_table(self, weights, sign):
        """The nearest in which this count is larger, or smaller. Spreads, not linear, are checked after."""
        matrix, low, high = map(
            np.array, zip(*self.rows, (sign * weights, sign * weights @ self.true + 1, np.inf), strict=True)
        )
        limits = LinearConstraint(
            np.hstack([matrix, -matrix]), low - matrix @ self.true, high - matrix @ self.true
        )
        size = len(self.true)
        bounds = Bounds(0, np.append(np.full(size, np.inf), self.true))
        found = milp(np.ones(2 * size), constraints=limits, integrality=np.ones(2 * size), bounds=bounds)
        return None if found.x is None else self.true + np.rint(found.x[:size] - found.x[size:])

    def pinned(self):
        assert self.fits(self.true)
        others = []
        for weights in self.hidden:
            if not any(weights @ other != weights @ self.true for other in others):
                tables = (self.other_table(weights, sign) for sign in (1, -1))
                if (other := next((t for t in tables if t is not None and self.fits(t)), None)) is None:
                    return True
                others.append(other)
        return False


async def test_an_integer_programme_pins_no_withheld_count_in_random_tables():
    rng, readers = np.random.default_rng(0), []
    tables = {f"t{number}": random_dataset(rng) for number in range(14)}
    async with cluster({name: dealt(table) for name, table in tables.items()}, policy=TRUSTING) as running:
        for name, table in tables.items():
            data, columns = await running.federation.dataset(name), [*table.columns[1:]]
            answers = await data.table1("group", nominal=columns), await data.table1("group")
            readers += [Reader(table, column, *answers) for column in columns if table[column].notna().any()]
    readers = [reader for reader in readers if reader.hidden]
    assert len(readers) > 250
    assert [
        reader.true.reshape(len(reader.groups), -1).tolist() for reader in readers if reader.pinned()
    ] == []


async def test_the_programme_does_pin_a_count_beside_exact_neighbours():
    table = pd.DataFrame(
        {"group": ["a", "b"] * 100, "x": (np.arange(200) < 50) * (np.arange(200) % 2 | (np.arange(200) < 6))}
    )
    async with cluster(dealt(table), policy=TRUSTING) as running:
        for waive in ((), "rounding"):
            answers = [
                await running.data.table1("group", nominal=nominal, waive=waive) for nominal in ("x", ())
            ]
            assert Reader(table, "x", *answers).pinned() == bool(waive)


@pytest.mark.parametrize(
    "cells",
    [[[1, 11], [30, 40]], [[10, 10], [30, 40]], [[5, 50], [30, 0]], [[10, 40], [50, 1]], [[10, 0], [30, 1]]],
)
async def test_tables_that_rounding_alone_does_not_protect(cells):
    rows = [(f"g{group}", level) for (group, level), n in np.ndenumerate(cells) for _ in range(n)]
    table = pd.DataFrame(rows, columns=["group", "x"])
    async with cluster(dealt(table), policy=TRUSTING) as running:
        answers = [await running.data.table1("group", nominal=nominal) for nominal in ("x", ())]
    assert not Reader(table, "x", *answers).pinned()
