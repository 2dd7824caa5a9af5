"""Rows from which an analysis makes counts and means of its own, and their way through the release step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release
from unpooled_worker.tables.coding import Factor, slot_of
from unpooled_worker.tables.row_keys import key_sum
from unpooled_worker.tables.rows import Rows

COUNT_STEP = 5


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
        self,
        values: Any,
        enough: Any,
        errors: Any,
        moves: Any,
        rounded: Any = True,
        factors: Sequence[Factor] = (),
        column: int | None = None,
    ) -> Figures:
        """The arrays have one shape, or broadcast to it.

        A value is withheld unless it rests on `enough` people. It is `rounded` where it could give a small
        count back. One person moves it by at most its move. It may hold the spread of a `column`.
        """
        rows, shape = self.rows, np.shape(values)
        values, enough, errors, moves, rounded = (
            np.broadcast_to(each, shape).ravel() for each in (values, enough, errors, moves, rounded)
        )
        columns: Integers = np.array([] if column is None else [column], np.int64)
        none = np.zeros(len(values), np.int64)
        found = Estimates(
            values=values.astype(float),
            people=np.where(enough, rows.people, 1),
            rows=rows,
            counted=self.counts[0],
            profile=rows.profile(rows.values(columns), 2),
            profiled=columns,
            columns=none[None] - (column is None),
            basis=lambda: Basis(none, none + rounded, np.zeros((2, len(values)))),
            influence=lambda: (errors.astype(float), moves.astype(float)),
            factors=[(slot_of(rows.slots, factor.column), factor.coder) for factor in factors],
        )
        return self._release.estimates(found).reshape(*shape)
