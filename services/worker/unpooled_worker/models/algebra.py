"""Equations that every party solves to the same digits, so that all take the same decisions."""

import decimal
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.aggregates.products import BITS, Exact, top_of
from unpooled_worker.arrays import Flags, Integers

_BAND = 12  # rows
CONTEXT = decimal.Context(prec=80, traps=[])
decimals: Callable[[Any], Exact] = np.frompyfunc(Decimal, 1, 1)


def units(tops: Integers, digits: int) -> Exact:
    return np.array([Decimal(2) ** (top - BITS * digits) for top in tops.tolist()], object)


def tops_for(squares: Any) -> Integers:
    """Of grids for values whose squares are at most these."""
    ratios = [Decimal(square).as_integer_ratio() for square in squares]
    return np.array([top_of(above, 1 - below.bit_length()) for above, below in ratios])


def swept(matrix: NDArray[Any], free: Flags, floors: Any = 0) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sweep operator on the free terms, and each one's pivot. One not above its floor is skipped, with 0.

    Their corner then holds minus its inverse, and the last column the solution and the residual. The rows
    and columns of the other terms are 0. It takes decimals, or doubles, on which it uses no BLAS.
    """
    zero = Decimal(0) if matrix.dtype == object else 0.0
    matrix, pivots = matrix.copy(), np.full(len(free), zero)
    for at, floor in enumerate(np.broadcast_to(floors, len(free)).tolist()):
        pivot, column = matrix[at, at], np.concatenate([matrix[:at, at], matrix[at, at:]])
        if not free[at] or not pivot > floor:
            matrix[at] = matrix[:, at] = zero
            continue
        scaled = column / pivot
        for top in range(0, len(matrix), _BAND):  # only the upper half is kept up, which halves the work
            matrix[top : top + _BAND, top:] -= np.outer(column[top : top + _BAND], scaled[top:])
        matrix[at] = matrix[:, at] = scaled
        matrix[at, at], pivots[at] = -1 / pivot, pivot
    return np.where(np.tri(len(matrix), dtype=np.bool_), matrix.T, matrix), pivots


def bordered(matrix: NDArray[Any], column: NDArray[Any]) -> NDArray[Any]:
    return np.block([[matrix, column[:, None]], [column[None], 0 * column[None, :1]]])
