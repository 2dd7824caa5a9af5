"""Shows what a reader hands to the table, before the table converts it."""

from collections import defaultdict
from unittest.mock import patch

from reading_helpers import describe

from unpooled_worker.sources import Source, read
from unpooled_worker.sources.dense import DenseTable


def handed(path, **settings):
    """Python values by column name."""
    cells = defaultdict(list)

    def add(table, batch, lines):
        for name, column in zip(table.names, batch.columns, strict=True):
            column.validate(full=True)
            cells[name] += column.to_pylist()

    with patch.object(DenseTable, "add", add):
        source = Source.at(describe(path, **settings) if settings else path)
        read(source, lambda block: None, {}, block_values=1000, threads=1)
    return dict(cells)
