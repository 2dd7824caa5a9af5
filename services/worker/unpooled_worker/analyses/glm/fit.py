"""Generalised linear models: one round of exact sums for each iteration, solved in 80 digits.

Decimal arithmetic gives the same digits on every machine, so all parties take the same decisions.
"""

import decimal
import math
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from unpooled.exact.fixed import Fixed
from unpooled.protocol.errors import CollinearityError, ConvergenceError, DataError, SeparationError
from unpooled.protocol.replies import Fitted, Reply
from unpooled.protocol.requests import Glm
from unpooled_worker.aggregates.products import ALL_DIGITS, BITS, Cutter, Exact, Sums, pooled, top_of
from unpooled_worker.aggregates.sorted_scan import Floats, Integers
from unpooled_worker.storage.kinds import COLUMNS
from unpooled_worker.storage.page import Page
from unpooled_worker.tables.design import Design, Matrix
from unpooled_worker.tables.table import Analysis, Job

from .links import row_terms

_CONTEXT = decimal.Context(prec=80)
# A term is collinear if the others leave less than this share of its length, squared: for a linear model,
# what rounding the data to doubles could explain; otherwise what would cost the rows' terms 7 digits.
_COLLINEAR, _COLLINEAR_CENTRED = Decimal("1e-23"), Decimal("1e-14")
_SETTLED = Decimal("1e-20")  # the squared length of the last step, as a share of the linear predictor's
_FLAT = Decimal("1e-11")  # a gain in deviance so small that a long step for it means separation
_MAX_INFLATION = Decimal("1e17")
_ROUGH, _FINE = 2, 3  # digits of the weighted terms: far from the solution, and near it
_TERM_DIGITS = 4
_decimals = np.frompyfunc(Decimal, 1, 1)


@dataclass(frozen=True)
class _Fit:
    estimates: Exact
    variances: Exact
    deviance: Decimal
    null_deviance: Decimal
    log_likelihood: float
    iterations: int = 0


def _units(tops: Integers, digits: int) -> Exact:
    return np.array([Decimal(2) ** (top - BITS * digits) for top in tops.tolist()], object)


def _swept(matrix: Exact, count: int, floors: Exact | int = 0) -> Exact | int:
    """The sweep operator on the first rows, or the first row whose pivot is not above its floor.

    That corner then holds minus its inverse, and the last column the solution and the residual.
    """
    matrix = matrix.copy()
    for at, floor in enumerate(np.broadcast_to(floors, count).tolist()):
        pivot, column = matrix[at, at], matrix[at].copy()
        if pivot <= floor:
            return at
        scaled = column / pivot
        matrix -= np.outer(column, scaled)
        matrix[at] = matrix[:, at] = scaled
        matrix[at, at] = -1 / pivot
    return matrix


def _page_products(page: Page, matrix: Matrix, tops: Integers) -> list[Fixed]:
    sums, cut = Sums(2 * ALL_DIGITS, len(tops), len(tops)), Cutter(tops, ALL_DIGITS)
    for design in matrix.chunks(page):
        sums.add_squares(cut(design))
    return [sums.fixed()]


def _compute(request: Glm, job: Job, design: Design) -> Reply[Fitted]:
    width, n = len(design.terms), design.rows
    if n <= width:
        raise DataError(f"{n} complete rows are too few for {width} parameters")
    pages = job.data.map(COLUMNS, _page_products, design.matrix, design.tops)
    (products,) = pooled(job.pool, pages, [Sums(2 * ALL_DIGITS, width + 1, width + 1)])
    with decimal.localcontext(_CONTEXT):
        units = _units(design.tops, ALL_DIGITS)
        gram = products * np.outer(units, units)
        # In integers, so that a constant column's spread is exactly 0.
        spreads = (products.diagonal() * products[0, 0] - products[0] ** 2) * units**2 / products[0, 0]
        floors = gram.diagonal() * _COLLINEAR
        if request.family != "gaussian":
            floors = np.maximum(floors, spreads * _COLLINEAR_CENTRED)
        solved = _swept(gram, width, floors[:-1])
        if isinstance(solved, int):
            raise CollinearityError(
                f"{design.terms[solved]!r} is constant, or a combination of the terms before it, "
                "in the complete rows; leave it out"
            )
        if request.family == "gaussian":
            fit = _linear(solved, n, spreads[-1])
        else:
            fit = _Newton(request, job, design, gram, spreads).fit(solved[:-1, -1])
        values = np.array([fit.estimates, [variance.sqrt() for variance in fit.variances]], float)
    head = Fitted(
        outcome=design.outcome,
        terms=design.terms,
        reference=design.reference,
        rows=n,
        incomplete=job.data.agreed.rows - n,
        deviance=float(fit.deviance),
        null_deviance=float(fit.null_deviance),
        log_likelihood=fit.log_likelihood,
        iterations=fit.iterations,
    )
    return Reply(head, values, joint=True)


def _linear(solved: Exact, n: int, total: Decimal) -> _Fit:
    squares = solved[-1, -1] if solved[-1, -1] > total.scaleb(-50) > 0 else Decimal(0)
    variances = -solved.diagonal()[:-1] * squares / (n - len(solved) + 1)
    likelihood = -n * float((Decimal(2 * math.pi) * squares / n).ln() + 1) / 2
    return _Fit(solved[:-1, -1], variances, squares, total, likelihood)


@dataclass(frozen=True)
class _Step:
    """What a page needs for its sums at one value of the coefficients."""

    matrix: Matrix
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

    def __init__(self, request: Glm, job: Job, design: Design, gram: Exact, spreads: Exact) -> None:
        self._request, self._job, self._design = request, job, design
        self._poisson, self._total = request.family == "poisson", gram[0, -1]
        if (not spreads[-1] and not self._poisson) or self._total.is_zero():
            raise SeparationError(f"the outcome {design.outcome!r} is the same in every complete row")
        self._centres = np.append(0.0, (gram[0, 1:-1] / design.rows).astype(float))
        self._shift = _decimals(self._centres)
        half = gram[:-1, :-1] - np.outer(self._shift, gram[0, :-1])
        self._gram = half - np.outer(half[:, 0], self._shift)

        # At the solution no Poisson mean passes the outcome's sum, and no deviance the null model's.
        mean = 4 * round(self._total) if self._poisson else 1
        deviance = 256 * mean if self._poisson else 4 * design.rows
        squares = [(4 * square).as_integer_ratio() for square in self._gram.diagonal()]
        lengths = np.array([top_of(above, 1 - below.bit_length()) for above, below in squares])
        self._weighted_tops = lengths + top_of(mean) - 2
        self._term_tops = np.append(lengths + top_of(mean * mean) - 2, [top_of(deviance**2)] * 2)

    def _sums(self, beta: Floats, digits: int) -> tuple[Exact, Decimal, Decimal] | None:
        """The information bordered by the score; the deviance; the saturated log-likelihood."""
        tops = self._weighted_tops, self._term_tops
        step = _Step(self._design.matrix, self._poisson, self._centres, beta, *tops, digits)
        pages = self._job.data.map(COLUMNS, _page_step, step)
        information, sums, overflows = pooled(self._job.pool, pages, step.empty())
        if overflows[0]:
            return None
        units, sums = _units(tops[0], digits), sums * _units(tops[1], _TERM_DIGITS)
        system = np.full((len(beta) + 1, len(beta) + 1), Decimal(0))
        system[:-1, :-1] = information * np.outer(units, units)
        system[-1, :-1] = system[:-1, -1] = sums[:-2]
        return system, sums[-2], sums[-1]

    def fit(self, linear: Exact) -> _Fit:
        """From the null model, whose own step follows from the least-squares fit and takes no round."""
        n, width = self._design.rows, len(linear)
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
        best, digits = null, _ROUGH

        for iteration in range(1, self._request.max_iterations + 1):
            trial = beta + step.astype(float)
            found = self._sums(trial, digits)
            if found is None or found[1] > best * Decimal("1.000000001") + self._total * _FLAT:
                step = step / 2
                continue
            (system, best, saturated), beta = found, trial
            solved = _swept(system, width)
            if isinstance(solved, int) and digits == _ROUGH:
                step, digits = step * 0, _FINE
                continue
            if isinstance(solved, int) or (not self._poisson and best < 1):  # a misfitted row alone adds 1.38
                raise self._separation(_decimals(beta))
            step, gain = solved[:-1, -1], -solved[-1, -1]
            length = step @ self._gram @ step
            if gain < _FLAT and length > Decimal("0.25"):
                raise self._separation(step)
            estimates, covariance, weight = _decimals(beta) + step, -solved[:-1, :-1], system[0, 0]
            size = max(n, estimates @ self._gram @ estimates)
            if digits == _FINE and length < _SETTLED * size and gain < _SETTLED * weight:
                self._check_digits(covariance.diagonal() * weight / n)
                variances, back = covariance.diagonal().copy(), np.array([Decimal(1), *-self._shift[1:]])
                estimates[0], variances[0] = back @ estimates, back @ covariance @ back
                return _Fit(estimates, variances, best, null, float(saturated - best / 2), iteration)
            # The next step is about the square of this one, so it may be the last.
            digits = _FINE if min(length, gain) * 10**8 < n else digits
        raise ConvergenceError(
            f"the fit did not converge in {self._request.max_iterations} iterations (max_iterations)"
        )

    def _check_digits(self, variances: Exact) -> None:
        """A term's length sets its grid, which is too coarse if the rows that decide it are far shorter."""
        for at in np.flatnonzero(variances * self._gram.diagonal() > _MAX_INFLATION).tolist():
            raise ConvergenceError(
                f"the estimate of {self._design.terms[at]!r} cannot be found to 8 digits; "
                "look for an extreme value in the predictors"
            )

    def _separation(self, direction: Exact) -> SeparationError:
        sizes = (direction**2 * self._gram.diagonal())[1:].tolist()
        term = self._design.terms[1 + sizes.index(max(sizes))]
        return SeparationError(
            f"some rows' outcome is predicted perfectly, most of all by {term!r}, so the estimates grow "
            "without bound; leave it out, merge its levels, or look for an extreme value in it"
        )


GLM = Analysis(Design.of, _compute)
