"""Who is at risk at each time of an event, and exact sums over them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from unpooled.compiled import kernel
from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.binned import LIMB_BITS, from_limbs
from unpooled_worker.aggregates.distinct import distinct_values
from unpooled_worker.aggregates.products import WHOLE
from unpooled_worker.arrays import Flags, Floats, Integers

_POWERS = np.array([float(10**n) for n in range(23)])
MAX_LIMBS = 6


def rounded_times(times: Floats) -> Floats:
    """To 11 digits, so that 40.3 - 40.2 and 50.1 - 50 are one time, as they are in R."""
    scales = _POWERS[(21 - (_POWERS / 1e10).searchsorted(times, "right")).clip(0, 22)]
    return np.asarray(np.where(times < 1e10, np.rint(times.clip(max=1e10) * scales) / scales, times))


class Spells(NamedTuple):
    """Rows, each at risk in the slots after its entry, up to its exit."""

    entry: Integers
    exit: Integers
    event: Flags


@kernel("f8[::] f8[:] i8[:] i8[:] b1 f8 !i8[:::]")
def _add_spells(
    terms: Any, factors: Any, entry: Any, cells: Any, late: bool, scale: float, sums: Any
) -> bool:
    outside, rest, digits = 0, np.empty(len(factors)), np.empty(len(factors), np.int64)
    zero = np.float64(WHOLE).view(np.int64)
    for term in range(sums.shape[1]):
        for row in range(len(factors)):
            rest[row] = terms[term, row] * factors[row] * scale
            outside += not abs(rest[row]) <= 1
        for limb in range(len(sums)):
            own = sums[limb, term]
            for row in range(len(factors)):  # a loop of its own, which becomes vector code
                shifted = rest[row] * (1 << LIMB_BITS)
                whole = np.float64(shifted + WHOLE)
                rest[row], digits[row] = shifted - (whole - WHOLE), whole.view(np.int64) - zero
            for row in range(len(factors)):
                own[np.uint64(cells[row])] += digits[row]
            for row in range(len(factors) * late):
                own[np.uint64(entry[row])] -= digits[row]
    return not outside


@dataclass(frozen=True)
class RiskSets:
    """A slot for each stratum's times of events, after an empty one with which the stratum begins."""

    pool: Pool  # of those who share the strata
    starts: Integers  # of the strata
    strata: Integers  # their codes
    times: Floats
    events: Integers
    late: bool  # some rows may enter after the start

    @classmethod
    def of(cls, pool: Pool, strata: Integers, times: Floats, rows: int, late: bool) -> Self:
        """From this party's events."""
        order = np.lexsort((times, strata))
        strata, times = strata[order], times[order] + 0.0
        firsts = np.flatnonzero(np.diff(strata, prepend=-1) | (np.diff(times, prepend=-1) != 0))
        strata, times, events = strata[firsts], times[firsts], np.diff(firsts, append=len(order))
        if type(pool) is not Pool:
            total = int(pool.sum(np.array([len(strata)]))[0])
            strata, times, events = distinct_values(pool, strata, times.view(np.int64), events, total, rows)
        codes, firsts = np.unique(strata, return_index=True)
        # The last slot is for the rows of strata without events.
        places = np.append(firsts, len(strata))
        starts = places + np.arange(len(places))
        return cls(pool, starts, codes, np.insert(times, places, -np.inf), np.insert(events, places, 0), late)

    def slots(self, strata: Integers, times: Floats) -> Integers:
        """The last one of each row's stratum that is not after its time."""
        found, order = np.full(len(times), self.starts[-1]), np.argsort(strata, kind="stable")
        lows, highs = (strata[order].searchsorted(self.strata, side) for side in ("left", "right"))
        for (first, end), low, high in zip(pairwise(self.starts.tolist()), lows, highs, strict=True):
            rows = order[low:high]
            found[rows] = first + self.times[first:end].searchsorted(times[rows], "right") - 1
        return found

    @cached_property
    def slot_strata(self) -> Integers:
        """Each slot's place among the strata."""
        return np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self.times)))

    def merged(self, size: int) -> tuple[Self, Integers]:
        """With so many of a stratum's times in each slot; and each slot's new place."""
        places = np.arange(len(self.times)) - self.starts[self.slot_strata]
        firsts = np.flatnonzero(kept := (places == 0) | ((places - 1) % size == 0))
        moved, events = np.cumsum(kept) - 1, np.add.reduceat(self.events, firsts)
        return replace(self, starts=moved[self.starts], times=self.times[firsts], events=events), moved

    def sums(
        self, blocks: Iterable[tuple[Floats, Floats, Spells]], width: int, apart: Flags, limbs: int
    ) -> tuple[Floats, Floats] | None:
        """By term and slot, of term times factor: over those at risk and, where flagged, the events.

        None if a value is too large for so many limbs, or a factor too small.
        """
        size, top, second = len(self.times), 18 * limbs - 22, np.flatnonzero(apart)
        cells, misfit = np.arange(size), False
        cells[second] = size + np.arange(len(second))
        flat = np.zeros(limbs * width * (size + len(second)) + 1, np.int64)
        for terms, factors, (entry, exit_, event) in blocks:
            own, sums = np.where(event, cells[exit_], exit_), flat[:-1].reshape(limbs, width, -1)
            misfit |= not _add_spells(terms, factors, entry, own, self.late, 2.0**-top, sums)
            misfit |= limbs < MAX_LIMBS and bool(((factors > 0) & (factors < 2.0**-top)).any())
        flat[-1] = misfit
        if (flat := self.pool.sum(flat))[-1]:
            return None
        later, tied = np.split(flat[:-1].reshape(limbs, width, -1), [size], axis=-1)
        later[..., second] += tied
        np.cumsum(later[..., ::-1], axis=-1, out=later[..., ::-1])
        if len(self.strata) > 1:
            later -= later[..., np.append(self.starts[1:], self.starts[-1])[self.slot_strata]]
        else:
            later -= later[..., -1:].copy()
        ended = np.zeros((width, size))
        ended[:, second] = from_limbs(tied, top)
        return from_limbs(later, top), ended

    def running(self, values: Floats) -> Floats:
        """Cumulative sums within each stratum, along the last axis."""
        found = np.zeros_like(values)
        for first, end in pairwise(self.starts.tolist()):
            np.cumsum(values[..., first:end], axis=-1, out=found[..., first:end])
        return found
