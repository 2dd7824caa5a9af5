"""`where` and `by`, cross tables, histograms and matrices, against pandas, numpy and fractions."""

import subprocess
import sys
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from clinical_helpers import bits, dealt, libsvm
from scipy import stats

from cluster import cluster
from unpooled import PARTY, Bins, Event, LimitError, Range, UsageError
from unpooled.protocol.spellings import conditions, variable
from unpooled_worker.storage.scratch import scratch


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "arm": rng.choice(["b", "a", "c"], 1200),
            "grade": rng.integers(-1, 3, 1200).astype(float),
            "age": rng.integers(20, 80, 1200).astype(float),
            "x": rng.normal(size=1200).round(6),
            "id": np.arange(1200.0),
        }
    )
    return table.mask(rng.random(table.shape) < 0.05)


async def test_where_and_by_agree_with_pandas(table):
    shards = [*dealt(table), table[:0]]
    async with cluster(shards, page_values=600) as running:
        data, columns = running.data, ["x", "age"]
        where = {"grade": [0, 2], "age": Range(30, 60), "arm": ("a", "c")}
        rows = table[table.grade.isin([0, 2]) & table.age.between(30, 59) & table.arm.isin(["a", "c"])]
        for name in ("sum", "count", "min", "max", "mean", "var", "std"):
            found = await data.aggregate(name, 0, columns=columns, where=where)
            np.testing.assert_allclose(found, rows[columns].agg(name), rtol=1e-12)
            found = (await data.aggregate(name, 0, columns=columns, by=["arm", "grade"])).to_pandas()
            wanted = table.groupby(["arm", "grade"])[columns].agg(name)
            assert [*found.index] == [*wanted.index]
            np.testing.assert_allclose(found, wanted, rtol=1e-12)

        found = await data.quantile([0.1, 0.5], columns="x", where=where, by="arm")
        assert {key: v[:, 0].tolist() for key, v in found.items()} == {
            key: np.nanquantile(part, [0.1, 0.5]).tolist() for key, part in rows.groupby("arm").x
        }
        found = await data.sum(columns=columns, by=Bins("age", [40, 60.5]))
        assert [*found] == ["< 40", ">= 40 and < 60.5", ">= 60.5"]
        wanted = table[columns].groupby(pd.cut(table.age, [0, 40, 60.5, 99], right=False)).sum().sum(axis=1)
        np.testing.assert_allclose([*found.values()], wanted)
        assert dict(await data.count(columns="x", by=PARTY)) == {
            f"p{r}": shards[r].x.count() for r in range(3)
        }
        found = await data.describe(columns="arm", by=Event("grade", -1))
        assert found["yes"]["arm"]["levels"] == table.arm[table.grade == -1].value_counts().to_dict()
        assert found.rows == {"no": (table.grade > -1).sum(), "yes": (table.grade == -1).sum()}
        found = await data.univar([1], columns="x", by="arm")
        assert found["b"][0, 0] == table.x[table.arm == "b"].min()
        nothing = await data.describe(columns="x", where={"age": 1000})
        assert (nothing.rows, nothing["x"]["count"], nothing["x"]["mean"]) == (0, 0, None)
        assert not [*running.folder.rglob("scratch-*")]


async def test_tables_tests_histograms_and_matrices_agree_with_their_peers(table):
    async with cluster(dealt(table), page_values=1000) as running:
        data = running.data
        crossed, wanted = await data.crosstab("arm", "grade"), pd.crosstab(table.arm, table.grade)
        test = stats.chi2_contingency(wanted)
        assert crossed.to_pandas().values.tolist() == wanted.values.tolist()
        assert (crossed.chi_square, crossed.df, crossed.p_value) == pytest.approx((test[0], test[2], test[1]))
        found = (await data.table1("arm", columns="x"))["x"]
        test = stats.f_oneway(*(part.dropna() for _, part in table.groupby("arm").x))
        assert (found["statistic"], found["p_value"]) == pytest.approx(tuple(test), rel=1e-10)

        for bins in (None, 7, [-1, 0, 0.5, 2]):
            for name, bars in (await data.histogram(bins=bins)).columns.items():
                counts, edges = np.histogram(table[name].dropna(), bins or bars.edges)
                assert (bars.counts, bars.edges) == (counts.tolist(), edges.tolist())
                assert isinstance(bins, list) or sum(bars.counts) == table[name].count()
        numbers = table.drop(columns="arm")
        pd.testing.assert_frame_equal((await data.cov()).to_pandas(), numbers.cov(), rtol=1e-10)
        pd.testing.assert_frame_equal((await data.corr()).to_pandas(), numbers.corr(), rtol=1e-10)


async def test_a_covariance_is_the_exact_one_rounded_once():
    rng = np.random.default_rng(2)
    table = rng.normal(size=(60, 5)) * [1, 1e-150, 1e140, 1, 0] + [1e12, 0, 0, 0, 7]
    table[:, 3] *= 10.0 ** rng.integers(-15, 15, 60)
    async with cluster(np.array_split(table, 2)) as running:
        found, correlation = await running.data.cov(), await running.data.corr()
    exact = np.frompyfunc(Fraction, 1, 1)(table)
    centred = exact - exact.sum(axis=0) / 60
    assert found.values.tolist() == (centred.T @ centred / 59).astype(float).tolist()
    np.testing.assert_array_equal(correlation.values.diagonal(), [1, 1, 1, 1, np.nan])


async def test_sparse_pages_give_the_dense_answers(tmp_path):
    rng = np.random.default_rng(3)
    table = rng.normal(size=(9000, 4)) * (rng.random((9000, 4)) < 0.4)
    table[:, 0], table[:4500, 3] = rng.integers(0, 2, 9000), 0

    async def answers(shards, label):
        async with cluster(shards) as running:
            data = running.data
            names = [name for name in (await data.schema()).columns if name != label]
            groups = await data.quantile(
                [0.05, 0.5, 0.9], columns=names, by=label, where={names[0]: Range(-1)}
            )
            fit = await data.glm(label, names, family="binomial")
            bars = (await data.histogram(columns=names)).columns.values()
            matrices = [*groups.values(), await data.cov(columns=names), fit.to_pandas()]
            return [np.asarray(matrix).tolist() for matrix in matrices], [*bars]

    assert await answers(libsvm(tmp_path, table, 2), "label") == await answers([table], "c1")


async def test_bad_requests_name_their_fault(table):
    async with cluster(dealt(table, 2)) as running:
        data = running.data
        for asked, error, words in [
            ({"where": {"arm": "A"}}, UsageError, "label 1 of the condition on 'arm'"),
            ({"where": {"arm": Range(1)}}, UsageError, "'arm' holds text"),
            ({"where": {"age": "old"}}, UsageError, "'age' holds numbers"),
            ({"where": {"age": Range(2, 1)}}, UsageError, "low end below"),
            ({"where": {"age": []}}, UsageError, "'age' needs values"),
            ({"where": {"arm": Range("2021-01-01")}}, UsageError, "'arm' needs numbers"),
            ({"columns": [0, 1]}, UsageError, "go by name"),
            ({"where": "age > 3"}, UsageError, "where: expected"),
            ({"by": "ages"}, UsageError, "no column 'ages'"),
            ({"by": Bins("age", [3, 1])}, UsageError, "edges must ascend"),
            ({"by": "id"}, LimitError, "'id' has more levels than the limit of 1,000"),
            ({"by": "arm", "where": {"age": 1000}}, UsageError, "no row meets"),
            ({"by": "arm", "axis": 1}, UsageError, "per row"),
        ]:
            with pytest.raises(error, match=words):
                await data.mean(**asked)
        with pytest.raises(LimitError, match="limit of 50"):
            await data.table1("age", columns="x")
    async with cluster([np.ones((3, 201))]) as running:
        with pytest.raises(LimitError, match="201 columns are past the limit of 200"):
            await running.data.corr()


async def test_a_split_by_columns_is_told_that_rows_are_needed(table):
    async with cluster([table[["arm", "x"]], table[["age", "grade"]]], split="columns") as running:
        data = running.data
        for question in (
            lambda: data.mean(where={"grade": 1}),
            lambda: data.table1("arm"),
            lambda: data.crosstab("arm", "grade"),
            lambda: data.glm("x", "age"),
            data.histogram,
            data.corr,
            data.report,
        ):
            with pytest.raises(UsageError, match="needs data that is split by rows"):
                await question()


async def test_pages_that_a_kill_left_go_at_the_next_start_and_those_in_use_stay(table):
    async with cluster([table]) as running:
        await running.data.schema()
        (folder,) = (path.parent for path in running.folder.rglob("manifest"))
        program = (
            "import os, pathlib, sys; from unpooled_worker.storage.scratch import scratch\n"
            "with scratch(pathlib.Path(sys.argv[1])) as folder: (folder / 'page').touch(); os._exit(0)"
        )
        subprocess.run([sys.executable, "-c", program, folder], check=True)
        assert [*folder.glob("scratch-*/page")]
        with scratch(folder) as used:
            await running.stop(0)
            await running.start(0)
            await running.data.schema()
            assert {path.stem for path in folder.glob("scratch-*")} == {used.name}


async def test_truth_values_and_numbers_as_text_pick_their_rows():
    shard = "ok,flag,y\nTrue,1,1\nFalse,0,2\nTrue,1,4\nFalse,0,9\nTrue,1,3\n"
    async with cluster([shard]) as running:
        for column in ("ok", "flag"):
            assert await running.data.sum(columns="y", where={column: True}) == 8
        assert (await running.data.glm("y", "flag", reference={"flag": "1.0"})).reference == {"flag": 1}
        for column in ("ok", "flag"):
            assert (await running.data.glm("y", column, reference={column: True}))["intercept"][
                "estimate"
            ] == pytest.approx(8 / 3)
        assert await running.data.sum(columns="y", where=conditions(["ok=True"])) == 8
        odds = (await running.data.glm("ok", family="binomial"))["intercept"]["odds_ratio"]
        assert odds == pytest.approx(3 / 2)
        assert (await running.data.crosstab("ok", PARTY)).counts == {"false": {"p0": 2}, "true": {"p0": 3}}
        with pytest.raises(UsageError, match="condition on 'ok' needs values"):
            await running.data.sum(columns="y", where={"ok": None})


async def test_a_column_stated_as_text_keeps_the_case_of_its_truth_values(tmp_path):
    (tmp_path / "data.csv").write_text("ok,y\nTrue,1\ntrue,2\nTrue,4\n")
    (tmp_path / "data.toml").write_text('path = "data.csv"\ntypes = {ok = "text"}')
    async with cluster([tmp_path / "data.toml"]) as running:
        assert await running.data.sum(columns="y", where={"ok": "True"}) == 5
        assert (await running.data.glm("y", "ok", reference={"ok": "True"})).reference == {"ok": "True"}


@pytest.mark.parametrize("text", ["sex!=1", "sex == 1"])
def test_an_operator_that_does_not_exist_is_answered_with_those_that_do(text):
    with pytest.raises(UsageError, match="expected COLUMN, COLUMN=A,B"):
        variable(text)


@pytest.mark.parametrize("sparse", [False, True])
async def test_every_analysis_with_where_equals_that_of_the_picked_rows_alone(tmp_path, sparse):
    rng = np.random.default_rng(5)
    values = rng.normal(size=(900, 4)) * (rng.random((900, 4)) < 0.7)
    values[:, 0], values[:300, 3] = rng.integers(0, 2, 900), -1  # one party has no such row
    values[400:520, 3] = -1  # nor have some pages
    picked = values[values[:, 3] >= 0]
    label, *others, last = ["label", "c1", "c2", "c3"] if sparse else ["c1", "c2", "c3", "c4"]

    async def answers(table, folder, **where):
        folder.mkdir()
        shards = libsvm(folder, table, 3) if sparse else np.array_split(table, 3)
        async with cluster(shards, page_values=200) as running:
            data = running.data
            found = [
                await ask(**where)
                for ask in (data.schema, data.describe, data.histogram, data.cov, data.corr)
            ]
            found += [
                await data.glm(label, others, family="binomial", **where),
                await data.table1(label, **where),
            ]
            found += [await data.var(1, columns=others, **where), await data.max(0, **where)]
            model = await data.boost(label, objective="binary:logistic", validation="data", **where)
            assert not [*running.folder.rglob("scratch-*")]
        return [*map(bits, found), model.to_json(), model.history]

    assert await answers(values, tmp_path / "a", where={last: Range(0)}) == await answers(
        picked, tmp_path / "b"
    )
