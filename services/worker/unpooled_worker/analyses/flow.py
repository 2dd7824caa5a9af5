import numpy as np

from unpooled.analyses.flow import Flow, FlowReply
from unpooled.protocol.views import View
from unpooled_worker.findings import Release
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table


def compute(request: Flow, table: Table, release: Release) -> FlowReply:
    table.require_rows("a cohort's flow")
    view = table.view or View()
    stops = [at for at, step in enumerate(view.steps) if step.column is None]
    steps = [view.steps[at].label or view.steps[at].sql for at in stops]
    # What a filter leaves is what the next one starts from, whatever is derived between them.
    own = [table.size_of(view.model_copy(update={"steps": view.steps[:stop]})) for stop in stops]
    sizes = table.pool.sum(np.array([*own, (table.shard.table.rows, table.shard.people)], np.int64))
    if table.where:
        rows = Rows.of(table, np.zeros(0, np.int64))
        steps.append(" and ".join(term.title(term.column) for term in table.where))
        sizes = np.vstack([sizes, [rows.count, rows.people]])
    return FlowReply(steps=steps, counts=release.flow(*sizes.T))
