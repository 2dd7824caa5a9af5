from typing import cast

from unpooled.analyses.histogram import Histogram
from unpooled.analyses.summaries import Summaries
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.table import Table

MAX_COLUMNS = 2000


def compute(request: Histogram, table: Table, release: Release) -> Summaries:
    table.require_rows("a histogram")
    bins = cast(int | tuple[float, ...], request.bins or 0)
    return release.summaries(table, Wanted(table.scale_columns(request.columns, MAX_COLUMNS), (), bins=bins))
