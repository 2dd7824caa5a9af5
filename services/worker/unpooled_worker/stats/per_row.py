"""One statistic for each row, over the columns that hold numbers.

These are plain floats, not masked: the tracker sees each party's part, so all must allow them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.errors import PolicyError
from unpooled.replies import Reply, Rows
from unpooled.requests import PerRow
from unpooled.wire.messages import Operation
from unpooled_worker.compiled import inline, kernel
from unpooled_worker.job import Analysis, Job
from unpooled_worker.layout import ABSENT
from unpooled_worker.pages.kinds import COLUMNS
from unpooled_worker.pages.page import Page

from .sorted_scan import Floats, Integers, flipped

_COUNT, _SUM, _SQUARES, _LEAST, _MOST = range(5)  # sums and squares are of the distances from a centre
_BLOCK_ROWS = 1024  # their running sums stay in the fastest cache


@inline
def _add(high: Any, low: Any, row: int, term: float) -> None:
    total = high[row] + term
    seen = total - high[row]
    low[row] += (high[row] - (total - seen)) + (term - seen)
    high[row] = total


@inline
def _fold(what: int, values: Any, centres: Any, high: Any, low: Any) -> None:
    """A loop for each case, so that each is vectorised."""
    if what == _COUNT:
        for row in range(len(values)):
            high[row] += values[row] == values[row]
    elif what == _SUM:
        for row in range(len(values)):
            _add(high, low, row, values[row] - centres[row] if values[row] == values[row] else 0.0)
    elif what == _SQUARES:
        for row in range(len(values)):
            _add(high, low, row, (values[row] - centres[row]) ** 2 if values[row] == values[row] else 0.0)
    else:
        sign = 1.0 if what == _LEAST else -1.0
        for row in range(len(values)):
            high[row] = np.fmin(high[row], sign * values[row])


@kernel("i8 f8[:] i8[:] f8[:] !f8[:] !f8[:]")
def _fold_dense(what: int, values: Any, begins: Any, centres: Any, high: Any, low: Any) -> None:
    for start in range(0, len(high), _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, len(high))
        for begin in begins:
            _fold(
                what,
                values[begin + start : begin + stop],
                centres[start:stop],
                high[start:stop],
                low[start:stop],
            )


@kernel("i8 f8[:] i4[:] i8[:] i8[:] f8[:] !f8[:] !f8[:] !i8[:]")
def _fold_sparse(
    what: int, values: Any, rows: Any, begins: Any, ends: Any, centres: Any, high: Any, low: Any, stored: Any
) -> None:
    for column in range(len(begins)):
        for at in range(begins[column], ends[column]):
            row = rows[at]
            stored[row] += 1
            _fold(what, values[at : at + 1], centres[row:], high[row:], low[row:])


def fold_rows(page: Page, what: int, slots: Integers, centres: Floats | None) -> tuple[int, Floats, Floats]:
    """The page's first row, and each row's running value with its rounding error."""
    centres = np.zeros(page.rows) if centres is None else centres[page.first_row :][: page.rows]
    high, low = np.full(page.rows, np.nan if what >= _LEAST else 0.0), np.zeros(page.rows)
    begins, ends = page.bounds(slots)
    stored: Any
    if page.sparse:
        stored = np.zeros(page.rows, np.int64)
        _fold_sparse(what, page.values, page.arrays["indices"], begins, ends, centres, high, low, stored)
    else:
        stored = np.count_nonzero(ends > begins)
        _fold_dense(what, page.values, begins[ends > begins], centres, high, low)
    if np.any(zeros := len(slots) - stored):
        if what >= _LEAST:
            high = np.fmin(high, np.where(zeros > 0, 0.0, np.nan))
        else:
            with np.errstate(all="ignore"):
                low += zeros * (-centres) ** what
    return page.first_row, high, low


class _Folder:
    """Folds this party's columns and, where it has only part of each row, combines them in rank order."""

    def __init__(self, job: Job, slots: Integers) -> None:
        self._job, self._slots, agreed = job, slots, job.data.agreed
        self._apart = agreed.split == "rows"
        self._own = slice(agreed.first_row, agreed.first_row + job.data.shard.table.rows)
        self._rows = self._own.stop if self._apart else agreed.rows

    def _combined(self, part: NDArray[Any], op: Operation, root: int | None) -> NDArray[Any]:
        return part if self._apart else self._job.pool.group.allreduce(part, op, root)

    def _pages(self, what: int, centres: Floats | None = None) -> Any:
        for first, high, low in self._job.data.map(COLUMNS, fold_rows, what, self._slots, centres):
            yield slice(self._own.start + first, self._own.start + first + len(high)), high, low

    def total(self, what: int, root: int | None = 0, centres: Floats | None = None) -> Floats:
        pages = self._pages(what, None if centres is None else centres[self._own])
        if self._apart or what == _COUNT:
            totals = np.zeros(self._rows)
            for rows, high, low in pages:
                totals[rows] = _rounded(high, low)
            return self._combined(totals, "sum", root)
        pairs = np.zeros(self._rows, np.complex128)
        for rows, high, low in pages:
            pairs.real[rows], pairs.imag[rows] = high, low
        pairs = self._combined(pairs, "compensated", root)
        return _rounded(pairs.real, pairs.imag)

    def extreme(self, what: int) -> Floats:
        least = np.full(self._rows, np.nan)
        for rows, high, _ in self._pages(what):
            least[rows] = high
        least[np.isnan(least)] = np.nan  # with its sign cleared, its key is above every number's
        least = flipped(self._combined(flipped(least.view(np.int64)), "min", 0)).view(np.float64)
        return np.asarray(least + 0.0 if what == _LEAST else 0.0 - least)


def _rounded(high: Floats, low: Floats) -> Floats:
    total = high + low
    np.copyto(total, high, where=np.isnan(total))  # an infinite sum has no rounding error
    return total


def _screen(request: PerRow, job: Job) -> Integers:
    if not job.rules.per_row:
        raise PolicyError("a party's policy releases nothing per row; every party must set per_row = true")
    agreed = job.data.agreed
    asked = agreed.columns.numeric(request.columns)
    job.data.require_open(asked)
    slots: Integers = agreed.slots[asked]
    return slots.compress(slots != ABSENT)


@np.errstate(all="ignore")
def _compute(request: PerRow, job: Job, slots: Integers) -> Reply[Rows]:
    folder, statistic = _Folder(job, slots), request.statistic
    if statistic in ("min", "max"):
        values = folder.extreme(_LEAST if statistic == "min" else _MOST)
    elif statistic == "mean":
        values = folder.total(_SUM) / folder.total(_COUNT)
    elif statistic in ("var", "std"):
        count = folder.total(_COUNT, None)
        means = folder.total(_SUM, None) / count
        # The mean is rounded, so the distances from it do not quite add up to 0.
        squares, drift = (folder.total(what, None, means) for what in (_SQUARES, _SUM))
        variance = np.where(count > 1, np.maximum(squares - drift * (drift / count), 0) / (count - 1), np.nan)
        values = np.sqrt(variance) if statistic == "std" else variance
    else:
        values = folder.total({"count": _COUNT, "sum": _SUM, "sumsq": _SQUARES}[statistic])
    return Reply(Rows(rows=job.data.agreed.rows), values, joint=job.data.agreed.split != "rows")


PER_ROW = Analysis(_screen, _compute)
