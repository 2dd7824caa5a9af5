"""Which way each count is rounded. It follows from the keys of the people counted, by whatever route."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unpooled.compiled import kernel
from unpooled_worker.arrays import Floats, Integers, starts_of
from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import Coder, Partition
from unpooled_worker.tables.grouping import Grouping
from unpooled_worker.tables.row_keys import short_keys
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import ABSENT

from .counts import LEVELS, CountTable
from .rounding import Guard


@kernel("f8[:] i4[:] i8[:] i8[:] f8[:] i8[:] i8[:] i8[:] i8[:] i8[:] !i8[::]")
def _add_keys(
    values: Any,
    rows: Any,
    begins: Any,
    ends: Any,
    edges: Any,
    starts: Any,
    places: Any,
    gaps: Any,
    parts: Any,
    keys: Any,
    sums: Any,
) -> None:
    """Of the values other than 0. A column has one more of `places` than of `edges`."""
    for column in range(len(begins)):
        for at in range(begins[column], ends[column]):
            value, row = values[at], rows[at] if len(rows) else at - begins[column]
            low, high = starts[column], starts[column + 1]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if edges[middle] <= value else (low, middle)
            if value != 0:
                sums[parts[row], places[low + column] if value == value else gaps[column]] += keys[row]


def _page_keys(
    page: Page,
    partition: Partition,
    slots: Integers,
    edges: Floats,
    starts: Integers,
    places: Integers,
    gaps: Integers,
) -> Integers:
    """By part: each column's codes one after another, and last all the rows."""
    parts, keys = partition.of(page), short_keys(page)
    sums = np.zeros((partition.size, gaps.max(initial=-1) + 2), np.int64)
    rows = page.arrays.get("indices", np.zeros(0, np.int32))
    _add_keys(page.values, rows, *page.bounds(slots), edges, starts, places, gaps, parts, keys, sums)
    sums[:, -1] = np.bincount(parts, keys, partition.size)
    return sums


def table_draws(
    guard: Guard, grouping: Grouping, tables: Sequence[CountTable], columns: Sequence[tuple[int, Coder]]
) -> list[Floats]:
    """For the table of the sizes, and then for those of the columns, each with its levels' coder."""

    def own_keys() -> Integers:
        rows, coders = grouping.rows, [coder for _, coder in columns]
        slots, firsts = (
            rows.slots[[column for column, _ in columns]],
            starts_of(np.array([c.size for c in coders], int)),
        )
        coding = (
            np.concatenate([np.zeros(0), *(coder.edges for coder in coders)]),
            starts_of(np.array([len(coder.edges) for coder in coders], int)),
            np.concatenate(
                [firsts[:0], *(c.codes + first for c, first in zip(coders, firsts, strict=False))]
            ),
            firsts[1:] - 1,
        )
        none = np.zeros((grouping.partition.size, firsts[-1] + 1), np.int64)
        sums = sum(rows.map(_page_keys, grouping.partition, slots, *coding, kind=rows.keyed), none)
        sums = np.vstack([sums, sums.sum(axis=0)])[-len(grouping.sizes) :]
        own = [CountTable.of_sizes(sums[:, -1]).counts]
        for slot, coder, first, table in zip(slots, coders, firsts, tables[1:], strict=False):
            codes, total = sums[:, first : first + coder.size], sums[:, -1] * (slot != ABSENT)
            codes[:, coder.of(np.zeros(1))[0]] += total - codes.sum(axis=1)
            whole = np.column_stack([total, total - codes[:, -1], codes[:, -1], codes[:, :-1]])
            own.append(whole[:, : max(table.counts.shape[1], LEVELS)])
        return np.concatenate([keys.ravel() for keys in own])

    counts = np.concatenate([table.counts.ravel() for table in tables])
    parts = np.split(
        count_draws(
            guard, grouping.rows, counts, np.concatenate([table.people.ravel() for table in tables]), own_keys
        ),
        np.cumsum([t.counts.size for t in tables]),
    )
    return [part.reshape(table.counts.shape) for part, table in zip(parts, tables, strict=False)]


def count_draws(
    guard: Guard, rows: Rows, counts: Integers, people: Integers, own_keys: Callable[[], Integers]
) -> Floats:
    """No key of a few people is pooled, since another party could test a guess at their rows against it."""
    keys = np.zeros_like(counts)
    keyed = (
        (np.minimum(counts, people) >= max(guard.rules.least, 1))
        & (counts != rows.table.agreed.rows)
        & (not guard.waived)
    )
    if keyed.any():
        keys[keyed] = rows.table.column_pool.sum(own_keys()[keyed])
    return guard.draws(keys, counts)
