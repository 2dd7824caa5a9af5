from dataclasses import replace

import numpy as np

from unpooled.analyses.summaries import Summaries
from unpooled.analyses.table1 import Baseline
from unpooled.protocol.requests import held_terms
from unpooled_worker.aggregates.profile import FEW_LEVELS
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .describe import description


def compute(request: Baseline, table: Table, release: Release) -> Summaries:
    by, columns = held_terms(request.by), table.columns.find(request.columns)
    if request.columns is None:
        columns = np.setdiff1d(columns, [table.column_of(term) for term in by])
    wanted = description(table, columns, request.nominal, by)
    # A few dates, such as those of the waves of a survey, are counted like levels.
    dates = table.columns.dated[columns] & ~np.asarray(wanted.nominal)
    reply = release.summaries(table, replace(wanted, nominal=wanted.nominal | dates, few=dates, overall=True))
    tried = {table.columns.names[column] for column in columns[dates].tolist()}
    levels = {
        name: found
        for name, found in reply.levels.items()
        if name not in tried or (not found.unlisted and len(found.labels) <= FEW_LEVELS)
    }
    return reply.model_copy(update={"levels": levels})
