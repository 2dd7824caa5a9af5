"""Sandwich covariances, as R's `vcovHC` and `vcovCL` give them with the type HC0."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple, Self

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


class Meat(NamedTuple):
    """The grid for the sums of the scores' products."""

    tops: Integers
    free: Floats

    @classmethod
    def of(cls, fit: Fit, weight: Decimal) -> Self:
        """A score's square is about its term's information, times a row's weight."""
        sizes = [fit.dispersion / variance if variance else 1 for variance in fit.inverse.diagonal()]
        return cls(
            tops_for([size * max(weight, Decimal(1)) for size in sizes]) + _SPARE_BITS, fit.free.astype(float)
        )

    def _empty(self) -> Sums:
        return Sums(2 * _DIGITS, len(self.tops), len(self.tops))

    def squares(self, blocks: Iterable[Floats]) -> list[Fixed]:
        sums, cut = self._empty(), Cutter(self.tops, _DIGITS)
        for block in blocks:
            digits = cut(np.ascontiguousarray(block * self.free[:, None]))
            assert len(digits)
            sums.add_squares(digits)
        return [sums.fixed()]

    def pooled(self, parts: Iterable[list[Fixed]], pool: Pool) -> Exact:
        (meat,), scales = pooled(pool, parts, [self._empty()]), units(self.tops, _DIGITS)
        return np.asarray(meat * np.outer(scales, scales))

    def sandwich(self, fit: Fit, parts: Iterable[list[Fixed]], pool: Pool) -> Exact:
        return np.asarray(fit.inverse @ self.pooled(parts, pool) @ fit.inverse)


def _page_squares(page: Page, meat: Meat, *model: Any) -> list[Fixed]:
    return meat.squares(scores for _, scores in _scores(page, *model))


def robust_covariance(
    design: Design, products: CrossProducts, fit: Fit, clusters: Clusters | None, pool: Pool
) -> Exact:
    if not fit.dispersion:
        return fit.covariance
    model = design.matrix, fit.family, fit.centres, fit.beta.astype(float)
    meat = Meat.of(fit, Decimal(1) if fit.family.has_dispersion else products.gram[0, 0] / products.rows)
    if not clusters:
        return meat.sandwich(fit, design.rows.map(_page_squares, meat, *model), pool)
    groups = clusters.sums(design.rows, design.width, _scores, *model)
    blocks = (sums[start : start + _BLOCK].T for sums in groups for start in range(0, len(sums), _BLOCK))
    covariance = meat.sandwich(fit, [meat.squares(blocks)], pool)
    return np.asarray(covariance * (Decimal(clusters.count) / (clusters.count - 1)))
