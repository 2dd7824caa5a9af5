"""Ridge, lasso and elastic net: Newton's steps, each to the minimum of a penalised quadratic."""

from decimal import Decimal
from typing import Any

import numpy as np

from unpooled.compiled import kernel
from unpooled.exact.pool import Pool
from unpooled.protocol.errors import ConvergenceError
from unpooled_worker.aggregates.products import Exact
from unpooled_worker.arrays import Floats

from .algebra import decimals, swept
from .cross_products import CrossProducts, is_linear
from .design import Design
from .families import Family
from .fit import Fit
from .newton import FitPlan, Newton, StepSums

_SETTLED = Decimal("1e-20")  # a step's squared length in standard errors, for each unit of the deviance
_MAX_PRODUCTS = 3e8  # in one descent


@kernel("f8[::] f8[::] b1[:] b1 f8 !f8[:] !f8[:]")
def _descend(
    information: Any, penalties: Any, free: Any, positive: bool, settled: float, score: Any, beta: Any
) -> None:
    """One coefficient at a time."""
    for _ in range(int(_MAX_PRODUCTS / len(beta) ** 2)):
        longest = 0.0
        for at in range(len(beta)):
            stiffness = information[at, at] + penalties[1, at]
            if free[at] and stiffness > 0:
                pull = score[at] + information[at, at] * beta[at]
                pull = max(pull, 0.0) if positive and at else pull
                step = np.sign(pull) * max(abs(pull) - penalties[0, at], 0.0) / stiffness - beta[at]
                beta[at], longest = beta[at] + step, max(longest, step * step * stiffness)
                for other in range(len(beta)):
                    score[other] -= information[at, other] * step
        if longest <= settled:
            return


def _minimum(found: StepSums, beta: Floats, penalties: Floats, plan: FitPlan) -> Floats:
    system, beta = found.system.astype(float), beta.copy()
    settled = float(_SETTLED * found.deviance) * 1e-8
    _descend(
        system[:-1, :-1].copy(), penalties, plan.free, plan.positive, settled, system[:-1, -1].copy(), beta
    )
    return beta + 0.0


def solve_penalised(
    design: Design, family: Family, products: CrossProducts, plan: FitPlan, pool: Pool
) -> Fit:
    """It minimises half the mean deviance, plus the penalty as scikit-learn's `ElasticNet` has it."""
    gram, weight = products.gram, products.gram[0, 0]
    centres = np.append(0.0, (gram[0, 1:-1] / weight).astype(float)) * plan.free[0]
    penalties = (
        np.outer([plan.l1_ratio, 1 - plan.l1_ratio], np.arange(design.width) > 0)
        * plan.penalty
        * float(weight)
    )
    beta = np.zeros(design.width)
    if is_linear(family):
        rows = decimals(np.eye(len(gram)))
        rows[:-1, 0] -= decimals(centres)
        centred, null = rows @ gram @ rows.T, products.spreads[-1] if plan.free[0] else gram[-1, -1]

        def sums(beta: Floats) -> StepSums | None:
            system, residual = centred.copy(), centred @ np.append(-decimals(beta), 1)
            system[:, -1], squares = residual, residual @ np.append(-decimals(beta), 1)
            return StepSums(system, system[:-1, :-1], squares, squares, [products.weight_logs / 2])

    else:
        newton = Newton(design, family, products, plan, pool, centres, 2)
        (beta[0], null, _), sums = newton.null(), lambda beta: newton.sums(beta, 3, True)

    def loss(found: StepSums, beta: Floats) -> Decimal:
        sizes: Exact = decimals(np.array([np.abs(beta), beta * beta / 2])) * decimals(penalties)
        return Decimal(found.deviance / 2 + sizes.sum())

    found, intercept = sums(beta), beta[0]
    for iterations in range(1, plan.max_iterations + 1):
        if not found:
            break
        step = (target := _minimum(found, beta, penalties, plan)) - beta
        if decimals(step) @ found.information @ decimals(step) <= _SETTLED * max(null, found.deviance):
            stiffness = found.information * (1 + decimals(np.eye(design.width) * 1e-9)) + decimals(
                np.diag(penalties[1])
            )
            inverse = -swept(stiffness, plan.free)[0]  # it sets the steps of rounded figures
            dispersion = found.pearson / products.rows if family.has_dispersion else Decimal(1)
            likelihood = family.log_likelihood(found.deviance, found.constants, products.rows, weight)
            figures = dispersion, found.deviance, null, intercept, likelihood, iterations
            return Fit(
                family,
                centres,
                decimals(target),
                inverse,
                inverse * dispersion,
                plan.free,
                np.zeros_like(plan.free),
                *figures,
            )
        best = loss(found, beta) * (1 + Decimal("1e-12"))
        for halvings in range(30):
            trial = beta + step / 2**halvings if halvings else target
            if (found := sums(trial)) and loss(found, trial) <= best:
                break
        beta = trial
    raise ConvergenceError(f"the fit did not converge in {plan.max_iterations} iterations (max_iterations)")
