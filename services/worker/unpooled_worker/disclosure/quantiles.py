"""Quantiles under the rules. Arrays have a row for each quantile, and last one for the middle half's mean."""

from collections.abc import Callable

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.aggregates.search import Found
from unpooled_worker.arrays import Flags, Floats, Integers

from .exact import interpolated, ranks_at
from .risks import Risks
from .rounding import COUNT_STEP


def _every_fifth(risks: Risks, positions: Floats) -> Floats:
    """Exact quantiles would show the rank at which each level begins, and so its count."""
    first = np.floor(COUNT_STEP * risks.guard.draws(risks.n, -1 - risks.profile.zeros))
    return np.asarray((np.rint((positions - first) / COUNT_STEP) * COUNT_STEP + first).clip(0, risks.n - 1))


def _in_tail(risks: Risks, found: Found, ranks: Integers, extreme: Flags, fewest: Integers) -> Flags:
    tail, end = risks.guard.rules.tail, found.below + found.equal
    inside = (found.below <= ranks) & (ranks < end) & (end >= tail) & (risks.n - found.below >= tail)
    in_tail: Flags = ~inside[0] | ~inside[1] | (fewest < tail)
    if risks.guard.waived:
        return in_tail
    # A group's extreme that falls short of the others' would say that it has nobody at their level.
    short: Flags = risks.overall(in_tail) | (found.values[0] != risks.overall(found.values[0]))
    return in_tail | extreme & short


@np.errstate(all="ignore")
def guarded_order(
    risks: Risks, shares: Floats, sought: Flags, middle_rounded: Callable[[], Flags]
) -> Figures:
    guard, profile, n, rules = risks.guard, risks.profile, risks.n, risks.guard.rules
    q, rounds = np.append(shares, np.nan)[:, None], not guard.waived
    inner, extreme, positions = (q > 0) & (q < 1), (q == 0) | (q == 1), q[:-1] * (n - 1)
    coarse = np.zeros(sought.shape, np.bool_)
    if inner.any() and rounds:
        coarse = inner & risks.few_levels & (risks.rare_level | risks.counts_rounded)
        positions = np.where(coarse[:-1], _every_fifth(risks, positions), positions)
    barred, ranks = risks.barred(Figures(np.zeros(sought.shape))), ranks_at(positions, n)
    usable = (
        (
            sought
            | extreme
            & np.tile(sought.reshape(len(q), risks.parts, -1).any(axis=1), risks.parts)
            & risks.numbers
        )
        & ~barred.withheld
        & (risks.people >= rules.tail)
    )

    # A step follows from the values around the quantile: the next on each side, and those an error away.
    spread = np.sqrt(n * np.nan_to_num(q * (1 - q)))
    rows = risks.grouping.rows.most_rows()  # by which one person can move a rank
    far = np.maximum(
        np.ceil(spread), (rules.least // 2 + 1) * np.ceil(n / np.maximum(risks.people, 1))
    ).astype(np.int64)
    # The search stops short of each end. Only a value that enough people share reaches further.
    short = np.minimum(max(rules.tail, 1) - 1, (n - 1) // 2)
    around = np.array([ranks[0] - rows, ranks[1] + rows, ranks[0] - far, ranks[1] + far])
    around = around.clip(short // 2, n - 1 - short // 2)
    shared_zero = profile.is_zero(ranks).all(axis=0) & (
        risks.grouping.rows.fewest_people(profile.zeros) >= rules.least
    )
    needed = np.array([usable] * 2 + [usable & inner & ~shared_zero & rounds] * 4)
    every = np.concatenate([ranks.clip(short, n - 1 - short), around])
    found = profile.at_ranks(every, needed, 2 * int(sought.sum()), discreet=True)

    fewest, sharing = n, found.equal[0]
    if risks.counter:
        *sides, sharing = risks.counter.around(risks.slots, *found.values[:2])
        fewest = np.minimum(*sides)
    in_tail = _in_tail(risks, found[:2], ranks, extreme, fewest)
    figures = barred.following(interpolated(profile, found, positions, usable[-1] & ~in_tail[-1]))
    figures = figures.withhold(sought & in_tail, f"fewer than {rules.tail} people lie at or beyond it")
    low, high, before, after, first, last = found.values
    shared = (low == high) & (sharing >= rules.least)
    errors = np.where(shared, 0, (last - first) / (around[3] - around[2]) * spread)
    moves = np.where(shared, 0, np.maximum.reduce([low - before, high - low, after - high]))
    flags = sought & (~shared | coarse | guard.overview) & rounds
    no_step = flags & ~shared & ~((errors + moves > 0) & (errors + moves < np.inf))
    quantiles = guard.round(figures, flags, errors, moves, np.inf).withhold(no_step, guard.too_few)
    # Beside a gap in the values, the step can carry it far past those on its other side.
    reach = np.minimum(low - first, last - high)
    astray = (np.abs(quantiles.values - figures.values) > 4 * reach) & (reach > 0)
    quantiles = quantiles.withhold(
        astray, "it lies beside a gap in the values, so rounding leaves nothing of it"
    )
    if not sought[-1].any():
        return quantiles
    middle, width = figures[-1].withhold(risks.few_differ, guard.too_few), high[-1] - low[-1]
    middle = guard.round(
        middle, middle_rounded(), width / np.sqrt(n), 2 * width / n * risks.crowd * rows, width
    )
    return Figures.joined([quantiles[:-1], middle[None]])
