"""Which part of a party's rows each row is in, and the values of some columns in each part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from unpooled_worker.aggregates.sorted_scan import Floats, Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.storage.kinds import COLUMNS, Arrays, Kind, sort_runs, starts_of
from unpooled_worker.storage.page import Page, forget
from unpooled_worker.storage.scratch import scratch
from unpooled_worker.storage.shard import Pages, storing
from unpooled_worker.storage.summary import Summary

from .table import Job

T = TypeVar("T")


@dataclass(frozen=True)
class Coder:
    """Numbers a slot's values from 0, alike at every party. The last code is for a missing value."""

    slot: int
    size: int
    keys: Floats  # ascending: the values that have `codes` or, without those, edges
    codes: Integers | None = None  # and after them the code of any other value

    @classmethod
    def listing(cls, slot: int, size: int, keys: Any, codes: Any, other: int = 0) -> Self:
        order = np.argsort(keys)
        return cls(slot, size, np.array(keys, float)[order], np.append(np.array(codes, int)[order], other))

    def of(self, values: Floats) -> Integers:
        if self.codes is None:
            codes = self.keys.searchsorted(values, "right")
        else:
            at = self.keys.searchsorted(values)
            codes = self.codes[np.where(np.append(self.keys, np.nan)[at] == values, at, -1)]
        return np.where(np.isnan(values), self.size - 1, codes)


@dataclass(frozen=True)
class Partition:
    coders: Sequence[Coder]
    required: Sequence[int]  # a row that lacks a value in one of these slots is in no part
    parts: Integers  # for each combination of codes, its part, or -1
    size: int

    def merged(self, into: Integers, size: int) -> Self:
        """With part i as part `into[i]`, or in none if that is -1."""
        return replace(self, parts=np.append(into, -1)[self.parts], size=size)

    def of(self, page: Page) -> Integers:
        combined = np.zeros(page.rows, np.int64)
        for coder in self.coders:
            combined = combined * coder.size + coder.of(page.column(coder.slot))
        parts = self.parts[combined]
        for slot in self.required:
            parts[np.isnan(page.column(slot))] = -1
        return parts

    def count(self, job: Job, coders: Sequence[Coder] = ()) -> Integers:
        """This party's rows in each part, and after that column, those with each coder's each code."""
        none = np.zeros((self.size, 1 + sum(coder.size for coder in coders)), np.int64)
        return sum(job.data.map(COLUMNS, _count, self, coders), none)

    def bags(self, job: Job, columns: Integers, rows: Integers) -> ColumnValues:
        """The first part's columns, then the second's, and so on. `rows` are this party's in each part."""
        whole, count = ColumnValues.of(job.data, columns), len(columns)
        summary = sum(job.data.map(COLUMNS, _summary, self, whole.slots), Summary.empty())
        with storing():
            folder = job.cleanup.enter_context(scratch(whole.pages.folder))
        derive = partial(_sorted, self, whole.slots)
        return _PartBags(
            Pages(whole.pages.folder, whole.pages.count, summary, whole.pages.engine, whole.pages.repair),
            np.arange(self.size * count).reshape(count, self.size).T.reshape(-1),
            np.outer(rows, whole.rows > 0).reshape(-1),
            np.tile(whole.text, self.size),
            whole.labels * self.size,
            np.tile(whole.closed, self.size),
            whole.span,
            whole.pooled_rows,
            whole.watch,
            (_Unkept if whole.pages.engine.remote else Kind)(f"{folder.name}/sorted", derive),
            categorical=np.tile(whole.categorical, self.size),
        )


def _count(page: Page, partition: Partition, coders: Sequence[Coder]) -> Integers:
    parts, size = partition.of(page) + 1, partition.size + 1
    tables = [np.bincount(parts, minlength=size)]
    for coder in coders:
        cells = parts * coder.size + coder.of(page.column(coder.slot))
        tables.append(np.bincount(cells, minlength=size * coder.size))
    return np.hstack([table.reshape(size, -1) for table in tables])[1:]


def _select(page: Page, partition: Partition, slots: Integers) -> Page:
    """A run for each part of the first slot, then of the second, and so on."""
    parts = partition.of(page)
    begins, ends = page.bounds(slots)
    if page.sparse:
        sizes = ends - begins
        entries = np.arange(sizes.sum()) + np.repeat(begins - starts_of(sizes)[:-1], sizes)
        parts = parts[page.arrays["indices"][entries]]
        runs = (np.repeat(np.arange(len(slots)) * partition.size, sizes) + parts)[parts >= 0]
        values = page.values[entries[parts >= 0][np.argsort(runs, kind="stable")]]
        sizes = np.bincount(runs, minlength=len(slots) * partition.size)
    else:
        sizes = np.bincount(parts + 1, minlength=partition.size + 1)
        rows = np.argsort(parts.astype(np.min_scalar_type(-partition.size - 1)), kind="stable")[sizes[0] :]
        values = np.concatenate([np.zeros(0), *(page.values[at:][rows] for at in begins[ends > begins])])
        sizes = np.outer(ends > begins, sizes[1:]).reshape(-1)
    return Page(page.first_row, page.rows, {"values": values, "starts": starts_of(sizes)})


def _summary(page: Page, partition: Partition, slots: Integers) -> Summary:
    return Summary.of(_select(page, partition, slots))


def _sorted(partition: Partition, slots: Integers, page: Page) -> Arrays:
    return sort_runs(_select(page, partition, slots))


class _Unkept(Kind):
    """On another machine, which does not hear when the folder goes, a mapping would hold its disk space."""

    def page(self, folder: Path, number: int) -> Page:
        page = super().page(folder, number)
        forget(self.path(folder, number).parent)
        return page


@dataclass(frozen=True)
class _PartBags(ColumnValues):
    kind: Kind  # written only if an order statistic or a level is asked for

    def scan(self, function: Callable[..., T], *arguments: Any, light: bool = True) -> Iterator[T]:
        return self.pages.map(self.kind, function, *arguments, watch=self.watch, light=light)
