"""Each party fits the model to its own rows. Only sums over the parties' estimates are pooled."""

import decimal
import math

import numpy as np

from unpooled.analyses.meta import Meta
from unpooled.analyses.models import Fitted
from unpooled.exact.pool import Pool
from unpooled.protocol.errors import (
    CollinearityError,
    ConvergenceError,
    DataError,
    PolicyError,
    SeparationError,
)
from unpooled_worker.arrays import Floats
from unpooled_worker.findings import Release
from unpooled_worker.models.algebra import CONTEXT
from unpooled_worker.models.cross_products import CrossProducts
from unpooled_worker.models.estimation import TEST_ERROR, treatment_of
from unpooled_worker.models.influence import influence
from unpooled_worker.models.model import Figure, PooledModel
from unpooled_worker.models.newton import FitPlan, solve
from unpooled_worker.models.robust import robust_covariance
from unpooled_worker.models.support import Support
from unpooled_worker.tables.table import Table


def _own_effect(model: PooledModel, at: int) -> tuple[float, float, float]:
    """The estimate, its variance, and how far one person moves it.

    With no finite one, the variance is infinite.
    """
    design, alone = model.design, Pool()
    plan = FitPlan(
        design.fitted,
        np.arange(design.width) != at,
        np.zeros(design.width),
        False,
        model.request.max_iterations,
    )
    try:
        products = CrossProducts.of(design, model.family, alone)
        fit = solve(design, model.family, products, plan, alone)
    except CollinearityError, ConvergenceError, DataError, SeparationError:
        return 0, math.inf, 0
    covariance = (
        robust_covariance(design, products, fit, None, alone) if model.request.robust else fit.covariance
    )
    move = influence(design, fit, fit.uncentring[[at]], alone)[0] if model.table.limits.keyed else 0
    return float(fit.beta[at]), float(covariance[at, at]) or math.inf, move


@np.errstate(all="ignore")
def compute(request: Meta, table: Table, release: Release) -> Fitted:
    if (model := PooledModel(request, request.model, table, release)).too_few:
        raise PolicyError("there are too few people for a meta-analysis")
    design, pool, at = model.design, table.pool, treatment_of(model.design)
    treatment = np.arange(design.width) == at
    with decimal.localcontext(CONTEXT):
        support = Support(design, model.family, CrossProducts.of(design, model.family, pool), treatment)
        effect, variance, move = _own_effect(model, at)
    weight = 1 / variance
    used, total, weighted, squares, own_squares = pool.sum_array(
        np.array([weight > 0, weight, weight * effect, weight * effect * effect, weight * weight], float)
    )
    if used < 2:
        raise DataError("fewer than two parties have an estimate of their own; fit the pooled rows with glm")
    q = max(squares - weighted * weighted / total, 0)
    tau2 = max((q - used + 1) / (total - own_squares / total), 0)
    shares = np.array([1 / (variance + tau2), weight])
    totals, sums = pool.sum_array(np.array([shares, shares * effect]))
    errors = 1 / np.sqrt(totals)
    terms = [
        Figure("pooled", *own, treatment)
        for own in zip(("random", "fixed"), sums / totals, errors, strict=True)
    ]
    spread = np.sqrt(2 * (used - 1) + 4 * q)
    scalars = [
        Figure("test", design.names[at], np.sqrt(q), TEST_ERROR, treatment, df=int(used) - 1),
        Figure("tau2", "", tau2, spread / (total - own_squares / total), treatment),
    ]

    def moves() -> tuple[Floats, Floats]:
        found = np.sqrt(pool.sum_array(np.square(shares * move))) / totals
        return found, np.array([1, scalars[1].error]) * (found / errors).max()

    with decimal.localcontext(CONTEXT):  # of two parties, the figures would give back each one's own
        return model.released(support, terms, scalars, moves, int(used == 2))
