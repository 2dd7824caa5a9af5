"""Cut points from the exact pooled quantiles of the values as float32, which is how XGBoost compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.search import Runs, refine
from unpooled_worker.aggregates.sorted_scan import (
    NARROW_BITS,
    NARROW_ZERO,
    count_digits,
    narrow_keys,
    narrow_values,
)
from unpooled_worker.arrays import Flags, Integers, starts_of
from unpooled_worker.pages import SORTED, SORTED_WITH_ROWS, Page
from unpooled_worker.tables.rows import Rows

from .scratch import Scratch

_KEYS = (1 << NARROW_BITS) - 1
_WEIGHT_BITS = 44  # of all the rows' weights, so that those of many columns can be added up
CUT_WEIGHT_BITS = 18  # of one row's own
_BYTES_A_BIN = 1 << 13  # what a search holds at its widest
_MAX_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class CutWeights:
    """The rows' hessians over all classes or, with a `top`, their own weights.

    Their pooled sum has `bits`.
    """

    scratch: Scratch
    bits: int
    top: int | None = None

    def of(self, page: Page) -> Integers:
        with self.scratch.rows(page) as rows:
            if self.top is not None:
                return np.asarray(np.ceil(np.ldexp(rows.weights[0], CUT_WEIGHT_BITS - self.top)), np.int64)
            return np.asarray(-(-rows.gradients[..., 1].sum(axis=0) >> max(self.bits - _WEIGHT_BITS, 0)))


def _count(
    page: Page, slots: Integers, firsts: Integers, shift: int, digits: int, weighing: CutWeights | None
) -> NDArray[Any]:
    weights = [starts_of(weighing.of(page)[page.arrays["indices"]])] if weighing else []
    return count_digits(page, slots, firsts, shift, digits, True, *weights)


def _present(page: Page, slots: Integers, weighing: CutWeights | None) -> Integers:
    """For each slot, the count and the weight of the rows that have a value."""
    lanes = np.array([np.ones(page.rows, np.int64), *([weighing.of(page)] if weighing else [])])
    holes = np.flatnonzero(np.isnan(page.values))
    rows = page.arrays["indices"][holes] if page.sparse else holes % page.rows
    before = np.array([starts_of(lane[rows]) for lane in lanes])
    begins, ends = (holes.searchsorted(bound) for bound in page.bounds(slots))
    return np.asarray(lanes.sum(axis=1) - (before[:, ends] - before[:, begins]).T)


def _ends(runs: Runs) -> Flags:
    """Which runs are the first of their column, and which the last."""
    edges = np.zeros(len(runs.places) + 1, np.bool_)
    edges[runs.starts] = True
    return np.array([edges[:-1], edges[1:]])


@dataclass(frozen=True)
class CutFinder:
    rows: Rows
    pool: Pool
    max_bin: int
    least: int  # rows in a bin; above 1, no cut is a value that fewer rows have
    sparse: bool  # a missing value counts as 0
    memory: int
    require_room: Callable[[int], None]  # for so many cuts

    def cut(self, slots: Integers, weighing: CutWeights | None) -> tuple[NDArray[np.float32], Integers]:
        """Every slot's ascending cuts, and how many each has. A value below a cut is in an earlier bin."""
        step = min(max(self.memory // (self.max_bin * _BYTES_A_BIN), 1), _MAX_AT_ONCE)
        parts, found = [(np.zeros(0, np.float32), slots[:0])], 0
        for at in range(0, len(slots), step):
            self.require_room(found)
            parts.append(self._cut(slots[at : at + step], weighing))
            found += len(parts[-1][0])
        cuts, sizes = zip(*parts, strict=True)
        return np.concatenate(cuts), np.concatenate(sizes)

    def _cut(self, slots: Integers, weighing: CutWeights | None) -> tuple[NDArray[np.float32], Integers]:
        most = [self.rows.count, *([2 << min(weighing.bits, _WEIGHT_BITS)] if weighing else [])]
        zeros = np.zeros((len(slots), len(most)), np.int64)

        def count(places: Integers, shift: int, digits: int) -> Integers:
            groups, firsts = places >> NARROW_BITS, places & _KEYS
            kind = SORTED_WITH_ROWS if weighing else SORTED
            sums = np.zeros((len(places), digits, len(most)), np.int64)
            for part in self.rows.map(_count, slots[groups], firsts, shift, digits, weighing, kind=kind):
                sums += part
            near = np.flatnonzero((firsts <= NARROW_ZERO) & (firsts + (digits << shift) > NARROW_ZERO))
            sums[near, NARROW_ZERO - firsts[near] >> shift] += zeros[groups[near]]
            return sums

        # Sorted pages leave the zeros out.
        present = self.rows.map(_present, np.full_like(slots, -1) if self.sparse else slots, weighing)
        zeros += sum(present, zeros * 0) - count(np.arange(len(slots)) << NARROW_BITS, NARROW_BITS, 1)[:, 0]

        def search(choose: Callable[[Runs], Flags], digit_bits: int) -> Runs:
            return refine(
                self.pool,
                count,
                len(slots),
                most,
                lambda r: choose(r) & (r.sums[:, 0] >= self.least),
                digit_bits,
            )

        # As in XGBoost, the bins share out what lies between the two extremes, which may hold most rows.
        # With a minimum, wider digits make up for the round that checks the cuts.
        runs = search(lambda runs: np.logical_or(*_ends(runs)), 8 if self.least <= 1 else 12)
        margins = np.zeros((2, len(slots)), np.int64)
        for margin, end in zip(margins, _ends(runs), strict=True):
            margin[runs.groups[end]] = runs.sums[end, -1]
        runs = search(lambda runs: self._marked(runs, margins), 4)
        at = np.flatnonzero(self._marked(runs, margins) & ~_ends(runs)[0])
        # The greatest value gets a bin of its own only if one is left.
        at = at[np.arange(len(at)) - runs.groups[at].searchsorted(runs.groups[at]) < self.max_bin - 1]
        cuts = narrow_values(runs.places[at] & _KEYS)
        if self.least > 1:
            at, cuts = self._between_runs(
                runs, at, lambda places: self.pool.sum(count(places, 0, 1)[:, 0, 0].copy())
            )
        return cuts, np.bincount(runs.groups[at], minlength=len(slots))

    def _marked(self, runs: Runs, margins: Integers) -> Flags:
        """The runs that hold a quantile or the greatest value, and all of a column that has few."""
        before, sizes = starts_of(runs.sums[:, -1]), np.diff(starts := runs.starts)
        marked = np.repeat(sizes <= self.max_bin + 1, sizes) | _ends(runs)[1]
        many, steps = np.flatnonzero(sizes > self.max_bin + 1), np.arange(1, self.max_bin)
        low, high = before[starts[many]] + margins[0, many], before[starts[many + 1]] - margins[1, many]
        ranks = low[:, None] + (high - low)[:, None] * steps // self.max_bin
        marked[before.searchsorted(ranks, "right") - 1] = True
        return np.asarray(marked)

    def _between_runs(
        self, runs: Runs, at: Integers, holders: Callable[[Integers], Integers]
    ) -> tuple[Integers, NDArray[np.float32]]:
        """Cuts between the runs instead of at values, with enough rows on both sides of each."""
        groups = runs.groups
        last = runs.places[at - 1] + (1 << runs.shifts[at - 1]) - 1
        low, high = narrow_values(last & _KEYS), narrow_values(runs.places[at] & _KEYS)
        cuts = np.where(last + 1 < runs.places[at], (low.astype(float) + high) / 2, low).astype(np.float32)
        held = holders((groups[at] << NARROW_BITS) + narrow_keys(cuts))
        before, starts = starts_of(runs.sums[:, 0]), runs.starts
        floors, ceilings = before[starts[groups[at]]], before[starts[groups[at] + 1]]
        below = before[at] - held
        kept, previous = [], 0
        for cut in np.flatnonzero(((held == 0) | (held >= self.least)) & (ceilings - below >= self.least)):
            if below[cut] - max(previous, floors[cut]) >= self.least:
                kept.append(cut)
                previous = below[cut]
        return at[kept], cuts[kept]
