"""What a view cannot do, and what it costs to ask again."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from view_helpers import hospital, serving

import unpooled
from cluster import TRUSTING, cluster
from unpooled import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.views import View
from unpooled_worker.sql.locality import UNSTEADY
from unpooled_worker.storage import derived, partitions


def test_a_fault_of_syntax_is_found_before_any_party_is_asked():
    data = unpooled.Dataset(None, "data")
    for make, said in [
        (lambda: data.filter("age >"), "the filter is not one SQL expression"),
        (lambda: data.filter("true) union select (1"), "not one SQL expression"),
        (lambda: data.derive(bmi="kg, m"), "'bmi' is not one SQL expression"),
        (lambda: data.derive(bmi=5), "expected text"),
        (lambda: View.of_query("selec * from data"), "not valid SQL"),
        (lambda: View.of_query("select 1 from data; select 2"), "one SELECT"),
        (lambda: View.of_query("copy data to 'out.csv'"), "one SELECT"),
        (lambda: View.of_query("select * from read_csv('a.csv')"), "reads no file"),
        (lambda: View.of_query("select * from '/tmp/a.csv'"), "datasets and nothing else"),
    ]:
        with pytest.raises(UsageError, match=said):
            make()


async def test_no_file_no_setting_and_no_chance(tmp_path):
    (tmp_path / "other.csv").write_text("a\n1\n")
    async with serving(hospital(), parties=1) as running:
        for sql, said in [
            (f"select * from visits, read_csv('{tmp_path}/other.csv')", "no file"),
            (f"select * from visits, '{tmp_path}/other.csv'", "reads nothing else"),
            ("select * from visits, duckdb_settings()", "no file"),
            ("select * from visits, query('select 1')", "no file"),
            ("select * from visits, information_schema.tables", "reads nothing else"),
            ("select * from visits, patients", "reads nothing else"),
            ("select random() r from visits", "changes from run to run"),
            ("select age(seen) from visits", "changes from run to run"),
            ("select current_date - seen::date from visits", "changes from run to run"),
            ("select * from visits where seen < NOW()", "changes from run to run"),
            ("select * from visits using sample 10%", "changes from run to run"),
            ("select t.* from (select {u: id} t from visits)", "no table of this SELECT"),
            ("select __person from visits", "no name in a view may hold"),
            ("select cots from visits", 'column "cots" not found.*"cost"'),
        ]:
            # As a client might that does not check it first.
            with pytest.raises(UsageError, match=said):
                await unpooled.Dataset(running.federation, "visits", View(sql=sql)).describe()


def test_every_function_that_duckdb_calls_volatile_is_known():
    import duckdb

    names = duckdb.sql("select function_name from duckdb_functions() where stability = 'VOLATILE'").fetchall()
    assert names and [name for (name,) in names if not UNSTEADY.fullmatch(name)] == []


async def test_a_closed_column_and_a_closed_dataset_stay_closed():
    policy = {"base": "open", "closed_columns": ["code"], "datasets": ["visits"]}
    async with serving(hospital(), policy=["open", policy, "open"]) as running:
        visits = running.federation.sql("select * from visits")
        assert "code" not in (await visits.schema()).columns
        for view in visits.filter("code = '250'"), visits.derive(c='"CODE"'):
            with pytest.raises(PolicyError, match="the policy of p1 closes this column"):
                await view.describe()
        with pytest.raises(PolicyError, match="does not open the dataset 'patients'"):
            await visits.filter("id in (select id from patients)").describe()


async def test_a_persons_id_is_never_released():
    async with serving(hospital()) as running:
        visits = await running.federation.dataset("visits")
        assert (await visits.schema()).columns["id"] == "person" and "id" not in await visits.describe()
        made = {"copy": "id", "text": "id::text", "shifted": "id % 1000", "inner": "(select id - 9)"}
        made |= {"dotted": "id.abs()"}
        view = visits.derive(**made, later="shifted + 1", rows="count(id) over (partition by id)")
        for data, name in [(visits, "id"), *((view, name) for name in [*made, "later"])]:
            for asking in (
                data.describe(by=name),
                data.glm("cost", name),
                data.count(0, columns=name, by=name),
            ):
                with pytest.raises(PolicyError, match="never released"):
                    await asking
        found = await view.describe()
        assert found["shifted"]["max"] is None and found["rows"]["min"] == 1
        with pytest.raises(UsageError, match="no figure per row"):
            await visits.sum(1)


async def test_a_derived_column_keeps_the_rows():
    async with serving(hospital(), parties=1) as running:
        for sql, said in ("unnest([1, 2])", "one value a row"), ("sum(kg)", "mix different people's"):
            with pytest.raises(UsageError, match=said):
                await running.data.derive(z=sql).flow()


async def test_an_error_holds_no_cell():
    async with cluster(["x,t\n1,7\n", "x,t\n1,7\n"], policy="open") as running:
        view = running.data.derive(y="('SECRET' || t)::integer")
        with pytest.raises(DataError, match=r"p\d: the view failed .* try_cast") as caught:
            await view.describe()
        assert "SECRET7" not in str(caught.value) + json.dumps(running.audit(0) + running.audit(1))


async def test_only_a_trusted_analyst_has_views_and_the_log_has_the_query():
    async with serving(hospital(), policy=[TRUSTING, "strict", TRUSTING]) as running:
        with pytest.raises(PolicyError, match=r"p1: its policy gives .* only the overview"):
            await running.data.filter("kg > 70").schema()
        assert running.audit(1)[-1]["request"]["view"] == {"steps": [{"sql": "kg > 70"}]}
        assert not [*running.folder.glob("cache/pages/*/*/derived-*")]


async def test_time_and_memory_are_limited(monkeypatch):
    async with serving(hospital(people=20), parties=1, memory_limit="128MB") as running:
        with pytest.raises(LimitError, match=r"more memory|times as large"):
            await running.federation.sql("select cost from visits, range(1000000000)").describe()
        monkeypatch.setattr(partitions, "MAX_SECONDS", 0.5)
        with pytest.raises(LimitError, match=r"longer than the limit of 0.5 s"):
            await running.data.derive(n="(select sum(hash(r)) from range(100000000000) t(r))").describe()
        assert (await running.data.filter("kg > 0").schema()).rows
        assert not [*running.folder.glob("cache/pages/*/*/scratch-*")]


async def test_a_view_is_built_once_for_each_version_of_the_data(monkeypatch):
    monkeypatch.setattr(derived, "MAX_KEPT", 3)
    async with cluster(["x\n1\n2\n3\n", "x\n4\n"]) as running:

        def built():
            return {
                path: path.stat().st_mtime_ns
                for path in running.folder.glob("cache/*/*/*/derived-*/manifest")
            }

        view = running.data.filter("x > 1").derive(y="2 * x")
        assert await view.sum(columns="y") == 18
        first, rounds = built(), running.federation.stats["sum"].rounds
        assert await view.sum(columns="y") == 18 and running.federation.stats["sum"].rounds - rounds == 2
        await running.stop(0)
        await running.start(0)
        assert (await view.sum(1)).tolist() == [6, 9, 12] and built() == first and len(first) == 2
        for page in running.folder.glob("cache/*/*/*/derived-*/columns.*"):
            os.unlink(page)
        assert (await view.quantile(0.5)).tolist() == [3, 6]
        (running.folder / "data-p1.csv").write_text("x\n4\n5\n")
        assert await view.sum(columns="y") == 28
        for bound in range(5):
            await running.data.filter(f"x > {bound}").count()
        assert len(built()) == 2 * 3


async def test_without_person_each_row_is_one():
    shards = {"a": ["id,x\n1,5\n1,6\n", "id,x\n2,7\n"], "b": ["id\n1\n", "id\n2\n"]}
    async with cluster(shards) as running:
        copied = await running.federation.sql("select x * k as x from a, range(1, 5) t(k)").describe()
        assert (copied.rows, copied.people) == (12, 3)
        for sql in "select sum(x) from a group by id", "select * from a join b using (id)":
            with pytest.raises(UsageError, match="its source states no `person`"):
                await running.federation.sql(sql).describe()


async def test_every_analysis_takes_a_view():
    chance = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": chance.normal(size=600), "z": chance.normal(size=600), "g": np.arange(600) % 3}
    )
    made = table[table.z > -1].assign(y=lambda t: (t.x + t.z * t.z > 1).astype(int))
    shards = {"data": [table[:250], table[250:]], "made": [made.loc[:249], made.loc[250:]]}
    async with cluster(shards) as running:
        view = running.data.filter("z > -1").derive(y="(x + z * z > 1)::integer")
        plain = await running.federation.dataset("made")
        for ask in [
            lambda d: d.describe(by="g", where={"y": 1}),
            lambda d: d.table1("y"),
            lambda d: d.crosstab("g", "y"),
            lambda d: d.histogram(),
            lambda d: d.corr(),
            lambda d: d.univar([1, 1, 2, 2]),
            lambda d: d.quantile(),
            lambda d: d.mean(1),
            lambda d: d.glm("y", ["x", "@party"], family="binomial"),
            lambda d: d.boost("y", trees=2),
        ]:
            assert (await ask(view)).to_dict() == (await ask(plain)).to_dict()
        assert (await view.report()).html() == (await plain.report()).html()


async def test_that_a_few_people_all_lack_a_value_is_withheld():
    shard = pd.DataFrame({"f": np.arange(100), "x": np.where(np.arange(100) < 3, np.nan, np.arange(100.0))})
    async with cluster([shard], policy=TRUSTING) as running:
        found = await running.data.filter("f < 3").describe()
        assert found["x"]["withheld"] == found["f"]["withheld"]
