"""The tests that say which counts and moments would give a few rows away."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.sorted_scan import Floats, Integers, tails

FEW_LEVELS = 10  # up to here, moments are equations enough to solve for a hidden count
SOME_LEVELS = 40
FEW_FOR_SHAPE = 20  # and up to here, with the skewness and the kurtosis among them
_ONE_ROW = 2 / 3  # of the limit for two
_SHARE_STEPS = 100
_MAX_OUTLIERS = 20


def hidden_cells(counts: Sequence[int], min_count: int) -> int:
    """How many of these ascending counts to hide, so that the total and the rest give no rare one back.

    Equal counts are hidden together, so that the choice is the same in every request.
    """
    if not counts or counts[0] >= min_count:
        return 0
    totals = list(accumulate(counts))
    hidden = bisect_right(counts, min_count - 1)
    while hidden < len(counts):
        total, smallest_shown = totals[hidden - 1], counts[hidden]
        # Whoever knows the number of cells knows that each hidden one has 1 to `smallest_shown - 1` rows.
        floor = total - (hidden - 1) * (smallest_shown - 1)
        if hidden >= 2 and total >= min_count and total - hidden >= min_count // 2 >= floor:
            break
        hidden = bisect_right(counts, smallest_shown)
    return hidden


def _farthest(low: Floats, high: Floats, centre: Floats, scale: Floats) -> Floats:
    """The largest distances from the centre, given as many of the least of x and of -x."""
    distances = np.concatenate([centre / scale - low / scale, -centre / scale - high / scale])
    return np.sort(np.where(distances > 0, distances, 0), axis=0)[len(low) :]


def _own_tails(profile: Profile, columns: Integers, rows: int) -> Floats:
    zeros = np.where(profile.own_zeros[columns] > np.arange(rows)[:, None], 0.0, np.inf)
    ends = np.array([zeros, zeros])
    for more in profile.bags.scan(tails, profile.bags.slots[columns], rows):
        ends = np.sort(np.concatenate([ends, more], axis=1), axis=1)[:, :rows]
    return ends


@np.errstate(all="ignore")
def dominated(profile: Profile, highest: int, limit: float, min_count: int) -> NDArray[np.bool_]:
    """For the sums of |x|, of (x - mean)² and of (x - mean)⁴: whether few rows make up over `limit` of it.

    Few is one or two or, in the last sum, under `min_count` like outliers, whose value and number the
    skewness and kurtosis would give. Shares are pooled in steps of 1%, and only where one is large.
    """
    moments, n = profile.moments, profile.count
    few = np.array([2, 2, min(max(min_count - 1, 2), _MAX_OUTLIERS)])[: min(highest, 3)]

    def shares(low: Floats, high: Floats, at: Integers) -> Floats:
        found = [_farthest(low, high, np.zeros(len(at)), moments.mean_magnitude[at]) / n[at]]
        if highest >= 2:
            distances = _farthest(low, high, moments.mean[at], moments.std[at])
            found.append(distances**2 / (n[at] - 1))
            if highest > 2:
                found.append(distances**4 / (n[at] * (moments.kurtosis[at] + 3)))
        own: Floats = np.nan_to_num(np.array(found)).clip(0, 1).transpose(0, 2, 1)
        return own * ~profile.bags.text[at, None]

    low, high = profile.own_ends
    result = profile.pool.any(shares(low, high, np.arange(len(n)))[..., -1] > limit / few[:, None])
    if len(columns := np.flatnonzero(result.any(axis=0))):
        low, high = (
            _own_tails(profile, columns, few.max()) if highest > 2 else (low[:, columns], high[:, columns])
        )
        own, steps = shares(low, high, columns)[result[:, columns]], np.arange(_SHARE_STEPS) / _SHARE_STEPS
        most = few[result.nonzero()[0], None]
        over = profile.pool.sum((own[..., None] > steps).sum(axis=1, dtype=np.uint16))
        one, two = (np.minimum(over, rows).sum(axis=1) / _SHARE_STEPS for rows in (1, 2))
        alike = (np.minimum(over, most) * steps > limit).any(axis=1)
        result[result] = (one > limit * _ONE_ROW) | (two > limit) | alike
    result[0] |= (moments.infinite.sum(axis=0) > 0) & (moments.infinite.sum(axis=0) <= 2)
    return result
