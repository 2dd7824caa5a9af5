"""Columns that filters and derived columns only pass on. They go from page to page, and not through SQL.

One of them stands in the query for the row's number, and the others that it does not look at are NULL there.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from unpooled_worker.pages import COLUMNS
from unpooled_worker.sources import Block
from unpooled_worker.sources.blocks import rows_of, stacked

from .arrow_pages import block_of
from .page_files import load
from .shard import Shard


def width_of(base: Shard) -> int:
    return len(base.pages.summary.counts.T)


def with_passed(base: Shard, made: Block) -> Block:
    """The base's slots, and after them the query's. The last of those has the rows' numbers, and goes."""
    assert made.persons is not None
    rows, parts = made.values[-1].astype(np.int64), []
    numbers = np.searchsorted([last for _, last in base.bounds], made.persons)
    for number in range(numbers[0], numbers[-1] + 1):
        if len(own := rows[slice(*numbers.searchsorted([number, number + 1]))]):
            page = load(COLUMNS, base.pages.folder, number)
            parts.append(rows_of(replace(block_of(page), persons=None), own - page.first_row))
    width = width_of(base)
    values = np.empty((width + len(made.values) - 1, made.rows))
    passed = stacked(parts, values[:width])
    values[width:] = made.values[:-1]
    tables = (passed.exact, 0), (made.exact, width)
    exact = {
        str(int(name) + shift): t[name] for t, shift in tables if t is not None for name in t.column_names
    }
    return Block(made.rows, values, exact=pa.table(exact) if exact else None, persons=made.persons)
