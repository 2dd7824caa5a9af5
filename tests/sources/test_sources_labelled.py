"""SAS, SPSS and Stata."""

import base64
import bz2
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from functools import partial

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from batch_helpers import handed
from reading_helpers import Loaded, refusal, save

from unpooled.protocol.errors import DataError
from unpooled_worker.sources import Source, labelled, watched

WRITERS = {
    "plain.sas7bdat": pyreadstat.write_sas7bdat,
    "packed.sas7bdat": partial(pyreadstat.write_sas7bdat, row_compress=True),
    "v5.xpt": partial(pyreadstat.write_xport, file_format_version=5),
    "v8.xpt": partial(pyreadstat.write_xport, file_format_version=8),
    "plain.sav": pyreadstat.write_sav,
    "packed.sav": partial(pyreadstat.write_sav, row_compress=True),
    "data.zsav": partial(pyreadstat.write_sav, compress=True),
    "data.por": pyreadstat.write_por,
    "new.dta": pyreadstat.write_dta,
    "old.dta": partial(pyreadstat.write_dta, version=12),
}
# From ReadStat's writer: SEXF is 1 Male and 2 Female, and $ARM is A Active and P Placebo.
CATALOGUE = (
    "QlpoOTFBWSZTWSyCzDgAAAz////u52TcA29gL6beQLonh0AoBBAAIAAIQtyGgICBEEAoMAEWWA0gqfoJogMTJ6RoxDQYhiY0am0a"
    "jCaM0j0TeqDUJNNGj0g0NAAAAAAAAAaAACSlT9TUNGjIDTJgEGQwmAIYBGjIMEwLVQUGQM7RCQRB/iV8SNCAQ7Ls5VBRTeoPvyIe"
    "EqPxLpSAESSPdgCDiYgSE3gEIEBIYhJ+wASAHbEiGwUxiTko3CIdEVqQCAOmIu1u8NduODRxoHpgQHKQJxTFKByKEQUESnB4MhHC"
    "xV0gqswTCaIPlX4Ul0CqyEKMcPGIg8/7SoIHRQDYledwX6LCLqHrCA6EnF46o7zl0dshW/LM1jft924r85+efDA5hxQsCtTVaqQ1"
    "FCHFNZRScdTJDQrG7FDgQFB8bE2dvVZA+aWj3zSYlRG+neLVbaDenSzqlkmKJZy6Y4yaoWi3WKejeWBsOGLgG0lrW2wQIiAAH+Lu"
    "SKcKEgWQWYcA"
)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(labelled, "_CHUNK_VALUES", 12)


def written(folder, name, cells, **options):
    WRITERS[name](pd.DataFrame(cells), folder / name, **options)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("rows", [1, 8, 101])
def test_each_format_is_known_by_its_content(tmp_path, name, rows):
    cells = {
        "X": [None if at % 7 == 3 else at / 4 for at in range(rows)],
        "CODE": [["007", "250.0", None][at % 3] for at in range(rows)],
    }
    path = written(tmp_path, name, cells, column_labels=["Dose", None]).rename(tmp_path / "export")
    loaded = Loaded(path)
    assert loaded.cells == cells and [column.title for column in loaded.table.columns] == ["Dose", ""]
    assert handed(path, leave_out=["x"], last_line=5) == {"CODE": cells["CODE"][:5]}
    assert Loaded(path, leave_out=["x", "code"]).table.rows == rows


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_with_no_rows(tmp_path, name):
    loaded = Loaded(written(tmp_path, name, {"X": np.zeros(0)}))
    assert (loaded.names, loaded.table.rows) == (["X"], 0)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_short_never_gives_fewer_rows(tmp_path, name, monkeypatch):
    monkeypatch.setattr(labelled, "_CHUNK_VALUES", 100)
    cells = {"X": [at + 0.5 for at in range(60)], "T": ["abcde"] * 60}
    whole = written(tmp_path, name, cells).read_bytes()
    for size in {
        *range(0, len(whole), 80 * (1 + len(whole) // 16_000)),
        *range(1, len(whole), max(37, len(whole) // 200)),
        len(whole) - 1,
    }:
        if name == "v5.xpt" and size % 80 == 0 and (size - len(whole) + 800) % 13 == 0:
            continue  # it does not count its rows, so a cut at the end of both a row and a record is unseen
        try:
            assert handed(save(tmp_path, whole[:size], name)) == cells, size
        except DataError as error:
            assert str(error).startswith(name)


@pytest.mark.parametrize("name", ["plain.sav", "data.zsav", "new.dta", "old.dta"])
def test_labels_are_judged_over_the_whole_file(tmp_path, name):
    cells = {"sex": [1, 2, None] * 10, "pain": [0] * 29 + [4], "arm": [1] * 29 + [9]}
    labels = {"sex": {1: "Male", 2: "Female"}, "pain": {0: "None", 10: "Worst"}, "arm": {1: "Active"}}
    path = written(tmp_path, name, cells, variable_value_labels=labels)
    assert handed(path) == cells | {"sex": ["Male", "Female", None] * 10}
    assert handed(path, column_missing={"arm": [9]})["arm"] == ["Active"] * 29 + [None]
    assert handed(path, value_labels=False) == handed(path, types={"sex": "scale"}) == cells


def test_missing_codes(tmp_path):
    cells = {"x": [1, 9, 97.5, 2], "t": ["a", "?x", "", "a"]}
    ranges = {"x": [9, {"lo": 97, "hi": 99}], "t": ["?x"]}
    labels = {"x": {1: "Yes", 2: "No", 9: "Refused"}, "t": {"a": "All"}}
    path = written(tmp_path, "plain.sav", cells, missing_ranges=ranges, variable_value_labels=labels)
    assert handed(path) == {"x": ["Yes", None, None, "No"], "t": ["All", None, None, "All"]}
    tagged = {"missing_user_values": {"x": ["a"]}, "variable_value_labels": {"x": {"a": "Refused"}}}
    assert handed(written(tmp_path, "new.dta", {"x": [1.0, "a"]}, **tagged)) == {"x": [1, None]}
    path = written(tmp_path, "plain.sas7bdat", {"x": [1.0, "A"]}, missing_user_values={"x": ["A"]})
    assert handed(path) == {"x": [1, None]}


SAS_DAY, SPSS_DAY = (date(2024, 1, 31) - date(1960, 1, 1)).days, (date(2024, 1, 31) - date(1582, 10, 14)).days


@pytest.mark.parametrize(
    ("name", "shown", "count", "value"),
    [
        ("v8.xpt", "DATE9.", SAS_DAY, date(2024, 1, 31)),
        ("v5.xpt", "YYMMDD10.", -1, date(1959, 12, 31)),
        ("plain.sas7bdat", "WORDDATE18.", SAS_DAY, date(2024, 1, 31)),
        ("plain.sas7bdat", "E8601DT23.3", SAS_DAY * 86400 + 1.125, datetime(2024, 1, 31, 0, 0, 1, 125000)),
        ("plain.sas7bdat", "DTDATE9.", SAS_DAY * 86400, datetime(2024, 1, 31)),
        ("plain.sas7bdat", "TIME8.", 37800, time(10, 30)),
        ("plain.sas7bdat", "TIME8.", 90000, timedelta(hours=25)),
        ("plain.sas7bdat", "MONTHS3.", 5, 5),
        ("plain.sav", "EDATE10", SPSS_DAY * 86400, date(2024, 1, 31)),
        ("plain.sav", "DATETIME23.2", SPSS_DAY * 86400 + 0.07, datetime(2024, 1, 31, 0, 0, 0, 70000)),
        ("plain.sav", "DTIME11", 60, timedelta(minutes=1)),
        ("new.dta", "%tdDD/NN/CCYY", SAS_DAY, date(2024, 1, 31)),
        ("new.dta", "%tc", SAS_DAY * 86400_000 + 7, datetime(2024, 1, 31, 0, 0, 0, 7000)),
        ("new.dta", "%tC", SAS_DAY * 86400_000 + 27_000, datetime(2024, 1, 31)),
        ("new.dta", "%tcHH:MM", 60_000, time(0, 1)),
        ("new.dta", "%tcHH:MM", SAS_DAY * 86400_000, datetime(2024, 1, 31)),
        ("new.dta", "%tm", 768, "2024-01"),
        ("new.dta", "%tq", -1, "1959Q4"),
        ("new.dta", "%ty", 2024, 2024),
    ],
)
def test_dates_and_times(tmp_path, name, shown, count, value):
    path = written(tmp_path, name, {"x": [None] * 20 + [float(count)]}, variable_format={"x": shown})
    assert handed(path) == {"x": [None] * 20 + [value]}


def test_a_date_format_on_other_values_fails_only_that_column(tmp_path):
    path = written(tmp_path, "v8.xpt", {"x": [2e9], "n": [1]}, variable_format={"x": "DATE9."})
    assert list(Loaded(path).faults) == ["x"]


def test_a_catalogue_gives_a_sas_file_its_labels(tmp_path):
    cells = {"sex": [2, 1], "arm": ["P", "A"], "n": [1, 2]}
    path = written(tmp_path, "plain.sas7bdat", cells, variable_format={"sex": "SEXF8.", "arm": "$ARM."})
    assert handed(tmp_path) == cells
    labels = save(tmp_path, bz2.decompress(base64.b64decode(CATALOGUE)), "formats.sas7bcat")
    assert handed(tmp_path) == cells | {"sex": ["Female", "Male"], "arm": ["Placebo", "Active"]}
    assert watched(Source.at(tmp_path)) == [path, labels]
    labels.write_bytes(b"damaged")
    assert "formats.sas7bcat cannot be read" in str(refusal(path))
    assert handed(path, value_labels=False) == cells


def test_transport_files(tmp_path):
    cells = {"t": ["a", None, None, None, None, None, None, "b"]}
    assert handed(written(tmp_path, "v5.xpt", cells)) == cells
    data = written(tmp_path, "v5.xpt", {"t": ["Zoe"]}).read_bytes()
    assert "several tables" in str(refusal(save(tmp_path, data + data[240:], "v5.xpt")))
    assert "CPORT" in str(refusal(save(tmp_path, b"**COMPRESSED** " * 9, "v5.xpt")))
    path = save(tmp_path, data.replace(b"Zoe", b"Zo\xeb"), "v5.xpt")
    assert "its encoding" in str(refusal(path))
    assert handed(path, encoding="latin1") == {"t": ["Zoë"]}


def test_pandas_stays_unloaded(tmp_path):
    script = """if True:
        import sys
        from unpooled_worker.sources import Source, read
        read(Source.at(sys.argv[1]), lambda block: None, {}, block_values=100, threads=1)
        assert "pandas" not in sys.modules
    """
    cells = {"sex": [1, None], "t": ["a", ""], "day": [date(2024, 1, 31), None]}
    path = written(tmp_path, "plain.sav", cells, variable_value_labels={"sex": {1: "Male"}})
    subprocess.run([sys.executable, "-c", script, path], check=True)
