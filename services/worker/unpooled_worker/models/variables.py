"""The columns that a model's formula stands for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unpooled.analyses.models import ModelRequest
from unpooled.protocol.errors import UsageError
from unpooled.protocol.formulas import Formula, Predictor
from unpooled.protocol.terms import PARTY, Label, Term
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.coding import TRUTH
from unpooled_worker.tables.table import Table


@dataclass(frozen=True)
class ModelVariable:
    predictor: Predictor
    name: str
    column: int  # -1 for the party
    categorical: bool = False
    reference: Label | None = None

    @property
    def term(self) -> Term:
        return self.predictor.term


@dataclass(frozen=True)
class Variables:
    predictors: list[ModelVariable]  # the formula's, and then those that only help to impute
    outcome: ModelVariable
    offset: ModelVariable | None
    times: list[ModelVariable]
    weights: ModelVariable | None

    @property
    def time_places(self) -> range:
        return range(first := len(self.predictors) + 1 + bool(self.offset), first + len(self.times))

    @property
    def every(self) -> list[ModelVariable]:
        return [*self.predictors, self.outcome, *filter(None, [self.offset, *self.times, self.weights])]


def named(table: Table, predictor: Predictor) -> ModelVariable:
    column = table.column_of(predictor.term)
    return ModelVariable(predictor, PARTY if column < 0 else table.columns.names[column], column)


def _number(table: Table, predictor: Predictor | None, what: str) -> ModelVariable | None:
    found = named(table, predictor) if predictor else None
    if found and (found.column < 0 or table.columns.text[found.column]):
        raise UsageError(f"{what} must be numbers, and {found.name!r} is not")
    return found


def weights_of(table: Table, name: str | None) -> ModelVariable | None:
    return _number(table, Predictor(Term(column=name)) if name else None, "weights")


def time_of(table: Table, predictor: Predictor) -> ModelVariable:
    found = _number(table, predictor, "a time")
    assert found
    if table.columns.dated[found.column]:
        raise UsageError(
            f"the time {found.name!r} is a date; give a difference, as in Surv(left - entered, died)"
        )
    return found


def _outcome(family: str, table: Table, predictor: Predictor) -> ModelVariable:
    """Of a column of truth values, the event goes without saying."""
    found = named(table, predictor)
    if (
        family in ("binomial", "cox")
        and found.term.is_plain
        and found.column >= 0
        and table.columns.text[found.column]
    ):
        labels = table.labels(found.column)
        has_others = np.array([labels is None or any(label not in TRUTH for label in labels)])
        if table.columns.holds[found.column] == "truth" or not table.pool.any(has_others)[0]:
            found = replace(
                found, predictor=replace(predictor, term=found.term.model_copy(update={"levels": ("true",)}))
            )
    if (term := found.term).is_event and family not in ("binomial", "cox"):
        raise UsageError(f"an event as the outcome needs the binomial family, not {family}")
    if not term.is_event and (term.edges or found.column < 0 or table.columns.text[found.column]):
        raise UsageError(
            f"the outcome {found.name!r} is not a number: say which of its levels are the event, "
            'as in COLUMN=LEVEL, Event(column, level) or, in a formula, column == "level"'
        )
    return replace(found, categorical=term.is_event)


def event_of(table: Table, predictor: Predictor) -> ModelVariable:
    """That ends a time at risk."""
    return _outcome("cox", table, predictor)


def model_variables(request: ModelRequest[Any, Any], formula: Formula, table: Table) -> Variables:
    references = {name_key(name): level for name, level in (request.reference or {}).items()}
    nominal, predictors = {*map(name_key, request.nominal), *references}, []
    # The time is half of a survival model's outcome, which imputations must not leave out.
    helpers = [
        *(Predictor(Term(column=n)) for n in request.auxiliary),
        *formula.times[-1:] * bool(request.imputations),
    ]
    for predictor in (*formula.variables, *helpers):
        key = name_key((found := named(table, predictor)).name)
        categorical = predictor.categorical or found.column < 0 or not found.term.is_plain or key in nominal
        categorical = categorical or bool(table.columns.categorical[found.column])
        if categorical and predictor.spline:
            raise UsageError(f"{predictor.spline.name} needs numbers, and {found.name!r} has levels")
        reference = references.get(key) if predictor.reference is None else predictor.reference
        predictors.append(replace(found, categorical=categorical, reference=reference))
    outcome = _outcome(request.used_family, table, formula.outcome)
    names = [variable.name for variable in (*predictors, outcome)]
    alike = [(v.name, v.predictor.spline, v is outcome or v.term.is_plain) for v in (*predictors, outcome)]
    alike += [(outcome.name, None, False)]
    for name in {form[0] for form in alike if alike.count(form) > 1}:
        raise UsageError(f"the column {name!r} is in the model twice")
    for name in nominal - set(map(name_key, names)):
        raise UsageError(f"{name!r} is given as nominal or with a reference, but is not in the model")
    if outcome.term.is_event and name_key(outcome.name) in references:
        raise UsageError(f"the outcome {outcome.name!r} takes no reference")
    offset, times = (
        _number(table, formula.offset, "an offset"),
        [time_of(table, time) for time in formula.times],
    )
    return Variables(predictors, outcome, offset, times, weights_of(table, request.weights))
