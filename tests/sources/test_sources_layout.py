"""Rare separators, headers of several rows, and text that was wiped."""

import pytest
from reading_helpers import Loaded, refusal, save


@pytest.mark.parametrize("mark", "^~\x1f\x01")
@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("id^sex\n1^F\n2^M\n", {"id": [1, 2], "sex": ["F", "M"]}),
        (
            "Export\n\nid^kg^who\n1^70,5^Li, A\n2^80,5^Wu, B\n",
            {"id": [1, 2], "kg": [70.5, 80.5], "who": ["Li, A", "Wu, B"]},
        ),
        ("1^2^3\n4^5^6\n", {"c1": [1, 4], "c2": [2, 5], "c3": [3, 6]}),
    ],
)
def test_rare_separators(tmp_path, mark, text, cells):
    assert Loaded(save(tmp_path, text.replace("^", mark))).cells == cells


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("name\nLI^ANN\nLI^ANN\n", {"name": ["LI^ANN"] * 2}),
        ("band\n10~19\n10~19\n", {"band": ["10~19"] * 2}),
        ("kg/m^2\n20\n30\n", {"kg/m^2": [20, 30]}),
        ("a^b,n\nx^y,1\nx^y,2\n", {"a^b": ["x^y"] * 2, "n": [1, 2]}),
    ],
)
def test_labels_with_such_marks_stay_whole(tmp_path, text, cells):
    assert Loaded(save(tmp_path, text)).cells == cells


def test_a_mark_that_reads_both_ways(tmp_path):
    assert 'separator = "~"' in str(refusal(save(tmp_path, "10~19\n20~29\n")))
    assert "line 3: a ragged row" in str(refusal(save(tmp_path, "a^b^c\n1^2^3\n4^5\n6^7^8\n")))


@pytest.mark.parametrize(
    ("header", "second", "record"),
    [
        ("arm,sex", "Trial arm,Sex at birth", "A,F"),
        ("q1,q2", 'Do you smoke?,"Where do\nyou live?"', "no,town"),
        ("id,age", "Record,Age in years", "1,40"),
        ("id,weight", ",kg", "1,70"),
        ("name,seen", "Full name,Date of visit", "Ann,2024-01-31"),
        ("arm,sex", "arm,sex", "A,F"),
    ],
)
def test_a_second_header_row_is_refused_until_stated(tmp_path, header, second, record):
    path = save(tmp_path, f"{header}\n{second}\n" + f"{record}\n" * 3)
    assert "header_rows = 2" in str(refusal(path, header=True))
    refusal(path)
    assert Loaded(path, header_rows=1).table.rows == 4
    assert (
        Loaded(path, header_rows=2).cells == Loaded(save(tmp_path, f"{header}\n" + f"{record}\n" * 3)).cells
    )


@pytest.mark.parametrize(
    "text",
    [
        "ward,sex\nNorth,F\nSouth,M\nSouth,M\n",
        "name,age\nAnn,unknown\nBob,40\nCy,50\n",
        "crp,alt\n<5,<10\n7,20\n8,30\n",
        "ward,note\nWard A,fell out of bed twice\nWard B,none\nWard B,none\n",
    ],
)
def test_an_odd_first_record_is_a_record(tmp_path, text):
    assert Loaded(save(tmp_path, text), header=True).table.rows == 3


def test_qualtrics_headers_are_known(tmp_path):
    text = 'Q1,Q2\nYour age,"Smoke,\never?"\n"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"\n40,no\n'
    assert Loaded(save(tmp_path, text)).cells == {"Q1": [40], "Q2": ["no"]}


@pytest.mark.parametrize(
    "text",
    [
        "id,age,homeless\n1,40,homeless\n2,50,housed\n",
        "sex,age,homeless\nF,40,homeless\nM,50,housed\n",
        "sex,arm,homeless\nF,A,homeless\nM,B,housed\n",
    ],
)
def test_a_column_named_after_one_of_its_labels(tmp_path, text):
    assert Loaded(save(tmp_path, text)).cells["homeless"] == ["homeless", "housed"]


def test_a_name_that_recurs_with_too_little_else_is_refused(tmp_path):
    assert "header = true" in str(refusal(save(tmp_path, "sex,homeless\nF,homeless\nM,housed\n")))
    assert Loaded(save(tmp_path, "F,homeless\nF,housed\nM,homeless\n")).table.rows == 3


TEXT = b"id,note\n" + b"".join(b"%d,some text\n" % n for n in range(100_000))


@pytest.mark.parametrize(
    ("start", "size"), [(8192, 4096), (2**20 - 9, 4096), (503, 64), (-4096, 4096), (-3, 3)]
)
def test_nul_bytes_in_place_of_rows(tmp_path, start, size):
    start %= len(TEXT)
    path = save(tmp_path, TEXT[:start] + bytes(size) + TEXT[start + size :])
    line = TEXT.count(b"\n", 0, start) + 1
    assert f"line {line}: NUL bytes" in str(refusal(path))
    assert Loaded(path, last_line=line - 1, block_values=10**6).table.rows == line - 2


def test_nul_bytes_that_pad_a_cell(tmp_path):
    path = save(tmp_path, b"n,ward\n1,North" + bytes(20) + b"\n2\0,South\n")
    assert Loaded(path).cells == {"n": [1, 2], "ward": ["North", "South"]}
