"""The pooled values of a column in order: each distinct one, or steps that hold enough rows each."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from unpooled.exact.pool import Pool
from unpooled.protocol.errors import LimitError
from unpooled_worker.arrays import Flags, Floats, Integers, starts_of
from unpooled_worker.hashing import hashed
from unpooled_worker.pages import Page

from .bins import filled
from .distinct import distinct_values
from .levels import own_levels
from .profile import Profile
from .ranges import Measure, Ranges, measured, pooled_ranges

MAX_VALUES = 10_000_000  # distinct ones, over all columns and parties
MAX_STEPS = 100_000  # in a column


@dataclass(frozen=True)
class Steps:
    """Step i holds the values from `lows[i]` up to the next step's. The same at every party."""

    lows: Floats  # without a least size, these are the distinct values; otherwise they are only bounds
    counts: Integers
    exact: bool  # each step holds one value
    last: Floats  # in two rows: the ends of the narrowest range that is known to hold a step's last value

    def of(self, values: Floats) -> Integers:
        """The step of each of the column's values."""
        return self.lows.searchsorted(values, "right") - 1

    @cached_property
    def ranks(self) -> Integers:
        return centred_ranks(self.counts)


def centred_ranks(counts: Integers) -> Integers:
    """Twice each step's mean rank less that of all, which is a whole number."""
    return np.asarray(2 * starts_of(counts)[:-1] + counts - counts.sum())


def searched_steps(pool: Pool, measure: Measure, totals: Integers, sizes: Integers) -> list[Steps]:
    """For each run, with at least its size of the values in each."""
    (runs, lows, highs), counts = pooled_ranges(pool, measure, totals, sizes)
    starts, steps = runs.searchsorted(range(len(sizes) + 1)), []
    for own, total, size in zip(map(slice, starts[:-1], starts[1:], strict=True), totals, sizes, strict=True):
        below = starts_of(counts[own])[:-1]
        kept = np.array([0, *filled(below, total, size)][: len(below)], np.int64)
        last = np.array([lows[own], highs[own]])[:, np.append(kept, len(below))[1:] - 1]
        steps.append(Steps(lows[own][kept], np.diff(below[kept], append=total), False, last))
    return steps


def steps_in_memory(pool: Pool, runs: list[Floats], least: int, most: int = MAX_STEPS) -> list[Steps]:
    """Of values that are not NaN: about `most` steps or fewer, each of `least` or more."""
    runs = [np.sort(values[values == values]) for values in runs]
    totals = pool.sum(np.array([*map(len, runs)], np.int64))
    return searched_steps(
        pool, partial(measured, runs), totals, np.maximum(max(least, 1), -(-totals // most))
    )


def _page_ranges(page: Page, slots: Integers, ranges: Ranges) -> Floats:
    return measured([page.values[begin:end] for begin, end in zip(*page.bounds(slots), strict=True)], ranges)


def pooled_steps(profile: Profile, least: int) -> list[Steps]:
    """For each run of numbers: steps of `least` rows or more, or with 0 or 1 a step for each value."""
    if least <= 1:
        return _each_value(profile)

    def measure(ranges: Ranges) -> Floats:
        own = np.full((3, len(ranges.runs)), np.inf)
        own[0] = profile.own_zeros[ranges.runs] * (ranges.lows == 0)
        for part in profile.values.scan(_page_ranges, np.arange(len(profile.count)), ranges):
            own[0] += part[0]
            np.minimum(own[1:], part[1:], out=own[1:])
        return own

    sizes = np.maximum(least, -(-profile.count // MAX_STEPS))
    steps = searched_steps(profile.pool, measure, profile.count, sizes)
    flags = _one_value_each(profile, steps).tolist()
    return [replace(its, exact=exact) for its, exact in zip(steps, flags, strict=True)]


def _each_value(profile: Profile) -> list[Steps]:
    pool, width = profile.pool, len(profile.count)
    (runs, words, counts), too_many = own_levels(
        profile.values, profile.own_zeros, np.full(width, MAX_VALUES // width)
    )
    total, past = pool.sum(np.array([len(runs), too_many.sum()])).tolist()
    if past or total > MAX_VALUES:
        raise LimitError(
            f"ranks need each distinct value, and the limit is {MAX_VALUES:,} over all columns and parties; "
            "ask for fewer columns at a time, or round them in a derived column"
        )
    runs, values, counts = distinct_values(pool, runs, words, counts, total, profile.values.pooled_rows)
    parts = np.split(np.arange(len(runs)), runs.searchsorted(np.arange(1, width)))
    return [
        Steps(values[part], counts[part], True, np.broadcast_to(values[part], (2, len(part))))
        for part in parts
    ]


def _one_value_each(profile: Profile, steps: list[Steps]) -> Flags:
    """By run. Only if no party has two values in a step do they go on to compare theirs."""
    pool, sizes = profile.pool, np.array([len(its.counts) for its in steps])
    (runs, words, counts), mixed = own_levels(profile.values, profile.own_zeros, np.maximum(sizes, 1))
    starts = starts_of(sizes)
    places = np.concatenate(
        [starts[run] + its.of(words[runs == run].view(np.float64)) for run, its in enumerate(steps)]
    )
    mixed[runs[np.bincount(places)[places] > 1]] = True
    if (mixed := pool.any(mixed)).all():
        return ~mixed
    hashes, own = hashed(words), np.zeros(starts[-1], np.uint64)
    own[places] = hashes * (counts * ~mixed[runs]).view(np.uint64)
    totals = np.concatenate([its.counts for its in steps]).view(np.uint64)
    mixed[runs[pool.sum_wrapping(own)[places] != hashes * totals[places]]] = True
    return ~pool.any(mixed)
