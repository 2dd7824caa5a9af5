"""The pooled count of each distinct value or label, with no party learning who holds which.

Levels are counted under a keyed hash. Labels follow only for those that are chosen.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool, Pool
from unpooled.protocol.terms import Label
from unpooled.protocol.types import date_text
from unpooled_worker.arrays import Flags, Floats, Integers, owners, starts_of

from .sorted_scan import distinct
from .tally import item_bits, tally
from .texts import pooled_texts
from .values import ColumnValues

_MERGE_AT = 1 << 17
_BYTES_A_CELL, _BYTES_FOR_PAGES = 120, 30_000_000  # while they are merged with as many again


@dataclass(frozen=True)
class Levels:
    """A cell is one level in one run. Levels are numbered column by column, in no meaningful order."""

    values: ColumnValues
    pool: Pool
    too_many: Flags  # by run; such a run has no cells
    runs: Integers  # by cell, ascending
    levels: Integers  # by cell
    counts: Integers  # by cell
    starts: Integers  # where each column's levels begin
    held: Integers  # the levels that this party has, ascending
    held_values: Floats  # as its pages have them
    held_counts: Integers

    @classmethod
    def of(cls, values: ColumnValues, pool: Pool, own: Integers, too_many: Flags, most: int) -> Self:
        """From `own_levels`, in one round. There are at most `most` pooled cells."""
        own = np.ascontiguousarray(own[:, ~too_many[own[0]]])
        firsts, own_numbers = _numbered(np.array([own[0] % values.width, own[1]]))
        held_values, held_counts = own[1, firsts].view(np.float64), _totals(own_numbers, own[2], len(firsts))
        cells, counts, own_cells = own[:2], own[2], np.arange(own.shape[1])
        if isinstance(pool, MaskedPool) and most:
            bits, columns = item_bits(values.pooled_rows), (own[0, firsts] % values.width).tolist()
            spellings = _spellings(values, columns, held_values)
            tags = pool.tags(
                column.to_bytes(8) + text for column, text in zip(columns, spellings, strict=True)
            )
            items = np.vstack([own[0].astype(np.uint64), tags[own_numbers].T >> 64 - bits])
            cells, counts, own_cells = tally(pool, items, own[2], most, bits)
        pooled_firsts, levels = _numbered(np.array([cells[0] % values.width, *cells[1:]]))
        starts = starts_of(np.bincount(cells[0, pooled_firsts] % values.width, minlength=values.width))
        order = np.argsort(held := levels[own_cells[firsts]])
        pooled = too_many, cells[0], levels, counts, starts
        return cls(values, pool, *pooled, held[order], held_values[order], held_counts[order])

    @cached_property
    def columns(self) -> NDArray[np.int32]:
        """By level."""
        return owners(self.starts)

    @cached_property
    def sizes(self) -> Integers:
        """How many levels each run has."""
        return np.bincount(self.runs, minlength=len(self.values))

    @cached_property
    def _by_column(self) -> tuple[Integers, Integers]:
        order = np.argsort(self.levels, kind="stable")
        return order, self.levels[order].searchsorted(self.starts)

    def cells_of(self, column: int, counts: Integers) -> tuple[Integers, Integers, Integers]:
        """The part, level and count of each cell of a column. Its levels are numbered from 0."""
        order, starts = self._by_column
        cells = order[starts[column] : starts[column + 1]]
        return (
            self.runs[cells] // self.values.width,
            self.levels[cells] - self.starts[column],
            counts[cells],
        )

    def held_of(self, column: int) -> tuple[Floats, Integers]:
        """This party's values of a column, and their levels, numbered from 0."""
        own = slice(*self.held.searchsorted(self.starts[column : column + 2]))
        return self.held_values[own], self.held[own] - self.starts[column]

    def holders(self) -> Integers:
        """By level: how many parties have it, and how many have no other in its column."""
        held = np.bincount(self.held, minlength=self.starts[-1])
        alone = held * (np.bincount(self.columns[self.held], minlength=self.values.width) == 1)[self.columns]
        return np.asarray(self.pool.sum(np.array([held, alone])))

    def reveal(self, chosen: Flags) -> dict[int, Label]:
        """The chosen levels' labels."""
        levels = np.flatnonzero(chosen)
        if not len(levels):
            return {}
        mine, totals = chosen[self.held], _totals(self.levels, self.counts, len(chosen))[levels]
        places, weights = levels.searchsorted(self.held[mine]), self.held_counts[mine]
        spellings = _spellings(self.values, self.columns[self.held[mine]].tolist(), self.held_values[mine])
        raws = pooled_texts(self.pool, totals, places, weights, [*spellings])
        kinds = self.values.text[self.columns[levels]], self.values.dated[self.columns[levels]]
        return {
            level: _label(raw, *kind) for level, raw, *kind in zip(levels.tolist(), raws, *kinds, strict=True)
        }

    def in_order(self, column: int, labels: dict[int, Label]) -> list[int]:
        """Those of a column's levels that have a label, by label, numbered from 0."""
        first, stop = self.starts[column : column + 2].tolist()
        known = filter(labels.__contains__, range(first, stop))
        return [level - first for level in sorted(known, key=labels.__getitem__)]


def _firsts(keys: NDArray[Any]) -> Flags:
    """For sorted keys that stand in columns: whether each differs from the one before."""
    new = np.ones(keys.shape[1], np.bool_)
    new[1:] = (keys[:, 1:] != keys[:, :-1]).any(axis=0)
    return new


def _numbered(keys: NDArray[Any]) -> tuple[Integers, Integers]:
    """For keys that stand in columns: one place of each distinct key, in order, and each one's number."""
    order = np.lexsort(keys[::-1])
    new = _firsts(keys.take(order, axis=1))
    numbers = np.empty_like(order)
    numbers[order] = np.cumsum(new) - 1
    return order[new], numbers


def _totals(places: Integers, counts: Integers, size: int) -> Integers:
    return np.bincount(places, counts, size).astype(np.int64)


def _spellings(values: ColumnValues, columns: list[int], held: Floats) -> Iterator[bytes]:
    return (
        labels.spelling(int(value)) if (labels := values.labels[column]) else struct.pack("<d", value)
        for column, value in zip(columns, held.tolist(), strict=True)
    )


def _label(spelling: bytes, is_text: bool, is_date: bool) -> Label:
    if is_text:
        return spelling.decode()
    value: float = struct.unpack("<d", spelling)[0]
    if is_date:
        return date_text(value)
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def own_levels(values: ColumnValues, zeros: Integers, limits: Integers) -> tuple[Integers, Flags]:
    """This party's, as rows of: run, bits and count; and the runs that have more than their limit."""
    too_many = (limits == 0) | np.resize([labels is None for labels in values.labels], len(values)).astype(
        bool
    )
    if too_many.all():
        return np.zeros((3, 0), np.int64), too_many
    wanted, with_zero = np.flatnonzero(~too_many), np.flatnonzero(zeros)
    parts = [np.array([with_zero, np.zeros_like(with_zero), zeros[with_zero]])]

    def merge() -> Integers:
        runs = np.concatenate(parts, axis=1)
        parts.clear()
        runs = runs.compress(~too_many[runs[0]], axis=1)
        runs = runs.take(np.lexsort(runs[1::-1]), axis=1)
        firsts = _firsts(runs[:2])
        runs[2, firsts] = np.add.reduceat(runs[2], np.flatnonzero(firsts))
        too_many[np.bincount(runs[0, firsts], minlength=len(values)) > limits] = True
        runs = runs.compress(firsts & ~too_many[runs[0]], axis=1)
        values.require_memory(_BYTES_FOR_PAGES + _BYTES_A_CELL * runs.shape[1])
        return runs

    for runs in values.scan(distinct, wanted, limits[wanted] + 1):
        parts.append(np.array([wanted[runs[0]], *runs[1:]]))
        too_many[np.bincount(parts[-1][0], minlength=len(values)) > limits] = True
        if sum(part.shape[1] for part in parts[1:]) > max(_MERGE_AT, parts[0].shape[1]):
            parts.append(merge())
    return merge(), too_many
