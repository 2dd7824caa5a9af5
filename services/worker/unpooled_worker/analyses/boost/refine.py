"""Pooled counts over the ordered float32 values, made finer round by round where they matter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import Pool
from unpooled.lazy import lazy
from unpooled_worker.aggregates.sorted_scan import Integers

KEY_BITS = 32
ZERO = 1 << 31  # the key of both zeros
LARGEST = float(np.finfo(np.float32).max)
# From places, a shift and a number of digits to this party's sums, as (places, digits, lanes).
Count = Callable[[Integers, int, int], Integers]


def keys_of(values: NDArray[np.float32]) -> Integers:
    bits = values.view(np.int32).astype(np.int64)
    return np.where(bits < 0, -bits, ZERO + bits)


def values_of(keys: Integers) -> NDArray[np.float32]:
    return np.where(keys < ZERO, 2 * ZERO - keys, keys - ZERO).astype(np.uint32).view(np.float32)


@dataclass(frozen=True)
class Runs:
    """Runs of keys that hold a row, in order. A place is a group's number, followed by a key's 32 bits."""

    places: Integers
    shifts: Integers  # each has `1 << shift` keys
    sums: Integers  # (runs, lanes)

    @lazy
    def groups(self) -> Integers:
        return self.places >> KEY_BITS

    @lazy
    def starts(self) -> Integers:
        """Where each group begins, and where the last one that has a run ends."""
        return self.places.searchsorted(np.arange((self.places[-1:] >> KEY_BITS).sum() + 2) << KEY_BITS)


def refine(
    pool: Pool,
    count: Count,
    groups: int,
    most: list[int],
    choose: Callable[[Runs], NDArray[Any]],
    digit_bits: int = 4,
) -> Runs:
    """`most` bounds each lane's pooled sum. `choose` says which runs are worth splitting again."""
    runs = Runs(np.arange(groups) << KEY_BITS, np.full(groups, KEY_BITS), np.tile(most, (groups, 1)))
    live, above = np.ones(groups, np.bool_), KEY_BITS
    for shift in range(KEY_BITS - 8, -1, -digit_bits):
        if not live.any():
            break
        places = runs.places[live]
        own = count(places, shift, 1 << above - shift)
        pooled = pool.sum(own.astype(np.min_scalar_type(runs.sums[live].max())))
        held = pooled.any(axis=2)
        pieces = np.ones(len(live), np.int64)
        pieces[live] = held.sum(axis=1)
        old, cells = np.repeat(np.arange(len(live)), pieces), np.flatnonzero(held)
        runs, split = Runs(runs.places[old], runs.shifts[old], runs.sums.take(old, axis=0)), live[old]
        new = np.flatnonzero(split)
        runs.places[new] += (cells & held.shape[1] - 1) << shift
        runs.shifts[new], runs.sums[new] = shift, pooled.reshape(held.size, -1).take(cells, axis=0)
        live, above = choose(runs) & split, shift
    return runs
