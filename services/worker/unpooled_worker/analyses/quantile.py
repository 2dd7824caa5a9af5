from unpooled.analyses.quantile import Quantile
from unpooled.analyses.summaries import Summaries
from unpooled.protocol.requests import held_terms
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.table import Table


def compute(request: Quantile, table: Table, release: Release) -> Summaries:
    columns = table.columns.find(request.columns)
    return release.summaries(table, Wanted(columns, request.statistics, by=held_terms(request.by)))
