"""Cuts the pooled values at round numbers, until no range could hold two steps.

A range is cut into no more pieces than it could hold steps. So the pooled counts that the parties see are
about as coarse as the steps. Ties are found by digits that all the values of a range share, which tell
nothing about any one of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Flags, Floats, Integers, owners, starts_of

from .round_numbers import ROUND_STEPS, multiples, step_place

_DECADES = ROUND_STEPS[::3]
_FIRST_EDGES = np.concatenate([[-np.inf], -_DECADES[::-1], [0, 5e-324], _DECADES, [np.inf, np.nan]])
_PIECES = 20
_PLACES, _DIGITS = 5, np.arange(11)  # a range that starts inside a cell reaches into an eleventh
_MAX_NARROWED = 1 << 13  # in one round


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


def _by_digits(ranges: Ranges, outside: Callable[[int, Floats], Flags]) -> Floats:
    """Follows the decimal cells that hold all of each range's values, for as long as there is one.

    `outside` goes from a decimal place and its cells' edges to the cells that leave a value out.
    Gives the ends of the last cell.
    """
    places = step_place((ranges.highs - ranges.lows) * 0.999) - 1
    places -= places % 3
    firsts, ends = np.floor(ranges.lows / ROUND_STEPS[places]), np.array(ranges[1:])
    going, each = np.ones(len(places), np.bool_), np.arange(len(places))
    for depth in range(_PLACES):
        edges = multiples(firsts[:, None] + [*_DIGITS, len(_DIGITS)], (places - 3 * depth).clip(0)[:, None])
        flags = outside(depth, np.where(going[:, None], edges, np.nan))
        digits, going = flags.argmin(axis=1), going & ~flags.all(axis=1)
        ends = np.where(going, [edges[each, digits], edges[each, digits + 1]], ends)
        firsts = 10 * (firsts + digits)
    return ends


def _narrowed(pool: Pool, ranges: Ranges, own: Floats) -> Floats:
    """As `_by_digits`, for the values of all parties. One round serves all the places."""
    (held, least, greatest), flags = (own * [[1], [1], [-1]])[..., None], []

    def outside(_: int, edges: Floats) -> Flags:
        flags.append(~((edges[:, :-1] <= least) & (greatest < edges[:, 1:])))
        return np.asarray(flags[-1])

    _by_digits(ranges, outside)
    pooled = pool.any(np.array(flags) & (held > 0))
    return _by_digits(ranges, lambda depth, _: pooled[depth])


@np.errstate(all="ignore")
def pooled_ranges(pool: Pool, measure: Measure, totals: Integers, sizes: Integers) -> tuple[Ranges, Integers]:
    """Those that hold a value, in order, with their counts. One of many equal values has no width.

    By run, `totals` has the pooled values and `sizes` the least that a step has.
    """
    kind, count = np.min_scalar_type(totals.max(initial=0)), len(_FIRST_EDGES) - 1
    decades = (np.tile(edges, len(sizes)) for edges in (_FIRST_EDGES[:-1], _FIRST_EDGES[1:]))
    ranges = Ranges(np.arange(len(sizes)).repeat(count), *decades)
    counts = pool.sum((own := measure(ranges))[0].astype(kind)).astype(np.int64)
    stuck, done = counts == totals[ranges.runs], []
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
        ranges, own, counts, stuck = ranges.take(live), own[:, live], counts[live], stuck[live]
        pieces, whole = _cut(ranges, np.minimum(counts // size[live], _PIECES))
        flags = -own[2] > ranges.lows
        # A range that its last cut left whole is probably one value, or a few that lie close together.
        tried, ends = np.flatnonzero(stuck)[:_MAX_NARROWED], np.array(ranges[1:])
        narrow, own = partial(_narrowed, pool, ranges.take(tried), own[:, tried]), measure(pieces)
        above, found, ends[:, tried] = pool.together(
            partial(pool.any, flags), partial(pool.sum, own[0].astype(kind)), narrow
        )
        done.append(np.array([ranges.runs, ranges.lows, ranges.lows, counts])[:, ~above])
        stuck = found == counts[whole]
        ranges = Ranges(pieces.runs, *np.clip(pieces[1:], *ends[:, whole]))
        counts = found.astype(np.int64) * above[whole]
    runs, lows, highs, counts = np.hstack(done)
    order = np.lexsort((lows, runs))
    highs = np.where(lows == 0, 0, highs)
    return Ranges(runs.astype(np.int64), lows, highs).take(order), counts.astype(np.int64)[order]
