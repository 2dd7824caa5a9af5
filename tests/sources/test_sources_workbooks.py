"""xlsx, xls and ods."""

import re
import subprocess
import sys
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import xlsxwriter
import xlwt
from odf import opendocument, table, text
from reading_helpers import Loaded, refusal, save, xlsx

FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


def xls(path, *sheets, dates_1904=False):
    book = xlwt.Workbook()
    book.dates_1904 = dates_1904
    for at, rows in enumerate(sheets):
        sheet = book.add_sheet(f"s{at}")
        for line, row in enumerate(rows):
            for column, cell in enumerate(row):
                style = xlwt.easyxf(num_format_str=FORMATS.get(type(cell), "General"))
                if str(cell).startswith("#"):
                    sheet.row(line).set_cell_error(column, cell)
                elif str(cell).startswith("="):
                    sheet.write(line, column, xlwt.Formula(cell[1:]))
                elif cell is not None:
                    sheet.write(line, column, cell / timedelta(1) if type(cell) is timedelta else cell, style)
    book.save(path)
    return path


def ods_cell(cell):
    if cell is None or isinstance(cell, dict):
        return table.TableCell(**cell or {})
    if isinstance(cell, bool):
        return table.TableCell(valuetype="boolean", booleanvalue=str(cell).lower())
    if isinstance(cell, date):
        return table.TableCell(valuetype="date", datevalue=cell.isoformat())
    if isinstance(cell, time):
        return table.TableCell(valuetype="time", timevalue=cell.strftime("PT%HH%MM%SS"))
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return table.TableCell(
            valuetype="time", timevalue=f"PT{minutes // 60:02.0f}H{minutes % 60:02.0f}M{seconds:02g}S"
        )
    if not isinstance(cell, str):
        return table.TableCell(valuetype="float", value=cell)
    if cell.startswith("="):
        return table.TableCell(formula=f"of:{cell}")
    if cell.startswith("#"):  # as LibreOffice saves an error
        made = table.TableCell(valuetype="float", value=0, formula="of:=1/0")
        made.setAttrNS(
            "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0", "value-type", "error"
        )
    else:
        made = table.TableCell(valuetype="string")
    made.addElement(text.P(text=cell))
    return made


def ods(path, *sheets):
    book = opendocument.OpenDocumentSpreadsheet()
    for at, rows in enumerate(sheets):
        book.spreadsheet.addElement(sheet := table.Table(name=f"s{at}"))
        for row in rows:
            sheet.addElement(made := table.TableRow(**row if isinstance(row, dict) else {}))
            for cell in row if row and not isinstance(row, dict) else [None]:
                made.addElement(ods_cell(cell))
    book.save(path)
    return path


@pytest.fixture(params=[xlsx, xls, ods])
def workbook(request, tmp_path):
    return lambda *sheets: request.param(tmp_path / f"data.{request.param.__name__}", *sheets)


def faults(path, **settings):
    return {c.name: c.fault for c in Loaded(path, **settings).table.columns if c.fault}


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, change(name, content))
    return path


def test_a_workbook_gives_what_csv_gives(workbook, tmp_path):
    path = workbook(
        [
            ["n", "x", "ward", "smoker", "day", "seen", "hour", "digits", "void"],
            [1, 0.1, " North", True, date(2024, 1, 31), datetime(2024, 1, 31), time(10, 30), "1"],
            [None, 1.234, "South", None, None, datetime(2024, 3, 2, 10, 30), time(0), "2"],
            [3, None, None, False, date(2024, 3, 2), None, None, "NA"],
        ]
    )
    csv = """n,x,ward,smoker,day,seen,hour,digits,void
1,0.1,North,TRUE,31/01/2024,2024-01-31,10:30:00,1,
,1.234,South,,,2024-03-02T10:30,00:00:00,2,
3,,,False,02/03/2024,,,,
"""
    expected, loaded = Loaded(save(tmp_path, csv)), Loaded(path, block_values=20)
    assert loaded.cells == expected.cells
    assert [c.holds for c in loaded.table.columns] == [c.holds for c in expected.table.columns]
    for name in "no_suffix", "wrong.xlsx", "wrong.xls":
        path = path.rename(tmp_path / name)
        assert Loaded(path).cells == expected.cells


def test_durations(workbook):
    loaded = Loaded(workbook([["stay"], [timedelta(days=2)], [timedelta(minutes=90)]]))
    assert loaded.cells == {"stay": [172800, 5400]} and loaded.table.columns[0].holds == "duration"


def test_statements_and_faults(workbook):
    path = workbook([["a", "b", "c"], [7, "1", 1], [-9, "2", 2], [8, "SECRET", 3]])
    assert "column 'b', row 4" in faults(path)["b"] and "SECRET" not in faults(path)["b"]
    loaded = Loaded(path, leave_out=["b"], missing=[-9], types={"c": "text"})
    assert loaded.cells == {"a": [7, None, 8], "c": ["1", "2", "3"]}
    assert Loaded(path, leave_out=["a", "b", "c"]).table.rows == 3
    assert Loaded(path, skip_lines=1, last_line=3).cells["c1"] == [7, -9]
    path.write_bytes(path.read_bytes()[:1500])
    assert "damaged" in str(refusal(path))


def test_a_sheet_with_a_title_a_margin_and_an_empty_row(workbook):
    rows = [[], [None, "Ward export"], [], [None, "a", "b"], [None, 1, 2], [], [None, 3]]
    path = workbook([["Read me first"]], rows)
    assert Loaded(path).cells == {"a": [1, 3], "b": [2, None]}
    assert Loaded(path, "columns").cells["a"] == [1, None, 3]


def test_one_of_two_tables_must_be_chosen(workbook):
    path = workbook([["a"], [1]], [["b"], [2]])
    assert "2 sheets hold data" in str(refusal(path))
    assert Loaded(path, sheet="S1").cells == {"b": [2]}
    assert "no sheet named 's9'" in str(refusal(path, sheet="s9"))


def test_hidden_rows_are_read_and_hidden_sheets_are_not(tmp_path):
    book = openpyxl.load_workbook(path := xlsx(tmp_path / "data.xlsx", [["a"], [1]], [["b"], [2], [3]]))
    book["s0"].sheet_state, book["s1"].row_dimensions[2].hidden = "hidden", True
    book.save(path)
    assert Loaded(path).cells == {"b": [2, 3]}


def test_numbers_do_not_follow_the_decimal_mark_of_a_text_cell(workbook):
    path = workbook([["ratio", "n"], [2.125, 1], ["2,5", 2], [2.375, 3]])
    assert Loaded(path).cells["ratio"] == Loaded(path, decimal=",").cells["ratio"] == [2.125, 2.5, 2.375]


@pytest.mark.parametrize("usual", [True, False])
def test_error_cells_are_missing(workbook, usual):
    path = workbook([["ward", "n"], ["A", 1], ["#REF!", "#DIV/0!"], ["A", 3], ["B", 4]])
    loaded = Loaded(path, default_missing=usual)
    assert loaded.cells == {"ward": ["A", None, "A", "B"], "n": [1, None, 3, 4]}
    assert loaded.notes["error cells read as missing"] == "2"


def test_a_formula_without_a_result_fails_its_column(workbook):
    path = workbook([["a", "b"], [1, 2], [3, "=A3"]])
    assert list(faults(path)) == ["b"] and "B3 has no saved result" in faults(path)["b"]
    assert Loaded(path).cells["a"] == [1, 3]
    assert faults(path, last_line=2) == faults(path, leave_out=["b"]) == {}
    assert "B1 has no saved" in str(refusal(workbook([[1, "=A1"], [2, "=A2"]])))
    assert "A1 has no saved" in str(refusal(workbook([["=1+1"]])))


def test_a_zero_that_stands_in_for_a_result(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "never", "given"])
        for line in 1, 2:
            sheet.write_row(line, 0, [line, "=A2*2"])
            sheet.write_formula(line, 2, "=A2-1", None, line - 1)
    assert list(faults(path)) == ["never"] and Loaded(path).cells["given"] == [0, 1]
    rewritten(path, lambda _, xml: xml.replace(b'fullCalcOnLoad="1"', b""))  # as Excel saves it
    assert not faults(path) and Loaded(path).cells["never"] == [0, 0]


def test_empty_text_is_a_result(tmp_path):
    path = xlsx(tmp_path / "data.xlsx", [["a", "b"], [1, 2], [3, '=""']])
    rewritten(path, lambda _, xml: xml.replace(b'<c r="B3">', b'<c r="B3" t="str">'))
    assert not faults(path) and Loaded(path).cells["b"] == [2, None]


def test_a_sheet_with_prefixes_and_no_addresses(tmp_path):
    def change(name, xml):
        if "worksheets/" not in name:
            return xml
        return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", re.sub(rb' r="\w+"', b"", xml)).replace(
            b"xmlns=", b"xmlns:x="
        )

    path = rewritten(xlsx(tmp_path / "data.xlsx", [["a", "b"], [1, 2], [3, "=A3"]]), change)
    assert Loaded(path).cells["a"] == [1, 3] and "B3 has no" in faults(path)["b"]


def test_cells_merged_over_records_fail_their_column(tmp_path):
    book = openpyxl.load_workbook(first := xlsx(tmp_path / "data.xlsx", [["a", "b"], [1, 2], [3]]))
    book["s0"].merge_cells("B2:B3")
    book.save(first)
    book = xlwt.Workbook()
    sheet = book.add_sheet("s")
    for line, column, cell in (0, 0, "a"), (0, 1, "b"), (1, 0, 1), (2, 0, 3):
        sheet.write(line, column, cell)
    sheet.write_merge(1, 2, 1, 1, 2)
    book.save(second := tmp_path / "data.xls")
    merged = {"valuetype": "float", "value": 2, "numberrowsspanned": 2}
    for path in first, second, ods(tmp_path / "data.ods", [["a", "b"], [1, merged], [3]]):
        assert list(faults(path)) == ["b"] and "row 2: a cell is merged" in faults(path)["b"]
        assert not faults(path, last_line=2)


@pytest.mark.parametrize("label", ["Yhteensä", "合計", ""])
@pytest.mark.parametrize("beside", [False, True])
def test_a_declared_row_of_totals_is_no_record(tmp_path, label, beside):
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx") as book:
        book.add_worksheet("notes")
        sheet = book.add_worksheet()
        columns = [{"header": "ward", "total_string": label}, {"header": "n", "total_function": "max"}]
        sheet.add_table("B2:C5", {"data": [["A", 4], ["B", 6]], "columns": columns, "total_row": True})
        if beside:
            sheet.write_column("D2", ["m", 1, 2, 3])
    if beside:
        assert "row 5: a table's totals share their row" in str(refusal(path))
    else:
        assert Loaded(path).cells == Loaded(path, "columns").cells == {"ward": ["A", "B"], "n": [4, 6]}
        assert not faults(path)


def test_escapes_and_dates_from_1904(tmp_path):
    rows = [["ward\r", "day", "n"], ["East\r", date(2024, 2, 29), 1], ["East", date(1950, 1, 1), 2]]
    options = {"date_1904": True, "default_date_format": "yyyy-mm-dd"}
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx", options) as book:
        sheet = book.add_worksheet()
        for line, row in enumerate(rows):
            sheet.write_row(line, 0, row)
    expected = Loaded(save(tmp_path, "ward,day,n\nEast,2024-02-29,1\nEast,1950-01-01,2\n")).cells
    assert Loaded(path).cells == Loaded(xls(tmp_path / "data.xls", rows, dates_1904=True)).cells == expected


def test_a_date_that_excel_cannot_hold_is_no_time_of_day(tmp_path):
    days = [date(1950, 1, 1), date(1890, 1, 1), date(1960, 1, 1)]
    assert (
        "row 3" in faults(xlsx(tmp_path / "data.xlsx", [["born", "n"], *([day, 1] for day in days)]))["born"]
    )


def test_a_password_is_named(tmp_path):
    stream = xlwt.CompoundDoc.XlsDoc()
    stream.save(str(path := tmp_path / "data.xlsx"), bytes(5000))
    plain, locked = (
        f"{name}\0".encode("utf-16le").ljust(64, b"\0") for name in ("Workbook", "EncryptedPackage")
    )
    path.write_bytes(path.read_bytes().replace(plain + b"\x12", locked + b"\x22"))
    assert "has a password" in str(refusal(path))
    mark = b"<manifest:encryption-data/></manifest:manifest>"
    path = ods(tmp_path / "data.ods", [["a"], [1]])
    rewritten(path, lambda _, xml: xml.replace(b"</manifest:manifest>", mark))
    assert "has a password" in str(refusal(path))


def test_one_far_cell_is_refused_before_it_takes_the_memory(tmp_path):
    with xlsxwriter.Workbook(first := tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["a", 1, 2])
        sheet.write(99_999, 899, "x")
    rows = [["a"], [1], {"numberrowsrepeated": 99_997}, [{"numbercolumnsrepeated": 899}, "x"]]
    for path in first, ods(tmp_path / "data.ods", rows):
        assert "row 100,000 and column 900 but is nearly empty" in str(refusal(path))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not limit a process's memory")
def test_an_xls_file_that_would_take_the_memory_is_refused(tmp_path):
    path = xls(tmp_path / "data.xls", [["a"], [1], *[[]] * 65_000, [None] * 255 + [1]])
    assert "cells far from its table" in str(refusal(path))


def test_pandas_is_not_loaded(workbook):
    path = workbook([["a", "b", "c"], [1, date(2024, 1, 1), timedelta(2)], ["2", None, None]])
    program = f"""
import sys
from unpooled_worker.sources import Source, read
read(Source.at({str(path)!r}), id, {{}}, block_values=100, threads=1)
assert not {{"pandas", "openpyxl"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
