from unpooled.analyses.schema import Schema, SchemaReply
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table


def compute(request: Schema, table: Table, release: Release) -> SchemaReply:
    columns = dict(zip(table.columns.names, table.columns.types, strict=True))
    return SchemaReply(split=table.agreed.split, rows=release.rows(table), columns=columns)
