"""The rows that a request asks about. An analysis reaches the data through these alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.summary import MISSING, Summary
from unpooled_worker.aggregates.values import ColumnValues, SortedPages
from unpooled_worker.arrays import Arrays, Flags, Floats, Integers, starts_of
from unpooled_worker.disk import storing
from unpooled_worker.pages import COLUMNS, SORTED, Kind, Page, Watch, sort_runs
from unpooled_worker.storage.row_store import RowStore as RowStore
from unpooled_worker.storage.scratch import scratch
from unpooled_worker.storage.shard import Pages, store_columns

from .coding import Coder, Partition, slot_of, stated_factors
from .row_keys import keyed_pages
from .schema import ABSENT
from .table import FEWER, Table

# A person's rows are counted up to the next of these, so that no party learns the exact number.
_SIZES = np.unique(np.ceil(1.2 ** np.arange(130)).astype(np.int64))


@dataclass(frozen=True)
class _Filter:
    conditions: list[tuple[int, Coder]]  # each with its slot; 1 is the code for "yes"
    complete: list[int]  # a row needs a value in these slots
    flags: Flags | None = None  # for each of this party's rows

    def kept(self, page: Page) -> Flags:
        kept = (
            np.ones(page.rows, np.bool_)
            if self.flags is None
            else self.flags[page.first_row :][: page.rows].copy()
        )
        for slot, coder in self.conditions:
            kept &= coder.of(page.column(slot)) == 1
        for slot in self.complete:
            kept &= ~np.isnan(page.column(slot))
        return kept

    def count(self, page: Page) -> tuple[int, int]:
        return page.first_row, int(np.count_nonzero(self.kept(page)))

    def copy(self, page: Page, slots: Integers, folder: Path, places: dict[int, tuple[int, int]]) -> Summary:
        if page.first_row not in places:
            return Summary.empty()
        (number, first_row), kept = places[page.first_row], self.kept(page)
        return store_columns(Page(first_row, int(kept.sum()), page.subset(slots, kept)), folder, number)[1]


@dataclass(frozen=True)
class Rows:
    """This party's part of them: the shard's own pages or, if some rows are left out, a passing copy."""

    table: Table
    pages: Pages
    slots: Integers  # by column of the pooled table
    own: int  # how many this party has
    watch: Watch
    filtered: bool  # at some party, perhaps

    @classmethod
    def of(cls, table: Table, columns: Integers, complete: Flags | bool = False) -> Self:
        """With at least these columns.

        With `complete`, only the rows with a value in each, or each flagged.
        """
        table.require_sound(columns)
        slots, pages = table.agreed.slots, table.shard.pages
        every = cls(
            table, pages, slots, table.shard.table.rows, table.watch, bool(table.where or np.any(complete))
        )
        if table.where:
            table.require_rows("picking rows")
        conditions = [(slot_of(slots, f.column), f.coder) for f in stated_factors(table, table.where)]
        gaps = (
            slots[columns][(every.summary(columns).counts[MISSING] > 0) & complete].tolist()
            if np.any(complete)
            else []
        )
        return every._kept(_Filter(conditions, gaps), np.unique(columns)) if conditions or gaps else every

    def having(self, slot: int, coder: Coder, columns: Integers) -> Self:
        """Those with the code 1."""
        return replace(self._kept(_Filter([(slot, coder)], []), columns), filtered=True)

    def only(self, kept: Flags, columns: Integers) -> Self:
        return replace(self._kept(_Filter([], [], kept), columns), filtered=True)

    def _kept(self, wanted: _Filter, columns: Integers) -> Self:
        counts = {first_row: count for first_row, count in self.map(wanted.count) if count}
        *firsts, own = starts_of(np.array([*counts.values()], np.int64)).tolist()
        if own == self.own:
            return self
        folder, places = self._scratch(), dict(zip(counts, enumerate(firsts), strict=True))
        copying = wanted.copy, self.slots[columns], folder, places
        summary = sum(
            self.map(*copying, kind=self.keyed if self.table.limits.keyed else COLUMNS), Summary.empty()
        )
        slots = np.full_like(self.slots, ABSENT)
        slots[columns] = np.where(self.slots[columns] == ABSENT, ABSENT, np.arange(len(columns)))
        pages = Pages(folder, len(counts), summary, self.pages.engine, passing=True)
        return replace(self, pages=pages, slots=slots, own=own)

    def _scratch(self) -> Path:
        with storing():
            return self.table.cleanup.enter_context(scratch(self.pages.folder))

    @cached_property
    def count(self) -> int:
        """Over all parties. It takes a round if the rows are filtered."""
        return int(self.table.pool.sum(np.array([self.own]))[0]) if self.filtered else self.table.agreed.rows

    @cached_property
    def _people_by_size(self) -> Integers:
        own = sum(self.map(_person_sizes), np.zeros(len(_SIZES), np.int64))
        return self.table.pool.sum(own)

    @cached_property
    def people(self) -> int:
        """Over all parties. It takes a round if the rows are filtered."""
        if not self.table.agreed.repeats:
            return self.count
        return int(self._people_by_size.sum()) if self.filtered else self.table.agreed.people

    def most_rows(self, people: int = 1) -> int:
        """So many people have no more rows than this. It takes a round if anyone has several."""
        if not self.table.agreed.repeats:
            return people
        counts = np.diff(np.minimum(starts_of(self._people_by_size[::-1]), people))
        return max(int(counts @ _SIZES[::-1]), people)

    def enough(self, people: int) -> int:
        """So many rows are of at least so many people."""
        return self.most_rows(people - 1) + 1 if people > 1 else 1

    def fewest_people(self, rows: Integers) -> Integers:
        """So many rows are of no fewer people."""
        return -(-rows // self.most_rows())

    def watched_by(self, watch: Watch) -> Self:
        rows = replace(self, watch=watch)
        vars(rows)["count"] = self.count
        return rows

    @cached_property
    def keyed(self) -> Kind:
        """Column pages with each row's key."""
        return COLUMNS if self.pages.passing else keyed_pages(self.table.shard.table)

    def map[T](
        self, function: Callable[..., T], *arguments: Any, kind: Kind = COLUMNS, light: bool = False
    ) -> Iterator[T]:
        """`function(page, *arguments)` for each page, in row order. It must be one that Dask can send."""
        return self.pages.map(kind, function, *arguments, watch=self.watch, light=light)

    def read(self, columns: Sequence[tuple[int, Coder | None]]) -> Floats:
        """These columns in memory, each as it is or as its codes."""
        self.table.require_memory(
            24 * self.own * len(columns), f"holding {len(columns)} columns", "take fewer"
        )
        pages = self.map(_page_values, [(slot_of(self.slots, column), coder) for column, coder in columns])
        return np.hstack([np.zeros((len(columns), 0)), *pages])

    def persons(self) -> Integers:
        """A number for each row's person, in ascending order."""
        return np.concatenate([np.zeros(0, np.int64), *self.map(_page_persons)])

    def summary(self, columns: Integers) -> Summary:
        """This party's own."""
        return self.pages.summary.take(self.slots[columns], 0)

    def store(self, forms: Sequence[tuple[str, tuple[int, ...]]], memory: int) -> RowStore:
        """For what an analysis keeps of each row until the request ends."""
        return RowStore.of(self._scratch(), forms, self.own, memory, self.pages.engine.remote)

    def profile(
        self,
        values: ColumnValues,
        highest: int,
        level_limits: Integers | int = 0,
        whole: Profile | None = None,
    ) -> Profile:
        watched = self.table.limits.watched_levels * ~values.text[: values.width]
        return Profile(values, self.table.column_pool, highest, np.maximum(level_limits, watched), whole)

    def values(self, columns: Integers, once: bool = False) -> ColumnValues:
        """For a single scan, sorting these columns alone costs less than the sorted pages of all."""
        scan = partial(self.map, _sorting) if once else partial(self.map, kind=SORTED)
        slots, agreed = self.slots[columns], self.table.agreed
        return ColumnValues(
            [SortedPages(self.pages.summary, scan, slots)],
            np.where(slots == ABSENT, 0, self.own),
            agreed.columns.text[columns],
            agreed.columns.dated[columns],
            [*map(self.table.labels, columns.tolist())],
            agreed.span,
            agreed.rows,
            partial(self.table.require_answer_memory, what="counting the levels or ranks", advice=FEWER),
        )

    def values_by(
        self, columns: Integers, partition: Partition, own: Integers, overall: bool
    ) -> ColumnValues:
        """In each part, of which this party has `own` rows, and with `overall` then in all the rows."""
        whole, slots, parts = self.values(columns), self.slots[columns], partition.size
        summary = sum(self.map(_summary_by, partition, slots), Summary.empty())
        # Written only if an order statistic or a level is asked for.
        kind = Kind(f"{self._scratch().name}/sorted", partial(_sorted_by, partition, slots))
        scan = partial(replace(self.pages, passing=True).map, kind, watch=self.watch)
        runs = np.arange(parts * len(columns)).reshape(len(columns), parts).T.ravel()
        stores = [SortedPages(summary, scan, np.append(runs, np.full(len(columns) * overall, ABSENT)))]
        if overall:
            stores.append(whole.stores[0]._replace(slots=np.append(np.full(len(runs), ABSENT), slots)))
        rows = np.outer([*own, self.own][: parts + overall], slots != ABSENT).ravel().astype(np.int64)
        return replace(whole, stores=stores, rows=rows, text=np.tile(whole.text, parts + overall))


def _page_values(page: Page, slots: list[tuple[int, Coder | None]]) -> Floats:
    found = [coder.of(page.column(slot)) if coder else page.column(slot) for slot, coder in slots]
    return np.array(found, float).reshape(len(slots), page.rows)


def _page_persons(page: Page) -> Integers:
    return page.first_row + page.first_rows.searchsorted(np.arange(page.rows), "right") - 1


def _person_sizes(page: Page) -> Integers:
    sizes = np.diff(page.first_rows, append=page.rows)
    return np.bincount(_SIZES.searchsorted(sizes), minlength=len(_SIZES))


def _sorting[T](page: Page, function: Callable[..., T], slots: Integers, *arguments: Any) -> T:
    chosen = Page(page.first_row, page.rows, page.subset(slots, np.ones(page.rows, np.bool_)))
    return function(replace(chosen, arrays=sort_runs(chosen)), np.arange(len(slots)), *arguments)


def _by_part(page: Page, partition: Partition, slots: Integers) -> Page:
    """A run for each part of the first slot, then of the second, and so on."""
    parts = partition.of(page)
    if page.sparse:
        entries, which = page.entries(slots)
        parts = parts[page.arrays["indices"][entries]]
        runs = (which * partition.size + parts)[parts >= 0]
        values = page.values[entries[parts >= 0][np.argsort(runs, kind="stable")]]
        sizes = np.bincount(runs, minlength=len(slots) * partition.size)
    else:
        begins, ends = page.bounds(slots)
        sizes = np.bincount(parts + 1, minlength=partition.size + 1)
        rows = np.argsort(parts.astype(np.min_scalar_type(-partition.size - 1)), kind="stable")[sizes[0] :]
        values = np.concatenate([np.zeros(0), *(page.values[at:][rows] for at in begins[ends > begins])])
        sizes = np.outer(ends > begins, sizes[1:]).reshape(-1)
    return Page(page.first_row, page.rows, {"values": values, "starts": starts_of(sizes)})


def _summary_by(page: Page, partition: Partition, slots: Integers) -> Summary:
    return Summary.of(_by_part(page, partition, slots))


def _sorted_by(partition: Partition, slots: Integers, page: Page) -> Arrays:
    return sort_runs(_by_part(page, partition, slots))
