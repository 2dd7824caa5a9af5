from unpooled.analyses.aggregate import Aggregate
from unpooled.analyses.summaries import Summaries
from unpooled.protocol.requests import held_terms
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.table import Table


def compute(request: Aggregate, table: Table, release: Release) -> Summaries:
    if request.axis is None:
        columns = table.require_open(table.columns.numeric(request.columns))
    else:
        columns = table.columns.find(request.columns)
    whole = request.axis is None and request.statistic not in ("min", "max")  # the SDK picks an extreme
    return release.summaries(
        table, Wanted(columns, request.statistics, by=held_terms(request.by), whole=whole)
    )
