"""Statistics from exact power sums. Nothing is rounded before the result, so nothing cancels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unpooled.exact.fixed import LIMB_BITS, Fixed, ratio, root_of_ratio
from unpooled.exact.pool import with_infinities
from unpooled_worker.arrays import Floats, Integers

# The highest power that each one needs.
POWER_OF = {
    "sum": 1,
    "mean": 1,
    "sumsq": 2,
    "variance": 2,
    "std": 2,
    "sem": 2,
    "cv": 2,
    "skewness": 3,
    "kurtosis": 4,
}


@dataclass(frozen=True)
class Moments:
    count: Integers
    infinite: Integers  # (2, columns): how many are +inf, and -inf
    sums: list[Fixed]  # of |x|, x, x², ..., over the finite values

    def __add__(self, other: Moments) -> Moments:
        sums = [own + more for own, more in zip(self.sums, other.sums, strict=True)]
        return Moments(self.count + other.count, self.infinite + other.infinite, sums)

    def whole(self, groups: int = 1) -> Moments:
        """Of all the columns as one, or of each of some equal runs of them."""

        def total(part: Integers) -> Integers:
            return np.asarray(part.reshape(*part.shape[:-1], groups, len(self.count) // groups).sum(axis=-1))

        sums = [Fixed(total(part.carried().limbs), part.low) for part in self.sums]
        return Moments(total(self.count), total(self.infinite), sums)

    @cached_property
    def _integers(self) -> list[list[int]]:
        """The sum of the p-th powers, in units of `2 ** (p * self._unit)`; the count stands for p = 0."""
        return [self.count.tolist(), *(part.integers() for part in self.sums[1:])]

    @cached_property
    def _unit(self) -> int:
        return LIMB_BITS * self.sums[1].low

    def _each(self, formula: Callable[..., float], power: int) -> Floats:
        return np.fromiter(map(formula, *self._integers[: power + 1], strict=False), float, len(self.count))

    def _finite(self, formula: Callable[..., float], power: int = 2) -> Floats:
        return np.where(self.infinite.any(axis=0), np.nan, self._each(formula, power))

    @cached_property
    def sum(self) -> Floats:
        return with_infinities(self._each(lambda _, s: ratio(s, 1, self._unit), 1), *self.infinite)

    @cached_property
    def mean(self) -> Floats:
        return with_infinities(self._each(lambda n, s: ratio(s, n, self._unit), 1), *self.infinite)

    @cached_property
    def mean_magnitude(self) -> Floats:
        pairs = zip(self.sums[0].integers(), self.count.tolist(), strict=True)
        return np.array([ratio(total, n, self._unit) for total, n in pairs], float)

    @cached_property
    def sumsq(self) -> Floats:
        finite = self._each(lambda _, __, s2: ratio(s2, 1, 2 * self._unit), 2)
        return np.where(self.infinite.any(axis=0), np.inf, finite)

    @cached_property
    def variance(self) -> Floats:
        return self._finite(lambda n, s, s2: ratio(n * s2 - s * s, n * (n - 1), 2 * self._unit))

    @cached_property
    def std(self) -> Floats:
        return self._finite(lambda n, s, s2: root_of_ratio(n * s2 - s * s, n * (n - 1), 2 * self._unit))

    @cached_property
    def sem(self) -> Floats:
        return self._finite(lambda n, s, s2: root_of_ratio(n * s2 - s * s, n * n * (n - 1), 2 * self._unit))

    @cached_property
    def cv(self) -> Floats:
        def cv(n: int, s: int, s2: int) -> float:
            if not s:
                return np.inf if s2 else np.nan
            return root_of_ratio(n * (n * s2 - s * s), (n - 1) * s * s) * (1 if s > 0 else -1) + 0.0

        return self._finite(cv)

    @cached_property
    def skewness(self) -> Floats:
        def skewness(n: int, s: int, s2: int, s3: int) -> float:
            third = n * n * s3 - 3 * n * s * s2 + 2 * s**3
            size = root_of_ratio(third**2 * (n - 1) ** 3, (n * (n * s2 - s * s)) ** 3)
            return -size if third < 0 else size

        return self._finite(skewness, 3)

    @cached_property
    def kurtosis(self) -> Floats:
        def kurtosis(n: int, s: int, s2: int, s3: int, s4: int) -> float:
            fourth = n**3 * s4 - 4 * n * n * s * s3 + 6 * n * s * s * s2 - 3 * s**4
            scale = (n * (n * s2 - s * s)) ** 2
            return ratio(fourth * (n - 1) ** 2 - 3 * scale, scale)

        return self._finite(kurtosis, 4)


@np.errstate(all="ignore")
def standard_errors(count: Floats) -> tuple[Floats, Floats]:
    """Of the skewness and the kurtosis, as SystemDS and SPSS define them."""
    n = count
    skewness = np.sqrt(6 * n * (n - 1) / ((n - 2) * (n + 1) * (n + 3)))
    kurtosis = np.sqrt(24 * n * (n - 1) ** 2 / ((n - 3) * (n - 2) * (n + 3) * (n + 5)))
    return np.where(n > 2, skewness, np.nan), np.where(n > 3, kurtosis, np.nan)
