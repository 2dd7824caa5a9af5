from functools import partial
from typing import cast

import numpy as np

from unpooled.analyses.binned import Binned
from unpooled.analyses.stability import PREDICTION, Shifts, Stability
from unpooled.protocol.errors import DataError, UsageError
from unpooled.protocol.terms import Label, Term
from unpooled_worker.aggregates.merging import Merging
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.models.features import Categories, feature_columns, found_categories, label_coder
from unpooled_worker.models.fine_cells import FineCells, by_bin, fine_cells
from unpooled_worker.models.scored import Scored, groups_of
from unpooled_worker.models.tabulated import RawFigures, Tabulated
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table


class _Population:
    def __init__(
        self, request: Stability, table: Table, names: list[str], categories: Categories, release: Release
    ) -> None:
        by, columns = cast(Term | None, request.by), feature_columns(table, names, categories).tolist()
        scored = Scored(table, [*columns, table.column_of(by) if by else -1])
        coders = [
            label_coder(table, c, categories[n]) if n in categories else None
            for n, c in zip(names, columns, strict=True)
        ]
        values = scored.every.read([*zip(columns, coders, strict=True)])
        if table.model:
            if len(predicted := scored.predicted(table.model)) > 1:
                raise UsageError("model: it must predict one number, and this one has several classes")
            values = np.vstack([predicted, values])
        self.rows, kept = scored.kept(np.ones(scored.every.own, np.bool_))
        self.tabulated, self.values = Tabulated(self.rows, release), values[:, kept]
        if not self.rows.count:
            raise DataError(f"the dataset {table.name!r} has no rows")
        self.factors, self.groups, self._codes = groups_of(self.rows, by)

    def counted(self, cells: FineCells, values: Floats) -> dict[str, Integers]:
        """By group, and under "" for all."""
        size = self.factors[0].coder.size if self.factors else 1
        own = np.bincount(self._codes * cells.size + cells.of(values), minlength=size * cells.size)
        counts = self.rows.table.pool.sum(own).reshape(size, -1)
        return {name: counts[code] for name, code in self.groups.items()} | {"": counts.sum(axis=0)}


def compute(request: Stability, table: Table, release: Release) -> Shifts:
    tables, pool = (table.others[request.baseline], table), table.pool
    columns = tables[0].columns.find(request.columns)[: None if request.columns or not table.model else 0]
    rows = Rows.of(tables[0], tables[0].require_open(columns))
    names, categories, withheld = found_categories(rows, columns, request.nominal)
    sides = pool.together(*(partial(_Population, request, its, names, categories, release) for its in tables))
    least = max(side.rows.enough(table.limits.min_people) for side in sides)
    labels = [list[Label]()] * bool(table.model) + [categories.get(name, []) for name in names]
    cells, names = fine_cells(pool, sides[0].values, labels, least), [PREDICTION] * bool(table.model) + names
    counts = pool.together(
        *(partial(side.counted, *own) for side in sides for own in zip(cells, side.values, strict=True))
    )
    bins, findings = [], list[list[RawFigures]]([[], []])
    for at, own in enumerate(cells):
        sides_counts = counts[at], counts[len(cells) + at]
        for group in sorted({*sides_counts[0], *sides_counts[1]}, key=lambda group: (not group, group)):
            both = np.array([side.get(group, 0 * side[""]) for side in sides_counts])
            # A bin that is full in one table and nearly empty in the other is what a shift looks like.
            merging, enough = (
                Merging(own.size if own.labels else request.bins, 0, rows=2 * least - 1),
                both.sum(axis=1) >= least,
            )
            places = own.merged(merging, both, both[0], -both.sum(axis=0)) * enough.all()
            bins.append((names[at], group, own, places))
            for its, side, whole in zip(findings, by_bin(both, places), enough, strict=True):
                its.append(RawFigures(side[None], whole & ((side == 0) | (side >= least))))
    if not bins:
        raise DataError("there is no column to compare")
    released = pool.together(
        *(
            partial(side.tabulated.released, its, side.factors)
            for side, its in zip(sides, findings, strict=True)
        )
    )
    dates = {*np.array(table.columns.names)[table.columns.dated]}
    found: dict[str, dict[str, Binned]] = {}
    for (name, group, own, places), before, after in zip(bins, *released, strict=True):
        found.setdefault(name, {})[group] = own.binned(
            places, before.joined([before, after]), release, name in dates
        )
    return Shifts(variables=found, withheld=withheld)
