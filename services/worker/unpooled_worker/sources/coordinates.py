"""Matrices listed as `row column value` in any order: SystemDS's i-j-v, and MatrixMarket."""

import bisect
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.errors import DataError, StorageError

from . import tokens
from .arrays import Floats, Integers, matches, to_arrow, words_of
from .job import Job, state
from .sparse import SparseTable
from .streams import Lines, body

MAX_ROWS = 2**36
_LEAST_RUN_ENTRIES = 2**16


class _Matrix(NamedTuple):
    rows: int
    width: int
    first_line: int = 1
    has_values: bool = True
    mirror: int = 0  # the factor from a cell to its image across the diagonal, if that is implied


class _Cells(NamedTuple):
    cells: Integers  # row * width + column, from 0
    lines: Integers
    values: Floats


def read_ijv(job: Job, shape: tuple[int, int], nonzero: int, table: SparseTable) -> None:
    listed = _read(job, _Matrix(*shape), table)
    if listed < nonzero:
        raise job.error(f"its .mtd file states {nonzero:,} entries, but it has {listed:,}; is it cut short?")


def read_matrixmarket(job: Job, head: list[str], table: SparseTable) -> None:
    match "".join(head[:1]).lower().split():
        case [
            "%%matrixmarket",
            "matrix",
            "coordinate",
            "real" | "double" | "integer" | "pattern" as field,
            "general" | "symmetric" | "skew-symmetric" as symmetry,
        ]:
            mirror = {"general": 0, "symmetric": 1, "skew-symmetric": -1}[symmetry]
        case _:
            raise job.error("the banner is not that of a real MatrixMarket matrix in coordinate layout", 1)
    line, sizes = next(
        ((at, text.split()) for at, text in enumerate(head, 1) if text.strip()[:1] not in "%"), (0, [])
    )
    if len(sizes) != 3 or not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise job.error("the numbers of rows, columns and entries must follow the banner", line)
    rows, width, stated = map(int, sizes)
    if mirror and rows != width:
        raise job.error("a symmetric matrix must be square", line)
    listed = _read(job, _Matrix(rows, width, line + 1, field != "pattern", mirror), table)
    if listed != stated:
        raise job.error(f"it states {stated:,} entries, but has {listed:,}; correct one", line)


def _read(job: Job, matrix: _Matrix, table: SparseTable) -> int:
    """Sort the entries by row, through temporary files. Returns how many the file lists."""
    if matrix.rows > MAX_ROWS:
        raise job.error(f"{matrix.rows:,} rows are more than the limit of {MAX_ROWS:,}")
    table.begin(job, matrix.width)
    listed, bounds = 0, [0, 0]  # an empty first run, so that there always is one
    with ExitStack() as stack:
        try:
            files = [
                stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=job.scratch))
                for _ in _Cells._fields
            ]
            for count, run in _sorted_runs(job, matrix, table):
                listed += count
                bounds.append(bounds[-1] + len(run.cells))
                for file, part in zip(files, run, strict=True):
                    part.tofile(file)
        except OSError as error:
            cause = f"{job.path.name}: its entries cannot be sorted in the temporary folder (TMPDIR)"
            raise StorageError(f"{cause}: {error.strerror or 'the disk is full'}") from None
        kinds = (np.int64, np.int64, np.float64)
        spilled: list[NDArray[Any]] = [
            np.asarray(np.memmap(file, kind, "r")) if bounds[-1] else np.zeros(0, kind)
            for file, kind in zip(files, kinds, strict=True)
        ]
        _merge(job, matrix, [_Cells(*(p[a:b] for p in spilled)) for a, b in pairwise(bounds)], table)
    return listed


def _sorted_runs(job: Job, matrix: _Matrix, table: SparseTable) -> Iterator[tuple[int, _Cells]]:
    waiting: list[_Cells] = []
    listed = 0
    with closing(body(job, matrix.first_line)) as runs:
        for run in runs:
            count, entries = _parse(job, matrix, run, table)
            waiting.append(entries)
            listed += count
            if listed >= max(job.block_values, _LEAST_RUN_ENTRIES):
                yield listed, _in_order(waiting)
                waiting, listed = [], 0
    if waiting:
        yield listed, _in_order(waiting)


def _in_order(parts: list[_Cells]) -> _Cells:
    cells, lines, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(cells, kind="stable")
    return _Cells(cells[order], lines[order], values[order])


def _merge(job: Job, matrix: _Matrix, runs: list[_Cells], table: SparseTable) -> None:
    def before(row: int) -> list[int]:
        return [int(run.cells.searchsorted(row * matrix.width)) for run in runs]

    start = 0
    while start < matrix.rows:
        firsts = before(start)
        most = sum(firsts) + max(job.block_values, _LEAST_RUN_ENTRIES)
        past = bisect.bisect(range(matrix.rows + 1), most, lo=start, key=lambda row: sum(before(row)))
        stop = max(start + 1, past - 1)
        spans = zip(runs, firsts, before(stop), strict=True)
        cells, lines, values = _in_order([_Cells._make(part[a:b] for part in run) for run, a, b in spans])
        if len(twice := np.flatnonzero(np.diff(cells) == 0)):
            first, second = sorted(lines[twice[0] : twice[0] + 2])
            raise job.error(f"line {first} gives the same cell; remove one of them", second)
        rows, slots = np.divmod(cells, max(1, matrix.width))
        table.add(stop - start, rows - start, slots, values)
        start = stop


def _parse(job: Job, matrix: _Matrix, run: Lines, table: SparseTable) -> tuple[int, _Cells]:
    texts, lines = tokens.content(run, "%")

    def refuse(at: int, cause: str, column: str = "") -> DataError:
        return job.error(cause, lines[at], column, f"the line is {texts[at].as_py()!r}")

    words, counts = words_of(texts)
    each = 2 + matrix.has_values
    if (counts != each).any():
        raise refuse(int((counts != each).argmax()), f"an entry must be {each} numbers; correct it")
    rows, slots = (
        tokens.indices(
            words.take(to_arrow(np.arange(field, len(words), each))),
            lambda at: refuse(at, "a row or column is not a whole number from 1; correct it"),
        )
        - 1
        for field in (0, 1)
    )
    # SystemDS writes "0 0 0" for a matrix that has no entries.
    real = (
        (rows != -1) | (slots != -1) | ~matches(texts, r"\s*0\s+0\s+0(\.0)?\s*")
        if (rows < 0).any()
        else rows >= 0
    )
    if (outside := real & ((rows < 0) | (rows >= matrix.rows) | (slots < 0) | (slots >= matrix.width))).any():
        shape = f"{matrix.rows:,} x {matrix.width:,}"
        raise refuse(int(outside.argmax()), f"the entry lies outside the {shape} matrix, counted from 1")
    origin = np.flatnonzero(real)
    rows, slots, factors = rows[origin], slots[origin], np.ones(len(origin))
    if matrix.mirror:
        off = rows != slots
        rows, slots = np.append(rows, slots[off]), np.append(slots, rows[off])
        origin, factors = np.append(origin, origin[off]), np.append(factors, matrix.mirror * factors[off])
    kept = table.keeps(slots)
    rows, slots, origin, values = rows[kept], slots[kept], origin[kept], factors[kept]
    if matrix.has_values:
        cause = f"a word among numbers; correct it, or {state('it as missing')}"
        values *= tokens.values(
            job.source,
            words.take(to_arrow(origin * each + 2)),
            lambda at: refuse(origin[at], cause, table.name(slots[at])),
        )
    return int(real.sum()), _Cells(
        rows * matrix.width + slots, lines[origin], table.mark_missing(slots, values)
    )
