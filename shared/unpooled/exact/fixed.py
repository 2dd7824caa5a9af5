"""Exact fixed-point numbers as arrays of integer limbs, which add without rounding in any order."""

import math
import os
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

LIMB_BITS = 32
_LOW_BITS = (1 << LIMB_BITS) - 1


@dataclass(frozen=True)
class Fixed:
    """Number i is the sum over j of `limbs[j, i] * 2 ** (32 * (low + j))`."""

    limbs: NDArray[np.int64]
    low: int

    @property
    def high(self) -> int:
        return self.low + len(self.limbs)

    @classmethod
    def zeros(cls, count: int) -> Self:
        return cls(np.zeros((0, count), np.int64), 0)

    @classmethod
    def of(cls, values: NDArray[np.float64], low: int, high: int) -> Self:
        """Finite values whose bits all lie in the limbs from `low` up to `high`."""
        limbs, rest = np.empty((high - low, len(values)), np.int64), values.copy()
        for limb in reversed(range(low, high)):
            digits = np.trunc(np.ldexp(rest, -LIMB_BITS * limb))
            rest -= np.ldexp(digits, LIMB_BITS * limb)
            limbs[limb - low] = digits
        return cls(limbs, low)

    def within(self, low: int, high: int) -> Fixed:
        limbs = np.zeros((high - low, self.limbs.shape[1]), np.int64)
        if len(self.limbs):
            limbs[self.low - low : self.high - low] = self.limbs
        return Fixed(limbs, low)

    def __add__(self, other: Fixed) -> Fixed:
        if not len(self.limbs) or not len(other.limbs):
            return self if len(self.limbs) else other
        total = self.within(min(self.low, other.low), max(self.high, other.high))
        total.limbs[other.low - total.low : other.high - total.low] += other.limbs
        return total

    def carried(self) -> Fixed:
        """The same numbers with every limb but the last, which keeps the sign, within 32 bits."""
        limbs = self.limbs.copy()
        for limb in range(len(limbs) - 1):
            limbs[limb + 1] += limbs[limb] >> LIMB_BITS
            limbs[limb] &= _LOW_BITS
        return Fixed(limbs, self.low)

    def blurred(self) -> Fixed:
        """The same numbers with random carries: summed limb by limb, plain ones show the parts' signs."""
        limbs = self.carried().limbs
        noise = (
            np.frombuffer(os.urandom(limbs[1:].size * 2), np.int16).reshape(limbs[1:].shape).astype(np.int64)
        )
        limbs[:-1] += noise << LIMB_BITS
        limbs[1:] -= noise
        return Fixed(limbs, self.low)

    def integers(self) -> list[int]:
        """Each number in units of `2 ** (32 * low)`."""
        limbs = self.within(self.low, self.high + 1).carried().limbs
        raw, width = limbs.T.astype("<u4").tobytes(), 4 * len(limbs)
        return [
            int.from_bytes(raw[at : at + width], "little", signed=True) for at in range(0, len(raw), width)
        ]

    def rounded(self) -> NDArray[np.float64]:
        """The nearest doubles, for sums of doubles."""
        padded = self.within(self.low - 2, self.high + 1).carried()
        sign = np.where(padded.limbs[-1] < 0, -1, 1)
        limbs = Fixed(padded.limbs * sign, 0).carried().limbs.view(np.uint64)
        occupied = limbs != 0
        top = len(limbs) - 1 - occupied[::-1].argmax(axis=0)
        first, second, third = (np.take_along_axis(limbs, top[None] - k, 0)[0] for k in range(3))
        # Keep the top 62 bits, and let the lowest stand for all below: the conversion then rounds once.
        bits = np.maximum(np.frexp(first.astype(np.float64))[1], 1).astype(np.uint64)
        window = (first << 32 | second) << (32 - bits) | third >> bits
        below = (window & 3 != 0) | (third & ((1 << bits) - 1) != 0) | (occupied.argmax(axis=0) < top - 2)
        kept = (window >> 2 | (below & (first != 0))).astype(np.int64) * sign
        with np.errstate(over="ignore"):
            exponent = LIMB_BITS * (padded.low + top - 2) + bits.astype(np.int64) + 2
            return np.asarray(np.ldexp(kept.astype(np.float64), exponent))


def limb_range(values: NDArray[np.float64]) -> tuple[int, int]:
    """The limbs that can hold bits of these finite values."""
    sizes = np.abs(values)
    if not (largest := sizes.max(initial=0)):
        return 0, 0
    smallest = sizes.min(where=sizes > 0, initial=largest)
    return (math.frexp(smallest)[1] - 53) // LIMB_BITS, math.frexp(largest)[1] // LIMB_BITS + 1


def ratio(numerator: int, denominator: int, exponent: int = 0) -> float:
    """The double nearest to `numerator / denominator * 2 ** exponent`; NaN without a positive denominator."""
    if denominator <= 0:
        return math.nan
    try:
        return (
            (numerator << exponent) / denominator if exponent > 0 else numerator / (denominator << -exponent)
        )
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def root_of_ratio(numerator: int, denominator: int, exponent: int = 0) -> float:
    """The square root of `ratio`, for an even exponent, also where the ratio itself would overflow."""
    if denominator <= 0:
        return math.nan
    shift = max(0, 140 - numerator.bit_length() + denominator.bit_length()) // 2
    root = math.isqrt((numerator << 2 * shift) // denominator)
    inexact = root * root * denominator != numerator << 2 * shift  # a last bit for it, so as to round once
    return ratio(root | inexact, 1, exponent // 2 - shift)
