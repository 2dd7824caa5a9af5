"""Files that other people published, against plain Python's reading of them."""

import csv
import json

import numpy as np
from reading_helpers import Loaded, refusal


def by_hand(lines):
    def cell(text):
        try:
            return None if text in ("", "?", ".") else float(text)
        except ValueError:
            return text

    rows = [[cell(text.strip()) for text in row] for row in csv.reader(lines) if row]
    return list(map(list, zip(*rows, strict=True)))


def test_delimited_files(shared):
    data = shared / "data"
    paths = [
        *data.glob("heart/*"),
        *data.glob("adult/*"),
        *data.glob("univar/*_n*/*"),
        data / "trial/opt.csv",
    ]
    assert len(paths) > 40
    for path in paths:
        lines = path.read_text().splitlines()[path.name in ("adult.test", "opt.csv") :]
        read = list(Loaded(path, block_values=100_000).cells.values())
        assert read == [[None if cell != cell else cell for cell in column] for column in by_hand(lines)], (
            path
        )


def test_nist(shared):
    folder = shared / "data/nist"
    for entry in json.loads((folder / "certified.json").read_text()).values():
        path = folder / entry["file"]
        expected = np.loadtxt(path, skiprows=entry["data_start_line"] - 1, ndmin=2)
        assert np.array_equal(Loaded(path).matrix, expected) and len(expected) == entry["n"]


def test_systemds_matrices(shared):
    folder = shared / "data/univar/formats"
    expected = np.loadtxt(folder / "matrix.csv", delimiter=",")
    for name in "matrix.csv", "matrix_header.csv", "matrix_sparse.csv", "matrix.ijv", "matrix.mtx":
        assert np.array_equal(Loaded(folder / name).matrix, expected)
    for name in "zero.ijv", "zero.mtx":
        assert np.array_equal(Loaded(folder / name).matrix, np.zeros((2, 2)))


def test_libsvm_files(shared):
    folder = shared / "data/libsvm"
    for name in "agaricus.txt.test", "heart_scale", "svmlight_classification.txt", "svmlight_long_qid.txt":
        lines = [
            words
            for line in (folder / name).read_text().splitlines()
            if (words := line.split("#")[0].split())
        ]
        rows = [dict(pair.split(":") for pair in [f"label:{label}", *pairs]) for label, *pairs in lines]
        cells = Loaded(folder / name, block_values=10_000).cells
        assert {key for row in rows for key in row} <= {column.removeprefix("c") for column in cells}
        for column, values in cells.items():
            assert values == [float(row.get(column.removeprefix("c"), 0)) for row in rows]
    assert Loaded(folder / "svmlight_multilabel.txt").cells["label"] == ["1,0", "2", None, "1,2"]
    assert "column 'label', line 1: a word" in str(refusal(folder / "svmlight_invalid.txt"))
    assert "do not ascend" in str(refusal(folder / "svmlight_invalid_order.txt"))
