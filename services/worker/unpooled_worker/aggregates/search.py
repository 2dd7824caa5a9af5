"""Exact order statistics from pooled counts.

A round finds the next digit of every wanted value's key, for all columns and ranks at once, so the
rounds follow the 64 bits of a double and not the size of the data.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import Pool
from unpooled_worker.storage.kinds import starts_of

from .sorted_scan import Floats, Integers, count_digits, flipped, rest_of_lone

Scan = Callable[
    ..., Iterable[NDArray[Any]]
]  # calls a function on each sorted page, with the columns as slots
_MANY_TARGETS = 1 << 13  # from here, rounds of 16 counts a target cost less than half as many of 256


@dataclass(frozen=True)
class Found:
    values: Floats
    below: Integers  # how many pooled values are smaller
    equal: Integers


def search(
    pool: Pool, scan: Scan, columns: Integers, ranks: Integers, most: int, *, discreet: bool, steady: bool
) -> Found:
    """The value of each rank, from 0, in its column.

    Once a value is alone in its range, its holder adds the rest of its key. The size of a round then shows
    that, so a `discreet` search goes on counting. A `steady` one takes all its rounds, needed or not.
    """
    if not len(columns):
        return Found(np.zeros(0), ranks, ranks)
    order = np.lexsort((ranks, columns))
    columns, left = columns[order], ranks[order]
    firsts, equal = np.full(len(order), -(1 << 63)), np.full(len(order), most)
    live, lone = np.arange(len(order)), order[:0]
    width = 8 if len(order) < _MANY_TARGETS else 4
    for shift in range(64 - width, -1, -width):
        if not len(live) and not len(lone):
            if steady:
                pool.sum(order[:0])
            continue
        # Targets that still share their digits share their counts.
        new = np.ones(len(live), np.bool_)
        new[1:] = (np.diff(columns[live]) != 0) | (np.diff(firsts[live]) != 0)
        own = np.zeros((new.sum(), 1 << width), np.min_scalar_type(equal[live].max(initial=0)))
        for part in scan(count_digits, columns[live[new]], firsts[live[new]], shift, 1 << width):
            np.add(own, part, out=own, casting="unsafe")
        rests = np.zeros(len(lone), np.int64)
        for part in scan(rest_of_lone, columns[lone], firsts[lone], shift + width) if len(lone) else ():
            rests += part
        counts, rests = np.split(pool.sum(np.append(own, rests.view(own.dtype))), [own.size])
        firsts[lone] += rests.view(np.int64)

        before, starts = starts_of(counts), (np.cumsum(new) - 1) << width
        places = left[live] + before[starts]
        cells = before.searchsorted(places, "right") - 1
        left[live], equal[live] = places - before[cells], counts[cells]
        firsts[live] += (cells - starts) << shift
        alone = (equal[live] == 1) & (not discreet)
        live, lone = live[~alone], live[alone]
    back = np.argsort(order)
    return Found(flipped(firsts).view(np.float64)[back], ranks - left[back], equal[back])
