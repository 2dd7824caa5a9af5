from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unpooled.analyses.summaries import Summaries
from unpooled.analyses.table1 import Baseline
from unpooled.protocol.errors import LimitError, UsageError
from unpooled.protocol.requests import held_terms
from unpooled.protocol.terms import Term, Variables
from unpooled_worker.aggregates.profile import FEW_LEVELS
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .describe import description

MAX_WEIGHTED = 200


def compute(request: Baseline, table: Table, release: Release) -> Summaries:
    return baseline(
        table, release, request.by, request.columns, request.nominal, request.weights, request.median
    )


def baseline(
    table: Table,
    release: Release,
    groups: Variables | None,
    names: Sequence[str] | None,
    nominal: Sequence[str],
    weights: str | None,
    median: Sequence[str] = (),
) -> Summaries:
    by, columns = held_terms(groups), table.columns.find(names)
    if names is None:
        columns = np.setdiff1d(columns, [table.column_of(term) for term in by])
    if weights:
        table.require_rows("weighting")
        if len(columns) > MAX_WEIGHTED:
            raise LimitError(f"with weights, the limit is {MAX_WEIGHTED} columns; name the columns to use")
        weight = table.require_open(table.columns.numeric([weights]))
        columns = np.append(columns[columns != weight], weight)
        # The figures before weighting are then of the same rows.
        table = replace(table, where=[*table.where, Term(column=weights, range=(-np.inf, np.inf))])
    wanted = description(table, columns, nominal, by)
    if weights and np.asarray(wanted.nominal)[-1]:
        raise UsageError(f"the column {weights!r} is nominal, and weights need numbers")
    ranked = np.isin(columns, table.columns.find(median))
    for column in columns[ranked & wanted.nominal]:
        raise UsageError(
            f"the column {table.columns.names[column]!r} is counted by level, so it has no median"
        )
    # A few dates, such as those of the waves of a survey, are counted like levels.
    dates = table.columns.dated[columns] & ~np.asarray(wanted.nominal) & ~ranked
    wanted = replace(wanted, nominal=wanted.nominal | dates, few=dates, overall=True)
    reply = release.summaries(table, replace(wanted, ranked=ranked, weighted=bool(weights)))
    tried = {table.columns.names[column] for column in columns[dates].tolist()}
    levels = {
        name: found
        for name, found in reply.levels.items()
        if name not in tried or (not found.unlisted and len(found.labels) <= FEW_LEVELS)
    }
    return reply.model_copy(update={"levels": levels})
