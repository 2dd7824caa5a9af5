"""Tests and standardised differences between groups.

They are computed at the analyst's, from released figures alone, so they cannot give away a withheld one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
lazy from scipy import special

from unpooled.analyses.fisher import fisher_p

CountsTest = Annotated[
    Literal["auto", "fisher", "chi-square"],
    Field(
        description="For counts: fisher, chi-square, or auto for Fisher's where an expected count is below 5."
    ),
]
FISHER, CHI_SQUARE = "Fisher's exact", "chi-square"
TOO_LARGE = "too large for Fisher's exact test, so chi-square is only a rough guide"


@dataclass(frozen=True)
class Comparison:
    """NaN where the groups give nothing to compare."""

    test: str | None = None
    statistic: float = math.nan
    df: float = math.nan
    p_value: float = math.nan

    @classmethod
    @np.errstate(all="ignore")
    def of_means(cls, counts: ArrayLike, means: ArrayLike, spreads: ArrayLike) -> Self:
        """Welch's t-test for two groups, and one-way analysis of variance for more."""
        n, mean, variance = _scaled(counts, means, spreads)
        if len(n) < 2 or not (variance > 0).any():
            return cls()
        if len(n) == 2:
            errors = variance / n
            t, df = (mean[0] - mean[1]) / np.sqrt(errors.sum()), errors.sum() ** 2 / sum(errors**2 / (n - 1))
            return cls("Welch's t", float(t), float(df), float(2 * special.stdtr(df, -abs(t))))
        apart, df, rest = mean - mean[0], len(n) - 1, n.sum() - len(n)
        within = np.where(n > 1, (n - 1) * variance, 0).sum() / rest
        f = sum(n * (apart - sum(n * apart) / n.sum()) ** 2) / df / within
        return cls("one-way ANOVA", float(f), df, float(special.fdtrc(df, rest, f)))

    @classmethod
    def of_ranks(cls, counts: Sequence[int], score: float | None, w: float | None, exact: float) -> Self:
        """From the figures of `Summaries.ranks`."""
        sizes = [count for count in counts if count]
        if score is None:
            return cls()
        if w is None:
            df = len(sizes) - 1
            return cls("Kruskal-Wallis", score * score, df, float(special.chdtrc(df, score * score)))
        return cls(
            "Mann-Whitney", w, p_value=_exact_w(int(w), *sizes) if exact else float(2 * special.ndtr(-score))
        )

    @classmethod
    def of_counts(cls, counts: ArrayLike, test: str = CHI_SQUARE) -> Self:
        """For a row of counts for each group. Pearson's chi-square has no continuity correction."""
        if min((table := _occupied(counts)).shape) < 2:
            return cls()
        if wants_fisher(table, test) and (p := fisher_p(table.astype(np.int64))) is not None:
            return cls(FISHER, p_value=p)
        expected, df = _expected(table), math.prod(size - 1 for size in table.shape)
        statistic = float(((table - expected) ** 2 / expected).sum())
        return cls(CHI_SQUARE, statistic, df, float(special.chdtrc(df, statistic)))


def wants_fisher(counts: ArrayLike, test: str) -> bool:
    return test == "fisher" or (test == "auto" and bool((_expected(_occupied(counts)) < 5).any()))


@np.errstate(all="ignore")
def smd_of_means(counts: ArrayLike, means: ArrayLike, spreads: ArrayLike) -> float:
    """With over two groups, this and the next are the mean over all pairs."""
    n, mean, variance = _scaled(counts, means, spreads)
    one, two = np.triu_indices(len(n), 1)
    gaps = abs(mean[one] - mean[two]) / np.sqrt((variance[one] + variance[two]) / 2)
    return float(gaps.mean()) if len(gaps) else math.nan


def smd_of_counts(counts: ArrayLike) -> float:
    if min((table := _occupied(counts)).shape) < 2:
        return math.nan
    return float(np.mean([_distance(*pair) for pair in combinations(table / table.sum(axis=1)[:, None], 2)]))


def _scaled(counts: ArrayLike, means: ArrayLike, spreads: ArrayLike) -> NDArray[np.float64]:
    """The counts, means and variances of the groups with values, in a unit in which no square overflows."""
    figures = np.array([counts, means, spreads], float)
    n, mean, spread = figures[:, figures[0] > 0]
    power = -math.frexp(np.fmax.reduce(spread, initial=0))[1]
    return np.array(
        [n, np.ldexp(mean, power), np.ldexp(np.where(spread < np.inf, spread, np.nan), power) ** 2]
    )


def _exact_w(w: int, m: int, n: int) -> float:
    """The ways to get each W are the coefficients of a Gaussian binomial."""
    ways = [1] + [0] * min(w, m * n - w)
    for size in range(1, m + 1):
        for at in reversed(range(n + size, len(ways))):
            ways[at] -= ways[at - n - size]
        for at in range(size, len(ways)):
            ways[at] += ways[at - size]
    return min(2 * sum(ways) / math.comb(m + n, m), 1.0)


def _occupied(counts: ArrayLike) -> NDArray[np.float64]:
    table = np.array(counts, float, ndmin=2)
    return np.asarray(table[table.any(axis=1)][:, table.any(axis=0)])


def _expected(table: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum())


def _distance(one: NDArray[np.float64], two: NDArray[np.float64]) -> float:
    """The Mahalanobis distance between two sets of shares, under the mean of their covariances."""
    if not (one * two).any():
        return math.inf
    one, two = (shares[one + two > 0][1:] for shares in (one, two))
    covariance = (np.diag(one + two) - np.outer(one, one) - np.outer(two, two)) / 2
    return math.sqrt((one - two) @ np.linalg.solve(covariance, one - two))
