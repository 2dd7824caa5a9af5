"""Rank tests as figures. A column's are its score, W, and whether W's exact distribution applies."""

from collections.abc import Sequence

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Flags
from unpooled_worker.tables.ranks import ONE_STEP, RankTest

from .risks import Risks
from .rounding import COARSE_STEP, TOO_COARSE, step_for


def rank_figures(tests: Sequence[RankTest]) -> Figures:
    figures = Figures([[test.score, test.w, test.untied] for test in tests])
    stepped = np.array([[test.stepped] for test in tests])
    return figures.round(stepped, figures.values).withhold(
        stepped & np.isnan(figures.values[:, :1]), ONE_STEP
    )


@np.errstate(all="ignore")
def guarded_ranks(risks: Risks, tests: Sequence[RankTest], chosen: Flags, rounded: Flags) -> Figures:
    """As the groups' means are, except that no outlier can dominate a rank. `rounded` goes by run."""
    guard, groups = risks.guard, len(risks.grouping.labels)

    def in_a_group(runs: Flags) -> Flags:
        return np.asarray(risks.by_part(runs)[:groups, chosen].any(axis=0)[:, None])

    barred = Figures(0).withhold(in_a_group(risks.no_moments), guard.too_few)
    figures = barred.following((found := rank_figures(tests)).values, found)
    flags = in_a_group(rounded) & (not guard.waived)
    reach, leverage = np.array([[test.reach, test.leverage] for test in tests]).T[..., None]
    few = in_a_group(risks.few_levels)
    crowd = risks.by_part(risks.crowd)[-1, chosen, None] * np.sqrt(risks.grouping.rows.most_rows())
    moves = np.where(few, reach + 1 / reach, reach) * leverage * crowd
    errors = np.array([[1, test.w_error, 0] for test in tests])
    # Beside rounded figures, even the lack of ties is left unsaid.
    figures = guard.round(figures, flags, errors, errors * moves, np.inf).round(flags & (errors == 0), 0)
    return figures.withhold(flags & (moves > 0) & (step_for(1, moves) > COARSE_STEP), TOO_COARSE)
