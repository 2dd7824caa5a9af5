from collections.abc import Sequence

import numpy as np

from unpooled.analyses.describe import Describe
from unpooled.analyses.summaries import DESCRIBED, Summaries
from unpooled.protocol.requests import held_terms
from unpooled.protocol.terms import Term
from unpooled_worker.arrays import Integers
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.table import Table


def description(table: Table, columns: Integers, nominal: Sequence[str], by: Sequence[Term]) -> Wanted:
    by_level = table.columns.categorical[columns] | np.isin(columns, table.columns.find(nominal))
    applies = np.isin(DESCRIBED, ["count", "missing"])[:, None] | ~by_level
    return Wanted(columns, DESCRIBED, applies, by_level, by)


def compute(request: Describe, table: Table, release: Release) -> Summaries:
    columns = table.columns.find(request.columns)
    return release.summaries(table, description(table, columns, request.nominal, held_terms(request.by)))
