"""A made-up hospital's two tables, spread over parties by person, and DuckDB on the pooled ones."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster import cluster


def hospital(seed=0, people=150):
    rng = np.random.default_rng(seed)
    ids = 2**53 + rng.permutation(people)  # doubles would merge them
    patients = pd.DataFrame(
        {
            "id": ids,
            "born": (np.datetime64("1940-01-01") + rng.integers(0, 25000, people)).tolist(),
            "sex": rng.choice(["f", "m"], people),
            "kg": np.where(rng.random(people) < 0.1, np.nan, rng.normal(75, 12, people)),
        }
    )
    rows = 3 * people
    visits = pd.DataFrame(
        {
            "id": rng.choice(ids[: people * 9 // 10], rows),
            "visit": rng.permutation(rows),
            "seen": np.datetime64("2020-01-01", "us") + rng.integers(0, 3 * 10**13, rows),
            "code": rng.choice(["250", "250.0", "0420", "I21"], rows),
            "urgent": rng.random(rows) < 0.4,
            "cost": rng.gamma(2, 500, rows),
            "ward": rng.integers(1, 5, rows),
        }
    )
    return {"patients": patients, "visits": visits}


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


@asynccontextmanager
async def serving(tables, parties=3, seed=0, **settings):
    """Each person goes to a party at random."""
    ids = pd.concat([table.id for table in tables.values()]).unique()
    owner = pd.Series(np.random.default_rng(seed).integers(0, parties, len(ids)), ids)
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: [Path(folder, f"{name}{rank}.parquet") for rank in range(parties)] for name in tables}
        for name, table in tables.items():
            for rank, path in enumerate(paths[name]):
                pq.write_table(arrow(table).filter(owner[table.id].to_numpy() == rank), path)
        async with cluster(paths, **{"person": "id"} | settings) as running:
            yield running


def pooled(sql, tables):
    with duckdb.connect() as connection:
        for name, table in tables.items():
            connection.register(name, arrow(table))
        return connection.sql("select * from (" + sql.partition(";")[0] + ")").to_arrow_table()


def check_description(found, table):
    """Every column but the ids."""
    assert found.rows == table.num_rows
    assert list(found) == [name for name in table.column_names if name not in ("id", "id_1", "who")]
    for name in found:
        column, kind = found[name], table[name].type
        values = table[name].drop_null()
        assert column["count"] == len(values), name
        if not len(values):
            continue
        if kind in (pa.string(), pa.bool_()):
            labels = pd.Series(values.cast(pa.string()).to_pylist())
            assert column["levels"] == labels.value_counts().to_dict(), name
        elif pa.types.is_date(kind) or pa.types.is_timestamp(kind):
            assert [column["min"], column["max"]] == [str(end(values.to_pylist())) for end in (min, max)], (
                name
            )
        else:
            numbers = np.array(
                [
                    v.days * 86400 + v.nanoseconds / 1e9 if pa.types.is_interval(kind) else v
                    for v in values.to_pylist()
                ],
                float,
            )
            expected = [
                numbers.mean(),
                numbers.std(ddof=1) if len(numbers) > 1 else None,
                *np.quantile(numbers, [0, 0.25, 0.5, 1]),
            ]
            figures = [column[key] for key in ("mean", "std", "min", "q1", "median", "max")]
            if len(numbers) == 1:
                assert figures.pop(1) is expected.pop(1)
            assert figures == pytest.approx(expected, rel=1e-12, abs=1e-12 * np.abs(numbers).max()), name
