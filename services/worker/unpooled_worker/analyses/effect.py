import numpy as np

from unpooled.analyses.effect import Effect
from unpooled.analyses.summaries import Summaries
from unpooled.protocol.errors import DataError
from unpooled.protocol.requests import held_terms
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import stated_factors
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table


def _has_others(page: Page, slot: int) -> bool:
    return not np.isin(np.nan_to_num(page.column(slot)), (0, 1)).all()


def compute(request: Effect, table: Table, release: Release) -> Summaries:
    (outcome,) = held_terms(request.outcome)
    if outcome.is_event:
        stated_factors(table, [outcome])  # which finds a misspelt level
    elif table.columns.holds[column := table.column_of(outcome)] != "truth":
        rows = Rows.of(table, np.array([column]))
        own = table.columns.text[column] or outcome.edges or any(rows.map(_has_others, rows.slots[column]))
        if table.pool.any(np.array([bool(own)]))[0]:
            raise DataError(
                f"the outcome {outcome.column!r} is not 0 or 1; say which of its levels are the event"
            )
    event = table.columns.find(request.derived)
    return release.summaries(table, Wanted(event, ["count"], nominal=True, by=held_terms(request.arm)))
