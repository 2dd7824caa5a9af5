import numpy as np

from unpooled.analyses.flow import Flow, FlowReply
from unpooled.protocol.errors import UsageError
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table


def compute(request: Flow, table: Table, release: Release) -> FlowReply:
    if table.where or not table.view:
        raise UsageError("a cohort's flow needs filters, and takes no `where`")
    view = table.view
    stops = [at for at, step in enumerate(view.steps) if step.column is None]
    # What a filter leaves is what the next one starts from, whatever is derived between them.
    own = [table.size_of(view.model_copy(update={"steps": view.steps[:stop]})) for stop in stops]
    sizes = table.pool.sum(np.array([*own, (table.shard.table.rows, table.shard.people)], np.int64))
    return FlowReply(
        steps=[view.steps[at].label or view.steps[at].sql for at in stops], counts=release.flow(*sizes.T)
    )
