from unpooled.analyses.crosstab import Crosstab
from unpooled.analyses.summaries import Summaries
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.table import Table


def compute(request: Crosstab, table: Table, release: Release) -> Summaries:
    groups, counted = request.terms
    columns = table.require_open(table.columns.find([counted.column]))
    return release.summaries(table, Wanted(columns, ["count"], nominal=True, by=[groups]))
