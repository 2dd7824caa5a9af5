from dataclasses import replace

import numpy as np

from unpooled.analyses.summaries import Summaries
from unpooled.analyses.table1 import Baseline
from unpooled.protocol.requests import held_terms
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .describe import description


def compute(request: Baseline, table: Table, release: Release) -> Summaries:
    by, columns = held_terms(request.by), table.columns.find(request.columns)
    if request.columns is None:
        columns = np.setdiff1d(columns, [table.column_of(term) for term in by])
    return release.summaries(table, replace(description(table, columns, request.nominal, by), overall=True))
