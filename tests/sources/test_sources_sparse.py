"""LIBSVM, i-j-v and MatrixMarket."""

import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from reading_helpers import Loaded, refusal, save

BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize(
    ("text", "stated", "cells"),
    [
        ("+1 2:5 # why\n\n-1\n", {}, {"label": [1, -1], "c1": [0, 0], "c2": [5, 0]}),
        ("1 qid:7 0:2\n", {}, {"label": [1], "qid": [7], "c0": [2]}),
        ("1 1:2\n", {"index_base": 0}, {"label": [1], "c0": [0], "c1": [2]}),
        ("0 1:nan\n 1:NA\n", {}, {"label": [0, None], "c1": [None, None]}),
        ("1 1:oops 2:-9\n", {"leave_out": ["c1"], "missing": [-9]}, {"label": [1], "c2": [None]}),
        ("1 1:2\n", {"names": ["x", "y"]}, {"label": [1], "x": [2], "y": [0]}),
        ("a 1:2\nb\n", {"format": "libsvm", "types": {"label": "text"}}, {"label": ["a", "b"], "c1": [2, 0]}),
    ],
)
def test_libsvm(tmp_path, text, stated, cells):
    loaded = Loaded(save(tmp_path, text, "data.txt"), **stated)
    assert loaded.cells == cells
    assert loaded.table.open_ended == loaded.table.columns[-1].numbered == ("names" not in stated)


@pytest.mark.parametrize(
    ("text", "stated", "said"),
    [
        ("1 1:1\n1 3:SECRET\n", {}, "column 'c3', line 2: a word among numbers"),
        ("1 1:1\n1 SECRET\n", {}, "line 2: an entry is not index:value"),
        ("1 1:1\n1 -2:1\n", {}, "line 2: an index is not a whole number"),
        ("1 1:1 1:2\n", {}, "line 1: the indices do not ascend"),
        ("1 qid:1 1:1\n1 1:1\n", {}, "line 2: some lines have a qid"),
        ("1 99999999999:1\n", {}, "past the limit"),
        ("1 0:1\n", {"index_base": 1}, "an index is 0"),
        ("1 1:1\n", {"missing": [0]}, "0 cannot mark missing values"),
        (BANNER + "2 2 1\n1 2 SECRET\n", {}, "column 'c2', line 3: a word among numbers"),
        (BANNER + "2 2 1\n3 1 1\n", {}, "line 3: the entry lies outside"),
        (BANNER + "2 2 1\n0 1 1\n", {}, "line 3: the entry lies outside"),
        (BANNER + "2 2 2\n1 1 1\n1 1 2\n", {}, "line 4: line 3 gives the same cell"),
        (BANNER + "2 2 2\n1 1 1\n", {}, "states 2 entries, but has 1"),
        (BANNER + "2 2 1\n1 1\n", {}, "line 3: an entry must be 3 numbers"),
        (BANNER.replace("coordinate", "array") + "1 1\n1\n", {}, "coordinate layout"),
    ],
)
def test_refusals(tmp_path, text, stated, said):
    message = str(refusal(save(tmp_path, text, "data.txt"), **stated))
    assert said in message and "SECRET" not in message


def test_a_wide_file_costs_by_its_entries(tmp_path):
    loaded = Loaded(save(tmp_path, "".join(f"1 {n}:2 100000:3\n" for n in range(1, 3001))), block_values=4000)
    assert len(loaded.names) == 100_001
    assert [block.values.size for block in loaded.blocks] == [3999, 3999, 1002]


def test_ijv_in_any_order(tmp_path):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(20_000, 20)) * (rng.random((20_000, 20)) < 0.4)
    matrix[-5:] = 0
    entries = [f"{i + 1} {j + 1} {matrix[i, j]}\n" for i, j in rng.permutation(np.argwhere(matrix)).tolist()]
    path = save(tmp_path, "".join(entries), "m.ijv")
    assert "m.ijv.mtd" in str(refusal(path))
    save(tmp_path, json.dumps({"format": "text", "rows": 20_000, "cols": 20}), "m.ijv.mtd")
    assert (Loaded(path, block_values=30_000).matrix == matrix).all()


def test_a_block_of_empty_rows_is_bounded(tmp_path):
    loaded = Loaded(save(tmp_path, BANNER + "5000000 1 1\n5000000 1 2\n"))
    assert [block.rows for block in loaded.blocks] == [2**21, 2**21, 5_000_000 - 2**22]


@pytest.mark.parametrize(
    ("sign", "options"),
    [
        (2, {}),
        (1, {"symmetry": "symmetric"}),
        (-1, {"symmetry": "skew-symmetric"}),
        (2, {"field": "pattern"}),
    ],
)
def test_matrixmarket_agrees_with_scipy(tmp_path, sign, options):
    half = scipy.sparse.random(9, 9, 0.3, random_state=0)
    scipy.io.mmwrite(path := tmp_path / "m.mtx", half + sign * half.T, comment="a remark", **options)
    assert (Loaded(path, block_values=10).matrix == scipy.io.mmread(path, spmatrix=False).toarray()).all()


def test_a_described_csv(tmp_path):
    path = save(tmp_path, "1,,gone\n,,\n")
    described = {"format": "csv", "default": 7, "naStrings": ["gone"]}
    save(tmp_path, json.dumps(described), "data.csv.mtd")
    assert Loaded(path).cells == {"c1": [1, 7], "c2": [7, 7], "c3": [None, 7]}
    assert Loaded(path, missing=[""]).cells["c1"] == [1, None]
    assert Loaded(save(tmp_path, ",\n,\n")).cells == {"c1": [7, 7], "c2": [7, 7]}
    save(tmp_path, json.dumps(described | {"rows": 3}), "data.csv.mtd")
    assert "states 3 rows, but it has 2" in str(refusal(path))
    save(tmp_path, json.dumps({"format": "binary"}), "data.csv.mtd")
    assert str(refusal(path)).startswith("data.csv.mtd: format")
