"""Parties that write one thing differently, and faults that a request does not touch."""

from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_helpers import Loaded, describe, save

from cluster import cluster
from unpooled import DataError, Event
from unpooled_worker.sources import Source
from unpooled_worker.tables.schema import ShardSchema, fit


def shards(folder, columns, **stated):
    """A list is a typed column, and a string is cells between spaces."""
    paths = []
    for rank, cells in enumerate(columns):
        (own := folder / str(rank)).mkdir()
        if isinstance(cells, str):
            path = save(own, "n,x\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
        else:
            pq.write_table(pa.table({"n": [1] * len(cells), "x": cells}), path := own / "data.parquet")
        paths.append(describe(path, **stated) if stated else path)
    return paths


@pytest.mark.parametrize(
    ("columns", "stated", "holds", "levels"),
    [
        (["0420 420", "420 7", [420.0]], {}, "text", {"0420": 1, "420": 3, "7": 1}),
        (["1 2 X", "1.0 2.0"], {"types": {"x": "text"}}, "text", {"1": 2, "2": 2, "X": 1}),
        ([["250", "250.0"], ["250.00"]], {}, "text", {"250": 1, "250.0": 1, "250.00": 1}),
        ([["250", "250.0"], "250 401"], {}, "text", {"250": 2, "250.0": 1, "401": 1}),
        ([np.array([0.1], np.float32), "0.1"], {}, "float", {"0.1": 2}),
        (["TRUE False", "1 0 1", [True]], {}, "truth", {"true": 4, "false": 2}),
        (["1 2", [1.0, 3.0], ["2"]], {}, "integer", {"1": 2, "2": 2, "3": 1}),
        (["1 2", [Decimal("1.50")]], {}, "decimal", {"1": 1, "1.5": 1, "2": 1}),
        ([[2**53 + 1, 2**53], "7"], {}, "long", {"7": 1, str(2**53): 1, str(2**53 + 1): 1}),
        (["31.01.2024", [date(2024, 1, 31)], ["2024-01-31"]], {}, "date", {"2024-01-31": 3}),
        (
            ["2024-01-31", [datetime(2024, 1, 31, 9)]],
            {},
            "timestamp",
            {"2024-01-31": 1, "2024-01-31 09:00:00": 1},
        ),
        (["AA Aa aa", "AA Aa"], {}, "text", {"AA": 2, "Aa": 2, "aa": 1}),
        (["Yes No", "yes NO"], {"letter_case": "merge"}, "text", {"yes": 2, "no": 2}),
        (["Yes No", "yes No"], {"letter_case": "keep"}, "text", {"Yes": 1, "yes": 1, "No": 2}),
    ],
)
async def test_what_is_surely_the_same_is_merged(tmp_path, columns, stated, holds, levels):
    async with cluster(shards(tmp_path, columns, header=True, **stated)) as running:
        for data in running.data, running.data.filter("x is not null"):
            assert (await data.describe(nominal="x"))["x"]["levels"] == levels
            for level, count in levels.items():
                assert await data.count(columns="n", where={"x": level}) == count
        assert (await running.data.schema()).holds["x"] == holds


@pytest.mark.parametrize(
    ("columns", "respelled"),
    [
        (["038.9 250.0", "250.0"], {1}),
        (["038.9 250.0", [250.0]], {1}),
        (["007 1E5", "1E5"], {1}),
        (["250.00 V45.1 410.10", "250.00 250.0"], {1}),
        (["<5 12 7", "30"], set()),
    ],
)
def test_codes_that_a_party_read_as_numbers_are_a_fault(tmp_path, columns, respelled):
    paths = shards(tmp_path, columns)
    found = fit("ab", [ShardSchema.of(Source.at(path), Loaded(path).table, "", "a") for path in paths])
    assert 'as "text"' in found.faults[1] and found.respelled == respelled


async def test_letter_case_refuses_only_what_it_would_change(tmp_path):
    async with cluster(shards(tmp_path, ["Yes No Yes", "Yes No", "yes no"])) as running:
        data = running.data
        for asking in (
            data.describe(),
            data.glm(Event("x", "Yes"), family="binomial"),
            data.sum(by="x"),
            data.filter("x = 'Yes'").sum(),
            data.filter("n = 1").table1(),
        ):
            with pytest.raises(DataError, match=r"column 'x' in different letter case.* letter_case = "):
                await asking
        assert (await data.count(0)).tolist() == [7, 7] and await data.filter("x ilike 'yes'").sum() == 4
        assert (await data.derive(x="lower(x)").describe())["x"]["levels"] == {"yes": 4, "no": 3}


@pytest.mark.parametrize("policy", ["open", "strict"])
async def test_a_fault_fails_only_the_requests_that_use_its_column(policy):
    rows = "".join(f"{age},7,1,2,f\n" for age in range(40, 60))
    parts = [f"age,crp,twice,Twice,sex\n{rows}", f"age,crp,twice,extra,sex\n{rows}60,<5,1,1,f\n"]
    parts.append(f"age,crp,twice,extra,sex\n{rows.replace('f', '0')}")
    faults = {
        "crp": "p1: .* line 22",
        "twice": "p0: .* same name",
        "extra": "p0 lacks",
        "sex": "numbers at p2",
    }
    async with cluster(parts, policy=policy) as running:
        views = [running.data.filter("age > 0")] if policy == "open" else []
        for data in running.data, *views:
            assert (await data.describe(columns="age"))["age"]["mean"] == pytest.approx(49.67, abs=0.5)
            assert (await data.schema()).faults.keys() == faults.keys()
            for name, said in faults.items():
                with pytest.raises(DataError, match=said):
                    await data.describe(columns=name)
            with pytest.raises(DataError):
                await data.mean(0)
        for data in views:
            assert await running.data.derive(crp="try_cast(crp as double)").sum(columns="crp") == 420
            for condition in "crp > 5", "extra = 1":
                with pytest.raises(DataError, match=faults[condition.split()[0]]):
                    await data.filter(condition).count(columns="age")


async def test_values_reach_a_view_as_they_are(tmp_path):
    count = 100_050  # more labels than are kept
    table = pa.table(
        {
            "id": [f"person {n // 2}" for n in range(2 * count)],
            "note": [f"n{n}" for n in range(2 * count)],
            "price": pa.array([Decimal("12345678901234567.01"), Decimal("0.10")] * count),
            "moment": [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1, 0, 0, 0, 1)] * count,
            "single": pa.array([0.1, None] * count, pa.float32()),
        }
    )
    pq.write_table(table, path := tmp_path / "data.parquet")
    async with cluster([path], person="id", page_values=100_000) as running:
        assert (await running.data.schema()).people == count
        for condition, rows in {
            "note in ('n3', 'n200099') and id = 'person ' || note[2:]::integer // 2": 2,
            "price * 100 % 10 = 1 and single = 0.1": count,
            "microsecond(moment) in (59999999, 1) and year(moment) in (1, 9999)": 2 * count,
        }.items():
            assert (await running.data.filter(condition).schema()).rows == rows


async def test_a_dates_figures_are_dates(tmp_path):
    days = [date(2024, month, 1) for month in range(1, 13)]
    async with cluster(
        shards(tmp_path, [days[:5], " ".join(f"{day:%d.%m.%Y}" for day in days[5:])])
    ) as running:
        found = (await running.data.describe())["x"]
        assert [found[key] for key in ("type", "min", "median", "max")] == [
            "date",
            "2024-01-01",
            "2024-06-16",
            "2024-12-01",
        ]
        assert (await running.data.quantile(1)).to_dict()["columns"]["x"]["1.0"] == "2024-12-01"
        assert "2024-06-16 [2024-03-24, 2024-09-08]" in repr(await running.data.table1())
        assert await running.data.sum() == 12 and (await running.data.corr()).columns == ["n"]
