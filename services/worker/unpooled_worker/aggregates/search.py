"""Finding values in the pooled order, from pooled counts.

A round splits runs of keys by their next digit, for all columns at once, so the rounds follow the bits of
a key and not the size of the data. `search` follows one run for each rank, and `refine` keeps them all.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Floats, Integers

from .sorted_scan import NARROW_BITS, count_digits, flipped, rest_of_lone

Scan = Callable[
    ..., Iterable[NDArray[Any]]
]  # calls a function on each sorted page, with the columns as slots
_MANY_TARGETS = 1 << 13  # from here, rounds of 16 counts a target cost less than half as many of 256


@dataclass(frozen=True)
class Found:
    values: Floats
    below: Integers  # how many pooled values are smaller
    equal: Integers

    def __getitem__(self, index: Any) -> Found:
        return Found(self.values[index], self.below[index], self.equal[index])


def search(
    pool: Pool,
    scan: Scan,
    columns: Integers,
    ranks: Integers,
    most: int,
    *,
    discreet: bool,
    steady: bool,
    asked: int,
) -> Found:
    """The value of each rank, from 0, in its column.

    Once a value is alone in its range, its holder adds the rest of its key. The size of a round then shows
    that, so a `discreet` search goes on counting. A `steady` one takes all its rounds, needed or not.
    `asked` is how many of the ranks an analysis asked for: those that a rule adds must not add rounds.
    """
    if not len(columns):
        return Found(np.zeros(0), ranks, ranks)
    order = np.lexsort((ranks, columns))
    columns, left = columns[order], ranks[order]
    firsts, equal = np.full(len(order), -(1 << 63)), np.full(len(order), most)
    live, lone = np.arange(len(order)), order[:0]
    width = 8 if asked < _MANY_TARGETS else 4
    for shift in range(64 - width, -1, -width):
        if not len(live) and not len(lone):
            if steady:
                pool.sum(order[:0])
            continue
        # Targets that still share their digits share their counts.
        new = np.ones(len(live), np.bool_)
        new[1:] = (np.diff(columns[live]) != 0) | (np.diff(firsts[live]) != 0)
        own = np.zeros((new.sum(), 1 << width), np.min_scalar_type(equal[live].max(initial=0)))
        for part in scan(count_digits, columns[live[new]], firsts[live[new]], shift, 1 << width, False):
            np.add(own, part[..., 0], out=own, casting="unsafe")
        rests = np.zeros(len(lone), np.int64)
        for part in scan(rest_of_lone, columns[lone], firsts[lone], shift + width) if len(lone) else ():
            rests += part
        counts, rests = np.split(pool.sum(np.append(own, rests.view(own.dtype))), [own.size])
        firsts[lone] += rests.view(np.int64)

        # A bisection in each run's running counts, which are no wider than the counts.
        running = counts.reshape(own.shape).cumsum(axis=1, dtype=own.dtype).ravel()
        cells = starts = (np.cumsum(new) - 1) << width
        for bit in reversed(range(width)):
            cells = cells + ((running[cells + (1 << bit) - 1] <= left[live]) << bit)
        equal[live] = counts[cells]
        left[live] -= running[cells].astype(np.int64) - equal[live]
        firsts[live] += (cells - starts) << shift
        alone = (equal[live] == 1) & (not discreet)
        live, lone = live[~alone], live[alone]
    back = np.argsort(order)
    return Found(flipped(firsts).view(np.float64)[back], ranks - left[back], equal[back])


@dataclass(frozen=True)
class Runs:
    """Runs of keys that hold a row, in order. A place is a group's number, followed by a key's 32 bits."""

    places: Integers
    shifts: Integers  # each has `1 << shift` keys
    sums: Integers  # (runs, sums of each)

    @cached_property
    def groups(self) -> Integers:
        return self.places >> NARROW_BITS

    @cached_property
    def starts(self) -> Integers:
        """Where each group begins, and where the last one that has a run ends."""
        return self.places.searchsorted(np.arange((self.places[-1:] >> NARROW_BITS).sum() + 2) << NARROW_BITS)


def refine(
    pool: Pool,
    count: Callable[[Integers, int, int], NDArray[Any]],
    groups: int,
    most: list[int],
    choose: Callable[[Runs], NDArray[Any]],
    digit_bits: int = 4,
) -> Runs:
    """Splits the runs that `choose` picks, by narrow keys. `most` bounds each of a run's pooled sums.

    `count` goes from places, a shift and a number of digits to this party's sums, as `count_digits` does.
    """
    runs = Runs(np.arange(groups) << NARROW_BITS, np.full(groups, NARROW_BITS), np.tile(most, (groups, 1)))
    live, above = np.ones(groups, np.bool_), NARROW_BITS
    for shift in range(NARROW_BITS - 8, -1, -digit_bits):
        if not live.any():
            break
        places = runs.places[live]
        own = count(places, shift, 1 << above - shift)
        pooled = pool.sum(own.astype(np.min_scalar_type(runs.sums[live].max())))
        held = pooled.any(axis=2)
        pieces = np.ones(len(live), np.int64)
        pieces[live] = held.sum(axis=1)
        old, cells = np.repeat(np.arange(len(live)), pieces), np.flatnonzero(held)
        runs, split = Runs(runs.places[old], runs.shifts[old], runs.sums.take(old, axis=0)), live[old]
        new = np.flatnonzero(split)
        runs.places[new] += (cells & held.shape[1] - 1) << shift
        runs.shifts[new], runs.sums[new] = shift, pooled.reshape(held.size, -1).take(cells, axis=0)
        live, above = choose(runs) & split, shift
    return runs
