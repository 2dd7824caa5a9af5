"""Exact order statistics from pooled counts.

A round finds the next digit of every wanted value's key, for all columns and ranks at once, so the
rounds follow the 64 bits of a double and not the size of the data.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.pool import Pool

from .sorted_scan import Floats, Integers, flipped

Counter = Callable[[Integers, Integers, int, int], Iterable[NDArray[Any]]]
_MANY_TARGETS = 1 << 13  # from here, rounds of 16 counts a target cost less than half as many of 256


@dataclass(frozen=True)
class Found:
    values: Floats
    below: Integers  # how many pooled values are smaller
    equal: Integers


def search(pool: Pool, count: Counter, columns: Integers, ranks: Integers, most: int) -> Found:
    """The value of each rank, from 0, in its column. `count` gives this party's counts, page by page."""
    if not len(columns):
        return Found(np.zeros(0), ranks, ranks)
    order = np.lexsort((ranks, columns))
    columns, left = columns[order], ranks[order]
    firsts = np.full(len(order), -(1 << 63))
    width = 8 if len(order) < _MANY_TARGETS else 4
    for shift in range(64 - width, -1, -width):
        # Targets that still share their digits share their counts.
        new = np.append(True, (columns[1:] != columns[:-1]) | (firsts[1:] != firsts[:-1]))
        own = np.zeros((new.sum(), 1 << width), np.min_scalar_type(most))
        for part in count(columns[new], firsts[new], shift, 1 << width):
            np.add(own, part, out=own, casting="unsafe")
        counts = pool.sum(own).reshape(-1)
        before = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts, dtype=np.int64, out=before[1:])
        starts = (np.cumsum(new) - 1) << width
        left = left + before[starts]
        cells = before.searchsorted(left, "right") - 1
        left -= before[cells]
        most = int(counts[cells].max())  # the next round's counts are parts of these, and may be narrower
        firsts += (cells - starts) << shift
    back = np.argsort(order)
    return Found(
        flipped(firsts).view(np.float64)[back], ranks - left[back], counts[cells][back].astype(np.int64)
    )
