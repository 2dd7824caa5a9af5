"""Fitting a model: one round of exact sums for each iteration, solved in 80 digits.

Decimal arithmetic gives the same digits on every machine, so all parties take the same decisions.
"""

import decimal
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

import numpy as np

from unpooled.analyses.glm import Glm
from unpooled.exact.fixed import Fixed
from unpooled.protocol.errors import CollinearityError, ConvergenceError, DataError, SeparationError
from unpooled_worker.aggregates.products import ALL_DIGITS, BITS, Cutter, Exact, Sums, pooled, top_of
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.tables.design import Design, DesignMatrix

from .links import row_terms

CONTEXT = decimal.Context(prec=80)
# A term is collinear if the others leave less than this share of its length, squared: for a linear model,
# what rounding the data to doubles could explain; otherwise what would cost the rows' terms 7 digits.
_COLLINEAR, _COLLINEAR_CENTRED = Decimal("1e-23"), Decimal("1e-14")
_SETTLED = Decimal("1e-20")  # the squared length of the last step, as a share of the linear predictor's
_FLAT = Decimal("1e-11")  # a gain in deviance so small that a long step for it means separation
_MAX_INFLATION = Decimal("1e17")
_ROUGH, _FINE = 2, 3  # digits of the weighted terms: far from the solution, and near it
_TERM_DIGITS = 4
_decimals: Callable[[Any], Exact] = np.frompyfunc(Decimal, 1, 1)


@dataclass(frozen=True)
class Fit:
    estimates: Exact
    inverse: Exact  # of the information, without the dispersion
    dispersion: Decimal
    means: Exact  # of the intercept, the terms and the outcome
    deviance: Decimal
    null_deviance: Decimal
    log_likelihood: float
    iterations: int = 0

    @property
    def errors(self) -> Floats:
        return np.array([(variance * self.dispersion).sqrt() for variance in self.inverse.diagonal()], float)


def _units(tops: Integers, digits: int) -> Exact:
    return np.array([Decimal(2) ** (top - BITS * digits) for top in tops.tolist()], object)


def _swept(matrix: Exact, free: Flags, floors: Exact | int = 0) -> tuple[Exact, list[int]]:
    """The sweep operator on the free terms, and those that it skipped for a pivot not above its floor.

    Their corner then holds minus its inverse, and the last column the solution and the residual. The rows
    and columns of the other terms are 0.
    """
    matrix, skipped = matrix.copy(), []
    for at, floor in enumerate(np.broadcast_to(floors, len(free)).tolist()):
        pivot, column = matrix[at, at], matrix[at].copy()
        if not free[at] or pivot <= floor:
            matrix[at] = matrix[:, at] = Decimal(0)
            skipped += [at] * bool(free[at])
            continue
        scaled = column / pivot
        matrix -= np.outer(column, scaled)
        matrix[at] = matrix[:, at] = scaled
        matrix[at, at] = -1 / pivot
    return matrix, skipped


def _page_products(page: Page, matrix: DesignMatrix, tops: Integers, family: str) -> list[Fixed]:
    """The cross products, and how many chunks have an outcome that the family cannot have."""
    sums, faults, cut = Sums(2 * ALL_DIGITS, len(tops), len(tops)), Sums(0, 1), Cutter(tops, ALL_DIGITS)
    for design in matrix.chunks(page):
        sums.add_squares(cut(design))
        y = design[-1]
        if family != "gaussian" and ((y < 0) | (y != np.floor(y)) | (y > 1) & (family == "binomial")).any():
            faults.add(0, np.ones(1))
    return [sums.fixed(), faults.fixed()]


@dataclass(frozen=True)
class CrossProducts:
    gram: Exact
    spreads: Exact  # each term's sum of squares about its mean

    @classmethod
    def of(cls, request: Glm, design: Design) -> Self:
        size, pages = (
            len(design.names),
            design.rows.map(_page_products, design.matrix, design.tops, request.family),
        )
        products, faults = pooled(
            design.rows.table.pool, pages, [Sums(2 * ALL_DIGITS, size, size), Sums(0, 1)]
        )
        if faults[0]:
            needed = (
                "0 or 1; say which of its levels are the event" if request.family == "binomial" else "a count"
            )
            raise DataError(
                f"the {request.family} outcome {design.names[-1]!r} has a value that is not {needed}"
            )
        units = _units(design.tops, ALL_DIGITS)
        # In integers, so that a constant column's spread is exactly 0.
        spreads = (products.diagonal() * products[0, 0] - products[0] ** 2) * units**2 / products[0, 0]
        return cls(products * np.outer(units, units), spreads)


def solve(request: Glm, design: Design, products: CrossProducts, shown: Flags, certain: Floats) -> Fit:
    """A term that is not shown may be collinear, or be held at its `certain` coefficient."""
    gram, spreads, n = products.gram, products.spreads, design.count
    if n <= len(shown):
        raise DataError(f"{n} complete rows are too few for {len(shown)} parameters")
    floors = gram.diagonal() * _COLLINEAR
    if request.family != "gaussian":
        floors = np.maximum(floors, spreads * _COLLINEAR_CENTRED)
    free = np.append(True, certain[1:] == 0)
    solved, collinear = _swept(gram, free, floors[:-1])
    for at in (at for at in collinear if shown[at]):
        raise CollinearityError(
            f"{design.names[at]!r} is constant, or a combination of the terms before it, "
            "in the complete rows; leave it out"
        )
    free[collinear] = False
    if request.family != "gaussian":
        return _Newton(request, design, products, free).fit(solved[:-1, -1], certain)
    total = spreads[-1]
    squares = solved[-1, -1] if solved[-1, -1] > total.scaleb(-50) > 0 else Decimal(0)
    likelihood = -n * float((Decimal(2 * math.pi) * squares / n).ln() + 1) / 2
    dispersion = squares / (n - int(free.sum()))
    return Fit(solved[:-1, -1], -solved[:-1, :-1], dispersion, gram[0] / n, squares, total, likelihood)


@dataclass(frozen=True)
class _Step:
    """What a page needs for its sums at one value of the coefficients."""

    matrix: DesignMatrix
    poisson: bool
    centres: Floats
    beta: Floats
    weighted_tops: Integers
    term_tops: Integers
    digits: int

    def empty(self) -> list[Sums]:
        """The information matrix; the score, deviance and saturated likelihood; chunks that overflow."""
        width = len(self.beta)
        return [Sums(2 * self.digits, width, width), Sums(_TERM_DIGITS, width + 2), Sums(0, 1)]


def _page_step(page: Page, step: _Step) -> list[Fixed]:
    information, sums, overflows = every = step.empty()
    cut_weighted, cut_terms = Cutter(step.weighted_tops, step.digits), Cutter(step.term_tops, _TERM_DIGITS)
    for design in step.matrix.chunks(page):
        width, rows = len(step.beta), design.shape[1]
        weighted, terms = np.empty((width, rows)), np.empty((width + 2, rows))
        row_terms(design, step.centres, step.beta, step.poisson, weighted, terms)
        weighted, terms = cut_weighted(weighted), cut_terms(terms)
        if not len(weighted) or not len(terms):
            overflows.add(0, np.ones(1))
            break
        information.add_squares(weighted)
        for place, total in enumerate(terms @ np.ones(rows), 1):
            sums.add(place, total)
    return [part.fixed() for part in every]


class _Newton:
    """The coefficients belong to centred terms until the end, so that a large mean costs no digits."""

    def __init__(self, request: Glm, design: Design, products: CrossProducts, free: Flags) -> None:
        self._request, self._design, self._free = request, design, free
        gram, spreads, self._means = products.gram, products.spreads, products.gram[0] / design.count
        self._poisson, self._total = request.family == "poisson", gram[0, -1]
        if (not spreads[-1] and not self._poisson) or self._total.is_zero():
            raise SeparationError(f"the outcome {design.names[-1]!r} is the same in every complete row")
        self._centres = np.append(0.0, (gram[0, 1:-1] / design.count).astype(float))
        self._shift = _decimals(self._centres)
        half = gram[:-1, :-1] - np.outer(self._shift, gram[0, :-1])
        self._gram = half - np.outer(half[:, 0], self._shift)

        # At the solution no Poisson mean passes the outcome's sum, and no deviance the null model's.
        mean = 4 * round(self._total) if self._poisson else 1
        deviance = 256 * mean if self._poisson else 4 * design.count
        squares = [(4 * square).as_integer_ratio() for square in self._gram.diagonal()]
        lengths = np.array([top_of(above, 1 - below.bit_length()) for above, below in squares])
        self._weighted_tops = lengths + top_of(mean) - 2
        self._term_tops = np.append(lengths + top_of(mean * mean) - 2, [top_of(deviance**2)] * 2)

    def _sums(self, beta: Floats, digits: int) -> tuple[Exact, Decimal, Decimal] | None:
        """The information bordered by the score; the deviance; the saturated log-likelihood."""
        tops = self._weighted_tops, self._term_tops
        step = _Step(self._design.matrix, self._poisson, self._centres, beta, *tops, digits)
        pages = self._design.rows.map(_page_step, step)
        information, sums, overflows = pooled(self._design.rows.table.pool, pages, step.empty())
        if overflows[0]:
            return None
        units, sums = _units(tops[0], digits), sums * _units(tops[1], _TERM_DIGITS)
        system = np.full((len(beta) + 1, len(beta) + 1), Decimal(0))
        system[:-1, :-1] = information * np.outer(units, units)
        system[-1, :-1] = system[:-1, -1] = sums[:-2]
        return system, sums[-2], sums[-1]

    def fit(self, linear: Exact, certain: Floats) -> Fit:
        """From the null model, whose own step follows from the least-squares fit and takes no round."""
        n, width = self._design.count, len(linear)
        mean = self._total / n
        beta = np.zeros(width)
        beta[0] = (mean if self._poisson else mean / (1 - mean)).ln()
        if self._poisson:
            found = self._sums(beta, 1)
            assert found  # the grids are made to hold the null model
            null = found[1]
        else:
            null = -2 * n * (mean * mean.ln() + (1 - mean) * (1 - mean).ln())
        step = np.array([Decimal(0), *linear[1:] / (mean if self._poisson else mean * (1 - mean))])
        best, digits, beta = null, _ROUGH, beta + certain

        for iteration in range(1, self._request.max_iterations + 1):
            trial = beta + step.astype(float)
            found = self._sums(trial, digits)
            if found is None or found[1] > best * Decimal("1.000000001") + self._total * _FLAT:
                step = step / 2
                continue
            (system, best, saturated), beta = found, trial
            solved, flat = _swept(system, self._free)
            if flat and digits == _ROUGH:
                step, digits = step * 0, _FINE
                continue
            if flat or (not self._poisson and best < 1):  # a misfitted row alone adds 1.38
                raise self._separation(_decimals(beta * self._free))
            step, gain = solved[:-1, -1], -solved[-1, -1]
            length = step @ self._gram @ step
            if gain < _FLAT and length > Decimal("0.25"):
                raise self._separation(step)
            estimates, covariance, weight = _decimals(beta) + step, -solved[:-1, :-1], system[0, 0]
            size = max(n, estimates @ self._gram @ estimates)
            if digits == _FINE and length < _SETTLED * size and gain < _SETTLED * weight:
                self._check_digits(covariance.diagonal() * weight / n)
                back = np.array([Decimal(1), *-self._shift[1:]])
                estimates[0], covariance[0] = back @ estimates, back @ covariance
                covariance[:, 0] = covariance @ back
                likelihood = float(saturated - best / 2)
                return Fit(estimates, covariance, Decimal(1), self._means, best, null, likelihood, iteration)
            # The next step is about the square of this one, so it may be the last.
            digits = _FINE if min(length, gain) * 10**8 < n else digits
        raise ConvergenceError(
            f"the fit did not converge in {self._request.max_iterations} iterations (max_iterations)"
        )

    def _check_digits(self, variances: Exact) -> None:
        """A term's length sets its grid, which is too coarse if the rows that decide it are far shorter."""
        for at in np.flatnonzero(variances * self._gram.diagonal() > _MAX_INFLATION).tolist():
            raise ConvergenceError(
                f"the estimate of {self._design.names[at]!r} cannot be found to 8 digits; "
                "look for an extreme value in the predictors"
            )

    def _separation(self, direction: Exact) -> SeparationError:
        sizes = (direction**2 * self._gram.diagonal())[1:].tolist()
        term = self._design.names[1 + sizes.index(max(sizes))]
        return SeparationError(
            f"some rows' outcome is predicted perfectly, most of all by {term!r}, so the estimates grow "
            "without bound; leave it out, merge its levels, or look for an extreme value in it"
        )
