"""A linear mixed model, by the profiled deviance as lme4 has it.

The rows are read once, into each group's sums.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import combinations

import numpy as np

from unpooled.protocol.errors import DataError, LimitError
from unpooled_worker.aggregates.products import pooled_floats
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page

from .algebra import decimals, swept
from .clusters import Clusters
from .cross_products import CrossProducts
from .design import Design
from .fit import Fit
from .kernels import logs
from .matrix import DesignMatrix
from .minimising import Local, minimised

MAX_EFFECTS = 4
_STARTS = 2.0 ** np.arange(-5, 8)


def _products(
    page: Page, matrix: DesignMatrix, centres: Floats, scales: Floats, effects: Integers, shifts: Floats
) -> Iterator[tuple[int, Floats]]:
    """Each random effect's term times each term, the outcome and each random effect's term."""
    for design, offset, _, start in matrix.chunks(page):
        design[-1] -= 0 if offset is None else offset
        design -= centres[:, None]
        design /= scales[:, None]
        own = design[effects] + shifts[:, None]
        yield start, (own[:, None] * np.vstack([design, own])).reshape(-1, design.shape[1])


class _Profiled:
    """Terms and outcome are standardised.

    The parameters are the factor of the effects' relative covariance.
    """

    def __init__(
        self, design: Design, products: CrossProducts, start: Fit, clusters: Clusters, reml: bool
    ) -> None:
        random, rows, gram = design.formula.random, design.rows, products.gram
        assert random
        slopes = [
            at
            for at in range(design.width)
            if len(design.parts[at]) == 1 and design.parts[at][0].variable in random.slopes
        ]
        self.effects = effects = np.array([0] * random.intercept + slopes)
        if (size := len(effects)) > MAX_EFFECTS:
            raise LimitError(f"the model has {size} random effects, past the limit of {MAX_EFFECTS}")
        if clusters.count * size >= products.rows:
            raise DataError(
                "there are no more rows than random effects, so the variances cannot be told apart"
            )
        self.centres = np.append(start.centres, start.null_intercept)
        shift = decimals(self.centres)
        half = gram - np.outer(shift, gram[0])
        centred = half - np.outer(half[:, 0], shift)
        self.scales = np.array([(square / products.rows).sqrt() or 1 for square in centred.diagonal()], float)
        self._gram = (centred / np.outer(decimals(self.scales), decimals(self.scales))).astype(float)
        # Moving a slope's zero changes no model whose effects are all correlated with an intercept.
        self.shifts = (
            self.centres[effects] / self.scales[effects] * (not (random.intercept and random.correlated))
        )
        self.places = np.tril_indices(size) if random.correlated else np.diag_indices(size)
        width = len(gram) + size
        needed = 24 * clusters.count * size * width / len(rows.table.agreed.parties)
        rows.table.require_memory(needed, "the model's groups", "take fewer terms")
        blocks = clusters.sums(
            rows, size * width, _products, design.matrix, self.centres, self.scales, effects, self.shifts
        )
        sums = np.vstack([np.zeros((0, size * width)), *blocks]).reshape(-1, size, width)
        self._crossed, self._own = np.ascontiguousarray(sums[..., :-size].swapaxes(0, 1)), sums[..., -size:]
        self._rows, self._free, self._reml, self.rounds = rows, start.free, reml, 0
        self.freedom = products.rows - int(start.free.sum()) * reml

    def factor(self, point: Floats) -> Floats:
        factor = np.zeros((len(self.effects),) * 2)
        factor[self.places] = point
        return factor

    def _explained(self, point: Floats) -> Floats:
        """What this party's random effects take from the cross products, and then their determinants."""
        factor, size = self.factor(point), len(self.effects)
        inner = (
            np.einsum("ai,gab,bj->ijg", factor, self._own, factor, optimize=size > 1)
            + np.eye(size)[..., None]
        )
        parts, found, determinants = np.tensordot(factor.T, self._crossed, 1), np.zeros_like(self._gram), 0.0
        for at in range(size):  # each group's Cholesky factor, a column at a time
            pivot = inner[at, at]
            found += (parts[at] / pivot[:, None]).T @ parts[at]
            determinants += np.log(pivot).sum()
            shares = inner[at + 1 :, at] / pivot
            parts[at + 1 :] -= shares[..., None] * parts[at]
            inner[at + 1 :] -= shares[:, None] * inner[at]
        return np.append(found, determinants)

    def deviances(self, points: list[Floats]) -> Floats:
        """In one round. It keeps the solution at the first."""
        self._rows.watch("fitting", None)
        self.rounds, found = self.rounds + 1, []
        pooled = pooled_floats(self._rows.table.pool, np.array([*map(self._explained, points)]))
        for sums in pooled[::-1]:
            self.solved, pivots = swept(self._gram - sums[:-1].reshape(self._gram.shape), self._free)
            fixed = math.fsum(logs((pivots * np.square(self.scales[:-1]))[self._free])) * self._reml
            residual = logs([self.solved[-1, -1] * (2 * math.pi / self.freedom), self.scales[-1]])
            found.append(sums[-1] + fixed + self.freedom * (1 + residual[0] + 2 * residual[1]))
        return np.array(found[::-1])

    def evaluate(self, point: Floats) -> Local:
        """The derivatives by differences."""
        steps = np.diag(1e-3 * np.maximum(np.abs(point), max(np.abs(point).max() / 10, 0.02)))
        pairs, size = [*combinations(range(len(point)), 2)], len(point)
        moves = [*steps, *(steps[one] + steps[two] for one, two in pairs)]
        value, *others = self.deviances([point, *(point + sign * move for sign in (1, -1) for move in moves)])
        (up, down), widths = np.reshape(others, (2, -1)) - value, steps.diagonal()
        hessian = np.diag((curves := up + down)[:size])
        for (one, two), curve in zip(pairs, curves[size:], strict=True):
            hessian[one, two] = hessian[two, one] = (curve - curves[one] - curves[two]) / 2
        return Local(value, (up - down)[:size] / (2 * widths), hessian / np.outer(widths, widths))


def linear_mixed(
    design: Design, products: CrossProducts, start: Fit, clusters: Clusters, reml: bool, most: int
) -> Fit:
    if not start.deviance:
        raise DataError("the fixed terms fit the outcome perfectly, which leaves no variance to share out")
    model = _Profiled(design, products, start, clusters, reml)
    diagonal = np.equal(*model.places).astype(float)
    first = _STARTS[
        np.nan_to_num(model.deviances([size * diagonal for size in _STARTS]), nan=np.inf).argmin()
    ]
    point, found = minimised(model.evaluate, first * diagonal, most)
    solved, scales, effects = decimals(model.solved), decimals(model.scales), model.effects
    variance = solved[-1, -1] / model.freedom * scales[-1] ** 2
    beta = solved[:-1, -1] * scales[-1] / scales[:-1]
    beta[0] += Decimal(model.centres[-1])
    factor = decimals(model.factor(point)) / scales[effects, None]
    factor[0] -= decimals(model.centres[effects] * ~model.shifts.astype(bool)) @ factor * int(effects[0] == 0)
    names, covariance = [design.names[at] for at in effects], factor @ factor.T * variance
    variances = {("variance", name): float(covariance[at, at]) for at, name in enumerate(names)}
    for one, two in zip(*model.places, strict=True):
        variances |= (
            {("covariance", f"{names[two]}, {names[one]}"): float(covariance[one, two])} if one != two else {}
        )
    return replace(
        start,
        beta=beta,
        covariance=-solved[:-1, :-1] * variance / np.outer(scales[:-1], scales[:-1]),
        log_likelihood=Decimal(-found.value / 2),
        iterations=model.rounds,
        variances=variances | {("variance", "residual"): float(variance)},
    )
