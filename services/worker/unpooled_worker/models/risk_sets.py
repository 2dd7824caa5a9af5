"""Who is at risk at each time of an event, and exact sums over them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.steps import distinct_values
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.compiled import kernel

_LIMB_BITS = 36  # which leaves room for MAX_ROWS
_POWERS = np.array([float(10**n) for n in range(23)])
MAX_ROWS, MAX_LIMBS = 1 << 26, 6


def rounded_times(times: Floats) -> Floats:
    """To 11 digits, so that 40.3 - 40.2 and 50.1 - 50 are one time, as they are in R."""
    scales = _POWERS[(21 - (_POWERS / 1e10).searchsorted(times, "right")).clip(0, 22)]
    return np.asarray(np.where(times < 1e10, np.rint(times.clip(max=1e10) * scales) / scales, times))


class Spells(NamedTuple):
    """Rows, each at risk in the slots after its entry, up to its exit."""

    entry: Integers
    exit: Integers
    event: Flags


@kernel("f8[::] f8[:] i8[:] i8[:] b1[:] b1 f8 !i8[::::]")
def _add_spells(
    terms: Any, factors: Any, entry: Any, exit_: Any, event: Any, late: bool, scale: float, sums: Any
) -> bool:
    outside, rest = 0, np.empty(len(factors))
    for term in range(sums.shape[1]):
        for row in range(len(factors)):
            rest[row] = terms[term, row] * factors[row] * scale
            outside += not abs(rest[row]) <= 1
        for limb in range(len(sums)):
            own = sums[limb, term]
            for row in range(len(factors)):
                shifted = rest[row] * (1 << _LIMB_BITS)
                whole = np.rint(shifted)
                rest[row] = shifted - whole
                own[exit_[row], np.int64(event[row])] += np.int64(whole)
                if late:
                    own[entry[row], 0] -= np.int64(whole)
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

    def sums(
        self, blocks: Iterable[tuple[Floats, Floats, Spells]], width: int, top: int, limbs: int
    ) -> tuple[Floats, Floats] | None:
        """By term and slot, of term times factor: over those at risk, and over those with the event.

        None if a value is past `2 ** top`, or a factor is as far below 1 while more limbs would show it.
        """
        sums, misfit = np.zeros((limbs, width, len(self.times), 2), np.int64), False
        for terms, factors, spells in blocks:
            misfit |= not _add_spells(terms, factors, *spells, self.late, 2.0**-top, sums)
            misfit |= limbs < MAX_LIMBS and bool(((factors > 0) & (factors < 2.0**-top)).any())
        total = self.pool.sum(np.append(sums, misfit))
        if total[-1]:
            return None
        sums = total[:-1].reshape(sums.shape)
        later = np.cumsum((sums[..., 0] + sums[..., 1])[..., ::-1], axis=-1)[..., ::-1]
        ends = np.append(np.repeat(self.starts[1:], np.diff(self.starts)), self.starts[-1])
        at_risk, ended = (
            sum(limb * 2.0 ** (top - _LIMB_BITS * place) for place, limb in enumerate(part, 1))
            for part in (later - later[..., ends], sums[..., 1])
        )
        return np.asarray(at_risk), np.asarray(ended)

    def running(self, values: Floats) -> Floats:
        """Cumulative sums within each stratum, along the last axis."""
        found = np.zeros_like(values)
        for first, end in pairwise(self.starts.tolist()):
            np.cumsum(values[..., first:end], axis=-1, out=found[..., first:end])
        return found
