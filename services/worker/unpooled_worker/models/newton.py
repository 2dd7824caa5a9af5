"""Fits a generalised linear model: one round of exact sums for each iteration, solved in 80 digits."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from unpooled.exact.fixed import Fixed
from unpooled.exact.pool import Pool
from unpooled.protocol.errors import CollinearityError, ConvergenceError, DataError, SeparationError
from unpooled_worker.aggregates.products import ROW_DIGITS, Cutter, Exact, Sums, pooled
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page

from .algebra import bordered, decimals, swept, tops_for, units
from .cross_products import MANY_ROWS, CrossProducts, is_linear
from .design import Design
from .families import Family, NegativeBinomial, linear_predictor
from .fit import Fit
from .kernels import centred_times
from .matrix import DesignMatrix
from .separation import diverging, separation_error

# A term is collinear if the others leave less than this share of its length, squared: for a linear model,
# what rounding the data to doubles could explain; otherwise what would cost the rows' terms 7 digits.
_COLLINEAR, _COLLINEAR_CENTRED = Decimal("1e-23"), Decimal("1e-14")
_PERFECT = Decimal("1e-30")  # a residual that rounding the outcome to doubles explains
_SETTLED = Decimal("1e-20")  # the squared length of the last step, as a share of the linear predictor's
_FLAT = Decimal("1e-11")  # a gain in deviance so small that a long step for it means separation
_MAX_INFLATION = Decimal("1e17")
_GROWTH, _MAX_GROWTH = 6, 36  # in bits


@dataclass(frozen=True)
class _Step:
    """What a page needs for its sums at one value of the coefficients."""

    matrix: DesignMatrix
    family: Family
    centres: Floats
    beta: Floats
    tops: tuple[Integers, Integers, Integers]
    digits: int
    whole: bool  # with more than the deviance
    inverse: Floats | None = None  # of the information, for Firth's correction

    def empty(self) -> list[Sums]:
        """The information; the score; the deviance and its like; chunks that fail, and that overflow."""
        width = len(self.beta)
        return [
            Sums(2 * self.digits, width, width),
            Sums(ROW_DIGITS, width),
            Sums(ROW_DIGITS, len(self.tops[2])),
            Sums(0, 2),
        ]


@np.errstate(all="ignore")
def _page_step(page: Page, step: _Step) -> list[Fixed]:
    information, score, scalars, faults = every = step.empty()
    cut = Cutter(step.tops[0], step.digits)
    family, terms = step.family, np.empty((0, 0))
    for chunk in step.matrix.chunks(page):
        design, eta = chunk.design, linear_predictor(chunk, step.centres, step.beta)
        (root, residual, deviance), own = family.terms(chunk, eta), np.zeros((len(step.tops[2]), len(eta)))
        own[0] = deviance + 0 * root
        if step.whole and family.link != "logit":
            mean, weights = family.mean(eta)[0], np.ones_like(eta) if chunk.weights is None else chunk.weights
            more = [weights * np.square(design[-1] - mean) / family.variance(mean)]
            more += family.constants(design[-1], mean, weights)
            own[1 : 1 + len(more)] = more
        terms = terms if terms.shape[1:] == eta.shape else np.empty((len(step.beta), len(eta)))
        if step.inverse is not None:  # as if each row had half its leverage more of both outcomes
            centred_times(design, step.centres, root, terms)
            leverage, mean = (step.inverse @ terms * terms).sum(axis=0), family.mean(eta)[0]
            root, residual = (
                np.sqrt(root * root + leverage * mean * (1 - mean)),
                residual + leverage * (0.5 - mean),
            )
        if not scalars.add_rows(own, np.zeros(len(own)), np.ones_like(eta), step.tops[2]):
            faults.add(0, np.array([1, 0]))
            break
        centred_times(design, step.centres, root, terms)
        if len(digits := cut(terms)) and score.add_rows(design, step.centres, residual, step.tops[1]):
            information.add_squares(digits)
        else:
            faults.add(0, np.array([0, 1]))
    return [part.fixed() for part in every]


class StepSums(NamedTuple):
    system: Exact  # the information, bordered by the score
    information: Exact  # without any correction
    deviance: Decimal
    pearson: Decimal
    constants: list[Decimal]


@dataclass(frozen=True)
class FitPlan:
    """Arrays go by coefficient."""

    free: Flags
    lenient: Flags  # may be collinear, or grow without bound; those are then lost
    certain: Floats  # where not 0, such a one is held there from the start
    firth: bool = False
    max_iterations: int = 100
    penalty: float = 0
    l1_ratio: float = 0
    positive: bool = False  # no coefficient of a penalised fit but the intercept is below 0


def solve(design: Design, family: Family, products: CrossProducts, plan: FitPlan, pool: Pool) -> Fit:
    gram, spreads, n = products.gram, products.spreads, products.rows
    if n <= (plan.free & ~plan.lenient).sum():
        raise DataError(f"{n} complete rows are too few for {plan.free.sum()} parameters")
    floors = gram.diagonal() * _COLLINEAR
    if not is_linear(family):
        floors = np.maximum(floors, spreads * _COLLINEAR_CENTRED)
    free = plan.free & np.append(True, plan.certain[1:] == 0)
    solved, pivots = swept(gram, free, floors[:-1])
    for at in np.flatnonzero(free & (pivots == 0) & ~plan.lenient).tolist():
        raise CollinearityError(
            f"{design.names[at]!r} is constant, or a combination of the terms before it, "
            "in the complete rows; leave it out"
        )
    plan = replace(plan, free=free & (pivots > 0))
    means = gram[0] / gram[0, 0] * int(plan.free[0])
    centres = np.append(0.0, means[1:-1].astype(float))
    lost = free & ~plan.free
    if n <= plan.free.sum():
        raise DataError(f"{n} complete rows are too few for {plan.free.sum()} parameters")
    if not is_linear(family):
        distinct = min(pivots[1:][plan.free[1:]] / spreads[1:-1][plan.free[1:]], default=1)
        newton = Newton(
            design, family, products, plan, pool, centres, 1 if n in MANY_ROWS and distinct > 0.01 else 2
        )
        fit = newton.fit(solved[:-1, -1], solved[-1, -1] / (spreads[-1] or 1))
        return replace(fit, lost=fit.lost | lost)
    squares = solved[-1, -1] if solved[-1, -1] > gram[-1, -1] * _PERFECT and spreads[-1] else Decimal(0)
    beta, inverse, shift = (
        solved[:-1, -1].copy(),
        -solved[:-1, :-1],
        decimals(np.append(1.0, centres[1:])),
    )
    beta[0], inverse[0] = shift @ beta, shift @ inverse
    inverse[:, 0] = inverse @ shift
    dispersion, null = squares / (n - int(plan.free.sum())), spreads[-1] if plan.free[0] else gram[-1, -1]
    likelihood = family.log_likelihood(squares, [products.weight_logs / 2], n, gram[0, 0])
    return Fit(
        family,
        centres,
        beta,
        inverse,
        inverse * dispersion,
        plan.free,
        lost,
        dispersion,
        squares,
        null,
        float(means[-1]),
        likelihood,
    )


class Newton:
    def __init__(
        self,
        design: Design,
        family: Family,
        products: CrossProducts,
        plan: FitPlan,
        pool: Pool,
        centres: Floats,
        rough: int,
    ) -> None:
        self._design, self._plan, self._pool, self._centres, self._rough = design, plan, pool, centres, rough
        gram, self._rows = products.gram, products.rows
        self._weight, self._mean = gram[0, 0], gram[0, -1] / gram[0, 0]
        if family.discrete and (not self._mean or (family.link == "logit" and not products.spreads[-1])):
            raise SeparationError(f"the outcome {design.names[-1]!r} is the same in every complete row")
        shift = decimals(centres)
        half = gram[:-1, :-1] - np.outer(shift, gram[0, :-1])
        self._gram = half - np.outer(half[:, 0], shift)
        if isinstance(family, NegativeBinomial):
            excess = products.spreads[-1] / self._weight - self._mean
            family = replace(family, theta=float(self._mean**2 / max(excess, self._mean / 10)))
        self._family, self._level = family, family.linked(self._mean)
        if not self._level.is_finite() or not family.variance(np.array([float(self._mean)]))[0] > 0:
            raise DataError(
                f"the mean of {design.names[-1]!r} is not one that the {family.link} link can have"
            )
        mean, slope = family.mean(np.array([float(self._level)]))
        self._slope, variance = Decimal(slope[0]), Decimal(family.variance(mean)[0])
        # The grids are those that the null model needs, with room to spare. They grow if a step needs more.
        lengths, pearson = self._gram.diagonal() * self._slope**2 / variance, gram[-1, -1] / variance
        self._tops = tops_for(16 * lengths), tops_for(16 * lengths * pearson)
        sizes = [pearson + self._weight * family.discrete] * 2 + [self._weight + self._rows] * 3
        sizes = sizes[:1] if family.link == "logit" else sizes  # its deviance is all that it needs
        self._scalar_tops, self._growth, self._rounds = tops_for([size**2 for size in sizes]) + 14, 0, 0
        # In a link of another kind, the linear predictor has the outcome's unit.
        self._logged = family.link in ("log", "logit")

    def sums(self, beta: Floats, digits: int, whole: bool, inverse: Floats | None = None) -> StepSums | None:
        """None if a row's mean is impossible, or far off.

        With fewer coefficients, of the first terms alone.
        """
        width = len(beta)
        while self._growth <= _MAX_GROWTH:
            tops = (
                self._tops[0][:width] + self._growth,
                self._tops[1][:width] + self._growth,
                self._scalar_tops,
            )
            used = digits + (self._growth > _GROWTH)
            step = _Step(
                self._design.matrix, self._family, self._centres[:width], beta, tops, used, whole, inverse
            )
            pages = self._design.rows.map(_page_step, step)
            information, score, scalars, (failed, overflowed) = pooled(self._pool, pages, step.empty())
            self._rounds += 1
            if failed:
                return None
            if not overflowed:
                information = information * np.outer(units(tops[0], used), units(tops[0], used))
                deviance, pearson, *constants = np.append(scalars * units(tops[2], ROW_DIGITS), [0, 0])
                system = bordered(information, score * units(tops[1], ROW_DIGITS))
                return StepSums(system, information, deviance, pearson, constants)
            self._growth += _GROWTH
        self._growth = 0
        return None

    def _corrected(self, beta: Floats, digits: int, free: Flags) -> StepSums | None:
        if not (plain := self.sums(beta, digits, True)):
            return None
        inverse = -swept(plain.information, free)[0].astype(float)
        return (found := self.sums(beta, digits, True, inverse)) and plain._replace(system=found.system)

    def _loss(self, found: StepSums) -> Decimal:
        """What a step must not raise."""
        return found.deviance - 2 * found.constants[0] * isinstance(self._family, NegativeBinomial)

    def null(self) -> tuple[float, Decimal, Decimal]:
        """The intercept alone, with the deviance and the loss there."""
        design, mean, family = self._design, self._mean, self._family
        offset = design.profile.moments.mean[design.runs[design.matrix.offset]] if design.matrix.offset else 0
        if family.link == "logit" and not design.matrix.offset and self._plan.free[0]:
            deviance = -2 * self._weight * (mean * mean.ln() + (1 - mean) * (1 - mean).ln())
            return float(self._level), deviance, deviance
        start, fitted = np.array([float(self._level) - offset]) * self._plan.free[0], self._plan.free[:1]
        if design.matrix.offset and fitted[0]:
            beta, found, _, _ = self._iterate(start, decimals(0 * start), fitted, Decimal("Infinity"), False)
            return float(beta[0]), found.deviance, self._loss(found)
        alone = self.sums(start, 2, True)
        return (
            start[0],
            alone.deviance if alone else Decimal("NaN"),
            self._loss(alone) if alone else Decimal("Infinity"),
        )

    def fit(self, linear: Exact, unexplained: Decimal) -> Fit:
        """From the null model, whose own step follows from the least-squares fit and takes no round."""
        plan, (intercept, null, loss) = self._plan, self.null()
        beta, step = np.zeros(len(linear)), np.array([Decimal(0), *linear[1:] / self._slope])
        if plan.free[0]:
            beta[0] = intercept
            if (
                self._family.link == "logit" and unexplained > 0.5
            ):  # linear discriminant analysis comes closer
                step = step / unexplained
                step[0] = (self._mean - Decimal("0.5")) * (1 / unexplained - 1) / self._slope
        else:  # as near to a constant as the terms can come
            system = bordered(self._gram, self._gram[0] * self._level)
            beta, step, loss = (
                swept(system, plan.free)[0][:-1, -1].astype(float),
                step * 0,
                Decimal("Infinity"),
            )
        estimates, found, free, lost = self._iterate(beta + plan.certain, step, plan.free, loss, True)
        inverse, family = -swept(found.information, free)[0], self._family
        for at in np.flatnonzero(
            (inverse.diagonal() * self._gram.diagonal() * found.system[0, 0] > _MAX_INFLATION * self._weight)
            & ~lost
        ):
            # A term's length sets its grid, which is too coarse if the rows that decide it are far shorter.
            raise ConvergenceError(
                f"the estimate of {self._design.names[at]!r} cannot be found to 8 digits; "
                "look for an extreme value in the predictors"
            )
        if isinstance(family, NegativeBinomial):
            intercept, null, _ = self.null()
        dispersion = (
            found.pearson / (self._rows - int(plan.free.sum())) if family.has_dispersion else Decimal(1)
        )
        likelihood = family.log_likelihood(found.deviance, found.constants, self._rows, self._weight)
        figures = dispersion, found.deviance, null, intercept, likelihood
        return Fit(
            family,
            self._centres,
            estimates,
            inverse,
            inverse * dispersion,
            free,
            lost,
            *figures,
            self._rounds,
        )

    def _iterate(
        self, beta: Floats, step: Exact, free: Flags, best: Decimal, main: bool
    ) -> tuple[Exact, StepSums, Flags, Flags]:
        plan, gram, lost = self._plan, self._gram[: len(beta), : len(beta)], np.zeros(len(beta), np.bool_)
        digits, fine, firth = self._rough, self._rough + 1, plan.firth and main
        theta, stretch, each = self._family.theta, Decimal(0), self._weight / self._rows
        separable = self._family.discrete and self._logged and not firth
        for _ in range(plan.max_iterations):
            trial, self._family = (
                beta + step.astype(float),
                replace(self._family, theta=theta * float(stretch.exp())),
            )
            found = (
                self._corrected(trial, fine, free)
                if firth
                else self.sums(trial, digits, digits == fine or bool(theta))
            )
            slack = abs(best) * Decimal("1e-9") + self._weight * self._mean * _FLAT * self._family.discrete
            if found is None or (self._loss(found) > best + slack and not firth):
                if not step.any() and not stretch:
                    break
                step, stretch = step / 2, stretch / 2
                continue
            best, beta, theta = self._loss(found), trial, self._family.theta
            # Sums of one digit are no better than doubles, which are solved far sooner.
            solved, pivots = swept(found.system.astype(float if digits == 1 else object), free)
            solved = decimals(solved)
            flat = bool((free & (pivots == 0)).any())
            if flat and digits < 3:
                step, stretch, digits, fine = step * 0, stretch * 0, 3, 3
                continue
            step, gain = solved[:-1, -1], -solved[-1, -1]
            length = step @ gram @ step
            # A misfitted row alone adds 1.38 to a logistic model's deviance.
            if flat or (
                separable and self._family.link == "logit" and best < 1 and not self._design.matrix.weights
            ):
                raise separation_error(self._design, decimals(beta * free), gram, self._centres)
            if separable and gain < _FLAT * each and length > each / 4:
                moving, held = diverging(step, gram, self._centres)
                if not main or (moving & ~plan.lenient).any() or not held:
                    raise separation_error(self._design, step, gram, self._centres)
                free, lost, step = free & (np.arange(len(free)) != held), lost | moving, step * 0
                continue
            stretch = self._theta_step(found) if theta and main else stretch
            estimates = decimals(beta) + step
            size = estimates @ gram @ estimates
            unit = 1 if self._logged else size / self._weight
            near = (
                length < _SETTLED * max(size, unit * self._weight)
                and gain < _SETTLED * unit * found.system[0, 0]
            )
            if near and (digits == fine or firth) and abs(stretch) < Decimal("1e-9"):
                return estimates, found, free, lost
            if firth and length > 4 * self._weight:
                step = step * (4 * self._weight / length).sqrt()
            # The next step is about the square of this one, so it may be the last.
            digits = (
                fine if min(length, gain) * 10**8 < unit * self._weight or length * 10**8 < size else digits
            )
        hint = (
            ""
            if self._family.link == "logit"
            else f"; the {self._family.link} link may leave no fit with possible means"
        )
        raise ConvergenceError(
            f"the fit did not converge in {plan.max_iterations} iterations (max_iterations){hint}"
        )

    def _theta_step(self, found: StepSums) -> Decimal:
        """Of its logarithm."""
        if self._family.theta > 1e4 * max(float(self._mean), 1):
            raise ConvergenceError(
                "theta grows without bound: the counts vary no more than Poisson's, so use that family"
            )
        score, information = found.constants[1:3]
        return score / max(information, abs(score)) if score else score
