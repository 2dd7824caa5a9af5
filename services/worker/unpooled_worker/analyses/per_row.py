"""One statistic for each row, over the columns that hold numbers.

These are plain floats, not masked, and each is about one person. No party with a rule admits the request.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.aggregate import PerRow, PerRowReply
from unpooled.compiled import inline, kernel
from unpooled.protocol.errors import UsageError
from unpooled.protocol.messages import Operation
from unpooled_worker.aggregates.sorted_scan import flipped
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.pages import COLUMNS, ROWS, Page
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import ABSENT
from unpooled_worker.tables.table import Table

_COUNT, _SUM, _SQUARES, _LEAST, _MOST = range(5)  # sums and squares are of the distances from a centre
_NO_CENTRES = np.zeros(0)
_BLOCK_ROWS = 4096  # their running sums stay in the cache


@inline
def _step(what: int, high: float, low: float, value: float, centre: float, times: int) -> tuple[float, float]:
    """A row's running value and its rounding error, after so many more of this value."""
    if what >= _LEAST:
        value = value if what == _LEAST else -value
        return value if value < high or high != high else high, 0.0
    term = 1.0 if what == _COUNT else value - centre if what == _SUM else (value - centre) ** 2
    term = times * term if value == value else 0.0
    total = high + term
    seen = total - high
    return total, low + ((high - (total - seen)) + (term - seen))


@inline
def _store(out: Any, row: int, high: float, low: float) -> None:
    low = low if low == low else 0.0  # an infinite sum has no rounding error
    if out.shape[1] == 1:
        out[row, 0] = high + low
    else:
        out[row, 0], out[row, 1] = high, low


@inline
def _sweep(what: int, values: Any, begins: Any, start: int, centres: Any, high: Any, low: Any) -> None:
    """Four columns at a time, so that memory is read in four streams."""
    whole = len(begins) - len(begins) % 4
    for at in range(0, whole, 4):
        one, two = values[begins[at] + start :], values[begins[at + 1] + start :]
        three, four = values[begins[at + 2] + start :], values[begins[at + 3] + start :]
        for row in range(len(high)):
            h, e = _step(what, high[row], low[row], one[row], centres[row], 1)
            h, e = _step(what, h, e, two[row], centres[row], 1)
            h, e = _step(what, h, e, three[row], centres[row], 1)
            high[row], low[row] = _step(what, h, e, four[row], centres[row], 1)
    for begin in begins[whole:]:
        one = values[begin + start :]
        for row in range(len(high)):
            high[row], low[row] = _step(what, high[row], low[row], one[row], centres[row], 1)


@kernel("i8 f8[:] i8[:] f8[:] !f8[::]")
def _fold_dense(what: int, values: Any, begins: Any, centres: Any, out: Any) -> None:
    scratch = np.zeros((3, _BLOCK_ROWS))
    for start in range(0, len(out), _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, len(out) - start)
        high, low, centre = scratch[0, :rows], scratch[1, :rows], scratch[2, :rows]
        for row in range(rows):
            high[row], low[row] = np.nan if what >= _LEAST else 0.0, 0.0
            centre[row] = centres[start + row] if len(centres) else 0.0
        # With a constant in each call, each loop has no branch and is vectorised.
        if what == _SUM:
            _sweep(_SUM, values, begins, start, centre, high, low)
        elif what == _SQUARES:
            _sweep(_SQUARES, values, begins, start, centre, high, low)
        elif what == _COUNT:
            _sweep(_COUNT, values, begins, start, centre, high, low)
        else:
            _sweep(max(what, _LEAST), values, begins, start, centre, high, low)
        for row in range(rows):
            _store(out, start + row, high[row], low[row])


@kernel("i8 f8[:] i8[:] b1[:] i8 f8[:] !f8[::]")
def _fold_sparse(
    what: int, values: Any, starts: Any, wanted: Any, width: int, centres: Any, out: Any
) -> None:
    for row in range(len(out)):
        high, low, zeros = np.nan if what >= _LEAST else 0.0, 0.0, width
        centre = centres[row] if len(centres) else 0.0
        for at in range(starts[row], starts[row + 1]):
            if wanted[at]:
                high, low = _step(what, high, low, values[at], centre, 1)
                zeros -= 1
        if zeros:
            high, low = _step(what, high, low, 0.0, centre, zeros)
        _store(out, row, high, low)


def fold_rows(page: Page, what: int, slots: Integers, centres: Floats, width: int) -> Floats:
    """Of a dense column page or a sparse row page: each row's value and, at width 2, its error."""
    centres, out = centres[page.first_row :][: page.rows], np.empty((page.rows, width))
    if page.sparse:
        wanted = np.isin(page.arrays["indices"], slots)
        _fold_sparse(what, page.values, page.starts, wanted, len(slots), centres, out)
    else:
        _fold_dense(what, page.values, page.bounds(slots)[0], centres, out)
    return out


class _Folder:
    """Folds this party's columns and, where it has only part of each row, combines them in rank order."""

    def __init__(self, rows: Rows, slots: Integers) -> None:
        self._data, self._slots, agreed = rows, slots, rows.table.agreed
        self._apart = agreed.split == "rows"
        self._own = slice(agreed.first_row, agreed.first_row + rows.own)
        self._rows = self._own.stop if self._apart else agreed.rows

    def _combined(self, part: NDArray[Any], op: Operation, root: int | None) -> NDArray[Any]:
        return part if self._apart else self._data.table.pool.group.allreduce(part, op, root)

    def _folded(self, what: int, centres: Floats, width: int) -> Floats:
        folded, at, data = np.empty((self._rows, width)), self._own.start, self._data
        folded[:at] = folded[self._own.stop :] = np.nan if what >= _LEAST else 0
        kind = ROWS if data.table.shard.table.sparse else COLUMNS
        for part in data.map(fold_rows, what, self._slots, centres[self._own], width, kind=kind):
            folded[at : at + len(part)] = part
            at += len(part)
        return folded

    def total(self, what: int, root: int | None = 0, centres: Floats = _NO_CENTRES) -> Floats:
        if self._apart or what == _COUNT:
            return self._combined(self._folded(what, centres, 1)[:, 0], "sum", root)
        pairs = self._combined(self._folded(what, centres, 2).view(np.complex128)[:, 0], "compensated", root)
        total: Floats = pairs.real + pairs.imag
        np.copyto(total, pairs.real, where=np.isnan(total))
        return total

    def extreme(self, what: int) -> Floats:
        least = self._folded(what, _NO_CENTRES, 1)[:, 0]
        least[np.isnan(least)] = np.nan  # with its sign cleared, its key is above every number's
        least = flipped(self._combined(flipped(least.view(np.int64)), "min", 0)).view(np.float64)
        return np.asarray(least + 0.0 if what == _LEAST else 0.0 - least)


@np.errstate(all="ignore")
def compute(request: PerRow, table: Table, release: Release) -> PerRowReply:
    if table.agreed.personal:
        raise UsageError(
            "with `person`, rows are kept by person and not in order, so there is no figure per row"
        )
    columns = table.require_open(table.columns.numeric(request.columns))
    rows = Rows.of(table, columns)
    slots = rows.slots[columns]
    folder, statistic = _Folder(rows, slots[slots != ABSENT]), request.statistic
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
    sends = table.agreed.split == "rows" or table.pool.group.rank == 0  # else rank 0 has them all
    return PerRowReply(figures=release.within_limits(values if sends else []), joint=False)
