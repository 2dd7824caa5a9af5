"""A logistic or Poisson model with a random intercept, by adaptive Gauss-Hermite quadrature."""

from dataclasses import replace
from decimal import Decimal

import numpy as np

from unpooled_worker.aggregates.products import pooled_floats
from unpooled_worker.arrays import Floats, Integers, starts_of
from unpooled_worker.pages import Page

from .algebra import decimals, swept
from .clusters import Clusters
from .cross_products import CrossProducts
from .design import Design
from .families import linear_predictor
from .fit import Fit
from .kernels import gamma_logs
from .matrix import DesignMatrix
from .minimising import Local, minimised

_DIFFERENCE = 1e-6


def _page_rows(
    page: Page, matrix: DesignMatrix, clusters: Clusters, centres: Floats, held: Floats
) -> tuple[Floats, Integers, int]:
    """The terms, the outcome, and what the offset and the terms that are held add."""
    parts = [
        np.vstack([chunk.design, linear_predictor(chunk, centres, held)]) for chunk in matrix.chunks(page)
    ]
    return np.hstack(parts), *clusters.codes(page)


class _Likelihood:
    """Its parameters are the coefficients of the standardised terms, and the intercepts' spread."""

    def __init__(self, design: Design, start: Fit, scales: Floats, clusters: Clusters, points: int) -> None:
        rows, self._logistic = design.rows, start.family.link == "logit"
        needed = 8 * rows.own * (3 * design.width + 16 + points)
        rows.table.require_memory(needed, "the mixed model", "take fewer terms")
        parts, groups, count = [np.zeros((design.width + 2, 0))], [np.zeros(0, np.int64)], 0
        for part, codes, size in rows.map(
            _page_rows, design.matrix, clusters, start.centres, start.beta.astype(float) * ~start.free
        ):
            first = count if clusters.slot is None else 0
            parts, groups, count = [*parts, part], [*groups, codes + first], first + size
        # In the order of their groups, rows are summed and spread in runs, which is several times as fast.
        every, codes = np.hstack(parts), np.concatenate(groups)
        del parts
        every, self._sizes = (
            every.take(np.argsort(codes, kind="stable"), axis=1),
            np.unique(codes, return_counts=True)[1],
        )
        self._starts = starts_of(self._sizes)[:-1]
        self._x, (self._y, self._offset) = (
            ((every[:-2] - start.centres[:, None]) / scales[:, None])[start.free],
            every[-2:],
        )
        self._constant = 0 if self._logistic else -gamma_logs(self._y + 1)[0].sum()
        self._nodes, weights = np.polynomial.hermite_e.hermegauss(points)
        self._log_weights = np.log(weights / weights.sum()) + self._nodes**2 / 2
        self._modes, self._rows, self.rounds = np.zeros(len(self._sizes)), rows, 0

    def _sum(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts)

    def _by_row(self, values: Floats) -> Floats:
        return np.repeat(values, self._sizes)

    def _mean(self, eta: Floats) -> tuple[Floats, Floats]:
        """With the variance."""
        mean = 1 / (1 + np.exp(-eta)) if self._logistic else np.exp(eta)
        return mean, mean * (1 - mean) if self._logistic else mean

    def _log_densities(self, eta: Floats, mean: Floats) -> Floats:
        total = np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta))) if self._logistic else mean
        return self._sum(self._y * eta - total)

    @np.errstate(all="ignore")
    def _own(self, point: Floats, valued: bool) -> Floats:
        """This party's log-likelihood, after its gradient, which allows for the nodes' moving too.

        Unless it is `valued`, only the gradient is right.
        """
        fixed, spread, y = point[:-1] @ self._x + self._offset, point[-1], self._y
        modes = self._modes
        for _ in range(200):
            mean, variance = self._mean(eta := fixed + self._by_row(spread * modes))
            residuals, weights = self._sum(y - mean), self._sum(variance)
            curvature = 1 + spread * spread * weights
            step = (spread * residuals - modes) / curvature
            if not np.abs(step).max(initial=0) > 1e-11:
                break
            modes = modes + step / np.maximum(np.abs(spread * step), 1)
        self._modes, width = np.nan_to_num(modes), 1 / np.sqrt(curvature)
        nodes, logs, errors = modes + self._nodes[:, None] * width, [], []
        own, several = mean, len(nodes) > 1  # a lone node is the mode, and has all the weight
        for node in nodes:
            if several:
                own = self._mean(eta := fixed + self._by_row(spread * node))[0]
            logs.append((self._log_densities(eta, own) if valued or several else 0) - node * node / 2)
            errors.append(y - own)
        every = np.array(logs) + self._log_weights[:, None]
        shares = np.exp(every - (peak := every.max(axis=0)))
        value = (peak + np.log(shares.sum(axis=0) * width)).sum() + self._constant
        shares /= shares.sum(axis=0)
        sums = np.array([*map(self._sum, errors)])
        slopes = shares * (spread * sums - nodes)
        by_curvature = -(1 + (slopes * self._nodes[:, None]).sum(axis=0) * width) / (2 * curvature)
        bending = variance * (1 - 2 * mean) if self._logistic else variance
        bent = spread * spread * self._sum(bending)
        by_mode = (slopes.sum(axis=0) + by_curvature * bent * spread) / curvature
        by_row = sum(self._by_row(share) * error for share, error in zip(shares, errors, strict=True))
        by_row += (
            self._by_row(by_curvature * spread * spread) * bending - self._by_row(by_mode * spread) * variance
        )
        by_spread = (shares * sums * nodes).sum() + by_mode @ (residuals - spread * modes * weights)
        by_spread += by_curvature @ (2 * spread * weights + bent * modes)
        found = np.array([*self._x @ by_row, by_spread, value])
        return found if np.isfinite(found).all() else np.full(len(found), -1e25)

    def evaluate(self, point: Floats) -> Local:
        self._rows.watch("fitting", None)
        self.rounds += 1
        own = [
            self._own(point, True),
            *(self._own(near, False) for near in point + _DIFFERENCE * np.eye(len(point))),
        ]
        found = -2 * pooled_floats(self._rows.table.pool, np.array(own))
        hessian = (found[1:, :-1] - found[0, :-1]) / _DIFFERENCE
        return Local(found[0, -1], found[0, :-1], (hessian + hessian.T) / 2)


def by_quadrature(
    design: Design, products: CrossProducts, start: Fit, clusters: Clusters, points: int, most: int
) -> Fit:
    """With one point it is Laplace's approximation."""
    scales = np.array([(square / products.rows).sqrt() or 1 for square in products.spreads[:-1]], float)
    model, free = _Likelihood(design, start, scales, clusters, points), np.flatnonzero(start.free)
    point, found = minimised(model.evaluate, np.append((start.beta.astype(float) * scales)[free], 0.6), most)
    beta, covariance = start.beta.copy(), start.covariance * 0
    beta[free] = decimals(point[:-1] / scales[free])
    inverse = -2 * swept(found.hessian, np.ones(len(point), np.bool_))[0][:-1, :-1]
    covariance[np.ix_(free, free)] = decimals(inverse / np.outer(scales[free], scales[free]))
    return replace(
        start,
        beta=beta,
        covariance=covariance,
        variances={("variance", "intercept"): point[-1] * point[-1]},
        log_likelihood=Decimal(-found.value / 2),
        iterations=start.iterations + model.rounds,
    )
