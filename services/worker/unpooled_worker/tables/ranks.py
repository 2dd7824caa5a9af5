"""Statistics of pooled ranks. Each party sums the ranks of its own rows, as whole numbers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from unpooled.exact.fixed import LIMB_BITS, root_of_ratio
from unpooled.protocol.errors import LimitError
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.steps import MAX_VALUES, Steps, centred_ranks, pooled_steps
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.arrays import Flags, Floats, Integers, starts_of
from unpooled_worker.pages import Page

from .coding import Partition
from .grouping import Grouping
from .rows import Rows

ONE_STEP = "its people are too few for two steps of ranks; waive pooled_values"
_EXACT_BELOW = 50  # in each group; R's rule for the exact distribution of W


def steps_of(rows: Rows, values: ColumnValues) -> list[Steps]:
    """Within the table's limits. A step has more rows than one person too few can have."""
    people = rows.table.limits.step_people
    profile = Profile(values, rows.table.pool, 0, np.zeros(values.width, np.int64))
    return pooled_steps(profile, rows.enough(people))


def _squares(counts: Integers, ranks: Integers) -> float:
    return math.fsum((counts * np.square(ranks.astype(float))).tolist())


def _reach(steps: Steps) -> float:
    """How far the farthest rank lies from the mean, in standard deviations."""
    if len(steps.counts) < 2:
        return math.nan
    return float(
        np.abs(steps.ranks).max() / math.sqrt(_squares(steps.counts, steps.ranks) / steps.counts.sum())
    )


class RankTest(NamedTuple):
    """Mann-Whitney's for two groups with values, and Kruskal-Wallis's for more. NaN where it has none."""

    stepped: bool
    score: float = math.nan  # |z| with the continuity correction, or the root of H
    w: float = math.nan  # as R has it
    w_error: float = math.nan
    untied: bool = False  # the groups are small and no two values are equal
    reach: float = math.nan  # as `_reach`
    leverage: float = math.nan  # how far the score goes if one rank moves by a standard deviation


def _page_rank_sums(page: Page, partition: Partition, slots: Integers, steps: Sequence[Steps]) -> Integers:
    parts, sums = partition.of(page), np.zeros((len(steps), partition.size), np.int64)
    for slot, its, own in zip(slots.tolist(), steps, sums, strict=True):
        values = page.column(slot)
        kept = (parts >= 0) & (values == values)
        np.add.at(own, parts[kept], its.ranks[its.of(values[kept])])
    return sums


def rank_tests(grouping: Grouping, columns: Integers, counts: Integers) -> list[RankTest]:
    """Among the rows that are in a group. `counts` has the values by column and group."""
    rows, groups, parts = grouping.rows, len(grouping.labels), grouping.partition.parts
    apart = replace(grouping.partition, parts=np.where(parts < groups, parts, -1), size=groups)
    together = replace(apart, parts=np.minimum(apart.parts, 0), size=1)
    steps = steps_of(rows, rows.values_by(columns, together, grouping.own[:groups].sum(keepdims=True), False))
    own = sum(rows.map(_page_rank_sums, apart, rows.slots[columns], steps), np.zeros_like(counts))
    return [
        _rank_test(its, n[n > 0].tolist(), sums[n > 0].tolist())
        for its, n, sums in zip(steps, counts, rows.table.pool.sum(own), strict=True)
    ]


def _rank_test(steps: Steps, sizes: list[int], sums: list[int]) -> RankTest:
    if len(sizes) < 2 or len(steps.counts) < 2:
        return RankTest(len(sizes) > 1 and not steps.exact)
    n = sum(sizes)
    variance = _squares(steps.counts, steps.ranks) / (n - 1)
    leverage = math.sqrt(n / (min(sizes) * (n - min(sizes))))
    test = RankTest(not steps.exact, reach=_reach(steps), leverage=leverage)
    if len(sizes) > 2:
        between = math.fsum(total * total / size for total, size in zip(sums, sizes, strict=True))
        return test._replace(score=math.sqrt(between / variance))
    error = math.sqrt(variance * sizes[0] * sizes[1] / n)
    return test._replace(
        score=max(abs(sums[0]) - 1, 0) / error,
        w=(sums[0] + sizes[0] * sizes[1]) / 2,
        w_error=error / 2,
        untied=len(steps.counts) == n and max(sizes) < _EXACT_BELOW,
    )


def _page_places(page: Page, slots: Sequence[int], steps: Sequence[Steps]) -> list[Integers]:
    """Each row's step in each column, or -1."""
    columns = map(page.column, slots)
    return [np.where(x == x, its.of(x), -1) for x, its in zip(columns, steps, strict=True)]


def _page_step_counts(page: Page, slots: Sequence[int], steps: Sequence[Steps], pairs: Integers) -> Integers:
    """For each pair, the rows at the first column's steps that have a value in the second."""
    places = _page_places(page, slots, steps)
    return np.concatenate(
        [
            np.bincount(places[one][places[two] >= 0] + 1, minlength=len(steps[one].counts) + 1)[1:]
            for one, two in pairs
        ]
    )


def _page_products(
    page: Page, slots: Sequence[int], steps: Sequence[Steps], ranks: dict[tuple[int, int], Integers]
) -> Integers:
    """For each pair, the sums of its ranks' products, in two limbs."""
    places, sums = _page_places(page, slots, steps), np.zeros((2, len(slots), len(slots)), np.int64)
    whole = [np.append(its.ranks, 0)[at] for its, at in zip(steps, places, strict=True)]

    def ranked(one: int, two: int) -> Integers:
        return np.append(ranks[one, two], 0)[places[one]] if (one, two) in ranks else whole[one]

    for one, two in combinations_with_replacement(range(len(slots)), 2):
        products = ranked(one, two) * ranked(two, one)
        limbs = (products >> LIMB_BITS).sum(), (products & (1 << LIMB_BITS) - 1).sum()
        sums[:, one, two] = sums[:, two, one] = limbs
    return sums


class RankCorrelations(NamedTuple):
    """By pair of columns."""

    values: Floats
    stepped: Flags
    one_step: Flags  # a column's values differ, but all lie in one step
    reach: Floats  # the product of the columns' own


def rank_correlations(rows: Rows, columns: Integers, both: Integers) -> RankCorrelations:
    """Spearman's, with the ranks among the rows that have both values. `both` counts those."""
    pool, slots, width = rows.table.pool, rows.slots[columns].tolist(), len(columns)
    steps = steps_of(rows, rows.values(columns))
    squares = np.array([[_squares(its.counts, its.ranks)] * width for its in steps])
    pairs, ranks = np.argwhere(both < both.diagonal()[:, None]), {}
    starts = starts_of(np.array([len(steps[one].counts) for one, _ in pairs], np.int64))
    if starts[-1] > MAX_VALUES:
        raise LimitError(
            f"ranking anew for each column with gaps is past the limit of {MAX_VALUES:,} values; "
            "ask for fewer columns at a time, or filter out the incomplete rows"
        )
    if len(pairs):
        own = sum(rows.map(_page_step_counts, slots, steps, pairs), np.zeros(starts[-1], np.int64))
        for (one, two), counts in zip(pairs.tolist(), np.split(pool.sum(own), starts[1:-1]), strict=True):
            ranks[one, two] = centred_ranks(counts)
            squares[one, two] = _squares(counts, ranks[one, two])
    own = sum(rows.map(_page_products, slots, steps, ranks), np.zeros((2, width, width), np.int64))
    high, low = pool.sum(own).astype(object)
    joint, spread = (high << LIMB_BITS) + low, np.vectorize(int, [object])(squares)
    sizes = np.frompyfunc(root_of_ratio, 2, 1)(joint * joint, spread * spread.T).astype(float).clip(max=1)
    np.fill_diagonal(sizes, np.where(squares.diagonal() > 0, 1, np.nan))
    stepped, reach = np.array([not its.exact for its in steps]), np.array([*map(_reach, steps)])
    lumped, pairs_stepped = (
        stepped & np.isnan(reach),
        (stepped | stepped[:, None]) & ~np.eye(width, dtype=np.bool_),
    )
    return RankCorrelations(
        np.where(joint < 0, -sizes, sizes), pairs_stepped, lumped | lumped[:, None], np.outer(reach, reach)
    )
