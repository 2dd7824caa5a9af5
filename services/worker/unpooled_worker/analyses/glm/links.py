"""Each row's part in a step of Newton's method.

Only operations that IEEE 754 rounds one way are used, in a fixed order: the system's exp and log differ
in the last bit between machines, and a row must give the same bits at whichever party it stands.
"""

import math
from typing import Any

import numpy as np

from unpooled_worker.compiled import inline, kernel

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 21 spare bits
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_LOG_SERIES = tuple(2 / k for k in range(23, 0, -2))


@inline
def _exp(x: float) -> float:
    x = min(max(x, -700.0), 700.0)
    twos = np.rint(x * 1.4426950408889634)
    rest, total = (x - twos * _LN2_HIGH) - twos * _LN2_LOW, 0.0
    for factor in _EXP_SERIES:
        total = total * rest + factor
    return float(total * np.int64(int(twos) + 1023 << 52).view(np.float64))


@inline
def _log_ratio(s: float) -> float:
    """Of (1 + s) / (1 - s), for s within 0.2."""
    total, square = 0.0, s * s
    for factor in _LOG_SERIES:
        total = total * square + factor
    return total * s


@inline
def _log(x: float) -> float:
    mantissa, twos = math.frexp(x)
    if mantissa < 0.7071067811865476:
        mantissa, twos = 2 * mantissa, twos - 1
    return twos * _LN2_HIGH + (twos * _LN2_LOW + _log_ratio((mantissa - 1) / (mantissa + 1)))


@inline
def _log_one_plus(x: float) -> float:
    """For x from 0 to 1."""
    small = x < 0.41
    return _log_ratio((x if small else x - 1) / (x + (2 if small else 3))) + (
        0 if small else _LN2_HIGH + _LN2_LOW
    )


@inline
def _saturated(y: float) -> float:
    """The log of the Poisson probability of y at the mean y."""
    if y >= 20:  # Stirling's series
        s = 1 / (y * y)
        return -_log(2 * math.pi * y) / 2 - (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / y
    product = 1.0
    for k in range(1, int(y) + 1):
        product *= y / k
    return _log(product) - y


@inline
def _poisson_deviance(y: float, eta: float, mean: float) -> float:
    if y == 0:
        return 2 * mean
    s = (y - mean) / (y + mean)
    return 2 * (y * (_log_ratio(s) if abs(s) < 0.17 else _log(y) - eta) - (y - mean))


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
            mean = _exp(eta[row])
            root[row], residual[row] = math.sqrt(mean), y[row] - mean
            deviance[row], saturated[row] = _poisson_deviance(y[row], eta[row], mean), _saturated(y[row])
    else:
        for row in range(rows):
            sign = 2 * y[row] - 1
            margin = sign * eta[row]
            odds = _exp(-abs(margin))
            root[row] = math.sqrt(odds) / (1 + odds)
            residual[row] = sign * (odds if margin > 0 else 1.0) / (1 + odds)
            deviance[row], saturated[row] = 2 * (_log_one_plus(odds) + max(-margin, 0.0)), 0.0
    for term in range(width):
        x, centre, first, second = design[term], centres[term], weighted[term], terms[term]
        for row in range(rows):
            first[row] = (x[row] - centre) * root[row]
        for row in range(rows):
            second[row] = (x[row] - centre) * residual[row]
