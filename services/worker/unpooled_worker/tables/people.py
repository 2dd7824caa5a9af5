"""Counts of people who may have several rows. A page holds whole people, so the pages' counts add up."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page

from .coding import ALL_ROWS, Coder, Partition
from .rows import Rows


class _Runs:
    """A page's rows with each person's together, within each part and then again in all the rows."""

    def __init__(self, page: Page, partition: Partition) -> None:
        self._page, self._order = page, np.arange(page.rows)
        self.size, self.parts = partition.size + bool(partition.coders), np.zeros(page.rows, np.int64)
        if partition.coders:
            parts = partition.of(page)
            order = np.argsort(parts, kind="stable")[np.count_nonzero(parts < 0) :]
            self._order, self.parts = (
                np.append(order, self._order),
                np.append(parts[order], self.parts + partition.size),
            )
        persons = page.persons[self._order]
        self._new = np.append(True, (persons[1:] != persons[:-1]) | (self.parts[1:] != self.parts[:-1]))
        self.firsts = np.flatnonzero(self._new)
        self.part_of = self.parts[self.firsts]  # by run

    def column(self, slot: int) -> Floats:
        return self._page.column(slot)[self._order]

    def count(self, flags: Flags) -> Integers:
        """By part, the people who have a row with the flag."""
        return self.count_runs(np.logical_or.reduceat(flags, self.firsts))

    def count_runs(self, flags: Flags) -> Integers:
        return np.bincount(self.part_of[flags], minlength=self.size)

    def count_codes(self, codes: Integers, size: int) -> Integers:
        cells = np.sort((np.cumsum(self._new) - 1) * size + codes)
        runs, codes = np.divmod(cells[np.append(True, cells[1:] != cells[:-1])], size)
        return np.bincount(self.part_of[runs] * size + codes, minlength=self.size * size).reshape(-1, size)

    def two_largest(self, terms: Floats) -> Floats:
        """By part, of each person's sum."""
        sums, largest = np.add.reduceat(np.nan_to_num(terms), self.firsts), np.zeros((2, self.size))
        np.maximum.at(largest[1], self.part_of, sums)
        top = sums == largest[1, self.part_of]
        np.maximum.at(largest[0], self.part_of[~top], sums[~top])
        return np.where(self.count_runs(top) > 1, largest[1], largest)


def _sizes(page: Page, partition: Partition) -> Integers:
    return np.bincount((runs := _Runs(page, partition)).part_of, minlength=runs.size)


def _by_code(page: Page, partition: Partition, coders: Sequence[tuple[int, Coder]]) -> Integers:
    runs, counts = _Runs(page, partition), []
    for slot, coder in coders:
        values = runs.column(slot)
        counts += [runs.count_codes(coder.of(values), coder.size), runs.count(values == values)[:, None]]
    return np.hstack(counts)


def _differing(page: Page, partition: Partition, slots: Integers, usual: Floats) -> Integers:
    runs = _Runs(page, partition)
    columns = zip(map(runs.column, slots), usual.T, strict=True)
    return np.array(
        [runs.count((values == values) & (values != its[runs.parts])) for values, its in columns]
    ).T


def _around(page: Page, partition: Partition, slots: Integers, lows: Floats, highs: Floats) -> Integers:
    runs, counts = _Runs(page, partition), np.zeros((3, *lows.shape), np.int64)
    for at in np.flatnonzero((lows == lows).any(axis=(0, 1))):
        values = runs.column(slots[at])
        least, most = (pick.reduceat(values, runs.firsts) for pick in (np.fmin, np.fmax))
        for row, (low, high) in enumerate(zip(lows[..., at], highs[..., at], strict=True)):
            below, above = least <= low[runs.part_of], most >= high[runs.part_of]
            counts[:, row, :, at] = (
                *map(runs.count_runs, (below, above)),
                runs.count(values == low[runs.parts]),
            )
    return counts


@np.errstate(all="ignore")
def _largest(
    page: Page, partition: Partition, slots: Integers, sizes: Floats, means: Floats, spreads: Floats
) -> Floats:
    runs, found = _Runs(page, partition), np.zeros((3, 2, *means.shape))
    for at in np.flatnonzero((means == means).any(axis=0)):
        values = runs.column(slots[at])
        squares = np.square((values - means[runs.parts, at]) / spreads[runs.parts, at])
        found[..., at] = [
            *map(runs.two_largest, (np.abs(values) / sizes[runs.parts, at], squares, squares * squares))
        ]
    return found


def _having(page: Page, flags: Callable[..., Iterable[Flags]], *arguments: Any) -> Integers:
    some = (np.logical_or.reduceat(each, page.first_rows, axis=-1) for each in flags(page, *arguments))
    return np.array([each.sum(axis=-1) for each in some])


class People:
    """Arrays go by the partition's parts and last all the rows, and then by column. Each takes a round."""

    def __init__(self, rows: Rows, partition: Partition = ALL_ROWS) -> None:
        self._rows, self._partition = rows, partition
        self._parts = partition.size + bool(partition.coders)

    def _pooled(self, shape: tuple[int, ...], function: Callable[..., Integers], *arguments: Any) -> Integers:
        own = sum(self._rows.map(function, *arguments), np.zeros(shape, np.int64))
        return self._rows.table.pool.sum(own)

    def _table(self, runs: NDArray[Any]) -> NDArray[Any]:
        return runs.reshape(*runs.shape[:-1], self._parts, -1)

    def sizes(self) -> Integers:
        return self._pooled((self._parts,), _sizes, self._partition)

    def by_code(self, coders: Sequence[tuple[int, Coder]]) -> list[Integers]:
        """For each slot: the people with each code, whose last is for a gap, and then those with a value."""
        if not coders:
            return []
        ends = np.cumsum([coder.size + 1 for _, coder in coders])
        return np.split(
            self._pooled((self._parts, ends[-1]), _by_code, self._partition, coders), ends[:-1], axis=1
        )

    def differing(self, slots: Integers, usual: Floats) -> Integers:
        """By run, those with a value other than the usual one."""
        usual = self._table(usual)
        return self._pooled(usual.shape, _differing, self._partition, slots, usual).ravel()

    def around(self, slots: Integers, lows: Floats, highs: Floats) -> Integers:
        """For rows of bounds by run: those at or below the low one, at or above the high, and at the low."""
        bounds = self._table(lows), self._table(highs)
        return self._pooled((3, *bounds[0].shape), _around, self._partition, slots, *bounds).reshape(
            3, *lows.shape
        )

    def own_largest(self, slots: Integers, sizes: Floats, means: Floats, spreads: Floats) -> Floats:
        """This party's two largest sums over a person: of |x| / size, and of the z-score's powers 2 and 4."""
        found = np.zeros((3, 2, len(means)))
        for part in self._rows.map(
            _largest, self._partition, slots, *map(self._table, (sizes, means, spreads))
        ):
            found = np.sort(np.concatenate([found, part.reshape(found.shape)], axis=1), axis=1)[:, 2:]
        return found

    def having(
        self, shape: tuple[int, ...], flags: Callable[..., Iterable[Flags]], *arguments: Any
    ) -> Integers:
        """Those who have a row with a flag. `flags(page, *arguments)` gives arrays that end with the rows."""
        return self._pooled(shape, _having, flags, *arguments)
