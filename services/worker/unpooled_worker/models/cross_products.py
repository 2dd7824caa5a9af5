"""The exact sums of products of a model's terms and outcome, in one round."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import numpy as np

from unpooled.exact.fixed import Fixed
from unpooled.exact.pool import Pool
from unpooled.protocol.errors import DataError
from unpooled_worker.aggregates.products import ALL_DIGITS, ROW_DIGITS, Cutter, Exact, Sums, pooled, tops_of
from unpooled_worker.arrays import Integers
from unpooled_worker.pages import Page

from .algebra import units
from .design import Design
from .families import Family, Gaussian
from .kernels import logs
from .matrix import DesignMatrix

_LOG_TOP = np.array([12])
MANY_ROWS = range(50_000, 2**23)  # their roundings cancel, which can save a digit


def is_linear(family: Family) -> bool:
    return isinstance(family, Gaussian) and family.link == "identity"


def _empty(digits: int, size: int) -> list[Sums]:
    """The products; the weights' logarithms; and the rows with a weight, and the chunks with a bad
    outcome.
    """
    return [Sums(2 * digits, size, size), Sums(ROW_DIGITS, 1), Sums(0, 2)]


def _page_products(
    page: Page, matrix: DesignMatrix, tops: Integers, family: Family, digits: int, raw: bool
) -> list[Fixed]:
    sums, weight_logs, counts = every = _empty(digits, len(tops))
    cut = Cutter(tops, digits)
    for design, offset, weights, _ in matrix.chunks(page):
        rows = design.shape[1] if weights is None else np.count_nonzero(weights)
        counts.add(0, np.array([rows, not family.allows(design[-1]).all()]))
        if offset is not None and is_linear(family) and not raw:
            design[-1] -= offset
        if weights is not None and not raw:
            design = design * np.sqrt(weights)
            weight_logs.add_rows(
                np.nan_to_num(logs(weights))[None], np.zeros(1), np.ones_like(weights), _LOG_TOP
            )
        sums.add_squares(cut(design))
    return [part.fixed() for part in every]


@dataclass(frozen=True)
class CrossProducts:
    gram: Exact
    spreads: Exact  # each term's sum of squares about its mean
    rows: int  # that have a weight
    weight_logs: Decimal

    @classmethod
    def of(cls, design: Design, family: Family, pool: Pool, raw: bool = False) -> Self:
        """Unless `raw`, they are weighted, and a linear model's outcome is less its offset."""
        tops, matrix, lengths = design.tops.copy(), design.matrix, tops_of(design.profile.moments)
        if matrix.offset and is_linear(family) and not raw:
            tops[-1] = max(tops[-1], lengths[design.runs[matrix.offset]]) + 1
        if matrix.weights and not raw:
            tops += lengths[-1] // 2 + 1
        # The grids of products, splines, weights and imputed values are far wider than the values.
        tight = all(len(own) < 2 for own in design.parts) and not (
            matrix.splines or matrix.weights or matrix.imputed
        )
        moments, digits = design.profile.moments, ALL_DIGITS
        if tight and not is_linear(family):  # they only start a fit that goes on by iterations
            digits = 3 - (
                design.rows.count in MANY_ROWS and bool((np.abs(moments.mean) < 8 * moments.std).all())
            )
        pages = design.rows.map(_page_products, matrix, tops, family, digits, raw)
        products, weight_logs, (rows, faults) = pooled(pool, pages, _empty(digits, len(tops)))
        if faults:
            raise DataError(f"the outcome {design.names[-1]!r} has a value that is not {family.needs}")
        if not products[0, 0]:
            raise DataError("no row has a weight above 0")
        scales = units(tops, digits)
        # In integers, so that a constant column's spread is exactly 0.
        spreads = (products.diagonal() * products[0, 0] - products[0] ** 2) * scales**2 / products[0, 0]
        return cls(
            products * np.outer(scales, scales),
            spreads,
            rows,
            weight_logs[0] * units(_LOG_TOP, ROW_DIGITS)[0],
        )
