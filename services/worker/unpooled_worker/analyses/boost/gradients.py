"""The objectives' gradients, as integers. Every processor gives the same bits."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unpooled.compiled import kernel
from unpooled.exact.elementary import exp
from unpooled.protocol.errors import DataError
from unpooled_worker.arrays import Integers
from unpooled_worker.pages import Page

from .scratch import Scratch

SQUARED, LOGISTIC, SOFTMAX, POISSON = range(4)
LOSSES = {
    "reg:squarederror": SQUARED,
    "binary:logistic": LOGISTIC,
    "multi:softprob": SOFTMAX,
    "multi:softmax": SOFTMAX,
    "count:poisson": POISSON,
}
DIVERGED = "training has left the range of float32; lower learning_rate"
_EXPONENTS, _BIAS = 256, 126  # a float32 with the exponent e is below 2 ** (e - _BIAS)
_SUM_BITS = 61
_SLACK_BITS = 2  # of precision, that a round may lack before its gradients are computed again
_RUN = 512


@dataclass(frozen=True)
class Scale:
    """For gradients and for hessians: the integer 1 stands for 2 ** unit, and none is over 2 ** top."""

    units: Integers
    tops: Integers

    @classmethod
    def of(cls, exponents: Integers, precision: Integers, rows: int) -> Self:
        """From the pooled counts of the exponents: the median gets `precision` bits, where sums have room."""
        if exponents[:, -1].any():
            raise DataError(DIVERGED)
        below = exponents[:, 1:].cumsum(axis=1)
        medians, largest = ((2 * below >= n * below[:, -1:]).argmax(axis=1) + 1 - _BIAS for n in (1, 2))
        return cls(np.maximum(medians - 1 - precision, largest + rows.bit_length() - _SUM_BITS), largest)

    @property
    def bits(self) -> Integers:
        return self.tops - self.units

    def serves(self, needed: Scale) -> bool:
        return bool((needed.tops <= self.tops).all() and (self.units <= needed.units + _SLACK_BITS).all())


@kernel("i8 f8 f8 f4[::] f4[:] f4[:] f8[:] f8[:] !i8[:::] !i8[::]")
def _differentiate(
    loss: int,
    positive_weight: float,
    step: float,
    margins: Any,
    labels: Any,
    weights: Any,
    factors: Any,
    limits: Any,
    gradients: Any,
    exponents: Any,
) -> None:
    first, second = np.empty(_RUN, np.float32), np.empty(_RUN, np.float32)
    peaks, totals, damping = np.empty(_RUN), np.empty(_RUN), exp(step)
    factor_1, factor_2, limit_1, limit_2 = factors[0], factors[1], limits[0], limits[1]
    for start in range(0, len(labels), _RUN):
        y = labels[start : start + _RUN]
        if loss == SOFTMAX:
            peaks[:], totals[:] = -np.inf, 0.0
            for group in range(len(margins)):
                for at, margin in enumerate(margins[group, start : start + _RUN]):
                    peaks[at] = max(peaks[at], margin)
            for group in range(len(margins)):
                for at, margin in enumerate(margins[group, start : start + _RUN]):
                    totals[at] += exp(margin - peaks[at])
        for group in range(len(margins)):
            x, pairs = margins[group, start : start + _RUN], gradients[group, start : start + _RUN]
            if loss == SQUARED:
                for at in range(len(y)):
                    first[at], second[at] = x[at] - y[at], 1.0
            elif loss == LOGISTIC:
                for at in range(len(y)):
                    p, weight = 1 / (1 + exp(-np.float64(x[at]))), positive_weight if y[at] else 1.0
                    first[at], second[at] = (p - y[at]) * weight, max(p * (1 - p), 1e-16) * weight
            elif loss == SOFTMAX:
                for at in range(len(y)):
                    p = exp(x[at] - peaks[at]) / totals[at]
                    first[at], second[at] = p - (y[at] == group), max(2 * p * (1 - p), 1e-16)
            else:
                for at in range(len(y)):
                    mean = exp(np.float64(x[at]))
                    first[at], second[at] = mean - y[at], mean * damping
            own = weights[start : start + _RUN]
            for at in range(len(own)):
                first[at], second[at] = first[at] * own[at], second[at] * own[at]
            for at in range(len(y)):
                exponents[0, np.uint32(np.float32(first[at]).view(np.uint32) >> 23 & 255)] += 1
                exponents[1, np.uint32(np.float32(second[at]).view(np.uint32) >> 23 & 255)] += 1
            # A value past a limit shows in the exponents, and then these are not used.
            for at in range(len(y)):
                pairs[at, 0] = np.rint(min(max(first[at] * factor_1, -limit_1), limit_1))
                pairs[at, 1] = np.rint(min(max(second[at] * factor_2, 1.0), limit_2))
            for at in range(len(own)):
                pairs[at, 1] *= own[at] > 0


def differentiate(page: Page, scratch: Scratch, rounds: int, scale: Scale) -> Integers:
    """Sets the rows' gradients after so many rounds, and counts their exponents.

    A hessian is 0 with its weight.
    """
    request, exponents = scratch.request, np.zeros((2, _EXPONENTS), np.int64)
    terms = LOSSES[str(request.objective)], request.scale_pos_weight, request.delta_step
    factors, limits = np.ldexp(1.0, -scale.units), np.ldexp(1.0, scale.bits)
    with scratch.rows(page) as rows:
        _differentiate(
            *terms,
            rows.margins[rounds % 2],
            rows.labels,
            scratch.weights(rows, rounds),
            factors,
            limits,
            rows.gradients,
            exponents,
        )
        rows.nodes[:] = np.arange(scratch.classes)[:, None]
    return exponents
