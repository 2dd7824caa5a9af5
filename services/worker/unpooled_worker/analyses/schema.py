from unpooled.analyses.schema import Schema, SchemaReply
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table


def compute(request: Schema, table: Table, release: Release) -> SchemaReply:
    names, (rows, people) = table.columns.names, release.rows(table)
    columns = dict(zip(names, table.columns.types, strict=True))
    return SchemaReply(
        split=table.agreed.split,
        rows=rows,
        people=people,
        columns=columns | {names[at]: "person" for at in table.columns.persons},
        holds=dict(zip(names, table.columns.holds, strict=True)),
        faults={
            names[at]: fault for at, fault in table.columns.faults.items() if not table.agreed.closed[at]
        },
    )
