"""Sandwich covariances, as R's `vcovHC` and `vcovCL` give them with the type HC0."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from unpooled.exact.fixed import Fixed
from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.products import Cutter, Exact, Sums, pooled
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page

from .algebra import tops_for, units
from .clusters import Clusters
from .cross_products import CrossProducts
from .design import Design
from .families import Family, linear_predictor
from .fit import Fit
from .kernels import centred_times
from .matrix import DesignMatrix

_DIGITS, _SPARE_BITS, _BLOCK = 5, 36, 4096


def _scores(
    page: Page, matrix: DesignMatrix, family: Family, centres: Floats, beta: Floats
) -> Iterator[tuple[int, Floats]]:
    for chunk in matrix.chunks(page):
        residual = family.terms(chunk, linear_predictor(chunk, centres, beta)).residual
        centred_times(chunk.design, centres, residual, scores := np.empty((len(beta), len(residual))))
        yield chunk.start, scores


def _squares(blocks: Iterable[Floats], tops: Integers, free: Floats) -> list[Fixed]:
    sums, cut = Sums(2 * _DIGITS, len(tops), len(tops)), Cutter(tops, _DIGITS)
    for block in blocks:
        digits = cut(np.ascontiguousarray(block * free[:, None]))
        assert len(digits)
        sums.add_squares(digits)
    return [sums.fixed()]


def _page_squares(page: Page, tops: Integers, free: Floats, *model: Any) -> list[Fixed]:
    return _squares((scores for _, scores in _scores(page, *model)), tops, free)


def robust_covariance(
    design: Design, products: CrossProducts, fit: Fit, clusters: Clusters | None, pool: Pool
) -> Exact:
    if not fit.dispersion:
        return fit.covariance
    model, free = (design.matrix, fit.family, fit.centres, fit.beta.astype(float)), fit.free.astype(float)
    # A score's square is about its term's information.
    sizes = [fit.dispersion / variance if variance else 1 for variance in fit.inverse.diagonal()]
    weight = max(products.gram[0, 0] / products.rows, 1) if not fit.family.has_dispersion else 1
    tops, count = tops_for([size * weight for size in sizes]) + _SPARE_BITS, 0
    if clusters:
        groups, count = clusters.sums(design.rows, design.width, _scores, *model), clusters.count
        blocks = (sums[start : start + _BLOCK].T for sums in groups for start in range(0, len(sums), _BLOCK))
        pages: Iterable[list[Fixed]] = [_squares(blocks, tops, free)]
    else:
        pages = design.rows.map(_page_squares, tops, free, *model)
    (meat,) = pooled(pool, pages, [Sums(2 * _DIGITS, len(tops), len(tops))])
    meat = (
        meat
        * np.outer(units(tops, _DIGITS), units(tops, _DIGITS))
        * (Decimal(count) / (count - 1) if count else 1)
    )
    return np.asarray(fit.inverse @ meat @ fit.inverse)
