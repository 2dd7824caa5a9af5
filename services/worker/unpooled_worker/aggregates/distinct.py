"""The distinct values that the parties have among them, with no party learning who has which."""

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Floats, Integers

from .tally import item_bits, unordered_tally


def distinct_items(
    pool: Pool, codes: Integers, words: Integers, counts: Integers, total: int, rows: int
) -> tuple[Integers, Integers, Integers]:
    """An item is a small code and a column of words. The parties have `total`, and perhaps some twice."""
    bits = item_bits(rows)
    shifts = np.arange(0, 64, bits, dtype=np.uint64)[:, None, None]
    pieces = words.view(np.uint64) >> shifts & (1 << bits) - 1
    found = unordered_tally(pool, np.vstack([codes.view(np.uint64), *pieces]), counts, total, bits)
    whole = (found[2:].reshape(len(shifts), len(words), -1) << shifts).sum(axis=0)
    return found[1].view(np.int64), whole.view(np.int64), found[0].view(np.int64)


def distinct_values(
    pool: Pool, runs: Integers, words: Integers, counts: Integers, total: int, rows: int
) -> tuple[Integers, Floats, Integers]:
    """The parties' runs, values and counts, merged and in order."""
    runs, (words,), counts = distinct_items(pool, runs, words[None], counts, total, rows)
    order = np.argsort(values := words.view(np.float64))
    order = order[np.argsort(runs[order], kind="stable")]
    return runs[order], values[order], counts[order]
