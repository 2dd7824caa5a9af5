import json
import math

import numpy as np
import pandas as pd
import pytest
from pooled import exact_moments, shards, univar

import unpooled
from cluster import TRUSTING, cluster

CASES = [
    *("mixed_n400", "negative_n201", "ties_n302", "modes_n103", "magnitudes_n1000"),
    *("tiny_n4", "tiny_n5", "tiny_n6", "tiny_n7", "quirk_half_zeros_n8", "quirk_constant_n10"),
]


def mixed(rows, columns):
    chance = np.random.default_rng(rows)
    types = np.resize([1, 2, 1, 3], columns)
    scale = chance.lognormal(0, 1, (rows, columns)) - 1
    return np.where(types == 1, scale, chance.integers(1, 9, (rows, columns))), types


@pytest.mark.parametrize("shape", [(10000, 16), (2000, 32), (1000, 64), (10000, 128)])
async def test_univar_over_four_column_shards(shape):
    table, types = mixed(*shape)
    async with cluster(shards(table, "columns", 4), split="columns") as running:
        paths = sorted(running.folder.glob("*.npy"))
        before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
        result = await running.data.univar(types)
        assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before
        # No column travelled: a party moved less than one would take.
        assert 0 < max(running.federation.stats["univar"].bytes_by_party.values()) < table.nbytes / 4 / 5
    np.testing.assert_allclose(
        result, np.transpose([*map(univar, table.T, types, strict=False)]), rtol=1e-9, atol=1e-12
    )


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_univar_matches_systemds(shared, split):
    def load(case, name):
        return np.loadtxt(shared / "data/univar" / case / f"{name}.csv", delimiter=",", ndmin=2)

    async with cluster({case: shards(load(case, "X"), split, 2) for case in CASES}, split=split) as running:
        for case in CASES:
            table, types, expected = load(case, "X"), load(case, "types"), load(case, "expected")
            if case == "quirk_half_zeros_n8":  # where SystemDS's median is wrong
                expected[12] = np.median(table, axis=0) * (types[0] == 1)
            # Around a mean of exactly 0, its coefficient of variation is rounding noise.
            expected[7, (np.abs(expected[7]) > 1e15) & ([math.fsum(c) for c in table.T] == np.zeros(1))] = (
                np.inf
            )
            result = await (await running.federation.dataset(case)).univar(types)
            np.testing.assert_allclose(result[:8], expected[:8], rtol=1e-9, atol=1e-15, err_msg=case)
            np.testing.assert_allclose(result[8:], expected[8:], rtol=1e-9, atol=1e-11, err_msg=case)


async def test_univar_is_right_where_systemds_is_not():
    table = np.array([[1, 0, 2.5], [np.nan, -1, 2.5], [3, 0, 2], [8, np.nan, 40], [4, 0, 5]])
    async with cluster(shards(table, "rows", 2)) as running:
        result = await running.data.univar([1, 2, 3])
        np.testing.assert_allclose(result, np.transpose([*map(univar, table.T, [1, 2, 3], strict=False)]))
        assert result[14:, 2].tolist() == [40, 2.5, 1]
        assert (await running.data.describe(nominal="c3"))["c3"]["categories"] == 4
        for types, message in [
            ([1, 0, 1], "column 2 is 0"),
            ([1, 1.5, 1], "is 1.5"),
            ([1], "1 type codes for 3"),
        ]:
            with pytest.raises(unpooled.UsageError, match=message):
                await running.data.univar(types)


async def test_nist_certified_values(shared):
    folder = shared / "data/nist"
    sets = {k: v for k, v in json.loads((folder / "certified.json").read_text()).items() if "mean" in v}
    values = {k: np.loadtxt(folder / v["file"], skiprows=v["data_start_line"] - 1) for k, v in sets.items()}
    assert len(sets) == 9
    async with cluster({name: shards(column, "rows", 3) for name, column in values.items()}) as running:
        for name, certified in sets.items():
            figures = (await (await running.federation.dataset(name)).describe())["c1"]
            assert (figures["mean"], figures["variance"]) == exact_moments(values[name])[:2]
            assert figures["mean"] == pytest.approx(certified["mean"], rel=5e-15)
            digits = {"NumAcc3": 9, "NumAcc4": 8}.get(name, 13)  # what rounding the input leaves
            assert figures["std"] == pytest.approx(certified["sd"], rel=10.0**-digits)


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_the_rounds_do_not_grow_with_rows_or_columns(split):
    tables = {
        f"t{rows}x{columns}": mixed(rows, columns) for rows, columns in [(40, 8), (70000, 8), (40, 400)]
    }
    parts = {name: shards(table, split, 2) for name, (table, _) in tables.items()}
    async with cluster(parts, split=split) as running:
        rounds = []
        for name, (_, types) in tables.items():
            await (await running.federation.dataset(name)).univar(types)
            rounds.append(running.federation.stats.pop("univar").rounds)
    assert len(set(rounds)) == 1


@pytest.mark.parametrize(("split", "policy"), [("rows", "open"), ("columns", "open"), ("rows", "strict")])
async def test_a_wide_table_gives_the_same_batch_by_batch(split, policy, monkeypatch):
    table, types = mixed(300, 24)
    table[3:, 20] = 0
    backwards = [f"c{number}" for number in range(24, 2, -1)]

    async def answers(data):
        asked = data.describe(nominal=["c2", "c21"]), data.univar(types), data.quantile([0.5, 1])
        found = [(await ask).to_dict() for ask in (*asked, data.max(0), data.mean(0, columns=backwards))]
        return repr([*found, await data.count(), await data.var(columns=backwards[4:])])

    async with cluster(
        shards(table, split, 3), split=split, policy=TRUSTING if policy == "strict" else policy
    ) as running:
        at_once = await answers(running.data)
        monkeypatch.setattr("unpooled_worker.disclosure.release.BATCH_COLUMNS", 5)
        assert await answers(running.data) == at_once
    assert ("below 11" in at_once) == (policy == "strict")


async def test_under_strict_a_sparse_table_costs_by_its_entries(tmp_path):
    chance, paths = np.random.default_rng(0), [tmp_path / f"{rank}.svm" for rank in range(3)]
    for path in paths:
        rows = chance.integers(1, 100, (200, 30)) + 100 * np.arange(30)
        path.write_text("".join(f"0 {' '.join(f'{at}:{chance.normal()}' for at in row)}\n" for row in rows))
    async with cluster(paths, policy=TRUSTING) as running:
        assert (await running.data.sum(0)).withheld
        assert running.federation.stats["sum per column"].bytes_by_party["p1"] < 400 * 3 * rows.size


async def test_labels_are_matched_across_parties():
    chance = np.random.default_rng(0)
    labels = np.array([f"{'é' * (n % 5)}label {n}" for n in range(3000)])
    table = pd.DataFrame({"many": chance.choice(labels, 6000), "few": chance.choice(["b", "a", "c"], 6000)})
    table["code"] = chance.choice([-1.5, 0, 2, 1e300], 6000)
    table.loc[:1999, "few"] = None
    async with cluster([table[:2000], table[2000:2010], table[2010:]], page_values=3000) as running:
        described = await running.data.describe(nominal=["code"])
    for name in ("many", "few"):
        counts = table[name].value_counts()
        assert described[name]["levels"] == counts.to_dict()
        assert described[name]["mode"] == max(counts.index[counts == counts.max()])
        assert described[name]["modes"] == (counts == counts.max()).sum()
        assert described[name]["categories"] == len(counts)
    assert described["few"]["missing"] == 2000
    counts = table["code"].value_counts().sort_index().tolist()
    assert described["code"]["levels"] == dict(zip(["-1.5", "0", "2", "1e+300"], counts, strict=True))


async def test_many_quantiles_of_many_columns():
    table, shares = mixed(301, 50)[0], np.linspace(0, 1, 101)
    async with cluster(shards(table, "rows", 3)) as running:
        np.testing.assert_array_equal(await running.data.quantile(shares), np.quantile(table, shares, axis=0))
        for bad in (1.5, -0.1, np.nan, [], "half"):
            with pytest.raises(unpooled.UsageError, match="q"):
                await running.data.quantile(bad)


@pytest.mark.parametrize("parts", [["a,b\n", "a,b\n"], ["a,b\n1,\n", "a,b\n"]])
async def test_a_table_with_next_to_nothing(parts):
    async with cluster(parts) as running:
        described = await running.data.describe()
        assert described["b"]["count"] == 0 and described["b"]["missing"] == described.rows
        assert described["b"]["mean"] is None and described["a"]["std"] is None
        assert await running.data.sum() == described.rows == len(await running.data.sum(1))
        assert np.isnan(await running.data.min(columns="b"))
        assert (await running.data.describe(nominal="b"))["b"]["categories"] == 0


async def test_the_table_keeps_apart_what_differs():
    name = "systolic_blood_pressure_at_admission_on_the_ward_day"
    table = pd.DataFrame({f"{name}1": [2019.1, 2019.4], f"{name}2": [1, 2], "sex": ["male", "Male"]})
    async with cluster([table]) as running:
        shown = repr(await running.data.describe(columns=table.columns))
    assert all(part in shown for part in ("day1", "day2", "2019.25", "only in letter case"))
    assert max(map(len, shown.splitlines())) <= 80
