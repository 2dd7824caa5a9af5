"""exp and log for kernels, from operations that IEEE 754 rounds one way, in a fixed order.

The system's differ in the last bit between machines, and a row must give the same bits at any party.
"""

import math

import numpy as np

from unpooled.compiled import inline

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 21 spare bits
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_LOG_SERIES = tuple(2 / k for k in range(23, 0, -2))


@inline
def exp(x: float) -> float:
    x = min(max(x, -700.0), 700.0)
    twos = np.rint(x * 1.4426950408889634)
    rest, total = (x - twos * _LN2_HIGH) - twos * _LN2_LOW, 0.0
    for factor in _EXP_SERIES:
        total = total * rest + factor
    return float(total * np.int64(int(twos) + 1023 << 52).view(np.float64))


@inline
def log_ratio(s: float) -> float:
    """Of (1 + s) / (1 - s), for s within 0.2."""
    total, square = 0.0, s * s
    for factor in _LOG_SERIES:
        total = total * square + factor
    return total * s


@inline
def log(x: float) -> float:
    mantissa, twos = math.frexp(x)
    if mantissa < 0.7071067811865476:
        mantissa, twos = 2 * mantissa, twos - 1
    return twos * _LN2_HIGH + (twos * _LN2_LOW + log_ratio((mantissa - 1) / (mantissa + 1)))


@inline
def log_one_plus(x: float) -> float:
    """For x from 0 to 1."""
    small = x < 0.41
    return log_ratio((x if small else x - 1) / (x + (2 if small else 3))) + (
        0 if small else _LN2_HIGH + _LN2_LOW
    )
