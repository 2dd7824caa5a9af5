"""Each row's part in a model's sums, from operations that give the same bits on any machine."""

import math
from typing import Any

import numpy as np

from unpooled.compiled import kernel
from unpooled.exact.elementary import exp, log, log_one_plus, log_ratio
from unpooled_worker.arrays import Floats

_SHIFT = 16  # from here on, Stirling's series has every digit
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730


@kernel("f8[:] b1 !f8[:]")
def _each(values: Any, logarithm: bool, out: Any) -> None:
    if logarithm:
        for at in range(len(values)):
            out[at] = log(values[at]) if 0 < values[at] < np.inf else np.nan
    else:
        for at in range(len(values)):
            out[at] = exp(values[at])


def exps(values: Floats) -> Floats:
    _each(values, False, out := np.empty_like(values))
    return out


def logs(values: Any) -> Floats:
    """NaN unless a value is above 0."""
    _each(flat := np.array(values, float).reshape(-1), True, out := np.empty_like(flat))
    return out


def gamma_logs(values: Any) -> tuple[Floats, Floats, Floats]:
    """The logarithm of the gamma function, and its first two derivatives."""
    x = np.array(values, float).reshape(-1)
    product, first, second = np.ones_like(x), np.zeros_like(x), np.zeros_like(x)
    while (low := x < _SHIFT).any():
        product, first, second, x = (
            product * np.where(low, x, 1),
            first - low / x,
            second + low / (x * x),
            x + low,
        )
    logarithm, power = logs(x), 1 / x
    whole = (x - 0.5) * logarithm - x + 0.9189385332046728 - logs(product)
    first, second = first + logarithm - 0.5 / x, second + 1 / x + 0.5 / (x * x)
    for k, number in enumerate(_BERNOULLI, 1):
        whole += number / (2 * k * (2 * k - 1)) * power
        first -= number / (2 * k) * power / x
        second += number * (power := power / (x * x))
    return whole, first, second


@kernel("f8[::] f8[:] f8[:] !f8[:]")
def add_linear(design: Any, centres: Any, beta: Any, eta: Any) -> None:
    for term in range(len(beta)):
        x, centre, factor = design[term], centres[term], beta[term]
        for row in range(len(eta)):
            eta[row] += (x[row] - centre) * factor


@kernel("f8[::] f8[:] f8[:] !f8[::]")
def centred_times(design: Any, centres: Any, factors: Any, out: Any) -> None:
    for term in range(len(centres)):
        x, centre, own = design[term], centres[term], out[term]
        for row in range(len(factors)):
            own[row] = (x[row] - centre) * factors[row]


@kernel("f8[:] f8[:] !f8[::]")
def logistic_terms(y: Any, eta: Any, out: Any) -> None:
    """The root of the weight, the residual and the deviance, with every digit even far from 0."""
    root, residual, deviance = out[0], out[1], out[2]
    for row in range(len(y)):
        sign = 2 * y[row] - 1
        margin = sign * eta[row]
        odds = exp(-abs(margin))
        root[row] = math.sqrt(odds) / (1 + odds)
        residual[row] = sign * (odds if margin > 0 else 1.0) / (1 + odds)
        deviance[row] = 2 * (log_one_plus(odds) + max(-margin, 0.0))


@kernel("f8[:] f8[:] !f8[:]")
def log_quotients(above: Any, below: Any, out: Any) -> None:
    """With every digit where the two are close, and 0 where the first is 0."""
    for row in range(len(out)):
        s = (above[row] - below[row]) / (above[row] + below[row])
        out[row] = 0.0 if above[row] == 0 else log_ratio(s) if abs(s) < 0.17 else log(above[row] / below[row])


@kernel("i8[:] f8[::] !f8[::]")
def add_by_group(groups: Any, values: Any, sums: Any) -> None:
    for row in range(len(groups)):
        own = sums[groups[row]]
        for at in range(len(values)):
            own[at] += values[at, row]
