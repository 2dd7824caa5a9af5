"""Rows from which an analysis makes counts and means of its own, and their way through the release step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release
from unpooled_worker.tables.coding import Factor, slot_of
from unpooled_worker.tables.row_keys import key_sum
from unpooled_worker.tables.rows import Rows

COUNT_STEP = 5


class RawFigures(NamedTuple):
    """The others broadcast to the shape of the values."""

    values: Any
    enough: Any  # people are behind each; any other is withheld
    errors: Any = 0
    moves: Any = COUNT_STEP  # by one person, at most
    rounded: Any = True  # it could give a small count back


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
        values, enough, errors, moves, rounded = (
            np.concatenate(
                [np.broadcast_to(own, shape).ravel() for own, shape in zip(field, shapes, strict=True)],
                dtype=float,
            )
            for field in zip(*findings, strict=True)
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
            columns=none[None] - (column is None),
            basis=lambda: Basis(none, none + (rounded > 0), np.zeros((2, len(values)))),
            influence=lambda: (errors, moves),
            factors=[(slot_of(rows.slots, factor.column), factor.coder) for factor in factors],
        )
        figures, start = self._release.estimates(found), 0
        return [figures[start : (start := start + math.prod(shape))].reshape(*shape) for shape in shapes]


@np.errstate(all="ignore")
def mean_of(sums: Floats, count: Any, rows: Rows, enough: bool, rounded: bool) -> RawFigures:
    """From the sums of the first, second and fourth powers. The last bounds the largest value."""
    mean = sums[0] / count
    error, move = np.sqrt((sums[1] / count - mean * mean).clip(0) / count), np.sqrt(np.sqrt(sums[2])) / count
    return RawFigures(mean, enough, error, move * rows.most_rows(), rounded)


def powers(values: Floats) -> Floats:
    return np.array([values, squares := values * values, squares * squares])
