"""With `person`, every threshold counts people. Each test shows the same figure released without it."""

import numpy as np
import pandas as pd
import pytest
from marks import cells, compare

from cluster import TRUSTING, cluster
from unpooled import Bins
from unpooled.protocol.figures import Rounded, Withheld


def visits():
    """Of 300 people, ten have `rare` and the highest age in 12 rows each, and 11 have `once` in one."""
    chance = np.random.default_rng(0)
    people = pd.DataFrame({"id": [f"P{n}" for n in range(300)], "age": chance.integers(30, 70, 300)})
    people["dx"] = ["rare"] * 10 + ["a", "b"] * 145
    people["arm"] = ["x", "x", "y", "y"] * 75
    people.loc[:9, "age"] = 93
    people["party"] = people.index % 3
    table = people.loc[people.index.repeat([12] * 10 + [1] * 11 + [2] * 279)]
    table.loc[10:20, "dx"] = "once"
    table["y"] = chance.normal(size=len(table))
    table["lab"] = np.where(table.index < 10, chance.normal(size=len(table)), np.nan)
    table["flag"] = (table.index < 10) * 1
    return table.sample(frac=1, random_state=0)


def shards(table):
    return [part.drop(columns="party") for _, part in table.groupby("party")]


def withheld(result):
    return {key for key, cell in cells(result).items() if isinstance(cell, Withheld)}


@pytest.mark.parametrize("policy", ["strict", TRUSTING])
@pytest.mark.parametrize("person", ["id", None])
async def test_ten_people_with_many_rows_are_too_few(policy, person):
    async with cluster(shards(table := visits()), policy=policy, person=person, page_values=400) as running:
        found = await running.data.describe(columns=["age", "dx", "lab", "flag"])
        top = await running.data.quantile(0.95, columns="age")
    shown = [
        "rare" in found["dx"]["levels"],
        found["lab"]["mean"] is not None,
        found["lab"]["count"] is not None,
        found["flag"]["mean"] is not None,
        not np.isnan(top[0]),
    ]
    assert shown == [person is None] * 5
    assert found["dx"]["levels"]["once"] in (11, 15) and found["age"]["median"]
    assert found.people == pytest.approx(300 if person else len(table), abs=3 * (policy == "strict"))


@pytest.mark.parametrize("person", ["id", None])
async def test_groups_filters_and_models_count_people(person):
    async with cluster(shards(visits()), policy=TRUSTING, person=person, page_values=400) as running:
        data = running.data
        shown = [
            "rare" in await data.mean(by="dx", columns="y"),
            (await data.describe(where={"dx": "rare"}, columns="y")).rows is not None,
            (await data.filter("age > 90").describe(columns="y"))["y"]["mean"] is not None,
            (await data.filter("age > 90").schema()).rows is not None,
            len(await data.count(by=Bins("age", [50, 80, 90]), columns="y")) == 3,
            None not in (await data.histogram(columns="age", bins=[0, 80, 100]))["age"].counts,
            "rare" in (await data.crosstab("arm", "dx")).levels,
            "dx[rare]" in (await data.glm("y", "dx")).coefficients,
            (await data.glm("y", "flag"))["flag"]["estimate"] is not None,
            (await data.glm("y", "lab"))["lab"]["estimate"] is not None,
            not withheld(await data.corr(columns=["y", "lab"])),
            "rare" in (await data.boost("y", columns=["dx"], trees=1)).categories["dx"],
            '"right_children":[2'
            in (await data.boost("y", columns=["flag"], trees=1)).to_json().replace(" ", ""),
        ]
    assert shown == [person is None] * len(shown)


@pytest.mark.parametrize("person", ["id", None])
async def test_one_person_with_many_rows_dominates(person):
    table = pd.DataFrame({"id": [*range(300), *[0] * 59], "x": np.random.default_rng(0).normal(size=359)})
    table.loc[table.id == 0, "x"] += 1000
    async with cluster(shards(table.assign(party=table.id % 3)), policy=TRUSTING, person=person) as running:
        found = (await running.data.describe(columns="x"))["x"]
    assert ("dominate" in found["withheld"].get("mean", "")) == bool(person)


async def test_a_row_that_a_query_copies_is_still_one_person():
    table = pd.DataFrame({"x": np.arange(90.0)})
    async with cluster([table[rank::3] for rank in range(3)], policy=TRUSTING) as running:
        for bound, rows in (5, None), (11, 220):
            found = await running.federation.sql(
                f"select x from data, range(20) where x < {bound}"
            ).describe()
            assert found.rows == rows and (found["x"]["mean"] is None) == (rows is None)


async def test_results_give_both_counts_and_ordinary_figures_stay_exact():
    table = visits()
    table = table[table.dx.isin(["a", "b"])]
    results = []
    for policy in "open", TRUSTING:
        async with cluster(shards(table), policy=policy, person="id", page_values=400) as running:
            data = running.data
            asked = data.table1("arm", columns=["age", "dx", "y"]), data.glm("y", ["arm", "dx"]), data.corr()
            results.append([await each for each in asked])
            groups = await data.describe(by="dx", columns="y")
        assert groups.people == table.groupby("dx").id.nunique().to_dict()
        first, fit, _ = results[-1]
        assert first.group_people == table.groupby("arm").id.nunique().to_dict()
        assert (fit.rows, fit.to_dict()["people"]) == (558, 279) and "558 rows of 279 people" in repr(first)
    for exact, guarded in zip(*results, strict=True):
        compare(guarded, exact)
    assert not results[1][1].rounded and not results[1][1].withheld and not withheld(results[1][0])


async def test_a_cohorts_flow():
    table = visits()
    conditions = ["age < 90", "dx <> 'once'", "age <> 40", "y > 0", "true", "age < 31 and arm = 'x'"]
    left = [table]
    for condition in ["age < 90", "dx != 'once'", "age != 40", "y > 0", "age > 0", "age < 31 and arm == 'x'"]:
        left.append(left[-1].query(condition))
    people = [part.id.nunique() for part in left]
    flows = []
    for policy in "open", TRUSTING:
        async with cluster(shards(table), policy=policy, person="id") as running:
            cohort = running.data.derive(twice="2 * y")
            for condition in conditions:
                cohort = cohort.filter(condition, label="Under 90" if condition == "age < 90" else None)
            flows.append(await cohort.flow())
    exact, guarded = flows
    assert [step["step"] for step in exact.steps] == ["all", "Under 90", *conditions[1:]]
    assert [(step["people"], step["rows"]) for step in exact.steps] == [
        *zip(people, map(len, left), strict=True)
    ]
    assert [step["excluded"] for step in exact.steps] == [None, *-np.diff(people)]
    compare(guarded, exact, lambda key, _: 8)
    shown = cells(guarded)
    for step, before, count in zip(guarded.steps[1:], people, people[1:], strict=False):
        if 0 < before - count < 11:
            assert isinstance(shown[step["step"], "excluded"], Withheld)
            assert all(isinstance(shown[step["step"], key], Rounded) for key in ("people", "rows"))
    assert shown["y > 0", "people"] == people[4] and guarded.steps[-1]["people"] is None
    assert sum(0 < lost < 11 for lost in -np.diff(people)) == 2


async def test_one_persons_new_rows_do_not_renew_the_overview():
    async with cluster(parts := shards(visits()), policy="strict", person="id") as running:
        first = await running.data.describe()
        more = pd.concat([parts[0], *[parts[0][:1]] * 500])
        (running.folder / "data-p0.csv").write_text(more.to_csv(index=False))
        assert (await running.data.describe()).to_dict() == first.to_dict()
