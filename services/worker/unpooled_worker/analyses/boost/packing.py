"""Histograms as few words of 63 bits and a sign, which add up to the words of the pooled histograms.

A node's sums are bounded by its parent's pooled ones, which every party knows. So each sum gets just the
bits that it can need, and a cell that is empty in the parent gets none.
"""

from typing import Any

import numpy as np

from unpooled.compiled import inline, kernel
from unpooled.exact.pool import MaskedPool
from unpooled_worker.arrays import Integers

_SIGNED = 1 << 7  # marks a width


@inline
def _bits(number: int) -> int:
    """At least its bit length, for a positive number."""
    return (np.float64(number).view(np.int64) >> 52) - 1022  # type: ignore[return-value]


@inline
def _measure(bound: Any, counts: Any, gradient_bits: int, widths: Any) -> None:
    lanes = bound.shape[1]
    for cell in range(len(counts)):
        # Every row's hessian is at least 1, so the last lane bounds the rows, be it their count or not.
        rows = min(counts[cell], bound[cell, np.uint64(lanes - 1)])
        widths[cell, 0] = _bits(rows) + gradient_bits + 1 | _SIGNED if rows else 0
        widths[cell, 1] = _bits(bound[cell, 1]) if rows else 0
        if lanes > 2:
            widths[cell, 2] = _bits(rows) if rows else 0


@kernel("i8[:::] i8[:] i8[:] i8 i8[:::] i8 !u1[:::] !i8[:]")
def _pack(
    bounds: Any,
    parents: Any,
    counts: Any,
    gradient_bits: int,
    histograms: Any,
    lift: int,
    widths: Any,
    words: Any,
) -> int:
    """One party lifts signed fields by half their range, so that no pooled one borrows from the next."""
    for node, parent in enumerate(parents):
        _measure(bounds[parent], counts, gradient_bits, widths[node])
    sums, sizes = histograms.reshape(-1), widths.reshape(-1)
    last = filled = word = 0
    for at in range(len(sums)):
        width: Any = np.int64(sizes[at] & 63)
        fits = filled + width - 64 >> 63  # all ones or none: a branch here would often be mispredicted
        last, filled = last + 1 + fits, filled & fits
        field = (sums[at] & -width >> 63) + ((sizes[at] >> 7 & lift) << width >> 1)
        word = (word & fits) + (field << (filled & 63))
        words[np.uint64(last)], filled = word, filled + width
    return last + 1


@kernel("i8[:] u1[:::] !i8[:::]")
def _unpack(words: Any, widths: Any, histograms: Any) -> None:
    sums, sizes = histograms.reshape(-1), widths.reshape(-1)
    last = filled = 0
    for at in range(len(sums)):
        width: Any = np.int64(sizes[at] & 63)
        fits = filled + width - 64 >> 63
        last, filled = last + 1 + fits, filled & fits
        field = words[np.uint64(last)] >> (filled & 63) & (1 << width) - 1
        sums[at], filled = field - (np.int64(sizes[at] >> 7) << width >> 1), filled + width


def pool_histograms(
    pool: MaskedPool,
    histograms: Integers,
    bounds: Integers,
    parents: Integers,
    counts: Integers,
    gradient_bits: int,
    extra: Integers,
) -> Integers:
    """Makes this party's histograms the pooled ones. Returns the pooled `extra`, which shares their round.

    `bounds[parents]` hold their parents' sums, and `counts` the pooled rows in each cell.
    """
    words, widths = np.empty(extra.size + histograms.size, np.int64), np.empty(histograms.shape, np.uint8)
    words[: extra.size] = extra.reshape(-1)
    lift = int(pool.group.rank == 0)
    used = _pack(bounds, parents, counts, gradient_bits, histograms, lift, widths, words[extra.size :])
    pooled = pool.sum(words[: extra.size + used])
    _unpack(pooled[extra.size :], widths, histograms)
    return pooled[: extra.size].reshape(extra.shape)
