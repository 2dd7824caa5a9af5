import numpy as np

from unpooled.analyses.summaries import Summaries
from unpooled.analyses.univar import OF_SCALE, Univar
from unpooled.protocol.errors import UsageError
from unpooled.protocol.requests import held_terms
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.table import Table


def compute(request: Univar, table: Table, release: Release) -> Summaries:
    columns, scale = table.columns.find(request.columns), np.equal(request.types, 1)
    if len(scale) != len(columns):
        raise UsageError(f"there are {len(scale)} type codes for {len(columns)} columns")
    for column in columns[scale & table.columns.text[columns]]:
        name = table.columns.names[column]
        raise UsageError(f"the column {name!r} holds text, so its type code must be 2 or 3")
    statistics = (*OF_SCALE, "count")
    applies = np.isin(statistics, ["max", "count"])[:, None] | scale
    return release.summaries(table, Wanted(columns, statistics, applies, ~scale, held_terms(request.by)))
