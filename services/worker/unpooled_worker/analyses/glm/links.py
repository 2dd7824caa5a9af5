"""Each row's part in a step of Newton's method."""

import math
from typing import Any

import numpy as np

from unpooled_worker.aggregates.elementary import exp, log, log_one_plus, log_ratio
from unpooled_worker.compiled import inline, kernel


@inline
def _saturated(y: float) -> float:
    """The log of the Poisson probability of y at the mean y."""
    if y >= 20:  # Stirling's series
        s = 1 / (y * y)
        return -log(2 * math.pi * y) / 2 - (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / y
    product = 1.0
    for k in range(1, int(y) + 1):
        product *= y / k
    return log(product) - y


@inline
def _poisson_deviance(y: float, eta: float, mean: float) -> float:
    if y == 0:
        return 2 * mean
    s = (y - mean) / (y + mean)
    return 2 * (y * (log_ratio(s) if abs(s) < 0.17 else log(y) - eta) - (y - mean))


@kernel("f8[::] f8[:] f8[:] b1 !f8[::] !f8[::]")
def row_terms(design: Any, centres: Any, beta: Any, poisson: bool, weighted: Any, terms: Any) -> None:
    """`design` has a row for each term, and then the outcome.

    `weighted` gets the centred terms times the root of the weight. `terms` gets them times the residual,
    and then the deviance and the saturated log-likelihood.
    """
    width, rows = weighted.shape
    y, eta, root, residual = design[width], np.zeros(rows), np.empty(rows), np.empty(rows)
    for term in range(width):
        x, centre, factor = design[term], centres[term], beta[term]
        for row in range(rows):
            eta[row] += (x[row] - centre) * factor
    deviance, saturated = terms[width], terms[width + 1]
    if poisson:
        for row in range(rows):
            mean = exp(eta[row])
            root[row], residual[row] = math.sqrt(mean), y[row] - mean
            deviance[row], saturated[row] = _poisson_deviance(y[row], eta[row], mean), _saturated(y[row])
    else:
        for row in range(rows):
            sign = 2 * y[row] - 1
            margin = sign * eta[row]
            odds = exp(-abs(margin))
            root[row] = math.sqrt(odds) / (1 + odds)
            residual[row] = sign * (odds if margin > 0 else 1.0) / (1 + odds)
            deviance[row], saturated[row] = 2 * (log_one_plus(odds) + max(-margin, 0.0)), 0.0
    for term in range(width):
        x, centre, first, second = design[term], centres[term], weighted[term], terms[term]
        for row in range(rows):
            first[row] = (x[row] - centre) * root[row]
        for row in range(rows):
            second[row] = (x[row] - centre) * residual[row]
