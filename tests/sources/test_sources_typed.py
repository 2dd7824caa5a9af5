"""Parquet, Arrow, npy and xlsx."""

import os
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batch_helpers import handed
from reading_helpers import Loaded, refusal, save, xlsx

from unpooled.protocol.errors import DataError
from unpooled_worker.sources import Source, read, typed

WRITTEN = {
    "n": [1, None, 3],
    "x": [0.1, 1.234, None],
    "ward": [" North", "South", None],
    "smoker": [True, None, False],
    "day": [date(2024, 1, 31), None, date(2024, 3, 2)],
    "seen": [datetime(2024, 1, 31), datetime(2024, 3, 2, 10, 30), None],
    "price": [Decimal("1.10"), Decimal("0.07"), None],
    "void": [None, None, None],
}
AS_CSV = """n,x,ward,smoker,day,seen,price,void
1,0.1,North,TRUE,31/01/2024,2024-01-31,1.1,
,1.234,South,,,2024-03-02T10:30,0.07,
3,,,False,02/03/2024,,,
"""


def write_arrow(new):
    def write(table, path):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=2)

    return write


WRITERS = {
    "parquet": pq.write_table,
    "feather": write_arrow(pa.ipc.new_file),
    "arrows": write_arrow(pa.ipc.new_stream),
    "xlsx": lambda table, path: xlsx(
        path, [table.column_names, *(list(r.values()) for r in table.to_pylist())]
    ),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_what_csv_gives(tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    WRITERS[suffix](pa.table(WRITTEN), path)
    expected = Loaded(save(tmp_path, AS_CSV)).cells
    assert expected["seen"] == ["2024-01-31", "2024-03-02 10:30:00", None]
    assert Loaded(path, block_values=20).cells == expected
    assert Loaded(path.rename(tmp_path / "no_suffix")).cells == expected


@pytest.mark.parametrize("suffix", WRITERS)
def test_statements_and_faults(tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    WRITERS[suffix](pa.table({"a": [7, -9, 8], "b": ["1", "2", "x"], "c": [1, 2, 3]}), path)
    loaded = Loaded(path, leave_out=["b"], missing=[-9], types={"c": "text"})
    assert loaded.cells == {"a": [7, None, 8], "c": ["1", "2", "3"]}
    assert Loaded(path, leave_out=["a", "b", "c"]).table.rows == 3
    assert "damaged" in str(refusal(save(tmp_path, path.read_bytes()[:-30], path.name)))


def test_arrow_types_are_handed_on_as_they_are(tmp_path):
    cells = {"big": [2**53 + 1], "price": [Decimal("1.234")], "code": ["250.0"], "lists": [[1]]}
    pq.write_table(pa.table(cells | {"__index_level_0__": [5]}), path := tmp_path / "data.parquet")
    assert handed(path) == cells and list(Loaded(path).faults) == ["lists"]


@pytest.mark.parametrize("unit", ["ms", "us", "ns", "xlsx"])
def test_durations_and_times_do_not_depend_on_their_unit(tmp_path, unit):
    stays, hours = [timedelta(days=2), timedelta(seconds=0.5), None], [time(10, 30), time(0), time(1, 2, 30)]
    if unit == "xlsx":
        path = xlsx(tmp_path / "data.xlsx", [["stay", "hour"], *zip(stays, hours, strict=True)])
    else:
        clock = pa.time32(unit) if unit == "ms" else pa.time64(unit)
        table = pa.table({"stay": pa.array(stays, pa.duration(unit)), "hour": pa.array(hours, clock)})
        pq.write_table(table, path := tmp_path / "data.parquet")
    assert Loaded(path).cells == {"stay": [172800, 0.5, None], "hour": ["10:30:00", "00:00:00", "01:02:30"]}


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "i1", ">u8"])
@pytest.mark.parametrize("order", "CF")
def test_npy(tmp_path, dtype, order):
    matrix = np.arange(120).reshape(40, 3).astype(dtype, order=order)
    np.save(path := tmp_path / "data.npy", matrix)
    loaded = Loaded(path, block_values=50)
    assert (loaded.matrix == matrix).all() and loaded.names == ["c1", "c2", "c3"]


def test_npy_shapes(tmp_path):
    path = tmp_path / "data.npy"
    for array, cells in [
        (np.array([1.0, np.nan]), {"c1": [1, None]}),
        (np.zeros((0, 2)), {"c1": [], "c2": []}),
        (np.array([(1, "a")], [("n", "i4"), ("t", "U3")]), {"n": [1], "t": ["a"]}),
    ]:
        np.save(path, array)
        assert Loaded(path).cells == cells
    for array, said in (np.zeros((1, 1, 1)), "3 dimensions"), (np.array([{}]), "Python objects"):
        np.save(path, array)
        assert said in str(refusal(path))


def test_npy_keeps_its_types(tmp_path):
    fields = [("n", ">i8"), ("ok", "?"), ("day", "M8[D]"), ("at", ">M8[m]"), ("stay", "m8[h]"), ("z", "c8")]
    rows = [(2**53 + 1, True, "2024-01-31", "2024-01-31T10:30", 36, 0), (0, False, "NaT", "NaT", "NaT", 0)]
    np.save(path := tmp_path / "data.npy", np.array(rows, fields))
    assert list(Loaded(path).faults) == ["z"]
    assert handed(path, leave_out=["z"]) == {
        "n": [2**53 + 1, 0],
        "ok": [True, False],
        "day": [date(2024, 1, 31), None],
        "at": [datetime(2024, 1, 31, 10, 30), None],
        "stay": [timedelta(hours=36), None],
    }


def test_parquet_as_spark_and_duckdb_write_it(tmp_path):
    ends = {"end": [datetime(9999, 12, 31), datetime(1, 1, 1), None]}
    pq.write_table(pa.table(ends), path := tmp_path / "data.parquet", use_deprecated_int96_timestamps=True)
    assert handed(path) == ends
    key = "123e4567-e89b-12d3-a456-426614174000"
    rows = f"values (interval '1 month 3 days 2 seconds', uuid '{key}'), (null, null)"
    duckdb.connect().execute(f"copy (from ({rows}) t(stay, id)) to '{path}'")
    assert handed(path) == {"stay": [(1, 3, 2 * 10**9), None], "id": [key, None]}


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_what_pandas_writes(tmp_path, suffix):
    def spans(frequency):
        return pd.PeriodIndex(["2024-01-31", None, "1969-05-06"], freq=frequency)

    frame = pd.DataFrame({name: spans(name) for name in ["Y", "Q", "Q-MAR", "M", "2M", "W", "W-WED"]})
    frame["band"] = pd.arrays.IntervalArray.from_tuples([(0.5, 10), None, (10, 20.5)], closed="left")
    frame["ward"] = pd.Categorical(["b", None, "a"])
    if suffix == "feather":  # pandas cannot write this to Parquet
        frame["cut"] = pd.cut([1, np.nan, 15], [0, 10, 20])
    cells = {name: [None if pd.isna(cell) else str(cell) for cell in frame[name]] for name in frame}
    cells |= {"cut": ["(0, 10]", None, "(10, 20]"]} if "cut" in cells else {}
    frame["day"], cells["day"] = spans("D"), [date(2024, 1, 31), None, date(1969, 5, 6)]
    frame["hour"], cells["hour"] = spans("h"), [datetime(2024, 1, 31), None, datetime(1969, 5, 6)]
    frame.index = pd.Index([5, 3, 9], name="__null_dask_index__")
    getattr(frame, f"to_{suffix}")(path := tmp_path / "data")
    if "cut" not in cells:  # once it is loaded, pandas fails on this column of its own
        assert handed(path) == cells
    # Without pandas loaded, Arrow gives the same columns in another form.
    script = """if True:
        import sys
        from batch_helpers import handed
        print(handed(sys.argv[1]))
    """
    ran = subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parent, capture_output=True)
    assert ran.stdout.decode().strip() == str(cells), ran.stderr


@pytest.mark.parametrize("write", ["write_ipc", "write_ipc_stream", "write_parquet"])
def test_what_polars_writes(tmp_path, write):
    cells = {name: ["lo", None, "a label of more than twelve bytes"] for name in "ces"}
    schema = {"c": polars.Categorical, "e": polars.Enum(cells["e"][::2]), "s": polars.String}
    getattr(polars.DataFrame(cells, schema), write)(path := tmp_path / "data")
    assert Loaded(path).cells == cells


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_odd_columns_fail_alone(tmp_path, suffix):
    other = pa.field("other", pa.int64(), metadata={"ARROW:extension:name": "some.unit"})
    schema = pa.schema([("a", pa.int64()), ("a", pa.int64()), other, ("n", pa.int64())])
    WRITERS[suffix](pa.table([[1], [2], [3], [4]], schema=schema), path := tmp_path / "data")
    assert list(Loaded(path).faults) == ["a", "other"] and handed(path)["n"] == [4]


def test_a_stream_cut_between_batches(tmp_path):
    WRITERS["arrows"](pa.table({"n": [1, 2]}), path := tmp_path / "data.arrows")
    assert "cut short" in str(refusal(save(tmp_path, path.read_bytes()[:-8], path.name)))


@pytest.mark.parametrize("suffix", ["npy", "feather", "arrows", "parquet"])
def test_a_file_that_shrinks_while_it_is_read(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(typed, "_MAX_READ_BYTES", 2**20)
    path, values = tmp_path / f"data.{suffix}", np.arange(2.0**20)
    table = pa.Table.from_batches(pa.table({"c1": values}).to_batches(2**19))
    if suffix == "npy":
        np.save(path, values)
    elif suffix == "parquet":
        pq.write_table(table, path)
    else:
        with (pa.ipc.new_file if suffix == "feather" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table)
    assert (Loaded(path, block_values=2**18).matrix[:, 0] == values).all()
    with pytest.raises(DataError, match="cut short"):
        read(Source.at(path), lambda block: os.truncate(path, 200), {}, block_values=1000, threads=1)


def test_text_named_as_a_workbook(tmp_path):
    assert Loaded(save(tmp_path, "a\tb\n1\t2\n", "export.xls")).cells == {"a": [1], "b": [2]}
