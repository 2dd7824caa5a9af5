from unpooled.analyses.balance import Balance
from unpooled.analyses.summaries import Summaries
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .table1 import baseline


def compute(request: Balance, table: Table, release: Release) -> Summaries:
    return baseline(table, release, request.by, request.columns, request.nominal, request.weights)
