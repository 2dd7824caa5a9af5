"""Exact sums of the first four powers of doubles.

A double is an integer times a power of two. The integers' powers are added in a bin for each sign and
exponent, in integers wide enough for a page's rows, and the bins are then shifted into limbs.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from unpooled.compiled import inline, kernel
from unpooled.exact.fixed import Fixed

Span = tuple[int, int]
POWERS = (1, 1, 2, 3, 4)  # the first is of the magnitude
_WORDS = (0, 2, 4, 7, 11)  # where each power's integer begins in a bin, in 64-bit words
_BIN_WORDS = 12
_FRACTION = (1 << 52) - 1


def power_span(span: Span, power: int) -> Span:
    """The limbs for a sum of powers of values that lie in `span`."""
    return power * span[0], power * span[1] + 1


def _adder(powers: int) -> Any:
    def add(_: Any, bins: Any, at: Any, integer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            words = context.make_array(signature.args[0])(context, builder, values[0]).data
            words, term = builder.gep(words, [values[1]]), None
            for begin, end in pairwise(_WORDS[: powers + 1]):
                wide = ir.IntType(64 * (end - begin))
                factor = builder.zext(values[2], wide)
                term = factor if term is None else builder.mul(builder.zext(term, wide), factor)
                place = builder.bitcast(builder.gep(words, [ir.IntType(64)(begin)]), wide.as_pointer())
                builder.store(builder.add(builder.load(place, align=8), term), place, align=8)

        return types.void(bins, types.int64, types.int64), generate

    return intrinsic(add)


_add_first, _add_all = _adder(1), _adder(4)


@inline
def _shift_into(limbs: Any, first: int, column: int, words: Any, shift: int, sign: int) -> None:
    for half in range(2 * len(words)):
        moved = (words[half // 2] >> (32 * (half % 2)) & 0xFFFFFFFF) << (shift % 32)
        limb = first + shift // 32 + half
        if moved:
            limbs[limb, column] += sign * (moved & 0xFFFFFFFF)
        if moved >> 32:
            limbs[limb + 1, column] += sign * (moved >> 32)


@kernel("i8[:] i8[:] i8[:] i8 i8[:] !i8[:] !i8[::]")
def _sum_powers(bits: Any, begins: Any, ends: Any, low: int, firsts: Any, bins: Any, limbs: Any) -> None:
    sums = len(firsts) - 1
    for column in range(len(begins)):
        least, most = 2047, 0
        for value in bits[begins[column] : ends[column]]:
            exponent = value >> 52 & 2047
            integer = value & _FRACTION | (1 << 52 if exponent else 0)
            if exponent == 2047 or integer == 0:
                continue
            least, most = min(least, exponent), max(most, exponent)
            if sums > 2:
                _add_all(bins, (value >> 52 & 4095) * _BIN_WORDS, integer)
            else:
                _add_first(bins, (value >> 52 & 4095) * _BIN_WORDS, integer)
        for exponent in range(least, most + 1):
            for negative in range(2):
                words = bins[(exponent + 2048 * negative) * _BIN_WORDS :]
                if words[0] == 0 and words[1] == 0:
                    continue
                for which in range(sums):
                    power = max(which, 1)
                    shift = power * (max(exponent, 1) - 1075 - 32 * low)
                    sign = -1 if negative and which % 2 else 1
                    _shift_into(
                        limbs, firsts[which], column, words[_WORDS[power - 1] : _WORDS[power]], shift, sign
                    )
                for word in range(_BIN_WORDS):
                    words[word] = 0


def sum_powers(
    values: NDArray[np.float64], begins: NDArray[np.int64], ends: NDArray[np.int64], span: Span, highest: int
) -> list[Fixed]:
    """For each run's finite values, the sums of |x|, x and, if `highest` is 4, x², x³ and x⁴.

    `span` must cover the values, and a run may hold up to 2^22 of them.
    """
    spans = [power_span(span, power) for power in POWERS[: highest + 1]]
    firsts = np.cumsum([0, *(high - low for low, high in spans)])
    limbs, bins = np.zeros((firsts[-1], len(begins)), np.int64), np.zeros(4096 * _BIN_WORDS, np.int64)
    _sum_powers(values.view(np.int64), begins, ends, span[0], firsts, bins, limbs)
    return [Fixed(part, low) for part, (low, _) in zip(np.split(limbs, firsts[1:-1]), spans, strict=True)]
