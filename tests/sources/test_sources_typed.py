"""Parquet, Arrow, npy and xlsx."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_helpers import Loaded, refusal, save

WRITTEN = {
    "n": [1, None, 3],
    "x": [0.1, 1.234, None],
    "ward": [" North", "South", None],
    "smoker": [True, None, False],
    "day": [date(2024, 1, 31), None, date(2024, 3, 2)],
    "seen": [datetime(2024, 1, 31), datetime(2024, 3, 2, 10, 30), None],
    "price": [Decimal("1.10"), Decimal("0.07"), None],
    "digits": ["1", "2", "NA"],
    "void": [None, None, None],
}
AS_CSV = """n,x,ward,smoker,day,seen,price,digits,void
1,0.1,North,TRUE,31/01/2024,2024-01-31,1.1,1,
,1.234,South,,,2024-03-02T10:30,0.07,2,
3,,,False,02/03/2024,,,,
"""


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for at, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{at}")
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_arrow(new):
    def write(table, path):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=2)

    return write


WRITERS = {
    "parquet": pq.write_table,
    "feather": write_arrow(pa.ipc.new_file),
    "arrows": write_arrow(pa.ipc.new_stream),
    "xlsx": lambda table, path: workbook(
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
    WRITERS[suffix](pa.table({"a": [7, -9, 8], "b": ["1", "2", "SECRET"], "c": [1, 2, 3]}), path)
    error = refusal(path)
    assert "column 'b', row" in str(error) and "SECRET" not in str(error) and "SECRET" in error.private
    loaded = Loaded(path, leave_out=["b"], missing=[-9], types={"c": "text"})
    assert loaded.cells == {"a": [7, None, 8], "c": ["1", "2", "3"]}
    assert Loaded(path, leave_out=["a", "b", "c"]).table.rows == 3
    assert "damaged" in str(refusal(save(tmp_path, path.read_bytes()[:-30], path.name)))


def test_arrow_types(tmp_path):
    table = pa.table(
        {
            "big": pa.array([2**53 + 1], pa.uint64()),
            "single": pa.array([0.1], pa.float32()),
            "coded": pa.array(["a"]).dictionary_encode(),
            "zoned": pa.array([0], pa.timestamp("ns", "Europe/Paris")),
            "lists": [[1]],
            "__index_level_0__": [5],
        }
    )
    pq.write_table(table, path := tmp_path / "data.parquet")
    assert "column 'lists': it holds neither numbers nor text" in str(refusal(path))
    assert Loaded(path, leave_out=["lists"]).cells == {
        "big": [float(2**53 + 1)],
        "single": [float(np.float32(0.1))],
        "coded": ["a"],
        "zoned": ["1970-01-01 00:00:00+00:00"],
    }


@pytest.mark.parametrize("unit", ["ms", "us", "ns", "xlsx"])
def test_durations_and_times_do_not_depend_on_their_unit(tmp_path, unit):
    stays, hours = [timedelta(days=2), timedelta(seconds=0.5), None], [time(10, 30), time(0), time(1, 2, 30)]
    if unit == "xlsx":
        path = workbook(tmp_path / "data.xlsx", [["stay", "hour"], *zip(stays, hours, strict=True)])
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


def test_npy_files_are_read_side_by_side(tmp_path):
    """The collector's callback lets another thread in while numpy parses a header."""

    def let_others_run(*_):
        os.stat(tmp_path)

    np.save(path := tmp_path / "data.npy", np.ones((2, 1)))
    thresholds = gc.get_threshold()
    gc.set_threshold(10, 10**6, 10**6)
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as threads:
            read = list(threads.map(lambda _: Loaded(path).cells, range(300)))
    finally:
        gc.callbacks.remove(let_others_run)
        gc.set_threshold(*thresholds)
    assert read == [{"c1": [1, 1]}] * 300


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


def test_a_sheet_with_a_title_a_margin_and_an_empty_row(tmp_path):
    rows = [["Ward export"], [], [None, "a", "b"], [None, 1, 2], [], [None, 3]]
    path = workbook(tmp_path / "data.xlsx", [["Read me first"]], rows)
    assert Loaded(path).cells == {"a": [1, 3], "b": [2, None]}
    assert Loaded(path, "columns").cells["a"] == [1, None, 3]


def test_one_of_two_tables_must_be_chosen(tmp_path):
    path = workbook(tmp_path / "data.xlsx", [["a"], [1]], [["b"], [2]])
    assert "2 sheets hold data" in str(refusal(path))
    assert Loaded(path, sheet="s1").cells == {"b": [2]}
    assert "no sheet named 's9'" in str(refusal(path, sheet="s9"))


def test_cells_that_would_pass_for_missing_are_refused(tmp_path):
    path = tmp_path / "data.xlsx"
    assert "B3 has no saved result" in str(refusal(workbook(path, [["a", "b"], [1, 2], [3, "=A3"]])))
    assert "row 3: a word among" in str(refusal(workbook(path, [["a", "b"], [1, 2], [3, "#DIV/0!"]])))
    book = openpyxl.load_workbook(workbook(path, [["a", "b"], [1, 2], [3]]))
    book["s0"].merge_cells("B2:B3")
    book.save(path)
    assert "column 'b', row 2: a cell is merged" in str(refusal(path))
