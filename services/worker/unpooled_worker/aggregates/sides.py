"""A column's values on each side of a yes/no variable. A model or a covariance gives back their sum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unpooled_worker.arrays import Flags, Floats, Integers

SIDE_SUMS = 8
_NOISE = 1e-6  # a variance below this share of the sum of squares may be rounding error
_MOST_DIFFERING = 0.1  # above this share, the kurtosis of a few who differ is like that of a bell curve


@np.errstate(all="ignore")
def side_sums(sides: Floats, values: Floats, means: Floats, spreads: Floats) -> Floats:
    """By sum, side and column. `sides` has a row of 0 and 1 for each, and `values` a row for each column."""
    present = np.isfinite(values)
    sizes = np.nan_to_num(np.abs(values) / np.hypot(means, spreads)[:, None], posinf=0)
    scores = np.nan_to_num((values - means[:, None]) / spreads[:, None], posinf=0, neginf=0)
    squares = scores * scores
    terms = present, sizes > 0, sizes, sizes * sizes, scores, squares, squares * scores, squares * squares
    return np.array([sides @ term.T for term in terms])


@dataclass(frozen=True)
class Sides:
    sums: Floats  # pooled

    @cached_property
    @np.errstate(all="ignore")
    def _kurtosis(self) -> Floats:
        """NaN where all have one value."""
        first, second, third, fourth = self.sums[4:] / self.sums[0]
        variance = second - first * first
        central = fourth - 4 * first * third + 6 * first * first * second - 3 * first**4
        return np.where(variance > _NOISE * (second + _NOISE), central / (variance * variance), np.nan)

    @np.errstate(all="ignore")
    def differing(self, few_levels: Flags) -> Integers:
        """The people whose value is not 0 or, in a column of few levels, not that of nearly everyone."""
        share = (1 - np.sqrt(1 - 4 / (self._kurtosis + 3))) / 2  # exact for two values
        people = np.where(few_levels & (share <= _MOST_DIFFERING), share * self.sums[0], np.inf)
        return np.asarray(np.rint(np.minimum(people, self.sums[1])), np.int64)

    @np.errstate(all="ignore")
    def shares(self) -> Floats:
        """Bounds on one person's share of the sum of the sizes, and of the squared deviations."""
        bounds = np.sqrt(self.sums[3]) / self.sums[2], np.sqrt(self._kurtosis / self.sums[0])
        return np.where(self.sums[1] > 0.5, np.nan_to_num(bounds), 0)
