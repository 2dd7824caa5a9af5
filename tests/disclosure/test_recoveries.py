"""Ways to get rows back from a `strict` federation through documented requests. By default each one fails."""

import numpy as np
import pandas as pd
import pytest
from marks import dealt

from cluster import TRUSTING, cluster
from unpooled import PARTY, Event, PolicyError, Range

SHARES = np.arange(1, 20) / 20


def people(rows=2000, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "region": rng.choice([f"r{n}" for n in range(12)], rows),
            "sex": rng.choice(["f", "m"], rows),
            "hiv": (rng.random(rows) < 0.06) * 1,
            "age": rng.normal(50, 12, rows).round(3),
            "income": rng.lognormal(10, 0.5, rows).round(2),
        }
    )
    return table.assign(viral_load=table.age.where(table.hiv == 1) * 7)


async def refused(*questions):
    for question in questions:
        with pytest.raises(PolicyError, match=r"only the overview.*trusted = "):
            await question


def differenced(before, after, column):
    """The value that two answers differ by, if they differ by one row."""
    return (
        after[column]["mean"] * (before[column]["count"] + 1)
        - before[column]["mean"] * before[column]["count"]
    )


async def test_quantiles_of_subsets():
    table, asked = people(), {"columns": "income", "by": ["sex", "hiv"]}
    subsets = [
        {"region": np.random.default_rng(n).choice(table.region.unique(), 6, False)} for n in range(20)
    ]
    async with cluster(dealt(table), policy="strict") as running:
        await refused(*(running.data.quantile(SHARES, where=where, **asked) for where in subsets))
        shown = await running.data.quantile(SHARES, columns="income")
        assert not np.isin(shown, table.income).any() and not np.isnan(shown).any()
    async with cluster(dealt(table), policy=TRUSTING) as running:
        answers = [await running.data.quantile(SHARES, where=where, **asked) for where in subsets]
    shown = np.concatenate([group.ravel() for groups in answers for group in groups.values()])
    assert np.isfinite(shown).sum() > 800 and not np.isin(shown, table.income).any()


async def test_a_file_that_gains_a_row_and_two_datasets_that_differ_by_one():
    table = people(2001)
    shards, more = dealt(table[:-1]), dealt(table)
    async with cluster({"data": shards, "more": more}, policy="strict") as running:
        before, other = await running.data.describe(), await running.federation.dataset("more")
        for column in ("age", "income"):
            guess = differenced(before, await other.describe(), column)
            assert guess != pytest.approx(table[column].iloc[-1], rel=0.01)
        more[2].to_csv(running.settings[2].data["data"], index=False)
        assert (await running.data.describe()).to_dict() == before.to_dict()
    async with cluster({"data": shards, "more": more}) as running:  # so the subtraction is sound
        before, after = (
            await running.data.describe(),
            await (await running.federation.dataset("more")).describe(),
        )
    assert differenced(before, after, "age") == pytest.approx(table.age.iloc[-1])


@pytest.mark.parametrize("batch", [11, 200])
async def test_sums_by_three_columns_before_and_after_a_batch(batch):
    table = people(2000 + batch)
    async with cluster(dealt(table[:2000]), policy="strict") as running:
        before = await running.data.sum(0, columns="income")
        pd.concat([table[:2000:3], table[2000:]]).to_csv(running.settings[0].data["data"], index=False)
        await refused(running.data.sum(0, by=["region", "sex", "hiv"]))
        gained = (await running.data.sum(0, columns="income") - before).item()
    error = abs(gained / table.income[2000:].sum() - 1)
    assert gained == 0 if batch == 11 else 1e-4 < error < 0.2


async def test_models_means_and_covariances_that_differ_by_one_person():
    table = people()
    table["first"], table["second"] = (table.age.mask(table.index < rows) ** 2 for rows in (200, 201))
    table["one"], table["two"] = ((table.index < rows) * 1 for rows in (700, 701))
    table.loc[5, "age"] = 101.5
    table["capped"] = table.age.clip(upper=100)
    async with cluster(dealt(table), policy="strict") as running:
        data = running.data
        await refused(data.glm("income", "first"), data.glm("income", "second"))
        await refused(data.mean(0, by="one"), data.mean(0, by="two"), data.mean(0, where={"one": 1}))
        await refused(data.cov(columns=["age", "capped"]), data.corr())
        found = await data.describe()
    assert found["age"]["max"] is None
    assert (found["age"]["mean"] - found["capped"]["mean"]) * 2000 + 100 != pytest.approx(101.5, abs=0.5)


async def test_a_trusted_analyst_can_still_subtract_and_test_a_guess():
    """The manual says so. Each answer passes the rules alone."""
    table = people().assign(number=range(2000))
    async with cluster(dealt(table), policy=TRUSTING) as running:
        sums = [await running.data.sum(columns="income", where={"number": Range(0, n)}) for n in (700, 701)]
        guesses = [await running.data.count(0, columns="age", where={"number": n}) for n in (5, 5000)]
    assert guesses[0].withheld and guesses[1].tolist() == [0]
    assert sums[1] - sums[0] == pytest.approx(table.income[700])


async def test_small_cells_through_counts_models_and_reasons():
    table = people().assign(older=lambda t: (t.age > 70) * 1, male=lambda t: (t.sex == "m") * 1)
    table.loc[7, "income"] = 3e6
    async with cluster(dealt(table), policy="strict") as running:
        data = running.data
        await refused(data.count(0, columns="viral_load", by="region"), data.crosstab("region", "hiv"))
        await refused(data.glm("hiv", ["older", "male"], family="binomial"), data.cov(), data.sum())
        await refused(*(data.var(0, columns="income", by=by) for by in ("sex", "region", "hiv")))
        await refused(data.table1("sex"), data.histogram(bins=[0, 1e6, 1e7]), data.describe(waive="rounding"))
    async with cluster(dealt(table), policy=TRUSTING) as running:
        counts = await running.data.count(columns="viral_load", by="region")
        true = table.groupby("region").viral_load.count()
        assert [key for key, count in counts.items() if count.withheld] == [*true.index[true <= 10]] != []
        for by in ("sex", "region", "hiv"):
            groups = await running.data.var(0, columns="income", by=by)
            (reason,) = {group.withheld["income"]["var"] for group in groups.values()}
            assert "dominate" in reason


async def test_a_column_that_two_parties_fill():
    shards = [shard.assign(rare=np.nan) for shard in dealt(people())]
    shards[0]["rare"], shards[1].loc[1, "rare"] = shards[0].age, 77.125
    async with cluster(shards, policy="strict") as running:
        with pytest.raises(PolicyError, match="min_parties"):
            await running.data.sum(columns="rare")
        column = (await running.data.describe())["rare"]
        assert {value for key, value in column.items() if key not in ("type", "withheld", "rounded")} == {
            None
        }
        assert not (await running.data.histogram())["rare"].counts


async def test_the_sites_sizes_and_means():
    sizes = {"north": 900, "south": 700, "east": 300, "west": 100}
    shards = [
        people(rows, seed).assign(site=site, number=seed, is_west=int(site == "west"))
        for seed, (site, rows) in enumerate(sizes.items())
    ]
    async with cluster(shards, policy="strict") as running:
        data = running.data
        await refused(data.boost("income", columns="site", trees=1), data.mean(0, by=PARTY))
        await refused(data.count(0, where={PARTY: "p0"}), data.count(0, by=Event("number", Range(1))))
        found = await data.describe(nominal="number")
        assert found["site"]["levels"] is None and found["number"]["levels"] is None
        assert not any(site in str(found.to_dict()).replace("is_west", "") for site in sizes)
        for question in (
            data.mean(0, columns=["number", "is_west"]),
            data.quantile(SHARES, columns="number"),
        ):
            assert np.isnan(await question).all()
