"""Fisher's exact test for a table of any shape. scipy has it exactly only for 2 by 2.

The columns are dealt into two halves. Each half's partial tables are listed by what they leave of the rows'
totals, and the halves then meet, so the work is about the root of the number of tables.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy import special

MAX_WORK = 2_000_000  # partial tables
_TIE = 1e-7  # R's: a table whose chance is within this share of the observed one counts as equally likely


class _TooMany(Exception):
    pass


class _Partial(NamedTuple):
    room: NDArray[np.int64]  # what each leaves of the rows' totals
    logs: NDArray[np.float64]  # of 1 over the product of its cells' factorials
    times: NDArray[np.float64]  # how many alike it stands for


def _keys(room: NDArray[np.int64], totals: NDArray[np.int64]) -> NDArray[np.float64]:
    """The last row's room follows from the others'."""
    return np.asarray(np.ravel_multi_index(room.T[:-1], totals[:-1] + 1), float)


def _listed(totals: NDArray[np.int64], columns: list[int], work: int) -> _Partial:
    """In order of their keys, and then of their logs, which is how complex numbers sort."""
    room, logs, times = totals[None].copy(), np.zeros(1), np.ones(1)
    for size in columns:
        left = np.full(len(logs), size)
        for row in range(len(totals)):
            fewest = np.maximum(left - room[:, row + 1 :].sum(axis=1), 0)
            ways = np.minimum(left, room[:, row]) - fewest + 1
            if ways.sum() > work:
                raise _TooMany
            old = np.repeat(np.arange(len(ways)), ways)
            cells = np.arange(len(old)) - (np.cumsum(ways) - ways - fewest)[old]
            room, left, times = room[old], left[old] - cells, times[old]
            logs = logs[old] - special.gammaln(cells + 1)
            room[:, row] -= cells
        work -= len(logs)
        _, first, alike = np.unique(_keys(room, totals) + 1j * np.rint(logs * 1e10), True, True)
        room, logs, times = room[first], logs[first], np.bincount(alike, times)
    return _Partial(room, logs, times)


def _running_sums(terms: NDArray[np.float64], keys: NDArray[np.float64]) -> NDArray[np.float64]:
    """Within each run of equal keys. Differences of one long running sum would lose the small ones."""
    sums, reach = terms.copy(), 1
    while (same := keys[reach:] == keys[:-reach]).any():
        sums[reach:] += sums[:-reach] * same
        reach *= 2
    return sums


def fisher_p(counts: NDArray[np.int64]) -> float | None:
    """For a table with no empty row or column. None if it is past `MAX_WORK`."""
    table = counts.T if len(counts) > counts.shape[1] else counts
    totals = np.sort(table.sum(axis=1))
    if math.prod((totals[:-1] + 1).tolist()) > 2**53:
        return None
    halves: list[list[int]] = [[], []]
    for size in sorted(table.sum(axis=0).tolist(), reverse=True):
        min(halves, key=lambda half: math.prod(each + 1 for each in half)).append(size)
    try:
        one, two = (_listed(totals, half, MAX_WORK // 2) for half in halves)
    except _TooMany:
        return None
    keys, partners = _keys(two.room, totals), _keys(totals - one.room, totals)
    tops = two.logs[keys.searchsorted(keys, "right") - 1]
    sums = _running_sums(two.times * np.exp(two.logs - tops), keys)
    observed, last = -special.gammaln(table + 1).sum(), keys.searchsorted(partners, "right") - 1
    ends = (keys + 1j * two.logs).searchsorted(partners + 1j * (observed + _TIE - one.logs), "right") - 1
    logs = one.logs + tops[last]
    weights = one.times * np.exp(logs - logs.max())
    rarer = (weights * sums[ends])[(ends >= 0) & (keys[ends] == partners)]
    # Processors differ in the last digits of exp, and a study's files must be the same on all.
    return float(f"{min(rarer.sum() / (weights * sums[last]).sum(), 1):.11g}")
