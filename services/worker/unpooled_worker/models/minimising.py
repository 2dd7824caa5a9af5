"""Newton's method for a mixed model's deviance, in doubles that every party rounds alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unpooled.protocol.errors import ConvergenceError
from unpooled_worker.arrays import Floats

from .algebra import bordered, swept

_SETTLED = 1e-10  # a gain in deviance


class Local(NamedTuple):
    value: float
    gradient: Floats
    hessian: Floats


def _step(found: Local) -> tuple[Floats, float]:
    """With its gain. Where the deviance does not curve upwards, the step is damped until it would."""
    size, damping = len(found.gradient), 0.0
    while True:
        system = bordered(found.hessian + damping * np.eye(size), -found.gradient)
        solved, pivots = swept(system, np.ones(size, np.bool_))
        if pivots.all():
            return solved[:-1, -1], -solved[-1, -1]
        damping = max(4 * damping, 1e-6 * max(np.abs(found.hessian).max(), 1))


def minimised(evaluate: Callable[[Floats], Local], start: Floats, most: int) -> tuple[Floats, Local]:
    """The last point that it evaluates is the one that it returns."""
    point, step, best = start, 0 * start, math.inf
    for _ in range(most):
        found = evaluate(trial := point + step)
        if not (found.value <= best + 1e-12 * abs(found.value) and np.isfinite(found.hessian).all()):
            step = step / 3
            continue
        point, best, (step, gain) = trial, found.value, _step(found)
        if gain < _SETTLED:
            return point, found
        step = step / max(np.abs(step).max() / max(np.abs(point).max(), 1), 1)
    raise ConvergenceError(f"the fit did not converge in {most} iterations (max_iterations)")
