"""The pooled values of a column in order: each distinct one, or steps that hold enough rows each."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unpooled.protocol.errors import LimitError
from unpooled_worker.arrays import Flags, Floats, Integers, owners, starts_of
from unpooled_worker.hashing import hashed

from .bins import count_below, filled
from .distinct import distinct_values
from .levels import own_levels
from .profile import Profile
from .sorted_scan import flipped

MAX_VALUES = 10_000_000  # distinct ones, over all columns and parties
MAX_STEPS = 100_000  # in a column
_MOST_BITS = 4  # by which a round narrows a range
_INFINITE_KEYS = flipped(np.array([-np.inf, np.inf]).view(np.int64))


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


def pooled_steps(profile: Profile, least: int) -> list[Steps]:
    """For each run of numbers: steps of `least` rows or more, or with 0 or 1 a step for each value."""
    if least <= 1:
        return _each_value(profile)
    sizes = np.maximum(least, -(-profile.count // MAX_STEPS))
    steps = []
    for (lows, highs, below), total, size in zip(_ranges(profile, sizes), profile.count, sizes, strict=True):
        kept = [0, *filled(below, total, size)][: len(lows)]
        last = np.array([lows, highs])[:, np.array([*kept[1:], len(lows)][: len(kept)], np.int64) - 1]
        steps.append(Steps(lows[kept], np.diff(below[kept], append=total), False, last))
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


def _ranges(profile: Profile, sizes: Integers) -> list[tuple[Floats, Floats, Integers]]:
    """For each run, where its ranges of values begin and end, and the rows below each.

    A range is cut only while it could hold two steps, and into about as many pieces as it could hold. So
    the pooled counts that the parties see are about as coarse as the steps.
    """
    every = np.arange(len(sizes))
    runs, firsts, bits = every, np.full(len(sizes), -(1 << 63)), np.full(len(sizes), 64)
    below, counts, stuck = 0 * every, profile.count, np.ones(len(sizes), np.bool_)
    done = []
    while True:
        live = (counts >= 2 * sizes[runs]) & (bits > 0)
        done.append(
            np.array([runs, firsts, np.where(bits < 64, firsts + ((1 << bits) - 1), ~firsts), below])[
                :, ~live & (counts > 0)
            ]
        )
        if not live.any():
            break
        runs, firsts, bits, below, counts, stuck = (
            part[live] for part in (runs, firsts, bits, below, counts, stuck)
        )
        # A range that its last cut left whole is probably one value, which takes all its bits to reach.
        taken = np.where(stuck, _MOST_BITS, np.frexp(counts // sizes[runs])[1] - 1)
        taken = np.minimum(taken.clip(max=_MOST_BITS), bits)
        starts = starts_of(1 << taken)
        whole = owners(starts)
        runs, bits = runs[whole], (bits - taken)[whole]
        firsts = firsts[whole] + (np.arange(len(whole)) - starts[whole] << bits)
        ends = below + counts
        below = np.concatenate(count_below(profile, np.split(_values(firsts), runs.searchsorted(every[1:]))))
        upper = np.append(below[1:], 0)
        upper[starts[1:] - 1] = ends
        counts, stuck = upper - below, upper - below == counts[whole]
    runs, firsts, lasts, below = np.hstack(done)
    order = np.lexsort((below, runs))
    parts = np.split(order, runs[order].searchsorted(every[1:]))
    return [(_values(firsts[part]), _values(lasts[part]), below[part]) for part in parts]


def _values(keys: Integers) -> Floats:
    return flipped(keys.clip(*_INFINITE_KEYS)).view(np.float64)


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
