"""The tests that say which counts and moments would give a few rows away."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .profile import Profile
from .sorted_scan import Floats

FEW_LEVELS = 10  # up to here, moments are equations enough to solve for a hidden count
SOME_LEVELS = 40
# Past FEW_LEVELS, the hidden cells that each power needs to leave them undetermined.
HIDDEN_FOR_POWER = {1: 6, 2: 6, 3: 9, 4: 13}
_SHARE_STEPS = 100


def hidden_cells(counts: Sequence[int], min_count: int, at_least: int = 2) -> int:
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
        if hidden >= at_least and total >= min_count and total - hidden >= min_count // 2 >= floor:
            break
        hidden = bisect_right(counts, smallest_shown)
    return hidden


def _own_top_two(profile: Profile, centre: Floats, scale: Floats) -> Floats:
    """The two largest distances from the centre among this party's rows."""
    low, high = profile.own_ends
    distances = np.concatenate([centre / scale - low / scale, -centre / scale - high / scale])
    return np.sort(np.where(distances > 0, distances, 0), axis=0)[2:]


@np.errstate(all="ignore")
def dominated(profile: Profile, highest: int, limit: float) -> NDArray[np.bool_]:
    """For the sums of |x|, of (x - mean)² and of (x - mean)⁴: whether two rows make up over `limit` of it.

    The parties pool shares in steps of 1%, and only for a sum in which some row has half the limit.
    """
    moments, n = profile.moments, profile.count
    shares = [_own_top_two(profile, np.zeros(len(n)), moments.mean_magnitude) / n]
    if highest >= 2:
        distances = _own_top_two(profile, moments.mean, moments.std)
        shares.append(distances**2 / (n - 1))
        if highest > 2:
            shares.append(distances**4 / (n * (moments.kurtosis + 3)))
    own = np.nan_to_num(np.array(shares)).clip(0, 1).transpose(0, 2, 1) * ~profile.bags.text[:, None]
    result = profile.pool.any(own[..., 1] > limit / 2)
    if result.any():
        steps = np.ceil(own[result] * _SHARE_STEPS)
        reaching = (steps[..., None] >= np.arange(1, _SHARE_STEPS + 1)).sum(axis=1, dtype=np.uint16)
        result[result] = np.minimum(profile.pool.sum(reaching), 2).sum(axis=1) > limit * _SHARE_STEPS
    result[0] |= np.isin(moments.infinite.sum(axis=0), (1, 2))
    return result
