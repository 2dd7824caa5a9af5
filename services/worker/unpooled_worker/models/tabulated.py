"""Rows from which an analysis makes counts and means of its own, and their way through the release step."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.aggregates.binned import binned_sums
from unpooled_worker.aggregates.products import eighth_root
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release
from unpooled_worker.tables.coding import Factor, slot_of
from unpooled_worker.tables.row_keys import key_sum
from unpooled_worker.tables.rows import Rows

COUNT_STEP = 5
_KINDS = float, bool, float, float, bool, bool  # of the fields below


class RawFigures(NamedTuple):
    """The others broadcast to the shape of the values."""

    values: Any
    enough: Any  # people are behind each; any other is withheld
    errors: Any = 0
    moves: Any = COUNT_STEP  # by one person, at most
    rounded: Any = True  # it could give a small count back
    moment: bool = False  # of the column


class Tabulated:
    def __init__(self, rows: Rows, release: Release) -> None:
        self.rows, self._release = rows, release
        every = Rows.of(rows.table, np.zeros(0, np.int64))
        count, total = rows.table.pool.together(lambda: rows.count, lambda: every.count)
        counted = Counts(
            np.array([count]), total, lambda: np.array([sum(rows.map(key_sum, kind=rows.keyed))])
        )
        self.counts = release.counts(rows, counted)[:, 0]  # used, and left out
        self.people = release.people(rows, self.counts[:1])
        self.too_few = rows.people < rows.table.limits.min_people

    def released(
        self, findings: Sequence[RawFigures], factors: Sequence[Factor] = (), column: int | None = None
    ) -> list[Figures]:
        """They rest on the people at each level of the `factors`, and may hold the spread of a `column`."""
        rows, shapes = self.rows, [np.shape(finding.values) for finding in findings]
        values, enough, errors, moves, rounded, moment = (
            np.concatenate(
                [
                    np.broadcast_to(np.asarray(own, kind), shape).ravel()
                    for own, shape in zip(field, shapes, strict=True)
                ],
            )
            for field, kind in zip(zip(*findings, strict=True), _KINDS, strict=True)
        )
        columns: Integers = np.array([] if column is None else [column], np.int64)
        none = np.zeros(len(values), np.int64)
        found = Estimates(
            values=values,
            people=np.where(enough, rows.people, 1),
            rows=rows,
            counted=self.counts[0],
            profile=rows.profile(rows.values(columns), 2),
            profiled=columns,
            columns=np.where(moment & bool(len(columns)), 0, -1)[None],
            basis=lambda: Basis(none, none + rounded, np.zeros((2, len(values)))),
            influence=lambda: (errors, moves),
            factors=[(slot_of(rows.slots, factor.column), factor.coder) for factor in factors],
        )
        figures, start = self._release.estimates(found), 0
        least = rows.table.limits.min_people  # a rounded count must not pass for a small one
        low = (moves == COUNT_STEP) & (errors == 0) & (values >= least) & (figures.values < least)
        figures = figures.round(low, figures.values + COUNT_STEP) if low.any() else figures
        return [figures[start : (start := start + math.prod(shape))].reshape(*shape) for shape in shapes]


@np.errstate(all="ignore")
def means_by(rows: Rows, values: Floats, cells: Integers, size: int, persons: Integers) -> Floats:
    """By row of the values and cell: the mean, its standard error, and the most that one person moves it."""
    pool = rows.table.pool
    counts, sums = pool.together(
        partial(pool.sum, np.bincount(cells, minlength=size)), partial(binned_sums, pool, values, cells, size)
    )
    means = np.nan_to_num(sums / counts)
    pulls = values - means[:, cells]
    if rows.table.agreed.repeats:
        keys, places = np.unique(persons * size + cells, return_inverse=True)
        pulls, cells = np.array([np.bincount(places, own, len(keys)) for own in pulls]), keys % size
    squares = binned_sums(pool, np.square(pulls, out=pulls), cells, size)
    pulls /= np.where(squares > 0, squares, np.inf)[:, cells]
    eighths = binned_sums(
        pool, np.square(np.square(pulls.clip(max=1, out=pulls), out=pulls), out=pulls), cells, size
    )
    errors = np.sqrt(squares) / counts
    return np.array([sums / counts, errors, errors * eighth_root(eighths)])
