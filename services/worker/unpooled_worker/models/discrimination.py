"""How well scores tell events from the rest. The counts of each go by score, in ascending order."""

import math
from typing import NamedTuple

import numpy as np

from unpooled_worker.arrays import Floats, Integers


class Discrimination(NamedTuple):
    auc: float
    auc_std_error: float  # by DeLong's method
    pr_auc: float  # the average precision
    ks: float


def _weighted_sum(counts: Integers, values: Floats) -> float:
    return math.fsum((counts * values)[counts > 0].data)


@np.errstate(all="ignore")
def discrimination(others: Integers, events: Integers) -> Discrimination:
    if not (positive := int(events.sum())) or not (negative := int(others.sum())):
        return Discrimination(*[math.nan] * 4)
    lower, higher = np.cumsum(others) - others, positive - np.cumsum(events)
    beaten, beating = (lower + others / 2) / negative, (higher + events / 2) / positive
    auc = _weighted_sum(events, beaten) / positive
    variance = sum(
        np.divide(_weighted_sum(counts, np.square(shares - auc)), size * (size - 1.0))
        for counts, shares, size in ((events, beaten, positive), (others, beating, negative))
    )
    precision = (higher + events) / (higher + events + negative - lower)
    gaps = np.abs((higher + events) / positive - (negative - lower) / negative)
    return Discrimination(auc, math.sqrt(variance), _weighted_sum(events, precision) / positive, gaps.max())
