"""The rules in force for one answer, and how a figure is rounded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import ArrayLike

from unpooled.protocol.figures import Figures
from unpooled_worker.aggregates.round_numbers import ROUND_STEPS, multiples, step_place
from unpooled_worker.arrays import Flags, Floats

from .history import History
from .policy import Rules

COUNT_STEP = 5
COARSE_STEP = 1  # in standard errors. A wider step could sway a test.
TOO_COARSE = "the figures are rounded too coarsely for a test; waive rounding"
NEAREST = 0.5  # the draw that rounds to the nearest step
# A value within so much of a step always goes to that step. So whatever is shown, the value could be a
# fifth of a step higher or lower, which for a count is one person.
_SLACK = 0.2


@dataclass(frozen=True)
class Guard:
    rules: Rules
    secret: bytes  # of the parties together
    overview: bool = False  # every figure is rounded
    waived: bool = False  # none is
    history: History | None = None  # in a study
    pooled_values: bool = False  # the parties may see pooled sums at single values

    @property
    def too_few(self) -> str:
        """One reason for a small count and all that goes with it, so as not to say which is which."""
        return f"it would give away a count below {self.rules.least}"

    def small(self, counts: ArrayLike) -> Flags:
        return np.asarray(np.greater(counts, 0) & np.less(counts, self.rules.least))

    def draws(self, first: Any, second: Any) -> Floats:
        """For each pair of integers, a number from 0 to 1 that never changes and that nobody can foresee."""
        blocks = np.stack(np.broadcast_arrays(first, second), axis=-1).astype("<i8")
        noise = Cipher(algorithms.AES(self.secret), modes.ECB()).encryptor().update(blocks.tobytes())
        return np.asarray(np.frombuffer(noise, "<u4")[::4] / 2**32).reshape(blocks.shape[:-1])

    @np.errstate(all="ignore")
    def round(self, figures: Figures, flags: Flags, errors: Any, moves: Any, widest: Any) -> Figures:
        """To the step for these errors and moves. One past `widest` leaves nothing."""
        values = figures.values
        least = np.broadcast_to(_least_step(errors, moves), values.shape)
        at = step_place(least)
        # The exact value stands for the people behind it, and its first digits do so in any order of adding.
        mantissas, exponents = np.frexp(np.nan_to_num(values))
        draws = self.draws(np.rint(np.ldexp(mantissas, 24)), exponents - np.int64(1 << 32))
        rounded = multiples(whole_steps(values / ROUND_STEPS[at], draws), at)
        moved = np.isfinite(values) & (least != 0)
        figures = figures.round(flags, np.where(moved, rounded, values))
        return figures.withhold(flags & moved & ~(ROUND_STEPS[at] <= widest), self.too_few)


def _least_step(errors: Any, moves: Any) -> Floats:
    """About a quarter of the error, since steps are up to 2.5 times apart; and no less than the move."""
    return np.asarray(np.fmax(errors / 6.25, moves))


def step_for(errors: Any, moves: Any) -> Floats:
    return np.asarray(ROUND_STEPS[step_place(_least_step(errors, moves))])


def whole_steps(steps: Floats, draws: Floats | float) -> Floats:
    below = np.floor(steps)
    return np.asarray(below + (steps - below > _SLACK + 1e-6 + (1 - 2 * _SLACK - 2e-6) * draws))
