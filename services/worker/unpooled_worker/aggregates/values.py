"""A party's values of some columns, in no order of rows: all that a statistic of one column needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.labels import Labels

from .powers import Span
from .summary import Summary


class SortedPages(NamedTuple):
    summary: Summary
    scan: Callable[..., Iterator[Any]]  # calls a function on each page
    slots: Integers  # by run; negative for a run that is not in these pages


@dataclass(frozen=True)
class ColumnValues:
    """A run is one column in one part of the rows: first the first part's columns, then the second's."""

    stores: list[SortedPages]
    rows: Integers  # this party's, by run; those that the pages do not account for hold 0
    text: Flags  # by run
    dated: Flags  # by column
    labels: list[Labels | None]  # by column
    span: Span
    pooled_rows: int  # no run has more over all parties
    require_memory: Callable[[float], None]  # refuses so many bytes for their levels, if they do not fit

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return len(self.labels)

    def summary(self, highest: int) -> Summary:
        first, *others = (store.summary.take(store.slots, highest) for store in self.stores)
        return sum(others, first)

    def scan[T](
        self, function: Callable[..., T], runs: Integers, *arguments: Any, light: bool = True
    ) -> Iterator[T]:
        """`function(page, slots, *arguments)` on each sorted page that may hold some of these runs."""
        for store in self.stores:
            if (slots := store.slots[runs]).max(initial=-1) >= 0:
                yield from store.scan(function, slots, *arguments, light=light)
