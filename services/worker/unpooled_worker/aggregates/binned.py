"""Sums of floats by bin, which have the same bits for any order of the rows."""

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Floats, Integers

LIMB_BITS = 36  # which leaves room for MAX_ROWS
MAX_ROWS = 1 << 26
_LIMBS, _BLOCK = 3, 1 << 14
_TOPS = np.arange(-1016, 1024, 8)


def pooled_tops(pool: Pool, values: Floats) -> Integers:
    """For each row of finite values, a power of 2 that no party's pass. It is coarse, and takes a round."""
    largest = np.maximum(values.max(axis=-1, initial=0), -values.min(axis=-1, initial=0))
    return np.asarray(_TOPS[pool.any(largest[:, None] > np.ldexp(1.0, _TOPS[:-1])).sum(axis=1)])


def binned_limbs(places: Integers, values: Floats, tops: Integers, size: int) -> Integers:
    """By limb, row of the values and bin. They can be added, across bins and parties."""
    sums, scales = np.zeros((_LIMBS, len(values), size), np.int64), np.ldexp(1.0, -tops)[:, None]
    for block in (slice(start, start + _BLOCK) for start in range(0, len(places), _BLOCK)):
        rest = values[:, block] * scales
        for limb in sums:
            rest *= 1 << LIMB_BITS
            rest -= (whole := np.rint(rest))
            for own, digits in zip(limb, whole.astype(np.int64), strict=True):
                np.add.at(own, places[block], digits)
    return sums


def from_limbs(limbs: Integers, tops: Integers | int) -> Floats:
    scales = np.reshape(np.ldexp(1.0, tops), (-1, *[1] * (limbs.ndim - 2)))
    return np.asarray(sum(limb * (scales * 2.0 ** (-LIMB_BITS * n)) for n, limb in enumerate(limbs, 1)))


def binned_sums(pool: Pool, values: Floats, places: Integers | None = None, size: int = 1) -> Floats:
    """By row of the values and bin, over all the parties, in two rounds."""
    tops, places = (
        pooled_tops(pool, values),
        np.zeros(values.shape[1], np.int64) if places is None else places,
    )
    return from_limbs(pool.sum(binned_limbs(places, values, tops, size)), tops)
