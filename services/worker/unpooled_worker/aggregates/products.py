"""Exact sums of products, at the speed of BLAS.

Each value is cut into digits of 21 bits, on a grid that the parties agree on. Up to 2^12 products of two
digits add up in a double without rounding, so neither the order of the rows nor the BLAS matters.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import kernel
from unpooled.exact.fixed import LIMB_BITS, Fixed
from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page

from .moments import Moments

BITS = 21
ALL_DIGITS = 10  # every bit of any value that is more than 2^-155 of its column's length
_MAX_ROWS = 1 << 12
_CHUNK_VALUES = 1 << 16  # so that a chunk's digits stay in the processor's cache
ROW_DIGITS = 4
WHOLE = 1.5 * 2.0**52
_MAX_ADDED = 1 << 9
Exact = NDArray[np.object_]  # of Python's integers


@kernel("f8[::] f8[:] !f8[:::]")
def _cut(values: Any, scales: Any, digits: Any) -> int:
    most, width, rows = digits.shape
    used, rest = 1, np.empty(rows)
    depths = np.empty(width, np.int64)
    for column in range(width):
        outside, scale, own = 0, scales[column], values[column]
        for row in range(rows):
            rest[row] = own[row] * scale
            outside += not abs(rest[row]) <= 0.5
        if outside:
            return 0
        depth, left = 0, 1
        while left and depth < most:
            left, out = 0, digits[depth, column]
            for row in range(rows):
                shifted = rest[row] * (1 << BITS)
                out[row] = np.rint(shifted)
                rest[row] = shifted - np.rint(shifted)
                left += rest[row] != 0
            depth += 1
        depths[column], used = depth, max(used, depth)
    for column in range(width):
        for depth in range(depths[column], used):
            for row in range(rows):
                digits[depth, column, row] = 0
    return used


@kernel("f8[::] f8[:] f8[:] f8[:] !f8[::]")
def _sum_rows(values: Any, centres: Any, factors: Any, scales: Any, sums: Any) -> bool:
    """Adding WHOLE rounds a number and leaves it in the last bits, which add up as integers do."""
    outside, zero = 0, np.float64(WHOLE).view(np.int64)
    for column in range(len(scales)):
        high = low = np.int64(0)
        own, centre, scale = values[column], centres[column], scales[column]
        for row in range(len(factors)):
            value = (own[row] - centre) * factors[row] * scale
            outside += not abs(value) <= 2.0 ** (2 * BITS - 1)
            whole = np.float64(value + WHOLE)
            high += whole.view(np.int64) - zero
            low += np.float64((value - (whole - WHOLE)) * 2.0 ** (2 * BITS) + WHOLE).view(np.int64) - zero
        sums[0, column], sums[1, column] = high, low
    return not outside


class Cutter:
    """A column's values must lie within `2 ** (top - 1)`. Its digit k counts `2 ** (top - 21 (k + 1))`."""

    def __init__(self, tops: Integers, most: int) -> None:
        self._scales, self._most, self._digits = np.ldexp(1.0, -tops), most, np.empty((0, 0, 0))

    def __call__(self, values: Floats) -> Floats:
        """As (digits, columns, rows), valid until the next call; with no digits if a value is outside."""
        if self._digits.shape[1:] != values.shape:
            self._digits = np.empty((self._most, *values.shape))
        return self._digits[: _cut(values, self._scales, self._digits)]


def top_of(square: int, exponent: int = 0) -> int:
    """The top of a grid for values whose squares are at most `square * 2 ** exponent`."""
    return max((square.bit_length() + exponent + 1) // 2 + 1, -1000)


def tops_of(moments: Moments) -> Integers:
    """From each column's sum of squares, which bounds its values and shows no extreme."""
    squares = moments.sums[2]
    return np.array([top_of(square, LIMB_BITS * squares.low) for square in squares.integers()], np.int64)


class Sums:
    """An array of exact sums, in units of `2 ** (-21 * depth)` of the grid's top."""

    def __init__(self, depth: int, *shape: int) -> None:
        self.depth, self._shape, self._added = depth, shape, 0
        self._pending: dict[int, Integers] = {}
        self._limbs = np.zeros((BITS * depth // LIMB_BITS + 3, *shape), np.int64)

    def add(self, place: int, sums: Floats) -> None:
        """Whole numbers, up to 2^53, of `2 ** (-21 * place)`."""
        self._pending[place] = self._pending.get(place, 0) + sums.astype(np.int64)
        self._added += 1
        if self._added == _MAX_ADDED:
            self.fixed()

    def add_rows(self, values: Floats, centres: Floats, factors: Floats, tops: Integers) -> bool:
        """Each column's sum of (value - centre) * factor, to four digits.

        False if one is outside its grid.
        """
        sums = np.empty((2, len(tops)))
        if inside := _sum_rows(values, centres, factors, np.ldexp(1.0, 2 * BITS - tops), sums):
            self.add(2, sums[0])
            self.add(4, sums[1])
        return inside

    def add_squares(self, digits: Floats) -> None:
        """Each column times each."""
        count, width, rows = digits.shape
        flat = digits.reshape(-1, rows)
        products = (flat @ flat.T).reshape(count, width, count, width)
        for one, two in combinations_with_replacement(range(count), 2):
            block = products[one, :, two]
            self.add(one + two + 2, block if one == two else block + block.T)

    def fixed(self) -> Fixed:
        for place, sums in self._pending.items():
            limb, shift = divmod(BITS * (self.depth - place), LIMB_BITS)
            above = sums >> LIMB_BITS - shift
            self._limbs[limb] += sums - (above << LIMB_BITS - shift) << shift
            self._limbs[limb + 1] += above & (1 << LIMB_BITS) - 1
            self._limbs[limb + 2] += above >> LIMB_BITS
        self._pending, self._added = {}, 0
        return Fixed(self._limbs.reshape(len(self._limbs), -1), 0)


def pooled(pool: Pool, pages: Iterable[Sequence[Fixed]], empty: Sequence[Sums]) -> list[Exact]:
    """Each page's sums, added over all pages and parties in one round, in the shapes of `empty`."""
    totals = [sums.fixed() for sums in empty]
    for page in pages:
        totals = [(total + part).carried() for total, part in zip(totals, page, strict=True)]
    _, totals = pool.sum_exact(np.zeros(0, np.int64), totals, [(0, total.high) for total in totals])
    return [
        np.array(t.integers(), object).reshape(sums._shape) for t, sums in zip(totals, empty, strict=True)
    ]


def chunks(page: Page, slots: Sequence[int], width: int) -> Iterator[Floats]:
    """The slots' values as (slots, rows), in runs of rows that suit products of this many columns."""
    size = min(max(_CHUNK_VALUES // width, 512), _MAX_ROWS)
    begins, ends = page.bounds(np.array(slots, np.int64))
    for start in range(0, page.rows, size):
        rows = min(size, page.rows - start)
        if not page.sparse and (ends > begins).all():
            yield page.arrays["values"][slots, start : start + rows]
            continue
        chunk = np.zeros((len(slots), rows))
        for at, (begin, end) in enumerate(zip(begins.tolist(), ends.tolist(), strict=True)):
            if page.sparse:
                indices = page.arrays["indices"][begin : min(end, begin + rows)]
                indices = indices[indices < start + rows]
                chunk[at, indices - start] = page.values[begin : begin + len(indices)]
                begins[at] += len(indices)
            elif end > begin:
                chunk[at] = page.values[begin + start : begin + start + rows]
        yield chunk


def pooled_floats(pool: Pool, values: Floats) -> Floats:
    """The sums of numbers of up to 2^100 in size, to within 2^-128, in one round."""
    span = -4, 4
    own = Fixed.of(np.nan_to_num(values).clip(-(2.0**100), 2.0**100).ravel(), *span)
    return pool.sum_exact(np.zeros(0, np.int64), [own], [span])[1][0].rounded().reshape(values.shape)


def eighth_power(values: Floats) -> Floats:
    """The eighth root of a sum of these bounds the largest value, closely."""
    return np.asarray(np.square(np.square(np.square(values))))


def eighth_root(sums: Floats) -> Floats:
    return np.asarray(np.sqrt(np.sqrt(np.sqrt(sums))))
