"""What a fitted regression predicts, as SQL."""

import math
import re
from typing import Any

import numpy as np

from unpooled.analyses.models import Fitted, ModelRequest
from unpooled.analyses.splines import pieces
from unpooled.protocol.errors import PolicyError, UsageError
from unpooled.protocol.formulas import Predictor
from unpooled.protocol.syntax import literal, quoted
from unpooled.protocol.terms import PARTY, Label, Range
from unpooled.scoring.frames import as_number
from unpooled.scoring.scorers import SqlScorer

_MEANS = {"identity": "{}", "log": "exp({})", "logit": "1 / (1 + exp(-({})))", "inverse": "1 / ({})"}


def double_sql(value: float) -> str:
    return f"'{float(value)!r}'::double"


def _column(variable: Predictor) -> str:
    if variable.term.column == PARTY:
        raise UsageError("a model with the party among its predictors makes no column")
    return variable.sql or quoted(variable.term.column)


def _within(column: str, low: float, high: float) -> str:
    return f"({column} >= {double_sql(low)} and {column} < {double_sql(high)})"


def _event(variable: Predictor) -> str:
    if variable.term.range:
        return _within(_column(variable), *variable.term.range)
    return f"({_column(variable)} in ({', '.join(map(literal, variable.term.levels or ()))}))"


def event_sql(variable: Predictor) -> str:
    """Of an event, or of a column of 0 and 1."""
    return _event(variable) if variable.term.is_event else f"(try_cast({_column(variable)} as double) = 1)"


def _as_number(variable: Predictor) -> str:
    return as_number(_event(variable) if variable.term.is_event else _column(variable))


def _has_level(variable: Predictor, level: Label | None) -> str:
    if (term := variable.term).is_event:
        return f"({'not ' * (level == 'no')}{_event(variable)})"
    if not term.edges:
        is_word = isinstance(level, str) and not re.match(r"\d{4}-\d\d-\d\d", level)
        kind = "boolean" if level in ("false", "true") else "text" if is_word else None
        column = f"try_cast({_column(variable)} as {kind})" if kind else _column(variable)
        return f"({column} = {literal(level)})"
    bounds = (-math.inf, *term.edges, math.inf)
    bins = {str(Range(*bounds[at : at + 2])): bounds[at : at + 2] for at in range(len(bounds) - 1)}
    return _within(_column(variable), *bins[str(level)])


def _spline(x: str, knots: list[float], function: int) -> str:
    origins, coefficients = pieces(knots)
    cases = []
    for piece, (origin, end) in enumerate(zip(origins, [*knots, math.inf], strict=True)):
        terms = (
            f"{double_sql(c)} * pow({x} - {double_sql(origin)}, {power})"
            for power, c in enumerate(coefficients[:, function, piece])
            if c
        )
        cases.append(f"when {x} < {double_sql(end)} then {' + '.join(terms) or 0}")
    return f"(case {' '.join(cases)} end)"


def sum_sql(terms: list[str]) -> str:
    """In halves, since a long chain would be nested too deeply."""
    half = len(terms) // 2
    return f"({sum_sql(terms[:half])} + {sum_sql(terms[half:])})" if half else terms[0]


def expression(reply: Fitted, request: ModelRequest[Any, Any], what: str) -> str:
    """A mixed model's is for a group whose random effects are 0."""
    formula, estimates = request.model, reply.estimates[0, : len(reply.factors)]
    # The rows of a level whose label is withheld get no prediction, so the others can do without its terms.
    needed = np.array([all(level is not None for _, level in own) for own in reply.factors], np.bool_)
    lacking = estimates.withheld & needed
    if lacking.any() or len(reply.factors) < reply.parameters or not reply.factors:
        names = [name for (_, name), gone in zip(reply.terms, lacking, strict=False) if gone]
        raise PolicyError(
            f"the model predicts nothing without {', '.join(names[:5]) or 'its hidden terms'}; merge a "
            "rare level "
            "with another in a derived column, or leave the variable out"
        )

    def factor(place: int, level: Label | None) -> str:
        if spline := (variable := formula.variables[place]).spline:
            return _spline(_column(variable), reply.knots[spline.name].values.tolist(), int(str(level)))
        return f"{_has_level(variable, level)}::int" if place in reply.levels else _as_number(variable)

    terms = [
        " * ".join([double_sql(estimate), *(factor(*each) for each in factors)])
        for estimate, factors, used in zip(estimates.values, reply.factors, needed, strict=True)
        if used
    ]
    linear = sum_sql(terms + ([_as_number(formula.offset)] if formula.offset else []))
    known = [
        " or ".join(_has_level(formula.variables[at], x) for x in levels)
        for at, levels in reply.levels.items()
    ]
    mean = (
        f"(case when ({') and ('.join(known) or 'true'}) then {_MEANS[request.used_link].format(linear)} end)"
    )
    treated = _as_number(formula.outcome)
    return {"inverse": f"1 / abs(1 - {treated} - {mean})", "overlap": f"abs({treated} - {mean})"}.get(
        what, mean
    )


def sql_scorer(sql: str, outcome: Predictor, binary: bool) -> SqlScorer:
    made = _as_number(outcome) if outcome.sql else None
    return SqlScorer(sql=sql, outcome=outcome.term, outcome_sql=made, binary=binary)
