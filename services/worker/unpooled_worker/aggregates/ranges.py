"""Cuts the pooled values at round numbers, until no range could hold two steps.

A range is cut into about as many pieces as it could hold steps. So the pooled counts that the parties see
are about as coarse as the steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Floats, Integers, owners, starts_of

from .round_numbers import ROUND_STEPS, multiples, step_place

_DECADES = ROUND_STEPS[::3]
_FIRST_EDGES = np.concatenate([[-np.inf], -_DECADES[::-1], [0, 5e-324], _DECADES, [np.inf, np.nan]])
_PIECES, _PIECES_OF_A_TIE, _PIECES_IN_ALL = 20, 200, 1 << 21
_MAX_STUCK = 3


class Ranges(NamedTuple):
    """In the order of their runs. Each goes from its low end up to, and without, its high end."""

    runs: Integers
    lows: Floats
    highs: Floats

    def take(self, chosen: Any) -> Ranges:
        return Ranges(self.runs[chosen], self.lows[chosen], self.highs[chosen])


# For each range, this party's number of values, the least of them, and minus the greatest.
Measure = Callable[[Ranges], Floats]


def measured(runs: list[Floats], ranges: Ranges) -> Floats:
    """As a `Measure`, of each run's sorted values."""
    found, starts = np.full((3, len(ranges.runs)), np.inf), ranges.runs.searchsorted(range(len(runs) + 1))
    for values, own in zip(runs, map(slice, starts[:-1], starts[1:], strict=True), strict=True):
        begins, ends = values.searchsorted(ranges.lows[own]), values.searchsorted(ranges.highs[own])
        found[0, own], held = ends - begins, ends > begins
        found[1:, own][:, held] = values[begins[held]], -values[ends[held] - 1]
    return found


def _cut(ranges: Ranges, pieces: Integers) -> tuple[Ranges, Integers]:
    """With the range that each piece is from."""
    widths = ranges.highs - ranges.lows
    places = step_place(widths / pieces * 0.999)
    places -= ROUND_STEPS[places] > 0.6 * widths  # so that a multiple lies inside
    firsts = np.floor(ranges.lows / ROUND_STEPS[places]) - 1
    starts = starts_of(np.ceil(ranges.highs / ROUND_STEPS[places]) - firsts + 1)
    whole = owners(starts).astype(np.int64)
    counts = firsts[whole] + np.arange(len(whole)) - starts[whole]
    lows, highs = (
        multiples(counts + n, places[whole]).clip(ranges.lows[whole], ranges.highs[whole]) for n in (0, 1)
    )
    return Ranges(ranges.runs[whole], lows, highs).take(lows < highs), whole[lows < highs]


@np.errstate(all="ignore")
def pooled_ranges(pool: Pool, measure: Measure, totals: Integers, sizes: Integers) -> tuple[Ranges, Integers]:
    """Those that hold a value, in order, with their counts. One of many equal values has no width.

    By run, `totals` has the pooled values and `sizes` the least that a step has.
    """
    kind, count = np.min_scalar_type(totals.max(initial=0)), len(_FIRST_EDGES) - 1
    ends = (np.tile(edges, len(sizes)) for edges in (_FIRST_EDGES[:-1], _FIRST_EDGES[1:]))
    ranges = Ranges(np.arange(len(sizes)).repeat(count), *ends)
    counts = pool.sum((own := measure(ranges))[0].astype(kind)).astype(np.int64)
    stuck, alike, done = 1 * (counts == totals[ranges.runs]), counts < 0, []
    while True:
        widths, size = ranges.highs - ranges.lows, sizes[ranges.runs]
        live = (
            (counts >= 2 * size)
            & (widths > np.maximum(1e-298, np.abs(ranges.lows) * 1e-14))
            & (widths < np.inf)
        )
        done.append(np.array([*ranges, counts])[:, ~live & (counts > 0)])
        if not live.any():
            break
        ranges, own, counts, stuck, alike = (
            ranges.take(live),
            own[:, live],
            counts[live],
            stuck[live],
            alike[live],
        )
        # A range that its last cut left whole is probably one value, and more so if no party has two in it.
        most = np.where(alike, np.clip(_PIECES_IN_ALL // len(counts), _PIECES, _PIECES_OF_A_TIE), _PIECES)
        pieces, whole = _cut(ranges, np.where(stuck > 0, most, np.minimum(counts // size[live], _PIECES)))
        flags = np.array([-own[2] > ranges.lows, -own[2] > own[1]])
        own = measure(pieces)
        (above, mixed), found = pool.together(
            partial(pool.any, flags), partial(pool.sum, own[0].astype(kind))
        )
        ended = ~above | ~mixed & (stuck >= _MAX_STUCK) & (np.bincount(whole, found > 0) == 1)
        done.append(
            np.array([ranges.runs, ranges.lows, np.where(above, ranges.highs, ranges.lows), counts])[:, ended]
        )
        stuck, alike = (stuck[whole] + 1) * (found == counts[whole]), ~mixed[whole]
        ranges, counts = pieces, found.astype(np.int64) * ~ended[whole]
    runs, lows, highs, counts = np.hstack(done)
    order = np.lexsort((lows, runs))
    highs = np.where(lows == 0, 0, highs)
    return Ranges(runs.astype(np.int64), lows, highs).take(order), counts.astype(np.int64)[order]
