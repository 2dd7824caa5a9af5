"""Groups of rows that belong together, each within one party."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unpooled.protocol.errors import DataError, LimitError, UsageError
from unpooled.protocol.terms import PARTY, Term
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.sources.model import MAX_LABELS
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import ABSENT
from unpooled_worker.tables.table import Table

from .kernels import add_by_group

Terms = Callable[..., Iterable[tuple[int, Floats]]]  # for each chunk of a page: its start, and a row a figure


def cluster_column(table: Table, name: str | None) -> list[int]:
    """None for the party or the person, which need no column."""
    if name in (None, PARTY) or table.columns.find([str(name)])[0] in table.columns.persons:
        return []
    return [table.column_of(Term(column=str(name)))]


@dataclass(frozen=True)
class Clusters:
    slot: int | None  # None for the person
    keys: Floats  # this party's values in that slot
    count: int  # at all the parties
    smallest: int  # rows

    @classmethod
    def of(cls, rows: Rows, name: str, picked: Hashable) -> Self:
        found = rows.table.remembered((name, picked), lambda: cls._find(rows, name))
        if found.count < 2:
            raise DataError(f"{name!r} makes only one group")
        return found

    @classmethod
    def _find(cls, rows: Rows, name: str) -> Self:
        table = rows.table
        if name == PARTY:
            count, small = table.pool.sum(
                np.array([rows.own > 0, 0 < rows.own < table.limits.min_people], np.int64)
            )
            return cls(ABSENT, np.zeros(1), int(count), 1 if small else table.limits.min_people)
        if not (column := cluster_column(table, name)):
            if table.pool.any(np.array([not table.shard.person]))[0]:
                raise UsageError(f"{name!r} is the person's id at some parties, and must be so at all")
            return cls(None, np.zeros(0), rows.people, 1)
        table.require_sound(np.array(column), labels=True)
        levels = Profile(
            rows.values(np.array(column), once=True), table.pool, 0, np.array([MAX_LABELS])
        ).levels
        if levels.too_many[0]:
            raise LimitError(
                f"{name!r} makes over {MAX_LABELS:,} groups; only the source's `person` may make more"
            )
        if (levels.holders()[0] > 1).any():
            raise DataError(
                f"a value of {name!r} is at several parties, and a group must lie within one. If those are "
                "different groups, give each party's its own labels, with a query in the source's TOML file"
            )
        return cls(
            int(rows.slots[column[0]]),
            np.sort(levels.held_values),
            len(levels.counts),
            int(levels.counts.min()),
        )

    def codes(self, page: Page) -> tuple[Integers, int]:
        """Each row's, and how many there are.

        A person's count within the page, which has all of their rows.
        """
        if self.slot is None:
            return page.first_rows.searchsorted(np.arange(page.rows), "right") - 1, len(page.first_rows)
        return self.keys.searchsorted(page.column(self.slot)), len(self.keys)

    def sums(self, rows: Rows, width: int, terms: Terms, *arguments: Any) -> Iterator[Floats]:
        """Blocks with a row for each of this party's groups."""
        pages = rows.map(_page_sums, self, width, terms, *arguments)
        return pages if self.slot is None else iter([sum(pages, np.zeros((len(self.keys), width)))])


def _page_sums(page: Page, clusters: Clusters, width: int, terms: Terms, *arguments: Any) -> Floats:
    codes, size = clusters.codes(page)
    sums = np.zeros((size, width))
    for start, values in terms(page, *arguments):
        add_by_group(codes[start : start + values.shape[1]], values, sums)
    return sums
