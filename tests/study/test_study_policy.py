"""Under `strict`: what is refused, what is withheld, and that no sum of answers gives it back."""

from contextlib import nullcontext
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from study_helpers import dealt

from cluster import cluster
from unpooled import PARTY, Bins, Event, PolicyError, Range

CELLS = {"a": 60, "b": 75, "c": 120, "d": 345}


@pytest.fixture(scope="module")
def shards():
    """In ward a, `flag` is rare, `scarce` has few values, and one row dominates `spike`."""
    rng, n = np.random.default_rng(5), 600
    ward, at = np.repeat([*CELLS], [*CELLS.values()]), np.arange(n)
    flag = np.where(ward == "a", at < 3, at % 2) * 1
    table = pd.DataFrame({"ward": ward, "flag": flag, "answer": np.where(flag, "yes", "no")}).assign(
        x=rng.normal(size=n).round(4),
        z=rng.normal(size=n).round(4),
        arm=at // 2 % 2,
        age=rng.integers(20, 80, n),
        scarce=np.where((ward == "a") & (at > 3), np.nan, rng.normal(size=n).round(4)),
        spike=np.where(ward == "a", 0.0001 * at + 8 * (at == 5), rng.normal(size=n).round(4)),
        rare=np.select([at < 2, at < 32, at < 300], ["secret", "few", "many"], "most"),
        count=np.select([at < 2, at < 32], [9, 2], at % 2),
        score=np.where(at < 2, 12, at % 12),
        holed=np.where(at < 5, np.nan, at % 2),
        nearly=np.where(at < 1, np.nan, rng.normal(size=n).round(4)),
        overlap=np.where(at < 6, np.nan, rng.normal(size=n).round(4)),
        outlier=np.where(at == 7, 1e6, rng.normal(size=n).round(4)),
    )
    return [shard.assign(site=rank * 1.5) for rank, shard in enumerate(dealt(table))]


def determined(rows, wanted):
    """Whether sums over these sets of cells give the sum over the wanted set."""
    return np.linalg.matrix_rank([*rows, wanted]) == np.linalg.matrix_rank(rows)


async def test_no_set_of_filters_gives_back_a_withheld_cell(shards):
    columns, pooled = ["flag", "scarce", "spike", "answer", "x"], pd.concat(shards)
    released = {name: [] for name in columns}
    async with cluster(shards, policy="strict") as running:
        for wards in (set(c) for size in range(1, 5) for c in combinations(CELLS, size)):
            found = await running.data.describe(columns=columns, where={"ward": wards})
            rows = pooled[pooled.ward.isin(wards)]
            for name in columns:
                if (figure := found[name]["levels" if name == "answer" else "mean"]) is not None:
                    wanted = rows[name].value_counts().to_dict() if name == "answer" else rows[name].mean()
                    assert figure == pytest.approx(wanted)
                    released[name].append([ward in wards for ward in CELLS])
        by_ward = await running.data.describe(columns=columns, by="ward", nominal="flag")
        with pytest.raises(PolicyError, match="over the columns together"):
            await running.data.sum(columns=["x", "flag"], by="ward")
    assert len(released.pop("x")) == 15
    for name, rows in released.items():
        assert not determined(np.array(rows, int), [1, 0, 0, 0]), name
        assert [False, False, True, False] in rows and [True, True, False, False] in rows, name
    assert [by_ward[ward]["flag"]["levels"] for ward in "abc"] == [None, None, {"0": 60, "1": 60}]


async def test_a_withheld_count_comes_back_through_nothing_else(shards):
    async with cluster(shards, policy="strict") as running:
        data = running.data
        table = await data.table1("ward", columns=["flag", "answer", "x"])
        for name in ("flag", "answer"):
            assert [table[name][key] for key in ("statistic", "p_value", "smd")] == [None] * 3
            assert "11" in table[name]["withheld"]["p_value"]
        assert table["x"]["p_value"] is not None
        percent = table.to_pandas().loc["answer", "percent", "yes"]
        assert percent[["a", "b"]].isna().all() and percent["c"] == 50

        crossed = await data.crosstab("ward", "answer")
        assert set(crossed.withheld) == {"a", "b"} and crossed.chi_square is None
        assert crossed.counts["a"] == crossed.counts["b"] == {"no": None, "yes": None}
        with pytest.raises(PolicyError, match="is withheld"):
            await data.crosstab("answer", "ward")
        with pytest.raises(PolicyError, match="combination of levels"):
            await data.count(columns="x", where={"ward": "a"}, by="flag")
        crossing = await data.mean(0, columns="flag", by=["ward", "arm"])
        assert crossing.to_pandas().flag.isna().all()
        for outcome, predictors, family in (
            ("flag", ["ward"], "binomial"),
            (Event("answer", "yes"), ["ward", "x"], "binomial"),
            ("x", ["ward", "flag"], "gaussian"),
            ("spike", ["ward"], "gaussian"),
        ):
            with pytest.raises(PolicyError, match="model is withheld with the figures of"):
                await data.glm(outcome, predictors, family=family)
        assert (await data.glm(Event("ward", ["a", "b"]), ["flag", "x"], family="binomial")).rows == 600


async def test_a_cross_table_is_the_same_either_way_round(shards):
    pooled = pd.concat(shards)
    async with cluster(shards, policy="strict") as running:
        for row, column in ("holed", "arm"), ("arm", "holed"):  # five rows are in no level of one
            table, expected = (
                await running.data.crosstab(row, column),
                pd.crosstab(pooled[row], pooled[column]),
            )
            assert (table.row, table.column) == (row, column) and table.p_value is not None
            assert table.to_pandas().values.tolist() == expected.values.tolist()
            assert [line[-1] for line in table.grids()[0].rows] == expected.sum(axis=1).tolist()


async def test_a_level_that_is_hidden_overall_stays_hidden_by_group(shards):
    async with cluster(shards, policy="strict") as running:
        groups = await running.data.describe(columns=["rare", "count"], by="arm")
        for group in groups.values():
            assert [*group["rare"]["levels"]] == ["many", "most"] and group["rare"]["categories"] is None
            assert group["count"]["mean"] is None
        bars = (await running.data.histogram(columns="count"))["count"]
        assert (bars.edges, bars.counts) == ([-np.inf, 0, 1, 2, np.inf], [None, 284, 284, None])
        assert "secret" not in (await running.data.report("arm", columns=["rare", "count"])).html()


async def test_cells_that_could_single_out_rows_are_refused(shards):
    async with cluster(shards, policy="strict") as running:
        data, refusals = running.data, set()
        for label in ("secret", "absent", "most"):
            with pytest.raises(PolicyError, match="fewer than 11 rows") as refusal:
                await data.mean(columns="x", where={"rare": label})
            refusals.add(str(refusal.value))
        assert len(refusals) == 1
        for asked, words in [
            ({"by": "holed"}, "counting missing as one"),
            ({"where": {"age": Range(40, 60)}}, "not categorical"),
            ({"by": Bins("age", [50])}, "not categorical"),
            ({"by": PARTY}, "per_party"),
            ({"where": {"site": 1.5}}, "per_party"),
        ]:
            with pytest.raises(PolicyError, match=words):
                await data.mean(columns="x", **asked)
        found = await data.describe(columns=["nearly", "site"], by="arm")
        assert (
            "min_incomplete" in found[0]["nearly"]["withheld"]["count"] and found[0]["nearly"]["mean"] is None
        )
        assert "per_party" in found[0]["site"]["withheld"]["mean"]


async def test_models_that_could_single_out_rows_are_refused(shards):
    async with cluster(shards, policy="strict") as running:
        for predictors, words in [
            (["nearly"], "'nearly'.*min_incomplete.*without the column"),
            (["holed", "overlap"], "'overlap'.*min_incomplete"),
            (["rare"], "fewer than 11 rows"),
            (["count"], "fewer than 11 rows"),
            (["outlier"], "dominate"),
            ([PARTY], "per_party"),
            (["site"], "per_party"),
        ]:
            with pytest.raises(PolicyError, match=words):
                await running.data.glm("x", predictors)
        assert (await running.data.glm("x", ["z", "holed"])).incomplete == 5
    async with cluster([shard[:13] for shard in shards], policy="strict") as running:
        assert (await running.data.glm("x", ["z", "overlap"])).rows >= 30
        with pytest.raises(PolicyError, match="rows_per_parameter"):
            await running.data.glm("x", ["z", "overlap", "age"])


async def test_a_matrix_withholds_only_the_pairs_that_would_tell(shards):
    shards = [shard.assign(in_a=(shard.ward == "a") * 1) for shard in shards]
    columns = ["x", "z", "flag", "in_a", "spike", "nearly", "outlier", "site"]
    async with cluster(shards, policy="strict") as running:
        found = await running.data.cov(columns=columns)
    for pair in (("flag", "in_a"), ("spike", "in_a"), ("x", "nearly"), ("outlier", "outlier"), ("x", "site")):
        assert np.isnan([found[pair], found[pair[::-1]]]).all() and pair[1] in found.withheld[pair[0]]
    wanted = pd.concat(shards)[columns].cov()
    for pair in (("x", "z"), ("x", "in_a"), ("flag", "spike"), ("nearly", "nearly")):
        assert found[pair] == pytest.approx(wanted.loc[pair])


async def test_a_covariance_does_not_give_the_product_of_one_row():
    doses = np.random.default_rng(0).uniform(1, 2, (600, 3))
    doses[301:, 0] = doses[:300, 1] = doses[:290, 2] = 0
    async with cluster([doses[rank::3] for rank in range(3)], policy="strict") as running:
        found = await running.data.cov()
    assert np.isnan(found["c1", "c2"]) and "dominate" in found.withheld["c1"]["c2"]
    assert found["c1", "c3"] == pytest.approx(np.cov(doses.T)[0, 2])


async def test_a_histogram_has_fixed_edges_full_bins_and_no_extreme(shards):
    async with cluster(shards, policy="strict") as running:
        for bins in (20, [0, 1]):
            with pytest.raises(PolicyError, match="sets a histogram's edges"):
                await running.data.histogram(bins=bins)
        found = await running.data.histogram(columns=["outlier", "age", "spike"])
        assert 1 < len((await running.data.histogram(columns="score"))["score"].counts) <= 4
    for name, bars in found.columns.items():
        assert bars.counts == np.histogram(pd.concat(shards)[name], bars.edges)[0].tolist()
        assert min(bars.counts) >= 11 and len(bars.counts) > 5
        assert (bars.edges[0], bars.edges[-1]) == (-np.inf, np.inf)


async def test_parties_can_declare_bins_and_allow_their_own_figures(shards, tmp_path):
    policies, pooled = [tmp_path / "fine.toml", tmp_path / "coarse.toml"], pd.concat(shards)
    policies[0].write_text("per_party = true\n[bins]\nAge = [30, 40, 50, 60]\nx = [0]\n")
    policies[1].write_text("[bins]\nage = [40, 60]\n")
    shards = [shard.assign(own=shard.arm if rank else 0) for rank, shard in enumerate(shards)]
    async with cluster(shards, policy=[*map(str, policies), "open"]) as running:
        data = running.data
        assert await data.count(columns="x", where={"age": Range(40, 60)}) == pooled.age.between(40, 59).sum()
        assert [*await data.count(columns="x", by="age")] == ["< 40", ">= 40 and < 60", ">= 60"]
        assert (await data.histogram(columns="age"))["age"].edges[1:-1] == [40, 60]
        assert await data.count(columns="x", where={"own": 1}) == sum(shard.own.sum() for shard in shards)
        for where, words in (
            ({"age": Range(50)}, "only at 40, 60"),
            ({"age": 40}, "only at"),
            ({"x": Range(0)}, "bins"),
        ):
            with pytest.raises(PolicyError, match=words):
                await data.count(columns="x", where=where)
        with pytest.raises(PolicyError, match="per_party"):
            await data.glm("x", PARTY)
    async with cluster(shards, policy={"per_party": True, "closed_columns": ["arm"]}) as running:
        assert "@party[p2]" in (await running.data.glm("x", PARTY)).coefficients
        for question in (running.data.mean(columns="x", by="arm"), running.data.glm("x", "arm")):
            with pytest.raises(PolicyError, match="closes this column"):
                await question


async def test_a_model_leaves_out_no_single_row_of_a_level(shards):
    pooled = pd.concat(shards).sort_index()
    gaps = {"lone": [0, 60, 61, 62], "spread": [0, 1, 2, 60, 61, 62], "second": [3, 63, 64, 65, 0, 1, 2]}
    table = pooled[["ward", "x", "z", "arm"]].assign(
        **{name: pooled.z.mask(pooled.index.isin(rows)) ** 2 + pooled.age for name, rows in gaps.items()}
    )
    table["second"] += pooled.overlap.fillna(0)
    async with cluster(dealt(table), policy="strict") as running:
        for predictors in (["lone"], ["spread", "second"]):
            with pytest.raises(
                PolicyError, match=f"'{predictors[-1]}', in a level of 'ward'.*min_incomplete"
            ):
                await running.data.glm("x", ["ward", *predictors])
        assert (await running.data.glm("x", ["ward", "spread"])).incomplete == 6
        assert (await running.data.glm("arm", ["ward", "lone"], family="binomial")).incomplete == 4


@pytest.mark.parametrize("allowed", [False, True])
async def test_the_rows_that_one_party_alone_has_or_lacks_need_its_permission(shards, allowed):
    parts = [
        part[["x", "z", "arm"]].assign(
            lacked=part.age if rank else np.nan,
            early=part.z if rank < 2 else np.nan,
            late=part.age.where(part.index % 8 > 0) if rank else np.nan,
            p=part.index % 2,
            q=part.arm * (part.index % 2 == 0 if rank else 1),
        )
        for rank, part in enumerate(dealt(pd.concat(shards), 4))
    ]
    async with cluster(parts, policy={"per_party": allowed}) as running:
        data = running.data
        groups = await data.count(0, columns=["lacked", "late"], by="arm")
        assert groups.to_pandas().notna().all().tolist() == [allowed, True]
        matrix = await data.cov(columns=["x", "lacked", "early", "late"])
        released = [
            not np.isnan(matrix[pair]) for pair in (("x", "lacked"), ("early", "late"), ("x", "late"))
        ]
        assert released == [allowed, allowed, True]
        assert (await data.glm("x", "late")).incomplete > 150
        for question in (data.glm("x", "lacked"), data.count(columns="x", where={"p": 1, "q": 0})):
            with nullcontext() if allowed else pytest.raises(PolicyError, match="per_party"):
                await question
