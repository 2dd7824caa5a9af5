from unpooled.analyses.effect import Effect
from unpooled.analyses.summaries import Summaries
from unpooled.protocol.requests import held_terms
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.tables.coding import stated_factors
from unpooled_worker.tables.table import Table


def compute(request: Effect, table: Table, release: Release) -> Summaries:
    stated_factors(
        table, [term for term in held_terms(request.outcome) if term.is_event]
    )  # finds a misspelt level
    event = table.columns.find(request.derived)
    return release.summaries(table, Wanted(event, ["count"], nominal=True, by=held_terms(request.arm)))
