"""A table's rows in memory, with what a model predicts for them."""

from dataclasses import replace

import numpy as np

from unpooled.protocol.errors import LimitError
from unpooled.protocol.terms import Term, written
from unpooled.scoring.scorers import Scorer, SqlScorer, TreeScorer
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.tables.agreement import Agreed
from unpooled_worker.tables.coding import Factor, stated_factors
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table
from unpooled_worker.tables.views import computed

from .design import counted_factors
from .features import Features, feature_columns

_MAX_GROUPS = 100


def tree_inputs(table: Table, model: TreeScorer) -> tuple[list[str], Integers]:
    """The features, and then any base margin."""
    names = [*model.features, *filter(None, [model.base_margin])]
    return names, feature_columns(table, names, model.categories)


def tree_means(model: TreeScorer, values: Floats) -> Floats:
    return model.means(
        model.margins(values[: len(model.features)], values[-1] if model.base_margin else None)
    )


def _page_means(page: Page, features: Features, model: TreeScorer) -> Floats:
    return tree_means(model, features.values(page))


class Scored:
    """`every` has all the table's rows, whatever its conditions, with these columns."""

    def __init__(self, table: Table, columns: list[int]) -> None:
        table.require_rows("a model's evaluation")
        self._table, self._columns = table, np.array(sorted({*columns} - {-1}), np.int64)
        self.every = Rows.of(replace(table, where=()), self._columns)

    def computed(self, sql: str) -> Floats:
        table = self._table
        return np.asarray(
            computed(Agreed(table.shard, table.agreed, table.pool.group.rank), [sql], table.watch)
        )

    def predicted(self, model: Scorer) -> Floats:
        """By class and row."""
        if isinstance(model, SqlScorer):
            return self.computed(model.sql)
        assert isinstance(model, TreeScorer)
        names, columns = tree_inputs(self._table, model)
        self._table.require_sound(columns[columns >= 0])
        pages = self.every.map(_page_means, Features.of(self.every, columns, names, model.categories), model)
        return np.hstack([np.zeros((model.groups, 0)), *pages])

    def kept(self, usable: Flags) -> tuple[Rows, Flags]:
        """Those that also meet the conditions."""
        conditions = [(f.column, f.coder) for f in stated_factors(self._table, self._table.where)]
        kept = usable & (self.every.read(conditions) == 1).all(axis=0)
        return replace(self.every.only(kept, self._columns), table=self._table), kept


def groups_of(rows: Rows, by: Term | None) -> tuple[list[Factor], dict[str, int], Integers]:
    """Its factor; the code of each group whose label may be shown; and each row's code."""
    if not by:
        return [], {}, np.zeros(rows.own, np.int64)
    ((factor, counts, _),) = counted_factors(rows, [by])
    if factor.coder.size > _MAX_GROUPS + 1:
        raise LimitError(f"{factor.title!r} makes over {_MAX_GROUPS} groups")
    listed = {
        written(label): code for code, label in enumerate(factor.labels) if label is not None and counts[code]
    }
    return [factor], listed, rows.read([(factor.column, factor.coder)])[0].astype(np.int64)
