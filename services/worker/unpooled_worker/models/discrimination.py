"""How well scores tell events from the rest. The counts of each go by score, in ascending order."""

import math
from typing import NamedTuple

import numpy as np

from unpooled_worker.arrays import Integers


class Discrimination(NamedTuple):
    auc: float
    auc_std_error: float  # by DeLong's method
    pr_auc: float  # the average precision
    ks: float


@np.errstate(all="ignore")
def discrimination(others: Integers, events: Integers) -> Discrimination:
    if not (positive := int(events.sum())) or not (negative := int(others.sum())):
        return Discrimination(*[math.nan] * 4)
    lower, higher = np.cumsum(others) - others, positive - np.cumsum(events)
    beaten, beating = (lower + others / 2) / negative, (higher + events / 2) / positive
    auc = math.fsum(events * beaten) / positive
    variance = sum(
        np.divide(math.fsum(counts * np.square(shares - auc)), size * (size - 1.0))
        for counts, shares, size in ((events, beaten, positive), (others, beating, negative))
    )
    precision = (higher + events) / (higher + events + negative - lower)
    gaps = np.abs((higher + events) / positive - (negative - lower) / negative)
    return Discrimination(
        auc, math.sqrt(variance), math.fsum((events * precision)[events > 0]) / positive, gaps.max()
    )
