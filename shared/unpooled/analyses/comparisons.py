"""Tests and standardised differences between groups.

They are computed at the analyst's, from released figures alone, so they cannot give away a withheld one.
"""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy import special


@dataclass(frozen=True)
class Comparison:
    """NaN where the groups give nothing to compare. With over two groups, `smd` is the pairs' mean."""

    test: str | None = None
    statistic: float = math.nan
    df: float = math.nan
    p_value: float = math.nan
    smd: float = math.nan

    @classmethod
    @np.errstate(all="ignore")
    def of_means(cls, counts: ArrayLike, means: ArrayLike, variances: ArrayLike) -> Self:
        """Welch's t-test for two groups, and one-way analysis of variance for more."""
        figures = np.array([counts, means, variances], float)
        n, mean, variance = figures[:, figures[0] > 0]
        if len(n) < 2:
            return cls()
        one, two = np.triu_indices(len(n), 1)
        smd = float(np.mean(abs(mean[one] - mean[two]) / np.sqrt((variance[one] + variance[two]) / 2)))
        if len(n) == 2:
            errors = variance / n
            t, df = (mean[0] - mean[1]) / np.sqrt(errors.sum()), errors.sum() ** 2 / sum(errors**2 / (n - 1))
            return cls("Welch's t", float(t), float(df), float(2 * special.stdtr(df, -abs(t))), smd)
        apart, df, rest = mean - mean[0], len(n) - 1, n.sum() - len(n)
        within = np.where(n > 1, (n - 1) * variance, 0).sum() / rest
        f = sum(n * (apart - sum(n * apart) / n.sum()) ** 2) / df / within
        return cls("one-way ANOVA", float(f), df, float(special.fdtrc(df, rest, f)), smd)

    @classmethod
    def of_counts(cls, counts: ArrayLike, with_smd: bool = True) -> Self:
        """Pearson's chi-square with no continuity correction, for a row of counts for each group."""
        table = np.array(counts, float)
        table = table[table.any(axis=1)][:, table.any(axis=0)]
        if min(table.shape) < 2:
            return cls()
        expected = expected_counts(table)
        statistic, df = (
            float(((table - expected) ** 2 / expected).sum()),
            math.prod(np.subtract(table.shape, 1)),
        )
        pairs = combinations(table / table.sum(axis=1, keepdims=True), 2)
        smd = float(np.mean([_distance(*pair) for pair in pairs])) if with_smd else math.nan
        return cls("chi-square", statistic, int(df), float(special.chdtrc(df, statistic)), smd)


def expected_counts(table: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum())


def _distance(one: NDArray[np.float64], two: NDArray[np.float64]) -> float:
    """The Mahalanobis distance between two sets of shares, under the mean of their covariances."""
    if not (one * two).any():
        return math.inf
    one, two = (shares[one + two > 0][1:] for shares in (one, two))
    covariance = (np.diag(one + two) - np.outer(one, one) - np.outer(two, two)) / 2
    return math.sqrt((one - two) @ np.linalg.solve(covariance, one - two))
