"""The groups that `by` cuts the pooled rows into."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from unpooled.protocol.errors import LimitError, PolicyError, UsageError
from unpooled.protocol.terms import MAX_GROUPS, PARTY, Label, Term
from unpooled_worker.aggregates.levels import Levels
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.arrays import Integers
from unpooled_worker.pages import Page

from .coding import ALL_ROWS, Coder, Factor, Partition, slot_of, stated_factors
from .people import People
from .rows import Rows
from .schema import listed

MAX_COMBINATIONS = 100_000
MAX_RUNS = 50_000


@dataclass(frozen=True)
class Counted:
    """A column's levels in order, and after them those whose labels too few people have."""

    factor: Factor
    counts: Integers


def level_coder(levels: Levels, column: int) -> Coder:
    """To the column's levels as they are numbered."""
    return Coder.listing(max(int(np.diff(levels.starts)[column]), 1) + 1, *levels.held_of(column), 0)


def people_at(rows: Rows, found: Sequence[Factor], counts: Sequence[Integers]) -> list[Integers]:
    """With each code of each factor, given the rows. Only a rule needs them."""
    if not rows.table.agreed.repeats or rows.table.limits.min_people <= 1:
        return [*counts]
    return [
        its[0, :-1] for its in People(rows).by_code([(slot_of(rows.slots, f.column), f.coder) for f in found])
    ]


def counted_levels(rows: Rows, columns: Integers, most: int) -> list[Counted | None]:
    """None for a column with over `most` levels."""
    if not len(columns):
        return []
    rows.table.require_sound(columns, labels=True)
    limits = np.full(len(columns), most)
    levels = Profile(rows.values(columns, once=True), rows.table.pool, 0, limits).levels
    counts = np.zeros(levels.starts[-1], np.int64)
    counts[levels.levels] = levels.counts
    people = counts
    if rows.table.agreed.repeats and rows.table.limits.min_people > 1:
        coders = [(int(rows.slots[column]), level_coder(levels, at)) for at, column in enumerate(columns)]
        sizes = np.diff(levels.starts)
        people = np.concatenate(
            [its[0, :size] for its, size in zip(People(rows).by_code(coders), sizes, strict=True)]
        )
    labels = levels.reveal((people >= rows.table.limits.min_people) & ~levels.too_many[levels.columns])
    found: list[Counted | None] = []
    for at, column in enumerate(columns.tolist()):
        first, stop = levels.starts[at : at + 2].tolist()
        order = levels.in_order(at, labels)
        order += sorted({*range(stop - first)} - {*order}, key=counts[first:stop].__getitem__)
        values, numbers = levels.held_of(at)
        coder = Coder.listing(len(order) + 1, values, np.argsort(order)[numbers], 0)
        factor = Factor(
            column, rows.table.columns.names[column], coder, [labels.get(first + n) for n in order]
        )
        found.append(None if levels.too_many[at] else Counted(factor, counts[first:stop][order]))
    return found


def factors(rows: Rows, terms: Sequence[Term]) -> list[tuple[Factor, Integers | None]]:
    """All of them in the same few rounds; with the rows at each level, where those were counted."""
    table, most = rows.table, min(rows.table.limits.max_levels, MAX_GROUPS)
    plain = [term.is_plain and term.column != PARTY for term in terms]
    stated = iter(stated_factors(table, [term for term, flag in zip(terms, plain, strict=True) if not flag]))
    columns = [table.column_of(term) for term, flag in zip(terms, plain, strict=True) if flag]
    counted, found = (
        iter(counted_levels(rows, np.array(columns, np.int64), most)),
        list[tuple[Factor, Integers | None]](),
    )
    for term, flag in zip(terms, plain, strict=True):
        if not flag:
            found.append((next(stated), None))
        elif levels := next(counted):
            found.append((levels.factor, levels.counts))
        elif most < MAX_GROUPS:
            raise PolicyError(
                f"the column {term.column!r} has over {most} levels (max_levels); cut it into bins"
            )
        else:
            raise LimitError(
                f"the column {term.column!r} has more levels than the limit of {most:,}; cut it into bins"
            )
    return found


def _count(page: Page, partition: Partition) -> Integers:
    return np.bincount(partition.of(page), minlength=partition.size)


@dataclass(frozen=True)
class Grouping:
    """The parts are the groups and, if they are wanted, the rows that lack a value of `by`."""

    rows: Rows
    titles: list[str]
    labels: list[tuple[Label | None, ...]]  # by group
    partition: Partition
    own: Integers  # this party's rows in each part
    sizes: Integers  # the pooled rows in each part, and last in all

    @classmethod
    def of(cls, rows: Rows, by: Sequence[Term], with_rest: bool) -> Self:
        if not by:
            return cls(rows, [], [], ALL_ROWS, np.zeros(0, np.int64), np.array([rows.count]))
        rows.table.require_rows("grouping rows")
        counted, total = rows.table.pool.together(lambda: factors(rows, by), lambda: rows.count)
        found, names = (
            [factor for factor, _ in counted],
            listed(dict.fromkeys(repr(term.column) for term in by)),
        )
        coders, shape = (
            [(slot_of(rows.slots, f.column), f.coder) for f in found],
            [f.coder.size for f in found],
        )
        if (count := math.prod(shape)) > MAX_COMBINATIONS:
            raise LimitError(f"{names} have more combinations than the limit of {MAX_COMBINATIONS:,}")
        own = sum(rows.map(_count, Partition(coders, np.arange(count), count)), np.zeros(count, np.int64))
        known, codes = (
            counted[0][1] if len(by) == 1 else None,
            np.array(np.unravel_index(np.arange(count), shape)),
        )
        sizes = rows.table.pool.sum(own) if known is None else np.append(known, total - known.sum())
        groups = np.flatnonzero((sizes > 0) & (np.subtract(shape, 1) > codes.T).all(axis=1))
        if len(groups) > MAX_GROUPS:
            raise LimitError(f"{names} make more groups than the limit of {MAX_GROUPS:,}")
        if not len(groups) and not 0 < rows.people < rows.table.limits.min_people:
            raise UsageError(f"no row meets the conditions and has a value in {names}")
        with_rest = with_rest and bool(sizes[groups].sum() < sizes.sum())
        parts, size = np.full(count, len(groups) if with_rest else -1), len(groups) + with_rest
        parts[groups] = np.arange(len(groups))
        own, pooled = (np.bincount(parts + 1, n, size + 1)[1:].astype(np.int64) for n in (own, sizes))
        least = rows.table.limits.min_people
        if any(factor.binned for factor in found):
            people = people_at(rows, found, [np.bincount(its, sizes).astype(np.int64) for its in codes])
            found = [factor.counted(its, least) for factor, its in zip(found, people, strict=True)]
        labels = [
            tuple(f.labels[code] for f, code in zip(found, its, strict=True)) for its in codes.T[groups]
        ]
        titles = [factor.title for factor in found]
        return cls(rows, titles, labels, Partition(coders, parts, size), own, np.append(pooled, sizes.sum()))

    @cached_property
    def people(self) -> Integers:
        """As `sizes`. One person may be in several parts."""
        if not self.rows.table.agreed.repeats:
            return self.sizes
        return People(self.rows, self.partition).sizes() if self.titles else np.array([self.rows.people])

    def require_room(self, columns: int) -> None:
        if (groups := len(self.labels)) > 1 and groups * columns > MAX_RUNS:
            raise LimitError(f"{groups:,} groups times {columns:,} columns is past the limit of {MAX_RUNS:,}")

    def values(self, columns: Integers, overall: bool) -> ColumnValues:
        """Without groups, all the rows are the only part."""
        if not self.titles:
            return self.rows.values(columns)
        self.require_room(len(columns))
        return self.rows.values_by(columns, self.partition, self.own, overall)
