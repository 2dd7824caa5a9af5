import decimal
from functools import partial
from typing import cast

import numpy as np

from unpooled.analyses.scorecard import Card, Scorecard
from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.formulas import MAX_PARAMETERS, Formula, Predictor
from unpooled.protocol.terms import Term
from unpooled_worker.aggregates.merging import Merging
from unpooled_worker.aggregates.products import top_of
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.models.algebra import CONTEXT
from unpooled_worker.models.cross_products import CrossProducts
from unpooled_worker.models.design import Design, TermPart
from unpooled_worker.models.families import Binomial
from unpooled_worker.models.features import feature_columns, found_categories, label_coder
from unpooled_worker.models.fine_cells import by_bin, fine_cells
from unpooled_worker.models.kernels import logs
from unpooled_worker.models.matrix import DesignMatrix
from unpooled_worker.models.newton import FitPlan
from unpooled_worker.models.penalised import solve_penalised
from unpooled_worker.models.tabulated import RawFigures, Tabulated
from unpooled_worker.models.variables import ModelVariable, Variables, event_of
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.coding import Coder, Factor, slot_of, stated_factors
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

_PRIOR_ROWS = 50  # at the overall rate, so that a few people do not decide a category's place
_EVIDENCE_BITS = 6


def _direction(counts: Integers) -> int:
    """Whether the events have the higher values."""
    lower = np.cumsum(counts, axis=1) - counts
    return 1 if counts[1] @ lower[0] >= counts[0] @ lower[1] else -1


def _fitted(
    request: Scorecard,
    rows: Rows,
    outcome: ModelVariable,
    coders: list[tuple[int, Coder]],
    scores: list[Floats],
) -> Floats:
    """The logistic model of the event. `coders` has each predictor's column, and last the outcome's."""
    parts = [(), *((TermPart(at, int(at == len(scores)), outcome.name),) for at in range(len(coders)))]
    matrix = DesignMatrix(
        [slot_of(rows.slots, column) for column, _ in coders],
        dict(enumerate(coder for _, coder in coders)),
        {},
        [tuple(part[:2] for part in own) for own in parts],
        None,
        None,
        scores=dict(enumerate(scores)),
    )
    model = Formula.of_terms(outcome.term, ()), Variables([], outcome, None, [], None)
    terms, tops = np.arange(len(parts)) - 1, np.full(len(parts), top_of(1) + _EVIDENCE_BITS)
    design = Design(rows, *model, matrix, {}, parts, terms, tops, rows.profile(rows.values(terms[:0]), 2), {})
    family, pool, every = Binomial("logit"), rows.table.pool, np.ones(design.width, np.bool_)
    plan = FitPlan(
        every,
        every,
        np.zeros(design.width),
        penalty=request.penalty,
        l1_ratio=request.l1_ratio,
        positive=True,
    )
    with decimal.localcontext(CONTEXT), np.errstate(all="ignore"):
        fit = solve_penalised(design, family, CrossProducts.of(design, family, pool), plan, pool)
        return np.asarray((fit.uncentring @ fit.beta).astype(float))


def compute(request: Scorecard, table: Table, release: Release) -> Card:
    table.require_rows("a scorecard")
    outcome, pool, limits = event_of(table, Predictor(cast(Term, request.outcome))), table.pool, table.limits
    columns = table.require_open(table.columns.find(request.columns))
    if not 0 < len(columns := columns[columns != outcome.column]) < MAX_PARAMETERS:
        raise LimitError(f"a scorecard has 1 to {MAX_PARAMETERS - 1} columns beside its outcome")
    rows = Rows.of(table, np.append(columns, outcome.column), np.arange(len(columns) + 1) == len(columns))
    event = (
        stated_factors(table, [outcome.term])[0].coder
        if outcome.term.is_event
        else Coder.listing(4, [0, 1], [0, 1], 2)
    )
    tabulated, (names, categories, withheld) = pool.together(
        partial(Tabulated, rows, release), partial(found_categories, rows, columns, request.nominal)
    )
    directions = {name_key(name): sign for name, sign in (request.monotone_constraints or {}).items()}
    for name in directions.keys() - {name_key(name) for name in names if name not in categories}:
        raise UsageError(f"monotone_constraints: {name!r} is not one of the numeric columns")
    labels = [categories.get(name, []) for name in names]
    chosen = feature_columns(table, names, categories).tolist()
    coders = [
        label_coder(table, column, own) if own else None for column, own in zip(chosen, labels, strict=True)
    ]
    values = rows.read([*zip(chosen, coders, strict=True), (outcome.column, event)])
    sides, least = (
        pool.sum(np.bincount(y := values[-1].astype(np.int64), minlength=3)),
        rows.enough(limits.min_people),
    )
    if sides[2] or not sides[:2].all() or not names:
        raise DataError(
            "a scorecard needs a column with values, and an outcome that is both 0 and 1 and nothing "
            f"else; or name the event, as in {outcome.name}=bad"
        )
    if sides[:2].min() < least or rows.people < limits.people_per_parameter * (len(names) + 1):
        raise PolicyError(
            "too few people have the event, lack it, or stand behind each column, for a scorecard"
        )
    cells = fine_cells(pool, values[:-1], labels, least)
    counts = pool.together(
        *(
            partial(pool.sum, np.bincount(y * own.size + own.of(its), minlength=2 * own.size).reshape(2, -1))
            for own, its in zip(cells, values, strict=False)
        )
    )
    merging, rate, places = (
        Merging(request.bins, least, rows=max(int(request.min_share * rows.count), 1)),
        sides[1] / rows.count,
        [],
    )
    for name, own, its in zip(names, cells, counts, strict=True):
        sizes = its.sum(axis=0)
        rates = np.where(sizes < least, rate, (its[1] + _PRIOR_ROWS * rate) / (sizes + _PRIOR_ROWS))
        direction = directions.get(
            name_key(name), request.monotone and not own.labels and _direction(its[:, :-1])
        )
        places.append(own.merged(merging, its, sizes, rates, direction))
    findings = [
        RawFigures(by_bin(its, own), True, rounded=False) for its, own in zip(counts, places, strict=True)
    ]
    released = tabulated.released(findings, [Factor(outcome.column, "", event, [])])
    # The fit goes by the released counts, so that it gives back no others.
    shares = [its.values / its.values.sum(axis=1, keepdims=True) for its in released]
    evidence = [logs(others / events) for others, events in shares]
    fine = [coder or Coder.cutting(own.edges) for coder, own in zip(coders, cells, strict=True)]
    scores = [-its[own] for its, own in zip(evidence, places, strict=True)]
    coefficients = _fitted(
        request, rows, outcome, [*zip(chosen, fine, strict=True), (outcome.column, event)], scores
    )
    dates = {*np.array(table.columns.names)[table.columns.dated]}
    return Card(
        outcome=outcome.term,
        rows=tabulated.counts,
        people=tabulated.people,
        bins={
            name: own.binned(at, its, release, name in dates)
            for name, own, at, its in zip(names, cells, places, released, strict=True)
        },
        evidence={
            name: its[0].following(own) for name, its, own in zip(names, released, evidence, strict=True)
        },
        coefficients=released[0][0, 0].following(coefficients),
        withheld=withheld,
    )
