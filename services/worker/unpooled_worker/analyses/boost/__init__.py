"""Boosted trees on data split by rows."""

from unpooled.analyses.boost import Boost
from unpooled.analyses.xgboost_json import Ensemble
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .plan import make_plan
from .training import Training


def compute(request: Boost, table: Table, release: Release) -> Ensemble:
    return Training(request, table, make_plan(request, table, release)).run(release)
