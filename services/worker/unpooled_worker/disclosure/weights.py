"""Weighted figures. Beside the unweighted ones, they could tell of the few people whose weights stand out."""

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Flags
from unpooled_worker.tables.weights import SQUARE, WeightedSums

from .moments import DOMINATED, ONE_PERSON
from .risks import Risks
from .rounding import COUNT_STEP


class ExactWeights:
    def __init__(self, sums: WeightedSums) -> None:
        self.sums = sums

    def figures(self) -> Figures:
        """By statistic of `WEIGHTED`, part and column."""
        return Figures([self.sums.weight, self.sums.mean, self.sums.std, self.sums.effective])

    def levels(self, column: int) -> Figures:
        """By part and level."""
        return Figures(self.sums.level_weights(column))


class GuardedWeights(ExactWeights):
    """`plain` has the released count, mean and spread without weights, by part and column.

    `touched` marks the columns in which anything else is rounded or withheld.
    """

    @np.errstate(all="ignore")
    def __init__(self, sums: WeightedSums, risks: Risks, plain: Figures, touched: Flags) -> None:
        super().__init__(sums)
        self._risks, self._plain, guard = risks, plain, risks.guard
        self._most_rows = risks.grouping.rows.most_rows()
        self._few = (sums.effective < guard.rules.least * self._most_rows - 1e-6) & (guard.rules.least > 1)
        # The root of the sum of the squared shares bounds one person's share, and two people's.
        shares = (
            np.sqrt(sums.by_term(sums.squares)[SQUARE] * self._most_rows) / sums.by_term(sums.sums)[SQUARE]
        )
        dominated = (shares > guard.rules.dominance * ONE_PERSON) & (guard.rules.dominance < 1) & ~self._few
        self._dominated = risks.by_part(risks.beside(dominated.ravel()) | risks.overall(dominated.ravel()))
        touched = touched | (~plain.exact).any(axis=(0, 1)) | (self._few | self._dominated).any(axis=0)
        # Sums of weights that take few values can be solved for the counts behind them.
        self._rounded = (touched | touched[-1] | risks.by_part(risks.solvable)[:, -1].any()) & (
            not guard.waived
        )
        self._errors, self._moves = sums.influence()
        usual = sums.weight / risks.by_part(risks.people)
        self._moves[0] = np.fmax(self._moves[0], COUNT_STEP * usual)
        self._moves[1:] *= risks.by_part(risks.crowd)

    def _without_few(self, figures: Figures, flags: Flags) -> Figures:
        least = self._risks.guard.rules.least
        return figures.withhold(flags, f"the weights leave an effective size below {least}")

    @np.errstate(all="ignore")
    def figures(self) -> Figures:
        guard, sums, exact = self._risks.guard, self.sums, super().figures()
        # The effective size tells the spread of the weights.
        marks = Figures.joined([self._plain, self._plain[2:, :, [-1] * self._risks.width]])
        figures = self._without_few(marks.following(exact.values, self._plain[0]), self._few)
        dominated = self._dominated & (np.arange(4) == 2)[:, None, None]
        figures = figures.withhold(dominated, DOMINATED)
        largest = self._moves[0] / sums.weight * sums.effective
        errors = np.array([*self._errors, np.sqrt(sums.effective)])
        moves = np.array([*self._moves, np.fmax(largest, COUNT_STEP)])
        spread = np.where(sums.std > 0, sums.std, np.inf)
        return guard.round(
            figures, self._rounded, errors, moves, np.array([sums.weight, spread, spread, sums.effective])
        )

    @np.errstate(all="ignore")
    def levels(self, column: int) -> Figures:
        guard, exact = self._risks.guard, super().levels(column)
        totals, squares = (self.sums.by_level(runs, column) for runs in (self.sums.sums, self.sums.squares))
        few = (totals * totals < guard.rules.least * self._most_rows * squares).any() and not guard.waived
        flags = (exact.values > 0) & (self._rounded[column] | few)
        figures = guard.round(
            self._without_few(exact, self._few[:, [column]]), flags, 0, self._moves[0][:, [column]], np.inf
        )
        return figures.withhold(flags & (figures.values == 0), guard.too_few)
