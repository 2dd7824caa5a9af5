"""Searches in one sorted page. A value's key is an integer that orders as the value does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import inline, kernel
from unpooled.exact.fixed import Fixed
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page

from .powers import Span, sum_powers

_MAGNITUDE = (1 << 63) - 1
# A narrow key orders the values as finite float32, which is how XGBoost compares them.
NARROW_BITS = 32
NARROW_ZERO = 1 << 31  # the key of both zeros
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_NONE = np.zeros(0, np.int64)


def flipped(bits: Integers) -> Integers:
    """From a double's bits to its key, and back."""
    return np.asarray(bits ^ (bits >> 63 & _MAGNITUDE))


def narrow_keys(values: NDArray[np.float32]) -> Integers:
    bits = values.view(np.int32).astype(np.int64)
    return np.where(bits < 0, -bits, NARROW_ZERO + bits)


def narrow_values(keys: Integers) -> NDArray[np.float32]:
    bits = np.where(keys < NARROW_ZERO, 2 * NARROW_ZERO - keys, keys - NARROW_ZERO)
    return bits.astype(np.uint32).view(np.float32)


@inline
def _key(bits: Any, narrow: bool) -> Any:
    if not narrow:
        return bits ^ (bits >> 63 & _MAGNITUDE)
    value = min(max(np.int64(bits).view(np.float64), -LARGEST_FLOAT32), LARGEST_FLOAT32)
    short = np.int64(np.float32(value).view(np.int32))
    return -short if short < 0 else NARROW_ZERO + short


@inline
def _past(bits: Any, begin: int, end: int, key: int, narrow: bool) -> int:
    """The first place with a larger key. It gallops, since that place is often near."""
    step = 1
    while begin + step < end and _key(bits[begin + step - 1], narrow) <= key:
        begin, step = begin + step, 8 * step
    end = min(end, begin + step)
    while begin < end:
        middle = (begin + end) // 2
        if _key(bits[middle], narrow) <= key:
            begin = middle + 1
        else:
            end = middle
    return begin


@kernel("i8[:] i8[:] i8[:] i8[:] i8 b1 i8[:] !u4[::] !i8[::]")
def _count_digits(
    bits: Any,
    begins: Any,
    ends: Any,
    firsts: Any,
    shift: int,
    narrow: bool,
    weights: Any,
    counts: Any,
    sums: Any,
) -> None:
    digits, rest = counts.shape[1], (1 << shift) - 1
    for target, first in enumerate(firsts):
        at, end = begins[target], ends[target]
        if at < end and _key(bits[at], narrow) < first:
            at = _past(bits, at, end, first - 1, narrow)
        while at < end:
            key = _key(bits[at], narrow)
            digit = np.uint64(key ^ first) >> np.uint64(shift)
            if digit >= digits:
                break
            following = _past(bits, at, end, key | rest, narrow)
            counts[target, digit] = following - at
            if len(weights):
                sums[target, digit] = weights[following] - weights[at]
            at = following


def count_digits(
    page: Page,
    slots: Integers,
    firsts: Integers,
    shift: int,
    digits: int,
    narrow: bool,
    weights: Integers = _NONE,
) -> NDArray[Any]:
    """For each slot, how many keys lie in each of `digits` steps of `1 << shift` from its first key.

    With the running sums of the values' `weights`, each count has their sum beside it.
    """
    counts = np.zeros((len(slots), digits), np.uint32)
    sums = np.zeros((len(slots) if len(weights) else 0, digits), np.int64)
    _count_digits(
        page.values.view(np.int64), *page.bounds(slots), firsts, shift, narrow, weights, counts, sums
    )
    return np.stack([counts, sums], axis=2) if len(weights) else counts[..., None]


@kernel("i8[:] !i8[:] i8[:] i8[:]")
def _advance(bits: Any, begins: Any, ends: Any, keys: Any) -> None:
    for target, key in enumerate(keys):
        begins[target] = _past(bits, begins[target], ends[target], key, False)


def rest_of_lone(page: Page, slots: Integers, firsts: Integers, bits: int) -> Integers:
    """For each slot, the last `bits` of its one key that has the other bits of its first; 0 for none."""
    values, (begins, ends) = page.values.view(np.int64), page.bounds(slots)
    _advance(values, begins, ends, np.maximum(firsts, -_MAGNITUDE) - 1)
    rests, there = np.zeros_like(firsts), begins < ends
    rests[there] = flipped(values[begins[there]]) ^ firsts[there]
    return np.asarray(rests * (rests >> bits == 0))


def sum_between(page: Page, slots: Integers, lows: Floats, highs: Floats, span: Span) -> Fixed:
    """For each slot, the exact sum of the values strictly between two."""
    bits, (begins, ends) = page.values.view(np.int64), page.bounds(slots)
    _advance(bits, begins, ends, flipped(lows.view(np.int64)))
    stops = begins.copy()
    _advance(bits, stops, ends, flipped(highs.view(np.int64)) - 1)
    return sum_powers(page.values, begins, stops, span, 1)[1]


@kernel("i8[:] i8[:] i8[:] i8[:] !i8[::]")
def _find_runs(bits: Any, begins: Any, ends: Any, most: Any, runs: Any) -> int:
    found = 0
    for target in range(len(begins)):
        at, stop = begins[target], found + most[target]
        while at < ends[target] and found < stop:
            following = _past(bits, at, ends[target], _key(bits[at], False), False)
            runs[0, found], runs[1, found], runs[2, found] = target, bits[at], following - at
            at, found = following, found + 1
    return found


def distinct(page: Page, slots: Integers, most: Integers) -> Integers:
    """Up to `most` different values of each slot, as rows of: its index in `slots`, bits, and count."""
    begins, ends = page.bounds(slots)
    runs = np.empty((3, np.minimum(ends - begins, most).sum()), np.int64)
    return runs[:, : _find_runs(page.values.view(np.int64), begins, ends, most, runs)]
