"""Moments under the rules."""

from functools import cached_property

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Flags, Floats

from .risks import Risks
from .rounding import COARSE_STEP, step_for

_SHARES = np.arange(100) / 100
ONE_PERSON = 2 / 3  # of the limit for two
# What a person contributes: |x|, (x - mean)² and (x - mean)⁴.
_SIZE, _SQUARE, _FOURTH = range(3)
DOMINATED = "one or two people dominate it (dominance)"
_COARSE_STD = 0.25  # a step, in standard deviations


def _farthest(profile: Profile, centre: Floats | float, scale: Floats) -> Floats:
    """This party's two largest distances from the centre."""
    low, high = profile.own_ends
    distances = np.concatenate([centre / scale - low / scale, -centre / scale - high / scale])
    return np.sort(np.where(distances > 0, distances, 0), axis=0)[2:]


class GuardedMoments:
    def __init__(self, risks: Risks) -> None:
        self._risks, self._exact = risks, risks.profile.moments

    @cached_property
    @np.errstate(all="ignore")
    def _shares(self) -> Floats:
        """The two largest shares of each sum, rounded up to 1%, in one round.

        For the sum of squares they are the shares' square roots, which keeps more digits of a small one.
        """
        profile, exact, n = self._risks.profile, self._exact, self._risks.n
        if counter := self._risks.counter:
            centres = exact.mean_magnitude, np.where(self._risks.numbers, exact.mean, np.nan), exact.std
            sizes, squares, fourths = counter.own_largest(self._risks.slots, *centres)
            distances = np.sqrt(squares)
        else:
            sizes, distances = (
                _farthest(profile, 0.0, exact.mean_magnitude),
                _farthest(profile, exact.mean, exact.std),
            )
            fourths = np.square(np.square(distances))
        kinds = [sizes / n, distances / np.sqrt(n - 1)]
        if profile.highest == 4:
            kinds.append(fourths / (n * (exact.kurtosis + 3)))
        wanted, shares = self._risks.numbers & ~self._risks.no_moments, np.zeros((len(kinds), 2, len(n)))
        own = np.nan_to_num(np.array(kinds))[..., wanted, None] > _SHARES
        above = profile.pool.sum(
            own.sum(axis=1, dtype=np.min_scalar_type(2 * profile.holders.max(initial=0)))
        )
        shares[..., wanted] = np.stack([(above > rank).sum(axis=-1) for rank in (0, 1)], axis=1) / len(
            _SHARES
        )
        return shares

    def _dominated(self, kind: int) -> Flags:
        """Whether this moment or a lower one is. It holds for all groups, or it would tell the outlier's."""
        risks, limit = self._risks, self._risks.guard.rules.dominance
        shares = np.array([self._shares[_SIZE], np.square(self._shares[_SQUARE]), *self._shares[_FOURTH:]])[
            : kind + 1
        ]
        found = ((shares[:, 0] > limit * ONE_PERSON) | (shares.sum(axis=1) > limit)).any(axis=0)
        infinite = risks.grouping.rows.fewest_people(self._exact.infinite.sum(axis=0))
        found = (found | np.isin(infinite, (1, 2))) & ~risks.no_moments & (limit < 1)
        return np.asarray((risks.beside(found) | risks.overall(found)) & risks.numbers)

    def unrounded(self, name: str = "variance", kind: int = _SQUARE, dominance: bool = True) -> Figures:
        risks = self._risks
        figures = risks.barred(Figures(getattr(self._exact, name))).withhold(
            risks.few_differ, risks.guard.too_few
        )
        return figures.withhold(dominance and self._dominated(kind), DOMINATED)

    @np.errstate(all="ignore")
    def drawn(self, flags: Flags) -> tuple[dict[str, Figures], Flags]:
        """The moments that the others follow from, and the groups whose steps are too coarse for a test."""
        risks, n, std, largest = self._risks, self._risks.n, self._exact.std, self._shares[_SQUARE, 0]
        distance, square = (
            largest * np.sqrt(n - 1),
            largest * largest,
        )  # in standard deviations, and variances
        # Among few levels a person may go from the farthest to the other side of the mean.
        reach = np.where(risks.few_levels & (distance > 0), distance + 1 / distance, distance)
        reach = reach * np.sqrt(risks.grouping.rows.most_rows())  # all of a person's rows may pull one way
        # Beside the median, an exact mean would tell an outlier. All groups round as if it were theirs.
        outlier = self._dominated(_SQUARE) & (not risks.guard.waived)
        far, widest = (np.where(outlier, risks.largest(x), x) for x in (std * reach, std))
        flags = flags | outlier
        steps = {  # the kind, the standard error, the most that one person moves it, and the widest step
            "mean": (_SIZE, std / np.sqrt(n), far / n, widest),
            "std": (_SQUARE, std / np.sqrt(2 * n), std * (1 - np.sqrt(1 - square)), std),
        }
        if risks.profile.highest == 4:
            skew, kurtosis, fourth = (
                np.abs(self._exact.skewness),
                self._exact.kurtosis + 3,
                self._shares[_FOURTH, 0],
            )
            steps["skewness"] = _FOURTH, np.sqrt(6 / n), square * np.maximum(distance, 1.5 * skew), skew + 2
            steps["kurtosis"] = (
                _FOURTH,
                np.sqrt(24 / n),
                kurtosis * np.maximum(fourth, 2 * square),
                kurtosis + 2,
            )
        drawn = {
            name: risks.guard.round(self.unrounded(name, kind), flags, error, move * risks.crowd, most)
            for name, (kind, error, move, most) in steps.items()
        }
        mean_step, std_step = (step_for(steps[k][1], steps[k][2] * risks.crowd) for k in ("mean", "std"))
        coarse = (
            flags
            & (std > 0)
            & ((mean_step > COARSE_STEP * std / np.sqrt(n)) | (std_step > _COARSE_STD * std))
        )
        return drawn, risks.beside(coarse & ~risks.no_moments) & (np.arange(len(n)) < len(n) - risks.width)


@np.errstate(all="ignore")
def derived(name: str, mean: Figures, std: Figures, count: Figures) -> Figures:
    n, m, s = count.values, mean.values, std.values
    if name == "sum":
        return mean.following(np.where(n == 0, 0, n * m), count)
    if name == "sumsq":
        return std.following(np.where(n == 0, 0, (n - 1) * s * s + n * m * m), mean, count)
    if name == "sem":
        return std.following(s / np.sqrt(n), count)
    return std.following(s / m, mean) if name == "cv" else std.following(s * s)
