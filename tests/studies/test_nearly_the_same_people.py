"""Two exact figures whose people differ by one would give that person's value away."""

import numpy as np
import pandas as pd
import pytest
from study_helpers import patients, results_of, spread

from cluster import cluster, saved
from unpooled import Study

TABLE = patients()
TARGET = int((TABLE.income - TABLE.income.mean()).abs().idxmax())  # the one who is hardest to hide
SECRET, ID = TABLE.income[TARGET], int(TABLE.id[TARGET])
WAIVERS = pytest.mark.parametrize("waive", [[], ["rounding"]], ids=["rounded", "waived"])


def check(recovered, marked, waive):
    assert bool(marked) != bool(waive)
    assert (abs(recovered - SECRET) < 1e-6) if waive else abs(recovered - SECRET) > 1


def mean_of(result, name="income"):
    return result[name]["mean"]


@WAIVERS
async def test_two_models_that_differ_by_one_person(waive):
    gaps = TABLE.index % 4 == (TARGET + 1) % 4
    table = TABLE.assign(a=TABLE.x.mask(gaps), b=TABLE.x.mask(gaps | (TABLE.index == TARGET)))
    study = Study("Two models", "A test")
    for name in "ab":
        study.analysis(name, "glm", "data", outcome="income", predictors=[name], waive=waive)
    async with cluster(spread(table), policy="strict") as running:
        results = await results_of(running, study)

    def total(name):  # a line goes through the means, which we grant the analyst
        fit = results[name]
        return table[name].count() * fit["intercept"]["estimate"] + table[name].sum() * fit[name]["estimate"]

    assert not results["a"].rounded
    check(total("a") - total("b"), results["b"].rounded, waive)
    assert bool(waive) or {"rows", "intercept", "b", "deviance"} <= {*results["b"].rounded}


@WAIVERS
@pytest.mark.parametrize("kind", ["describe", "glm"])
async def test_two_flags_that_differ_by_one_person(kind, waive):
    flag = (TABLE.age > 50) & (TABLE.index != TARGET)
    table, study = TABLE.assign(a=flag * 1, b=(flag | (TABLE.index == TARGET)) * 1), Study("Flags", "A test")
    for name in "ab":
        keys = (
            {"by": name, "columns": ["income"]}
            if kind == "describe"
            else {"outcome": "income", "predictors": [name]}
        )
        study.analysis(name, kind, "data", waive=waive, **keys)
    async with cluster(spread(table), policy="strict") as running:
        results = await results_of(running, study)
    if kind == "glm":
        one, two = (sum(c["estimate"] for c in results[name].coefficients.values()) for name in "ab")
        marks = [results[name].rounded for name in "ab"]
    else:
        one, two = (mean_of(results[name][1]) for name in "ab")
        marks = ["mean" in results[name][1]["income"]["rounded"] for name in "ab"]
    assert not marks[0]
    check(two * table.b.sum() - one * table.a.sum(), marks[1], waive)


@WAIVERS
@pytest.mark.parametrize("person", [None, "id"])
async def test_a_second_study_after_one_new_row(person, waive):
    def study(title, waive):
        return Study(title, "A test").analysis("d", "describe", "data", columns=["income"], waive=waive)

    async with cluster(spread(TABLE.drop(TARGET)), policy="strict", person=person) as running:
        before = (await results_of(running, study("First", [])))["d"]
        await running.stop(0)
        await running.start(0)
        saved(running.folder, f"data-p{ID % 3}", spread(TABLE)[ID % 3][::-1])
        await running.federation.status(wait=True)
        after = (await results_of(running, study("Second", waive)))["d"]
    assert before.rows == 899 and not before.rounded and bool(after.rounded) != bool(waive)
    check(900 * mean_of(after) - 899 * mean_of(before), "mean" in after["income"]["rounded"], waive)


async def test_what_else_counts_as_near_and_what_does_not():
    visits = pd.concat([TABLE, TABLE.assign(income=TABLE.income + 1, x=-TABLE.x)])
    small = patients(3, seed=1).assign(id=[1, 2, 3])
    three = ["p0", "p1", "p2"]

    async def rounded(title, sql, parties=three):
        study = (
            Study(title, "A test", parties).table("t", sql).analysis("d", "describe", "t", columns=["income"])
        )
        results = await results_of(running, study, [int(party[1]) for party in parties])
        found = "mean" in results["d"]["income"]["rounded"]
        assert found or results["d"].rows == results.flows["t"].steps[-1]["rows"]
        return found

    async with cluster([*spread(visits), small], policy="strict", person="id") as running:
        assert not await rounded("all", "from data")
        assert not await rounded("the same again", "select income from data where age > 0")
        assert not await rounded("eleven fewer", "from data where id >= 1011")
        assert await rounded("ten more fewer", "from data where id >= 1021")
        assert await rounded("one row of one person", "from data where not (id = 1500 and x > 0)")
        assert await rounded("one row each, but for one", "from data where x > 0 and id <> 1500")
        assert not await rounded(
            "old", "from data where age > 70 qualify income = max(income) over (partition by id)"
        )
        rank = "rank() over (partition by id order by -income)"
        other = f"from data where age > 70 qualify {rank} = 1 + (id = {{}})::int"
        assert await rounded("another row of one", other.format(TABLE.id[TABLE.age > 70].iloc[0]))
        assert await rounded("a party of three more", "from data", [*three, "p3"])
        assert not await rounded("half, with them", "from data where age > 50 or id < 9", [*three, "p3"])
        assert await rounded("half, without", "from data where age > 50")
        changed = spread(visits)[0]
        saved(running.folder, "data-p0", changed.assign(income=changed.income + np.equal(changed.id, 1500)))
        assert await rounded("one changed value", "from data")
