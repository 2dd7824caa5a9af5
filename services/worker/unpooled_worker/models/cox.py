"""Fits Cox's model by Newton's method. Where the party is a stratum, nothing by time leaves it."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from unpooled.protocol.errors import CollinearityError, ConvergenceError, DataError, SeparationError
from unpooled_worker.aggregates.products import (
    ROW_DIGITS,
    Cutter,
    Exact,
    Sums,
    eighth_power,
    eighth_root,
    pooled,
    pooled_floats,
)
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.compiled import kernel

from .algebra import bordered, decimals, swept, tops_for, units
from .clusters import Clusters
from .cross_products import CrossProducts
from .design import Design
from .families import Family
from .fit import Fit
from .follow_up import FollowUp, SpellBlock
from .kernels import add_by_group, add_linear, centred_times, exps, logs
from .newton import FitPlan
from .risk_sets import MAX_LIMBS
from .robust import Meat

_BLOCK = 4096
_COLLINEAR = Decimal("1e-9")  # of the information that a term with no ties to others would have
_SETTLED = Decimal("1e-18")  # the squared length of the last step, in the terms' standard deviations
_FLAT = Decimal("1e-8")  # the share of its first information that is left where an estimate has no bound


@kernel("i8[:] f8[:] f8[:] b1 !f8[::] !f8[:]")
def _tied_sums(events: Any, at_risk: Any, ended: Any, efron: bool, sums: Any, sizes: Any) -> None:
    """Means over a slot's events, of which the k-th of d sees the risk set less f = k / d of the events.

    They are of 1 and f over that set's size, and of 1, f and f * f over its square.
    """
    at = 0
    for slot in range(len(events)):
        for k in range(events[slot]):
            share = k / events[slot] if efron else 0.0
            sizes[at] = size = at_risk[slot] - share * ended[slot]
            one, at = 1 / (size * events[slot]), at + 1
            sums[0, slot] += one
            sums[1, slot] += one * share
            sums[2, slot] += one / size
            sums[3, slot] += one / size * share
            sums[4, slot] += one / size * share * share


@dataclass(frozen=True)
class _Hazards:
    """At one value of the coefficients."""

    risks: list[tuple[Floats, Floats]]  # by block: the linear predictor, and its exponential with the weight
    at_risk: Floats  # by term and slot
    ended: Floats
    tied: Floats  # as `_tied_sums`, times the events' weight
    logarithms: Floats  # by slot, of the risk sets' sizes, summed with that weight
    cumulative: Floats

    def expected(self, block: SpellBlock, risk: Floats) -> Floats:
        entry, exit_, event = block.spells
        within = self.cumulative[exit_] - self.cumulative[entry] - event * self.tied[1, exit_]
        return np.asarray(risk * within.clip(0))

    def means(self, share: slice) -> Floats:
        """Columns whose squares sum to those of the risk sets' mean terms."""
        (_, _, one, first, second), at_risk, ended = (
            a[:, share] for a in (self.tied, self.at_risk, self.ended)
        )
        slope = np.where(one > 0, first / one, 0)
        rest = np.sqrt((second - first * slope).clip(0))
        return np.hstack([np.sqrt(one) * (at_risk - slope * ended), (rest * ended)[:, rest > 0]])


class _Point(NamedTuple):
    system: Exact  # the information, bordered by the score
    likelihood: Decimal


class PartialLikelihood:
    """It works on terms of about one standard deviation, and on weights of about 1."""

    def __init__(
        self, design: Design, family: Family, products: CrossProducts, clusters: Clusters | None, efron: bool
    ) -> None:
        gram, self._pool = products.gram, design.rows.table.pool
        self._design, self._family, self._clusters, self._efron = design, family, clusters, efron
        if not gram[0, -1]:
            raise DataError(f"no complete row has the event {design.names[-1]!r}")
        self._weight = Decimal(2) ** int(tops_for([(gram[0, 0] / products.rows) ** 2])[0] - 2)
        self._events = gram[0, -1] / self._weight
        self._centres = np.append(0.0, (gram[0, 1:-1] / gram[0, 0]).astype(float))
        spreads = [spread / gram[0, 0] or 1 for spread in products.spreads[1:-1]]
        self._scales = np.ldexp(1.0, np.append(0, 2 - tops_for(spreads)))
        self._rows = FollowUp.of(design, self._centres, self._scales, float(self._weight), clusters)
        self._limbs = self._digits = 2  # of the sums by time, and of the others; they grow at need
        self._last: _Hazards | None = None
        self._fitted: _Hazards | None = None  # of the first fit; later ones leave terms out, for tests
        self._event_weights = self._rows.sets.events.astype(float)
        if design.matrix.weights:
            found = self._risk_sums([block.weights for block in self._rows.blocks], 1)
            self._event_weights = found[1][0] if found else self._event_weights * np.nan

    def _risk_sums(self, factors: list[Floats], width: int) -> tuple[Floats, Floats] | None:
        """On the narrowest grid that holds them."""
        for limbs in range(self._limbs, MAX_LIMBS + 1):
            blocks = ((b.terms, its, b.spells) for b, its in zip(self._rows.blocks, factors, strict=True))
            if found := self._rows.sets.sums(blocks, width, 18 * limbs - 22, limbs):
                self._limbs = limbs
                return found
        return None

    def _hazards(self, beta: Floats) -> _Hazards | None:
        sets, risks = self._rows.sets, []
        for block in self._rows.blocks:
            add_linear(block.terms, 0 * beta, beta, eta := block.offset.copy())
            risks.append((eta, exps(eta) * block.weights))
        if not (found := self._risk_sums([risk for _, risk in risks], len(beta))):
            return None
        tied, sizes = np.zeros((5, len(sets.events))), np.empty(sets.events.sum())
        _tied_sums(sets.events, found[0][0].copy(), found[1][0].copy(), self._efron, tied, sizes)
        owners = np.repeat(np.arange(len(sets.events)), sets.events)
        logarithms = np.bincount(owners, logs(sizes), len(sets.events)) / sets.events.clip(1)
        tied *= self._event_weights
        return _Hazards(risks, *found, tied, logarithms * self._event_weights, sets.running(tied[0]))

    def _own_sums(self, hazards: _Hazards, digits: int, tops: Integers, sums: list[Sums]) -> bool:
        squares, less, score, likelihood, _ = sums
        cut, zeros, wide = Cutter(tops, digits), np.zeros(len(tops)), 2 * tops + 16

        def add_squares(to: Sums, values: Floats) -> bool:
            if len(found := cut(values)):
                to.add_squares(found)
            return bool(len(found))

        for block, (eta, risk) in zip(self._rows.blocks, hazards.risks, strict=True):
            expected, seen = hazards.expected(block, risk), block.weights * block.spells.event
            centred_times(block.terms, zeros, np.sqrt(expected), rooted := np.empty_like(block.terms))
            if not (
                add_squares(squares, rooted)
                and score.add_rows(block.terms, zeros, seen - expected, wide)
                and likelihood.add_rows(eta[None], zeros[:1], seen, wide[:1])
            ):
                return False
        means, logarithms = hazards.means(self._rows.share), hazards.logarithms[self._rows.share]
        return all(add_squares(less, block) for block in _blocks(means)) and all(
            likelihood.add_rows(block, zeros[:1], -np.ones(block.shape[1]), wide[:1])
            for block in _blocks(logarithms[None])
        )

    def _at(self, beta: Floats) -> _Point | None:
        """None where the risks are too far apart to sum."""
        hazards = self._last = self._hazards(beta)
        width = len(beta)
        for digits in range(self._digits, MAX_LIMBS + 1):
            tops = np.full(width, 9 * digits - 11)
            shapes = [(2 * digits, width, width)] * 2 + [(ROW_DIGITS, width), (ROW_DIGITS, 1), (0, 1)]
            own = [Sums(*shape) for shape in shapes]
            own[-1].add(0, np.array([not (hazards and self._own_sums(hazards, digits, tops, own))]))
            squares, less, score, likelihood, (misfits,) = pooled(
                self._pool, [[part.fixed() for part in own]], [Sums(*shape) for shape in shapes]
            )
            if not misfits:
                self._digits, unit = digits, units(2 * tops + 16, ROW_DIGITS)[0]
                information = (squares - less) * units(tops, digits)[0] ** 2
                return _Point(bordered(information, score * unit), likelihood[0] * unit)
        return None

    @np.errstate(all="ignore")
    def solve(self, plan: FitPlan) -> Fit:
        names, beta = self._design.names, np.zeros(self._design.width)
        if not (null := self._at(beta)):
            raise DataError("the offset or the weights are too far apart for a Cox model")
        point, first = null, null.system[:-1, :-1]
        free = swept(null.system, plan.free, self._events * _COLLINEAR)[1] > 0
        for at in np.flatnonzero((lost := plan.free & ~free) & ~plan.lenient).tolist():
            raise CollinearityError(
                f"{names[at]!r} is constant, or a combination of the terms before it, among those at risk "
                "together; leave it out"
            )
        for iteration in range(plan.max_iterations):
            solved, pivots = swept(point.system, free)
            step, gain = solved[:-1, -1], -solved[-1, -1]
            if (pivots[free] == 0).any() or gain < _FLAT * (step @ first @ step):
                moves = np.where(free & (pivots == 0), np.inf, (step * step * first.diagonal()).astype(float))
                moving = moves >= moves.max() / 100
                for at in np.flatnonzero(moving & ~plan.lenient).tolist():
                    raise SeparationError(
                        f"the estimate of {names[at]!r} grows without bound, as when a level or its "
                        "reference has no events; merge levels, or leave the term out"
                    )
                free[moves.argmax()], lost = False, lost | moving
                continue
            if gain < _SETTLED * self._events and step @ first @ step < 100 * _SETTLED * self._events:
                return self._fit(beta, step, point, null, free, lost, iteration + 1)
            for _ in range(30):
                found = self._at(trial := beta + step.astype(float))
                if found and found.likelihood > point.likelihood - self._events * Decimal("1e-11"):
                    beta, point = trial, found
                    break
                step = step / 2
            else:
                break
        raise ConvergenceError(
            f"the fit did not converge in {plan.max_iterations} iterations (max_iterations); "
            "look for an extreme value in the predictors"
        )

    def _fit(
        self, beta: Floats, step: Exact, point: _Point, null: _Point, free: Any, lost: Any, iterations: int
    ) -> Fit:
        scales, weight = decimals(self._scales), self._weight
        inverse = -swept(point.system, free)[0][:-1, :-1] * np.outer(scales, scales) / weight
        own, empty = (weight * (each.likelihood - self._events * weight.ln()) for each in (point, null))
        self._fitted = self._fitted or self._last
        estimates = (decimals(beta) + step) * scales
        figures = Decimal(1), -2 * own, -2 * empty, 0.0, own, iterations
        return Fit(self._family, self._centres, estimates, inverse, inverse, free, lost, *figures)

    def _scores(self, codes: Integers | None) -> Iterator[Floats]:
        """Each row's part in the score, or that of each group with one of these codes."""
        hazards = self._fitted
        assert hazards
        at_risk, ended, (plain, tied, one, first, second) = hazards.at_risk, hazards.ended, hazards.tied
        cumulative = self._rows.sets.running(one * at_risk - first * ended)
        means = np.nan_to_num((plain * at_risk - tied * ended) / self._event_weights)
        spared, units_ = first * at_risk - second * ended, float(self._weight) / self._scales[:, None]
        groups = np.unique(codes, return_inverse=True)[1] if codes is not None else np.zeros(0, np.int64)
        sums, start = np.zeros((groups.max(initial=-1) + 1, len(means))), 0
        for block, (_, risk) in zip(self._rows.blocks, hazards.risks, strict=True):
            entry, exit_, event = block.spells
            seen = block.weights * event
            scores = block.terms * (seen - hazards.expected(block, risk)) - seen * means[:, exit_]
            scores += risk * (cumulative[:, exit_] - cumulative[:, entry] - event * spared[:, exit_])
            scores = np.ascontiguousarray(scores * units_)
            if codes is None:
                yield scores
            else:
                add_by_group(groups[start : (start := start + len(risk))], scores, sums)
        yield from _blocks(sums.T)

    @np.errstate(all="ignore")
    def robust_covariance(self, fit: Fit) -> Exact:
        clusters = self._clusters
        blocks = self._scores(self._rows.groups if clusters else None)
        # As R's coxph, with no factor for the number of clusters.
        grid = Meat.of(fit, self._weight)
        return grid.sandwich(fit, [grid.squares(blocks)], self._pool)

    @np.errstate(all="ignore")
    def influence(self, fit: Fit, gradients: Exact) -> Floats:
        """As `influence.influence`."""
        changes = gradients @ fit.inverse
        errors = np.array([variance.sqrt() for variance in (changes * gradients).sum(axis=1)], float)
        pulls = changes.astype(float) / np.where(errors > 0, errors, 1)[:, None]
        blocks = self._scores(self._rows.persons if self._design.rows.table.agreed.repeats else None)
        own = sum((eighth_power(pulls @ block).sum(axis=1) for block in blocks), np.zeros(len(errors)))
        # An event adds about the logarithm of its risk set's size.
        event = 2 * float(fit.deviance / (self._events * self._weight))
        return np.append(eighth_root(pooled_floats(self._pool, own)) * errors, [event, event])


def _blocks(values: Floats) -> Iterator[Floats]:
    return (np.ascontiguousarray(values[:, at : at + _BLOCK]) for at in range(0, values.shape[1], _BLOCK))
