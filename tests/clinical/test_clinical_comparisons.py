"""Fisher's test and the tests of ranks, against R's results and scipy."""

import json
import math
from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from clinical_helpers import bits, dealt
from scipy import stats

from cluster import TRUSTING, cluster
from unpooled import LimitError, UsageError
from unpooled.analyses.comparisons import Comparison
from unpooled.analyses.fisher import fisher_p
from unpooled_worker.aggregates import steps, tally


def by_listing(table):
    """Fisher's p from every table with these margins, in fractions."""
    rows, columns = table.sum(axis=1), table.sum(axis=0)

    def chance(cells):
        return Fraction(1, math.prod(map(math.factorial, cells.ravel().tolist())))

    ways = [[w for w in product(range(n + 1), repeat=len(rows)) if sum(w) == n] for n in columns[:-1]]
    tables = (np.array([*first, rows - np.sum(first, axis=0)]) for first in product(*ways))
    chances = [chance(cells) for cells in tables if cells.min() >= 0]
    return float(sum(p for p in chances if p <= chance(table)) / sum(chances))


def test_fishers_test_sums_the_tables_that_are_no_likelier():
    for table in (
        [[2, 0, 3], [1, 4, 0], [0, 1, 2]],
        [[2, 2, 1, 0, 3], [2, 2, 0, 3, 1]],
        [[3, 1], [1, 3], [2, 2]],
    ):
        assert fisher_p(np.array(table)) == pytest.approx(by_listing(np.array(table)), rel=1e-9)
    for table in ([[5, 5], [5, 5]], [[300, 2], [1, 250]], [[3, 400_000], [11, 600_000]]):
        assert fisher_p(np.array(table)) == pytest.approx(stats.fisher_exact(table).pvalue, rel=1e-8, abs=0)
    large = np.arange(36).reshape(6, 6) ** 2
    assert fisher_p(large) is None and Comparison.of_counts(large, "fisher").test == "chi-square"


async def test_the_trial_gets_the_results_of_r(shared):
    table = pd.read_csv(shared / "data/clinical/indo_rct.csv")
    wanted = json.loads((shared / "data/clinical/reference.json").read_text())
    async with cluster([rows for _, rows in table.groupby("site")]) as running:
        data = running.data
        arms = await data.table1("rx", columns=["age", "type"], median="age", test="fisher")
        found = {
            "fisher": (await data.crosstab("rx", "outcome", test="fisher")).p_value,
            "fisher_2x4": arms["type"]["p_value"],
            "mann_whitney": arms["age"]["p_value"],
            "kruskal_wallis": (await data.table1("type", columns="age", median="age"))["age"]["p_value"],
        }
        matrix = await data.corr(columns=["age", "risk"], method="spearman")
        rare, common = await data.crosstab("rx", "pneudil"), await data.crosstab("rx", "outcome")
    assert found == pytest.approx({name: wanted[name]["p_value"] for name in found}, rel=1e-9)
    assert matrix["age", "risk"] == pytest.approx(wanted["spearman"]["estimate"], rel=1e-12)
    assert (rare.test, common.test) == ("Fisher's exact", "chi-square") and "52 (16.9%)" in repr(common)
    assert common.percents["0_placebo"]["1_yes"] == pytest.approx(100 * 52 / 307)


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(3), 700
    table = pd.DataFrame({"arm": rng.choice(["a", "b", None], n), "ward": rng.choice([*"xyz"], n)})
    table["smooth"] = rng.normal(size=n) + 0.2 * (table.arm == "a")
    table["grade"] = np.where(
        rng.random(n) < 0.2, np.nan, (table.smooth + rng.normal(size=n)).round().clip(-2, 2)
    )
    table["cost"] = np.exp(table.smooth + rng.normal(size=n)) * (rng.random(n) < 0.8)
    table.loc[0, "cost"] = 1e9
    table["dose"] = rng.choice([0.1, 0.3, 7], n)
    return table


NUMBERS = ["smooth", "grade", "cost", "dose"]


async def ranked(data, **options):
    asked = {"columns": NUMBERS, **options}
    tables = [await data.table1(by, median=NUMBERS, **asked) for by in ("arm", "ward")]
    return *tables, await data.corr(method="spearman", **asked)


def peers(table, name):
    two, three = ([rows.dropna() for _, rows in table.groupby(by)[name]] for by in ("arm", "ward"))
    return stats.mannwhitneyu(*two), stats.kruskal(*three)


async def test_ranks_with_gaps_and_ties_are_exact_for_any_split(table, monkeypatch):
    async with cluster([table[:5], table[5:200], table[200:]], page_values=1000) as running:
        *tables, matrix = found = await ranked(running.data)
        small = await running.data.table1(
            "arm", columns="smooth", median="smooth", where={"dose": 7, "ward": "x"}
        )
        with pytest.raises(UsageError, match="no median"):
            await running.data.table1("arm", median="ward")
    for name in NUMBERS:
        for result, test in zip(tables, peers(table, name), strict=True):
            assert (result[name]["statistic"], result[name]["p_value"]) == pytest.approx(
                tuple(test), rel=1e-10
            )
    np.testing.assert_allclose(matrix.values, table[NUMBERS].corr("spearman"), rtol=1e-10)
    few = [rows for _, rows in table.query("dose == 7 and ward == 'x'").groupby("arm").smooth]
    assert small["smooth"]["p_value"] == pytest.approx(stats.mannwhitneyu(*few, method="exact").pvalue)

    monkeypatch.setattr(tally, "_BLOCK_ITEMS", 512)
    async with cluster(dealt(table, 2)) as running:
        assert [*map(bits, await ranked(running.data))] == [*map(bits, found)]
        monkeypatch.setattr(steps, "MAX_VALUES", 600)
        with pytest.raises(LimitError, match="distinct"):
            await running.data.corr(columns="smooth", method="spearman")


async def test_under_rules_ranks_go_in_steps_unless_that_is_waived(table, monkeypatch):
    made, pooled_steps = [], steps.pooled_steps
    monkeypatch.setattr(
        "unpooled_worker.tables.ranks.pooled_steps",
        lambda *given: made.append(its := pooled_steps(*given)) or its,
    )
    # Each party has one value of its own, so only together can they tell that a step has two.
    shards = [
        rows.assign(own=np.where(np.arange(len(rows)) < 4, rank + 1, 0))
        for rank, rows in enumerate(dealt(table))
    ]
    async with cluster(shards, policy=TRUSTING) as running:
        *tables, matrix = await ranked(running.data)
        apart = await running.data.corr(columns=["own", "dose"], method="spearman", waive="rounding")
        assert min(its.counts.min() for each in made for its in each) == 11 and apart.rounded
        lumped = await running.data.filter("smooth > 2").corr(columns=["smooth", "dose"], method="spearman")
        assert "two steps" in lumped.withheld["smooth"]["dose"]
        *waived, exact = await ranked(running.data, waive="pooled_values")
        tiny = await running.data.filter("ward <> 'x' or smooth > 1.9").table1(
            "ward", median="dose", columns="dose"
        )
    for name in NUMBERS:
        for result, other, test in zip(tables, waived, peers(table, name), strict=True):
            stepped = name in ("smooth", "cost")
            assert ("p_value" in result[name]["rounded"]) == stepped
            assert result[name]["p_value"] == pytest.approx(test.pvalue, abs=0.02 if stepped else 1e-12)
            assert other[name]["p_value"] == pytest.approx(test.pvalue, rel=1e-10)
    wanted = table[NUMBERS].corr("spearman")
    np.testing.assert_allclose(matrix.values, wanted, atol=0.02)
    np.testing.assert_allclose(exact.values, wanted, atol=0.02)
    assert ["smooth", "dose"] in matrix.rounded and ["smooth", "dose"] not in exact.rounded
    assert matrix["grade", "dose"] == pytest.approx(wanted.grade.dose, rel=1e-10)
    assert tiny["dose"]["p_value"] is None and "p_value" in tiny["dose"]["withheld"]
