"""Pooled facts about some columns, with no regard to policy. Only `Screened` lets them out."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from unpooled.exact.fixed import LIMB_BITS, Fixed
from unpooled.exact.pool import MaskedPool, Pool
from unpooled.lazy import lazy
from unpooled_worker.storage.kinds import starts_of
from unpooled_worker.storage.page import Page
from unpooled_worker.storage.powers import POWERS, power_span

from .moments import Moments
from .search import Found, search
from .sorted_scan import Floats, Integers, sum_between
from .values import ColumnValues


class Profile:
    """Takes one round to make: the counts, and the sums of powers up to `highest`."""

    def __init__(self, bags: ColumnValues, pool: Pool, highest: int) -> None:
        self.bags, self.pool = bags, pool
        own = bags.pages.summary.take(bags.slots, highest)
        missing, negative, positive, *infinite = own.counts
        self.own_zeros = bags.rows - missing - negative - positive
        self._ends = own.ends
        self._own_any = bags.rows > missing

        numeric = ~bags.text  # a label's code means nothing beyond its party
        counts = np.array(
            [
                bags.rows - missing,
                missing,
                self._own_any,
                *np.array([negative, self.own_zeros, *infinite]) * numeric,
            ]
        )
        powers = [Fixed(part.limbs * numeric, part.low) for part in own.powers]
        spans = [power_span(bags.span, power) for power in POWERS[: len(powers)]]
        counts, sums = pool.sum_exact(counts, powers, spans)
        self.count, self.missing, self.holders, self._negative, self._zeros = counts[:5]
        self.moments = Moments(self.count, counts[5:], sums)

    @lazy
    def own_ends(self) -> list[Floats]:
        """This party's two least values, and the two least of their negatives."""
        zeros = np.where(self.own_zeros > np.array([[0], [1]]), 0.0, np.inf)
        return [np.sort(np.concatenate([ends, zeros]), axis=0)[:2] for ends in np.split(self._ends, 2)]

    def at_ranks(self, columns: Integers, ranks: Integers, discreet: bool) -> Found:
        """Zeros are known from the counts, so a sparse column's quantiles seldom need a search."""
        negative, zeros = self._negative[columns], self._zeros[columns]
        passed = np.where(ranks >= negative + zeros, zeros, 0)
        sought = (ranks < negative) | (ranks >= negative + zeros)

        def scan(function: Callable[..., Any], columns: Integers, *more: Any) -> Iterator[Any]:
            return self.bags.scan(function, self.bags.slots[columns], *more)

        targets = columns[sought], (ranks - passed)[sought], self.bags.pooled_rows
        found = search(self.pool, scan, *targets, discreet=discreet, steady=True)
        values = np.zeros(len(ranks))
        values[sought], negative[sought], zeros[sought] = (
            found.values,
            found.below + passed[sought],
            found.equal,
        )
        return Found(values, negative, zeros)

    def extreme(self, columns: Integers, largest: bool) -> Floats:
        """From each party's own, with no sorted page."""
        least = self.own_ends[largest][0].copy()
        if isinstance(self.pool, MaskedPool):
            page = Page(0, 1, {"values": least[self._own_any], "starts": starts_of(self._own_any)})
            targets = columns, np.zeros_like(columns), self.pool.group.world_size
            least[columns] = search(
                self.pool, lambda function, *at: [function(page, *at)], *targets, discreet=False, steady=False
            ).values
        return np.asarray(0.0 - least[columns] if largest else least[columns])

    def middle_mean(self, columns: Integers, low: Found, high: Found) -> Floats:
        """The mean of the middle half, given the values at its first and last rank."""
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.where(low.values == high.values, low.values, low.values + high.values)
        spread = np.flatnonzero(
            (low.values < high.values) & np.isfinite(low.values) & np.isfinite(high.values)
        )
        if not len(spread):
            return means
        between = self.bags.slots[columns[spread]], low.values[spread], high.values[spread], self.bags.span
        own = sum(self.bags.scan(sum_between, *between, light=False), Fixed.zeros(len(spread)))
        _, (pooled,) = self.pool.sum_exact(np.zeros(0, np.int64), [own], [power_span(self.bags.span, 1)])
        unit = Fraction(2) ** (LIMB_BITS * pooled.low)
        for at, inside in zip(spread.tolist(), pooled.integers(), strict=True):
            n = int(self.count[columns[at]])
            first = Fraction(low.values[at]) * (4 * int(low.below[at] + low.equal[at]) - n)
            last = Fraction(high.values[at]) * (3 * n - 4 * int(high.below[at]))
            means[at] = (first + 4 * inside * unit + last) / (2 * n)
        return means
