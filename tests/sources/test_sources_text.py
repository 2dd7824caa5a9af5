"""Delimited text, as people save it."""

import bz2
import csv
import gzip
import io
import lzma
import subprocess
import sys
import zipfile
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reading_helpers import Loaded, refusal, save

from unpooled.protocol.errors import DataError

CLEAN = "name,age,weight\nZoë,63,70.5\nBob,,1234.25\nAnn,58,-0.5\n"
CELLS = {"name": ["Zoë", "Bob", "Ann"], "age": [63, None, 58], "weight": [70.5, 1234.25, -0.5]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.strip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "decomposed accent": CLEAN.replace("ë", "e\u0308"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "quoted decimal commas": 'name,age,weight\nZoë,63,"70,5"\nBob,,"1234,25"\nAnn,58,"-0,5"\n',
    "minus sign": CLEAN.replace("-", "\u2212"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", "   "),
    "R's write.table": '"name" "age" "weight"\n"Zoë" 63 70.5\n"Bob" NA 1234.25\n"Ann" 58 -0.5\n',
    "spaces, with some quotes": 'name age weight\n"Zoë" 63 70.5\nBob "" 1234.25\nAnn "58" -0.5\n',
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": CLEAN.replace("Bob", ' "Bob" ').replace("63", ' "63"'),
    "title": "Ward export\n\n" + CLEAN,
    "padded title": "Ward export,,\n,,\n" + CLEAN,
    "export details": "Exported,2024-01-05\nRows,3\n\n" + CLEAN,
    "comments": "# one, two, three, four\n" + CLEAN,
    "numpy header": "# " + CLEAN,
    "separator hint": "sep=;\n" + GERMAN,
    "blank rows": CLEAN.replace("Bob", '\n , ,\n"","",""\n  \nBob') + ",,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("5\n", "5,\n"),
    **{marker: CLEAN.replace(",,", f",{marker},") for marker in ["?", "NA", "NaN", "n/a", ".", " NULL "]},
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_clean_table(tmp_path, form):
    assert Loaded(save(tmp_path, SAME[form], "data.txt")).cells == CELLS


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.csv", data)
    return buffer.getvalue()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped}
PACKERS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
PACKERS["lz4"] = lambda data: pa.compress(data, "lz4", asbytes=True)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_text_reads_whole_or_not_at_all(tmp_path, suffix):
    packed = PACKERS[suffix](CLEAN.encode())
    assert Loaded(save(tmp_path, packed, f"data.csv.{suffix}")).cells == CELLS
    assert "cut short" in str(refusal(save(tmp_path, packed[:-12], f"data.csv.{suffix}")))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a,b\n1,SECRET\n3,4\n5,6\n", "column 'b', line 2: a word among numbers"),
        ("a,b\n1,2\n\n3,SECRET\n", "column 'b', line 4: a word among numbers"),
        ('a,b\n"x\ny",2\nz,SECRET\n', "column 'b', line 4: a word among numbers"),
        ("1,SECRET\n3,4\n5,6\n", "column 'c2', line 1: a word among numbers"),
        ("ward,SECRET\nward,4\nother,6\n", "column 'c2', line 1: a word among numbers"),
        ("Ann,12SECRET\nBob,4\n", "column 'c2', line 1: a word among numbers"),
        ("a,b\n1,SECRET\n2,x\n3,4\n", "column 'b', line 4: a number, but line 2 has a word"),
        ("a,b\n1,2\nSECRET,4,5\n6,7\n", "line 3: a ragged row"),
        ("a,b\n1,2\nSECRET\n", "line 3: a ragged row"),
        ("1,2\n3,4,5\n6,7,8\n", "line 2: a ragged row"),
        ('a,b\n1,"SECRET\n2,x\n3,y\n', "line 2: a quote"),
        ('a,b\n1,"SECRET\n2,"x"\n3,y\n', "line 2: a quote"),
        ("SECRET,secret\n1,2\n", "columns 1 and 2 have the same name"),
        ("SECRET,PARIS\nBOB,ROME\n", "line 1: this line may be a header or a record"),
        ("0,1,2\n.5,.5,.5\n", "may be a header or a record"),
        ("a,b\n1,5%\n2,7%\n", "column 'b', line 2: a number with a currency or percent sign"),
        ("a;b\n1;1.5\n2;2,5\n", "column 'b', line 3: a number that does not have the column's decimal mark"),
        ('a,b\n"1,234",2\n', 'decimal = "." or decimal = ","'),
        ("a;b\n1.234;2\n", 'decimal = "." or decimal = ","'),
        ("a,b\n1,01/02/2024\n", "date_order"),
        ("a,b\n1,01/31/2024\n2,31/01/2024\n", "column 'b', line 3: the dates do not settle"),
        ("a,b\n1,2024-01-31\n2,2024-02-01\n3,SECRET\n", "line 4: a word among dates"),
        ("a,b\n1,2024-01-31\n2,2024-02-01\n3,2023-02-29\n", "line 4: a word among dates"),
        ("a,b\n1,01-FEB-61\n", "first_year = 1930"),
        ("a,b\n1,24/01/15\n2,23.12.01\n", '"mdy" or "ymd"'),
        ("w;c;steps\n70,5;1.1;3.250\n", "'steps', line 2: the mark before"),
        ("w;x\n70,5;1.5\n80,5;1,250\n", "'x', line 3: the mark before"),
        ('a,b\n1.5,"3,250"\n', 'decimal = "." or decimal = ","'),
        ("", "the file is empty"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: a row of totals"),
        ("a,b\n1,x\n2,SECRETé\n".encode("cp1252"), "line 3: the text is not utf-8"),
        ("a,b\n1,2\n".encode("utf-16-le"), "UTF-16 without a byte order mark"),
    ],
)
def test_a_refusal_names_the_place_and_not_the_cell(tmp_path, text, said):
    message = str(refusal(save(tmp_path, text)))
    assert message.startswith("data.csv") and said in message
    assert "secret" not in message.lower()


@pytest.mark.parametrize(
    ("text", "stated", "cells"),
    [
        ("1,2\n3,4\n", {}, {"c1": [1, 3], "c2": [2, 4]}),
        ("?,2\n3,-inf\n", {}, {"c1": [None, 3], "c2": [2, -np.inf]}),
        ("1,5;2\n3;4,25\n", {}, {"c1": [1.5, 3], "c2": [2, 4.25]}),
        ("a;b;c;d\nx;1.2.2024;y;9,5\n", {}, {"a": ["x"], "b": ["2024-02-01"], "c": ["y"], "d": [9.5]}),
        ("kg\n70,5\n80\n", {}, {"kg": [70.5, 80]}),
        ("A title\n\nkg\n70\n", {}, {"kg": [70]}),
        ("ward\nNew Wing\nOld Wing\n", {}, {"ward": ["New Wing", "Old Wing"]}),
        ("site,n\ninf,1\nant,2\n", {}, {"site": ["inf", "ant"], "n": [1, 2]}),
        (",x\n0,5\n1,6\n", {}, {"c1": [0, 1], "x": [5, 6]}),
        ('h,n\n5\'10",1\n"Big" Al,2\n', {}, {"h": ["5'10\"", '"Big" Al'], "n": [1, 2]}),
        ("t,n\n2024-01-05 10:30,1\n", {}, {"t": ["2024-01-05 10:30:00"], "n": [1]}),
        ("n,t\n1,2024-01-05 10:30\n", {}, {"n": [1], "t": ["2024-01-05 10:30:00"]}),
        ("50\t10:30\n60\t9:45\n", {}, {"c1": [50, 60], "c2": ["10:30", "9:45"]}),
        ('"w" "n"\n"A, \\"B\\" C" 1\n"D ""E""" 2\n', {}, {"w": ['A, "B" C', 'D "E"'], "n": [1, 2]}),
        ('"w" "n"\n"1" "a b" 5\n"2" "c" 6\n', {}, {"c1": [1, 2], "w": ["a b", "c"], "n": [5, 6]}),
        ('"w"\t"n"\n"a"\t"x"\t5\n"b"\t"y"\t6\n\n', {}, {"c1": ["a", "b"], "w": ["x", "y"], "n": [5, 6]}),
        ('"age"\n"1" 50\n"2" 60\n', {}, {"c1": [1, 2], "age": [50, 60]}),
        ('"Export"\n"w","n"\n"x",5\n', {}, {"w": ["x"], "n": [5]}),
        ('"Export" "2024"\nw,n\nx,5\n', {}, {"w": ["x"], "n": [5]}),
        ('"ward"\n"Wing 1"\n"Wing 1"\n', {}, {"ward": ["Wing 1", "Wing 1"]}),
        ("a,b\n", {}, {"a": [], "b": []}),
        ("a,b\n1,2024-01-31\n2,31/01/2024\n", {}, {"a": [1, 2], "b": ["2024-01-31"] * 2}),
        ("a,b\n1,01-FEB-24\n2,3/25/99\n", {}, {"a": [1, 2], "b": ["2024-02-01", "1999-03-25"]}),
        (
            "a,b\n1,01-FEB-61\n2,1feb05\n",
            {"first_year": 1910},
            {"a": [1, 2], "b": ["1961-02-01", "2005-02-01"]},
        ),
        ("a,b\n1,01FEB2024:10:30:00\n", {}, {"a": [1], "b": ["2024-02-01 10:30:00"]}),
        ("a,b\n1,2024-02-01T00:30:00.5+01:00\n", {}, {"a": [1], "b": ["2024-01-31 23:30:00.500000"]}),
        ("a,b\n1,9999-12-31\n", {"missing": ["31.12.9999"]}, {"a": [1], "b": [None]}),
        ('a,b\n70.5,"1,2"\n1.234,"3,250"\n', {}, {"a": [70.5, 1.234], "b": [1.2, 3.25]}),
        ("a,b\n0420,038.90\n420,250.00\n", {}, {"a": ["0420", "420"], "b": ["038.90", "250.00"]}),
        ("a,b\n07,3+\n11,2\n", {"types": {"a": "scale"}}, {"a": [7, 11], "b": ["3+", "2"]}),
        ("a,b\n9007199254740993,1\n", {}, {"a": ["9007199254740993"], "b": [1]}),
        (
            "a,b\nNA,.b\nZA,#DIV/0!\n,1\n",
            {"types": {"a": "text"}},
            {"a": ["NA", "ZA", None], "b": [None, None, 1]},
        ),
        ("a,b,B\n1,x,2\n2,<5,3\n", {}, {"a": [1, 2]}),
        ("1,2\n", {"names": ["x", "y"]}, {"x": [1], "y": [2]}),
        ("id,2020\n7,2\n", {"header": True}, {"id": [7], "2020": [2]}),
        ("a,b\n007,1\nV45,2\n", {"types": {"A": "text"}}, {"a": ["007", "V45"], "b": [1, 2]}),
        ("V45,1\n007,2\n", {"types": {"c1": "text"}}, {"c1": ["V45", "007"], "c2": [1, 2]}),
        ("a,b\n1,1\nx,2\n", {"leave_out": ["a"]}, {"b": [1, 2]}),
        ("a,b\n1,1\n", {"leave_out": ["a", "b"]}, {}),
        ("a,b\n-9.0,lost\n1,2\n", {"missing": [-9, "lost"]}, {"a": [None, 1], "b": [None, 2]}),
        ("a,b\n0,0\n1,2\n", {"column_missing": {"a": [0]}}, {"a": [None, 1], "b": [0, 2]}),
        ("a,b\nNA,1\nZA,\n", {"default_missing": False}, {"a": ["NA", "ZA"], "b": [1, None]}),
        ("a;b\n1.234;2\n", {"decimal": ","}, {"a": [1234], "b": [2]}),
        ("a,b\n1,01/02/2024\n", {"date_order": "mdy"}, {"a": [1], "b": ["2024-01-02"]}),
        ("a,b\n1,01.02.2024\n2,01-02-24\n", {"date_order": "mdy"}, {"a": [1, 2], "b": ["2024-01-02"] * 2}),
        ("a,b\n1,24/01/15\n", {"date_order": "ymd"}, {"a": [1], "b": ["2024-01-15"]}),
        ("a,b\n1,99.01.15\n2,01.02.03\n", {}, {"a": [1, 2], "b": ["1999-01-15", "2001-02-03"]}),
        ("a,b\n12,#NV\n099,#SPILL!\n", {"missing": [99]}, {"a": [12, None], "b": [None, None]}),
        ("a;b\n1,000;1\n2,5;1,000\n", {"missing": ["1,000"]}, {"a": [None, 2.5], "b": [1, None]}),
        ("9,9\na:b\n1:2\nend\n", {"skip_lines": 1, "last_line": 3, "separator": ":"}, {"a": [1], "b": [2]}),
        ("a,b\n1,é\n".encode("cp1252"), {"encoding": "windows-1252"}, {"a": [1], "b": ["é"]}),
    ],
)
def test_small_files(tmp_path, text, stated, cells):
    assert Loaded(save(tmp_path, text), **stated).cells == cells


@pytest.mark.parametrize(
    ("text", "said"),
    [("a b c\nx 2 3\ny 5\nx 7 8\n", "line 3: a ragged row"), ("1 2:30\n0 1:45\n", "pairs or times of day")],
)
def test_text_with_spaces_that_reads_two_ways_is_refused(tmp_path, text, said):
    assert said in str(refusal(save(tmp_path, text, "data.txt")))


def test_pairs_that_only_begin_like_times_are_libsvm(tmp_path):
    path = save(tmp_path, "1 1:45 2:27 3:31 4:0.5\n0 1:12 2:20 3:33 4:2.5\n", "data.tsv")
    assert Loaded(path).cells["c4"] == [0.5, 2.5]


def test_columns_carry_what_is_known_of_them(tmp_path):
    path = save(tmp_path, ",x,\n1,x,\n")
    first, second, third = Loaded(path, types={"c1": "nominal"}).table.columns
    assert (first.holds, first.declared, first.numbered, first.line) == ("integer", "nominal", True, 2)
    assert (second.holds, [*second.labels], third.holds) == ("text", ["x"], "nothing")
    assert "a word among numbers" in str(refusal(path, types={"c2": "scale"}))
    assert "leave_out names the column 'c9'" in str(refusal(path, leave_out=["c9"]))


@pytest.mark.parametrize(
    "dates",
    [
        ["31/01/2024", "2/3/2024"],
        ["1/31/2024 12:00 AM", "03/02/2024"],
        ["31.01.2024", "2024/03/02"],
        ["31 Jan 2024", "March 2, 2024"],
        ["2024-01-31T00:00:00", "02MAR2024"],
    ],
)
def test_dates_have_one_spelling(tmp_path, dates):
    path = save(tmp_path, "n;day\n" + "".join(f"1;{date}\n" for date in dates))
    assert Loaded(path).cells["day"] == ["2024-01-31", "2024-03-02"]


def test_empty_rows_are_records_unless_the_split_is_by_rows(tmp_path):
    path = save(tmp_path, "a,b\n1,2\n,\nNA,NA\n3,4\n\n")
    by_rows = Loaded(path)
    assert by_rows.cells["a"] == [1, None, 3] and by_rows.notes["empty rows skipped"] == "2"
    assert Loaded(path, "columns").cells["a"] == [1, None, None, 3]
    assert Loaded(save(tmp_path, "\n1\n \n3\n\n"), "columns").cells == {"c1": [None, 1, None, 3, None]}


def test_numbers_are_the_nearest_doubles(tmp_path):
    hard = ["9007199254740993", "2.2250738585072011e-308", "4.9e-324", "1.7976931348623157E308", "+.1", "5."]
    hard += ["1.00000000000000011102230246251565404236316680908203126"]
    nearest = [float(Fraction(text)) for text in hard] * 2000
    assert Loaded(save(tmp_path, "\n".join(hard * 2000))).cells == {"c1": nearest}


@pytest.fixture(scope="module")
def long_table():
    """Rows that fill several chunks, with a column that starts late."""
    numbers = np.random.default_rng(0).normal(size=60_000).tolist()
    notes = ["plain", 'say "so"', "two\nlines, and\n\nmore" + " text" * 20]
    return [[x, notes[at % 3], at if at > 50_000 else None] for at, x in enumerate(numbers)]


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([["x", "note", "late"], *rows])
    return text.getvalue()


def test_blocks_do_not_depend_on_threads(tmp_path, long_table):
    path = save(tmp_path, as_csv(long_table))
    one, four = (Loaded(path, block_values=50_000, threads=threads) for threads in (1, 4))
    assert list(one.cells.values()) == list(map(list, zip(*long_table, strict=True)))
    assert one.table == four.table
    assert [b.values.tobytes() for b in one.blocks] == [b.values.tobytes() for b in four.blocks]


@pytest.mark.parametrize("last", [["SECRET", "plain", 1], [1, 2, 3], [1, "plain"]])
def test_a_fault_in_the_last_line_is_found(tmp_path, long_table, last):
    text = as_csv([*long_table, last])
    error = refusal(save(tmp_path, text), threads=2)
    assert f"line {text.count(chr(10))}:" in str(error) and "SECRET" not in str(error)
    assert error.private


def test_the_decimal_mark_may_show_late(tmp_path):
    whole = "a;b\n" + "1;2\n" * 300_000
    assert Loaded(save(tmp_path, whole + "1,5;2\n"), block_values=10**6).matrix[-1, 0] == 1.5
    assert "line 600003" in str(refusal(save(tmp_path, whole + "1.5;2\n" + whole[4:] + "1,5;2\n")))


@pytest.mark.parametrize(
    ("usual", "late", "read"),
    [
        ("1882", "01882", ["1882", "01882"]),
        ("2.50", '"038.9"', ["2.50", "038.9"]),
        ("7", "9007199254740993", ["7", "9007199254740993"]),
        ("7", "7.5", [7, 7.5]),
        ("1.234", '"1.234,5"', [1234, 1234.5]),
        ("01/02/2024", "01/31/2024", ["2024-01-02", "2024-01-31"]),
        ("2024-01-02", "2024-01-02 10:30", ["2024-01-02", "2024-01-02 10:30:00"]),
    ],
)
def test_a_late_cell_changes_how_the_earlier_ones_are_read(tmp_path, usual, late, read):
    path = save(tmp_path, "n,x\n" + f"1,{usual}\n" * 200_000 + f"1,{late}\n")
    cells = Loaded(path, block_values=50_000, threads=2).cells["x"]
    assert cells == read[:1] * 200_000 + read[1:]


@pytest.mark.parametrize("ids", ["", "00", "P"])
def test_a_repeated_header_fails_every_column(tmp_path, ids):
    with pytest.raises(DataError, match="line 4: the header is repeated"):
        Loaded(save(tmp_path, f"id,sex\n{ids}1,f\n{ids}2,m\nid,sex\n{ids}3,f\n"), header=True)


@pytest.mark.parametrize("zeros", ["", "00"])
@pytest.mark.parametrize(
    "rows", ["Mean,40,70", "Mean,40,70\nSD,1,1", "4 rows selected,,", "Printed by the ward,,\n5,40,70"]
)
def test_a_row_that_is_no_record_fails_every_column(tmp_path, zeros, rows):
    text = "id,age,w\n" + "".join(f"{zeros}{n},40,70\n" for n in range(1, 5))
    with pytest.raises(DataError, match=r"line 6: (a row of totals or a footer|a word among numbers)"):
        Loaded(save(tmp_path, f"{text}{rows}\n"))


@pytest.mark.parametrize("last", ["4,1,<5", "4,1,lost", "<4,1,5"])
def test_a_last_record_may_equal_a_sum(tmp_path, last):
    assert Loaded(save(tmp_path, f"id,died,crp\n1,0,7\n2,1,8\n3,0,9\n{last}\n")).cells["died"] == [0, 1, 0, 1]


def test_dates_that_contradict_the_stated_order(tmp_path):
    assert 'not fit date_order = "mdy"' in str(refusal(save(tmp_path, "a\n13/01/2024\n"), date_order="mdy"))


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.floats(allow_nan=False), st.text("ab ,;\t\"\n'é", max_size=6)), min_size=1, max_size=8
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example([(0.0, ";"), (0.0, ";")], "\t", csv.QUOTE_MINIMAL)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("x", "t"), *rows])
    cells = Loaded(save(tmp_path_factory.getbasetemp(), text.getvalue()), decimal=".").cells
    assert cells == {"x": [x for x, _ in rows], "t": [t.strip() or None for _, t in rows]}


def test_five_thousand_columns(tmp_path):
    matrix = np.random.default_rng(0).integers(0, 1000, (30, 5000)) / 8
    np.savetxt(tmp_path / "wide.csv", matrix, "%.3f", ",")
    assert (Loaded(tmp_path / "wide.csv", block_values=50_000).matrix == matrix).all()


def test_limits(tmp_path):
    assert "line 2: the line is longer" in str(refusal(save(tmp_path, "a\n" + "x" * (2**24 + 1))))
    assert "limit of 100,000" in str(refusal(save(tmp_path, "1," * 100_000 + "1"), header=False))
    many = Loaded(save(tmp_path, "id\n" + "".join(f"p{n}\n" for n in range(100_001))), block_values=10**6)
    assert many.table.columns[0].many and not np.isnan(many.matrix).any()


def test_heavy_libraries_stay_unloaded(tmp_path):
    script = """if True:
        import sys
        from unpooled_worker.sources import Source, read
        assert "pyarrow" not in sys.modules
        for path in sys.argv[1:]:
            read(Source.at(path), lambda block: None, {}, block_values=100, threads=2)
        assert not {"pandas", "openpyxl"} & set(sys.modules)
    """
    path = save(tmp_path, CLEAN + "Dan,1,2.5\n" * 5000)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), tmp_path / "data.parquet")
    others = [tmp_path / "data.parquet", save(tmp_path, "1 1:2\n", "data.svm")]
    subprocess.run([sys.executable, "-c", script, path, *others], check=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_rare_missing_marker_may_first_come_late(tmp_path, threads):
    path = save(tmp_path, "a,b\n" + "1.5,2\n" * 10_000 + "#REF!,.a\nNA,3\n")
    loaded = Loaded(path, block_values=10**6, threads=threads)
    np.testing.assert_array_equal(loaded.matrix[-3:], [[1.5, 2], [np.nan, np.nan], [np.nan, 3]])
    assert loaded.holds == {"a": "float", "b": "integer"}
