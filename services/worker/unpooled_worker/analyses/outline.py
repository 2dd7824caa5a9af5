from unpooled.analyses.outline import Outline, OutlineReply
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table


def compute(request: Outline, table: Table, release: Release) -> OutlineReply:
    columns, closed = table.columns, table.agreed.closed
    overview = release.overview(table)
    # Without an overview the people may be few, and a column with no value would tell of them.
    holds = [kind if overview or kind != "nothing" else "float" for kind in columns.holds]
    return OutlineReply(
        split=table.agreed.split,
        holds=dict(zip(columns.names, holds, strict=True)),
        person=next((columns.names[at] for at in sorted(columns.persons)), None),
        closed=[name for at, name in enumerate(columns.names) if closed[at] and at not in columns.persons],
        faults={columns.names[at]: fault for at, fault in columns.faults.items() if not closed[at]},
        overview=overview,
        joint=table.agreed.split != "columns",
    )
