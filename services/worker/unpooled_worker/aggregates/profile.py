"""Pooled facts about some runs of values, with no regard to policy."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from unpooled.exact.fixed import LIMB_BITS, Fixed
from unpooled.exact.pool import MaskedPool, Pool
from unpooled_worker.arrays import Flags, Floats, Integers, starts_of
from unpooled_worker.pages import Page

from .levels import Levels, own_levels
from .moments import Moments
from .powers import POWERS, power_span
from .search import Found, search
from .sorted_scan import sum_between
from .values import ColumnValues

FEW_LEVELS = 10
_MAX_CELLS_FORESEEN = 8192  # the bound from whole columns is loose


class Profile:
    """Takes one round to make: the counts, and the sums of powers up to `highest`.

    `level_limits` says for each column up to how many levels may be counted; 0 is for none.
    A profile of the `whole` columns says which have few, and lets those be counted in the same round.
    """

    level_sizes: Integers  # by run: the parties with too many levels, and the sum of their numbers

    def __init__(
        self,
        values: ColumnValues,
        pool: Pool,
        highest: int,
        level_limits: Integers,
        whole: Profile | None = None,
    ) -> None:
        self.values, self.pool, self.highest = values, pool, highest
        own = values.summary(highest)
        missing, negative, positive, *infinite = own.counts
        self.own_zeros = values.rows - missing - negative - positive
        self._ends, self._own_any = own.ends, values.rows > missing
        self._limits = level_limits[np.arange(len(values)) % max(values.width, 1)]
        self._own_levels, too_many = own_levels(values, self.own_zeros, self._limits)
        numeric = ~values.text  # a label's code means nothing beyond its party
        counts = [values.rows - missing, missing, self._own_any]
        counts += [part * numeric for part in (negative, self.own_zeros, *infinite)]
        if self._limits.any():
            counts += [too_many, np.bincount(self._own_levels[0], minlength=len(values))]
        powers = [Fixed(part.limbs * numeric, part.low) for part in own.powers]
        spans = [power_span(values.span, power) for power in POWERS[: len(powers)]]
        works: list[Callable[[], Any]] = [partial(pool.sum_exact, np.array(counts), powers, spans)]
        known = np.tile(whole.level_sizes, len(values) // whole.values.width) if whole else None
        if known is not None and known[1] @ (known[0] == 0) <= _MAX_CELLS_FORESEEN:
            works.append(partial(self._count_levels, *known))
        (pooled, sums), *levels = pool.together(*works)
        vars(self).update(zip(["levels"], levels, strict=False))
        self.count, self.missing, self.holders, self.negative, self.zeros = pooled[:5]
        self.moments = Moments(self.count, pooled[5:7], sums)
        self.level_sizes = pooled[7:] if self._limits.any() else np.array([too_many, too_many], np.int64)

    def own_cells(self, columns: Flags) -> int:
        """How many levels this party has in these columns, counted once in each part of the rows."""
        return int(np.resize(columns, len(self.values))[self._own_levels[0]].sum())

    @cached_property
    def levels(self) -> Levels:
        return self._count_levels(*self.level_sizes)

    def _count_levels(self, flags: Integers, sizes: Integers) -> Levels:
        width = max(self.values.width, 1)
        too_many = np.resize(flags.reshape(-1, width).any(axis=0), len(sizes))  # in one part, so in all
        levels = Levels.of(self.values, self.pool, self._own_levels, too_many, int(sizes[~too_many].sum()))
        too_many |= levels.sizes > self._limits
        return levels

    @cached_property
    def few_levels(self) -> Flags:
        """Up to so many, a run's moments may be equations enough for its counts."""
        return np.asarray(~self.levels.too_many & (self.levels.sizes <= FEW_LEVELS))

    @cached_property
    def own_ends(self) -> list[Floats]:
        """This party's two least values, and the two least of their negatives."""
        zeros = np.where(self.own_zeros > np.array([[0], [1]]), 0.0, np.inf)
        return [np.sort(np.concatenate([ends, zeros]), axis=0)[:2] for ends in np.split(self._ends, 2)]

    def is_zero(self, ranks: Integers) -> Flags:
        return np.asarray((self.negative <= ranks) & (ranks < self.negative + self.zeros))

    def at_ranks(self, ranks: Integers, sought: Flags, asked: int, discreet: bool) -> Found:
        """For rows of a rank in each run. Zeros are known from the counts, so they need no search."""
        zero, sought = self.is_zero(ranks), np.broadcast_to(sought, ranks.shape)
        searched, passed = sought & ~zero, np.where(ranks >= self.negative + self.zeros, self.zeros, 0)
        targets = searched.nonzero()[-1], (ranks - passed)[searched], self.values.pooled_rows
        part = search(self.pool, self.values.scan, *targets, discreet=discreet, steady=True, asked=asked)
        found = Found(np.where(sought, 0.0, np.nan), self.negative * zero, self.zeros * zero)
        found.values[searched], found.equal[searched] = part.values, part.equal
        found.below[searched] = part.below + passed[searched]
        return found

    def extreme(self, sought: Flags, largest: bool) -> Floats:
        """From each party's own, with no sorted page."""
        least, runs = np.where(sought, self.own_ends[largest][0], np.nan), np.flatnonzero(sought)
        if isinstance(self.pool, MaskedPool):
            held = self._own_any & sought
            page = Page(0, 1, {"values": least[held], "starts": starts_of(held)})
            targets = runs, np.zeros_like(runs), self.pool.group.world_size

            def scan(find: Callable[..., Any], *arguments: Any) -> list[Any]:
                return [find(page, *arguments)]

            least[runs] = search(
                self.pool, scan, *targets, discreet=False, steady=False, asked=len(runs)
            ).values
        return np.asarray(0.0 - least if largest else least)

    def middle_mean(self, runs: Integers, low: Found, high: Found) -> Floats:
        """The mean of the middle half, given the values at its first and last rank."""
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.where(low.values == high.values, low.values, low.values + high.values)
        spread = np.flatnonzero(
            (low.values < high.values) & np.isfinite(low.values) & np.isfinite(high.values)
        )
        if not len(spread):
            return means
        between = runs[spread], low.values[spread], high.values[spread], self.values.span
        own = sum(self.values.scan(sum_between, *between, light=False), Fixed.zeros(len(spread)))
        _, (pooled,) = self.pool.sum_exact(np.zeros(0, np.int64), [own], [power_span(self.values.span, 1)])
        unit = Fraction(2) ** (LIMB_BITS * pooled.low)
        for at, inside in zip(spread.tolist(), pooled.integers(), strict=True):
            n = int(self.count[runs[at]])
            first = Fraction(low.values[at]) * (4 * int(low.below[at] + low.equal[at]) - n)
            last = Fraction(high.values[at]) * (3 * n - 4 * int(high.below[at]))
            means[at] = (first + 4 * inside * unit + last) / (2 * n)
        return means


@np.errstate(all="ignore")
def between(low: Floats, high: Floats, weight: Floats) -> Floats:
    """As numpy interpolates, bit for bit, except where its difference overflows or is not a number."""
    gap = high - low
    near = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    return np.where(low == high, low, np.where(np.isfinite(gap), near, low * (1 - weight) + high * weight))
