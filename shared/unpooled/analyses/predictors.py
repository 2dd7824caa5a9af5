"""A model's predictors in SQL."""

import math

from unpooled.protocol.errors import UsageError
from unpooled.protocol.syntax import literal, quoted
from unpooled.protocol.terms import PARTY, Label, Range, Term


def _column(term: Term) -> str:
    if term.column == PARTY:
        raise UsageError("a model with the party among its predictors makes no column")
    return quoted(term.column)


def _within(column: str, low: float, high: float) -> str:
    return f"({column} >= '{low!r}'::double and {column} < '{high!r}'::double)"


def _event(term: Term) -> str:
    if term.range:
        return _within(_column(term), *term.range)
    return f"({_column(term)} in ({', '.join(map(literal, term.levels or ()))}))"


def as_number(term: Term) -> str:
    """A date counts in days since 1970."""
    if term.is_event:
        return f"{_event(term)}::double"
    column = _column(term)
    moment, span = (f"epoch(try_cast({column}::text as {kind}))" for kind in ("timestamp", "interval"))
    return f"coalesce(try_cast({column} as double), {moment} / 86400, {span})"


def has_level(term: Term, level: Label | None) -> str:
    if term.is_event:
        return f"{'not ' * (level == 'no')}{_event(term)}"
    if not term.edges:
        return f"{_column(term)} = {literal(level)}"
    bounds = (-math.inf, *term.edges, math.inf)
    bins = {str(Range(*bounds[at : at + 2])): bounds[at : at + 2] for at in range(len(bounds) - 1)}
    return _within(_column(term), *bins[str(level)])
