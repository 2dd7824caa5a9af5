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
    steps = [str(view.steps[at].split or view.steps[at].label or view.steps[at].sql) for at in stops]
    # What a filter leaves is what the next one starts from, whatever is derived between them.
    views = [view.model_copy(update={"steps": view.steps[:stop]}) for stop in stops]
    before = request.from_dataset and bool(view.sql)
    shards = [*map(table.part_of, [View()] * before + views), table.shard]
    sizes = table.pool.sum(np.array([(shard.table.rows, shard.people) for shard in shards], np.int64))
    if before and (sizes[1] <= sizes[0]).all():
        steps.insert(0, "the table's query")
    elif before:
        sizes, shards = sizes[1:], shards[1:]
    pages = [shard.pages for shard in shards]
    if table.where:
        rows = Rows.of(table, np.zeros(0, np.int64))
        steps.append(" and ".join(term.title(term.column) for term in table.where))
        sizes, pages = np.vstack([sizes, [rows.count, rows.people]]), [*pages, rows.pages]
    return FlowReply(steps=steps, counts=release.flow(sizes[:, 0], sizes[:, 1], pages))
