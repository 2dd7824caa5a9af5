"""Generalised linear models."""

import decimal
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.glm import Fitted, Glm
from unpooled.protocol.errors import DataError
from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release, least_count
from unpooled_worker.pages import Page
from unpooled_worker.tables.design import INTERCEPT, Design, model_variables
from unpooled_worker.tables.people import People
from unpooled_worker.tables.row_keys import key_sum
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

from .cells import Cells
from .fit import CONTEXT, CrossProducts, solve
from .influence import influence


def _incomplete(page: Page, slots: Integers) -> list[Flags]:
    return [np.any([np.isnan(page.column(slot)) for slot in slots], axis=0)]


def compute(request: Glm, table: Table, release: Release) -> Fitted:
    table.require_rows("a regression")
    variables = model_variables(request, table)
    columns = np.array([v.column for v in variables if v.column >= 0], np.int64)
    rows = Rows.of(table, columns, complete=True)
    if not (n := rows.count):
        raise DataError("no row has a value in every column of the model")

    def keys() -> Integers:
        return np.array([sum(rows.map(key_sum, kind=rows.keyed))])

    every, people = Rows.of(table, np.zeros(0, np.int64)), None
    if table.agreed.repeats and table.limits.keyed:
        every = Rows.of(table, columns)
        people = np.array([[rows.people], People(every).having((1,), _incomplete, every.slots[columns])])
    counts = release.counts(rows, Counts(np.array([n]), every.count, keys, people))[:, 0]
    reply = partial(Fitted, rows=counts, people=release.people(rows, counts[:1]))
    if rows.people < table.limits.min_people:  # even which levels there are would describe them
        *names, outcome = [INTERCEPT, *(variable.name for variable in variables)]
        nothing = counts[0].following(np.zeros((3, len(names)))), counts[0].following(np.zeros(3))
        return reply(
            outcome=outcome, terms=names, reference={}, coefficients=nothing[0], fit=nothing[1], iterations=0
        )
    design = Design.of(request, rows, n, variables)
    with decimal.localcontext(CONTEXT):
        found, iterations = _estimates(request, design, counts)
        figures = release.estimates(found)
    return reply(
        outcome=design.names[-1],
        terms=design.names[:-1],
        reference=design.reference,
        levels=design.levels,
        coefficients=figures[np.r_[: 2 * found.terms, -found.terms : 0]].reshape(3, -1),
        fit=figures[2 * found.terms : -found.terms],
        iterations=iterations,
    )


def _estimates(request: Glm, design: Design, counts: Figures) -> tuple[Estimates, int]:
    """The estimates, their standard errors, the two deviances and the likelihood; and the iterations."""
    n, width, limits = design.rows.people, len(design.names) - 1, design.rows.table.limits
    products, none = CrossProducts.of(request, design), np.zeros(width, np.int64)
    people, certain = none + n, np.zeros(width)
    overall = n  # the fewest people on one side of the outcome
    if limits.watched_levels:
        cells = Cells.of(design, products.gram, request.family == "poisson")
        overall = int(least_count(n, *cells.sides[:, -1]))
        misplaced = np.isin(design.variables[:-1], [*design.misplaced, *[-1] * len(design.misplaced)])
        people = least_count(overall, cells.for_terms(cells.sides), misplaced * 1)
        certain = certain if request.family == "gaussian" else cells.certain(limits.min_people)
    shown = people >= limits.min_people
    fit, values = None, np.full(2 * width + 3, np.nan)
    if overall >= limits.min_people and n >= limits.people_per_parameter * shown.sum():
        fit = solve(request, design, products, shown, certain)
        values = np.array(
            [*fit.estimates, *fit.errors, fit.deviance, fit.null_deviance, fit.log_likelihood], float
        )

    def each(terms: NDArray[Any], model: int) -> NDArray[Any]:
        return np.concatenate([terms, terms, [model] * 3])

    def moves() -> tuple[Floats, Floats]:
        assert fit
        return influence(design, request.family, fit)

    def basis() -> Basis:
        differing, shares = cells.outcome_basis(design, products.gram)
        own = least_count(cells.for_terms(cells.events, cells.non_events), differing)
        return Basis(
            each(own, 0), np.full(len(values), cells.between), np.array([each(s, 0) for s in shares])
        )

    columns = np.array([each(design.numeric[:-1], -1), np.full(len(values), design.numeric[-1])])
    found = Estimates(
        values=values,
        people=each(people, overall),
        rows=design.rows,
        counted=counts[0],
        profile=design.profile,
        profiled=design.profiled,
        columns=columns,
        basis=basis,
        influence=moves,
        joint=True,
        factors=[(design.matrix.slots[at], coder) for at, (coder, _) in design.matrix.coded.items()],
        terms=width,
        parameters=int(shown.sum()),
    )
    return found, fit.iterations if fit else 0
