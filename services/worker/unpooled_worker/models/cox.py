"""Fits Cox's model by Newton's method. Where the party is a stratum, nothing by time leaves it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial

import numpy as np

from unpooled.protocol.errors import CollinearityError, ConvergenceError, DataError, SeparationError
from unpooled_worker.aggregates.products import Exact, eighth_power, eighth_root, pooled_floats
from unpooled_worker.arrays import Flags, Floats, Integers

from .algebra import decimals, swept, tops_for
from .clusters import Clusters
from .cross_products import CrossProducts
from .design import Design
from .families import Family
from .fit import Fit
from .follow_up import FollowUp
from .hazards import CoxPoint, RiskSums, blocks_of
from .kernels import add_by_group
from .newton import FitPlan
from .robust import Meat

_COLLINEAR = Decimal("1e-9")  # of the information that a term with no ties to others would have
_SETTLED = Decimal("1e-18")  # the squared length of the last step, in the terms' standard deviations
_FLAT = Decimal("1e-8")  # the share of its first information that is left where an estimate has no bound
Evaluate = Callable[[Floats], CoxPoint | None]


@dataclass
class Ascent:
    """How far a fit has come."""

    beta: Floats
    point: CoxPoint
    first: Exact  # the information at the start
    free: Flags
    lost: Flags
    iterations: int = 0


class PartialLikelihood:
    """It works on terms of about one standard deviation, and on weights of about 1."""

    def __init__(
        self, design: Design, family: Family, products: CrossProducts, clusters: Clusters | None, efron: bool
    ) -> None:
        gram, self._pool = products.gram, design.rows.table.pool
        self.design, self._family, self.clusters = design, family, clusters
        if not gram[0, -1]:
            raise DataError(f"no complete row has the event {design.names[-1]!r}")
        self.weight = Decimal(2) ** int(tops_for([(gram[0, 0] / products.rows) ** 2])[0] - 2)
        self._events = gram[0, -1] / self.weight
        self.centres = np.append(0.0, (gram[0, 1:-1] / gram[0, 0]).astype(float))
        spreads = [spread / gram[0, 0] or 1 for spread in products.spreads[1:-1]]
        self.scales = np.ldexp(1.0, np.append(0, 2 - tops_for(spreads)))
        self.rows = rows = FollowUp.of(design, self.centres, self.scales, float(self.weight), clusters)
        sums = partial(RiskSums, pool=self._pool, width=design.width, weighted=bool(design.matrix.weights))
        self.sums = sums(rows, efron=efron)
        self._coarse = sums(coarse, efron=True) if (coarse := rows.coarse()) else None
        self._fitted: Ascent | None = None

    @property
    def fitted(self) -> Ascent:
        """The first fit; later ones leave terms out, for tests."""
        assert self._fitted
        return self._fitted

    @np.errstate(all="ignore")
    def solve(self, plan: FitPlan) -> Fit:
        zeros, evaluate = np.zeros(self.design.width), (self._coarse or self.sums).at
        point = _summed(evaluate(zeros))
        free, null = swept(point.system, plan.free, self._events * _COLLINEAR)[1] > 0, point.likelihood
        for at in np.flatnonzero((lost := plan.free & ~free) & ~plan.lenient).tolist():
            raise CollinearityError(
                f"{self.design.names[at]!r} is constant, or a combination of the terms before it, among "
                "those "
                "at risk together; leave it out"
            )
        step = self._climb(ascent := Ascent(zeros, point, point.system[:-1, :-1], free, lost), evaluate, plan)
        if self._coarse:  # its information is close enough to steer by, and the exact one is summed once
            steered = partial(self.sums.at, known=ascent.point.system[:-1, :-1])
            null = _summed(steered(zeros)).likelihood
            for evaluate in (steered, self.sums.at):
                ascent.beta = ascent.beta + step.astype(float)
                ascent.point = _summed(evaluate(ascent.beta))
                step = self._climb(ascent, evaluate, plan)
        self._fitted = self._fitted or ascent
        scales, weight = decimals(self.scales), self.weight
        inverse = -swept(ascent.point.system, ascent.free)[0][:-1, :-1] * np.outer(scales, scales) / weight
        own, empty = (
            weight * (each - self._events * weight.ln()) for each in (ascent.point.likelihood, null)
        )
        estimates = (decimals(ascent.beta) + step) * scales
        figures = ascent.free, ascent.lost, Decimal(1), -2 * own, -2 * empty, 0.0, own, ascent.iterations
        return Fit(self._family, self.centres, estimates, inverse, inverse, *figures)

    def _climb(self, ascent: Ascent, evaluate: Evaluate, plan: FitPlan) -> Exact:
        """Up to the last step, which is too small to take."""
        first, free = ascent.first, ascent.free
        while ascent.iterations < plan.max_iterations:
            ascent.iterations += 1
            solved, pivots = swept(ascent.point.system, free)
            step, gain = solved[:-1, -1], -solved[-1, -1]
            if (pivots[free] == 0).any() or gain < _FLAT * (step @ first @ step):
                moves = np.where(free & (pivots == 0), np.inf, (step * step * first.diagonal()).astype(float))
                moving = moves >= moves.max() / 100
                for at in np.flatnonzero(moving & ~plan.lenient).tolist():
                    raise SeparationError(
                        f"the estimate of {self.design.names[at]!r} grows without bound, as when a level or "
                        "its reference has no events; merge levels, or leave the term out"
                    )
                free[moves.argmax()], ascent.lost = False, ascent.lost | moving
                continue
            if gain < _SETTLED * self._events and step @ first @ step < 100 * _SETTLED * self._events:
                return np.asarray(step)
            for _ in range(30):
                found = evaluate(trial := ascent.beta + step.astype(float))
                if found and found.likelihood > ascent.point.likelihood - self._events * Decimal("1e-11"):
                    ascent.beta, ascent.point = trial, found
                    break
                step = step / 2
            else:
                break
        raise ConvergenceError(
            f"the fit did not converge in {plan.max_iterations} iterations (max_iterations); "
            "look for an extreme value in the predictors"
        )

    @cached_property
    def _residuals(self) -> Floats:
        found = self.sums.residuals(self.fitted.point.hazards)
        found *= float(self.weight) / self.scales[:, None]
        return found

    def _scores(self, codes: Integers | None) -> Iterator[Floats]:
        return blocks_of(self._residuals if codes is None else by_group(codes, self._residuals))

    @np.errstate(all="ignore")
    def robust_covariance(self, fit: Fit) -> Exact:
        """As R's coxph, with no factor for the number of clusters."""
        grid, blocks = Meat.of(fit, self.weight), self._scores(self.rows.groups if self.clusters else None)
        return grid.sandwich(fit, [grid.squares(blocks)], self._pool)

    @np.errstate(all="ignore")
    def influence(self, fit: Fit, gradients: Exact) -> Floats:
        """As `influence.influence`."""
        changes = gradients @ fit.inverse
        errors = np.array([variance.sqrt() for variance in (changes * gradients).sum(axis=1)], float)
        pulls = changes.astype(float) / np.where(errors > 0, errors, 1)[:, None]
        blocks = self._scores(self.rows.persons if self.design.rows.table.agreed.repeats else None)
        own = sum((eighth_power(pulls @ block).sum(axis=1) for block in blocks), np.zeros(len(errors)))
        # An event adds about the logarithm of its risk set's size.
        event = 2 * float(fit.deviance / (self._events * self.weight))
        return np.append(eighth_root(pooled_floats(self._pool, own)) * errors, [event, event])


def by_group(codes: Integers, values: Floats) -> Floats:
    groups = np.unique(codes, return_inverse=True)[1]
    add_by_group(groups, values, sums := np.zeros((groups.max(initial=-1) + 1, len(values))))
    return sums.T


def _summed(point: CoxPoint | None) -> CoxPoint:
    if not point:
        raise DataError("the offset or the weights are too far apart for a Cox model")
    return point
