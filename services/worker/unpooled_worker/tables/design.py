"""A model's terms, as a matrix of its complete rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unpooled.analyses.glm import MAX_PARAMETERS, Glm
from unpooled.protocol.errors import DataError, LimitError, UsageError
from unpooled.protocol.requests import held_terms
from unpooled.protocol.terms import PARTY, Label, Term, written
from unpooled_worker.aggregates.products import chunks, top_of, tops_of
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.sources.source import name_key

from .coding import TRUTH, Coder, Factor, slot_of
from .grouping import factors, people_at
from .rows import Rows
from .table import Table

INTERCEPT = "intercept"


@dataclass(frozen=True)
class ModelVariable:
    term: Term
    name: str
    column: int  # -1 for the party
    categorical: bool


@dataclass(frozen=True)
class DesignMatrix:
    """Makes a page's rows into the intercept, each predictor's terms, and the outcome."""

    slots: list[int]
    coded: dict[int, tuple[Coder, Integers]]  # for a categorical variable, the code that each term stands for
    width: int

    def chunks(self, page: Page) -> Iterator[Floats]:
        for values in chunks(page, self.slots, self.width):
            design, at = np.empty((self.width, values.shape[1])), 1
            design[0] = 1
            for place, row in enumerate(values):
                coding = self.coded.get(place)
                terms = coding[0].of(row) == coding[1][:, None] if coding else row[None]
                design[at : at + len(terms)], at = terms, at + len(terms)
            yield design


@dataclass(frozen=True)
class Design:
    """Its arrays have a place for the intercept, each term and the outcome."""

    rows: Rows
    count: int
    matrix: DesignMatrix
    names: list[str]
    reference: dict[str, Label]
    tops: Integers  # of a grid for the term's values
    variables: Integers  # the term's variable; -1 for the intercept
    numeric: Integers  # the term's place in `profile`, or -1
    profile: Profile  # of the numeric variables
    profiled: Integers  # their columns
    misplaced: Integers  # the variables whose stated reference has too few people, and so is not used
    levels: list[tuple[int, Label | None]]  # as `Fitted` has them

    @classmethod
    def of(cls, request: Glm, rows: Rows, count: int, variables: list[ModelVariable]) -> Self:
        numeric = [variable for variable in variables if not variable.categorical]
        profiled = np.array([variable.column for variable in numeric], np.int64)
        profile = rows.profile(rows.values(profiled), 3)
        for at in np.flatnonzero(profile.moments.infinite.any(axis=0)).tolist():
            raise DataError(f"the column {numeric[at].name!r} has an infinite value")
        levels = iter(_counted_factors(rows, [v.term for v in variables if v.categorical]))
        numeric_tops = tops_of(profile.moments).tolist()
        terms, coded, reference, misplaced = [(INTERCEPT, top_of(1), -1, -1)], {}, {}, []
        named: list[tuple[int, Label | None]] = []
        for place, variable in enumerate(variables):
            if not variable.categorical:
                named.append((place, None))
                at = numeric.index(variable)
                terms.append((variable.name, numeric_tops[at], place, at))
                continue
            factor, counts = next(levels)
            present = np.flatnonzero(counts).tolist()
            if len(present) < 2:
                raise DataError(f"{factor.title!r} is the same in every complete row")
            # Every other term of the variable would rest on a rare reference's people.
            usable = [code for code in present if counts[code] >= rows.table.limits.min_people] or present
            stated = _stated_reference(request, variable, factor, present)
            base = 0 if variable is variables[-1] else stated if stated in usable else usable[0]
            misplaced += [place] * (stated not in (None, base))
            others = [code for code in present if code != base]
            coded[place] = factor.coder, np.array(others)
            names, labels = [factor.title], list[Label | None]([None])
            if base or not variable.term.is_event:
                hidden = iter(range(1, len(others) + 1))
                labels = [factor.labels[code] for code in others]
                names = [
                    f"{factor.title}[{f'withheld {next(hidden)}' if x is None else written(x)}]"
                    for x in labels
                ]
                if (label := factor.labels[base]) is not None:
                    reference[factor.title] = label
            named += [(place, label) for label in labels]
            terms += [(name, top_of(1), place, -1) for name in names]
        names, *numbers = map(list, zip(*terms, strict=True))
        if len(names) - 1 > MAX_PARAMETERS:
            raise LimitError(
                f"the model has {len(names) - 1:,} parameters, past the limit of {MAX_PARAMETERS}"
            )
        if len(set(names[:-1])) < len(names) - 1:
            raise UsageError(
                f"two terms would have the name {max(names, key=names.count)!r}; rename the column"
            )
        matrix = DesignMatrix([slot_of(rows.slots, v.column) for v in variables], coded, len(names))
        tops, places, runs = map(np.array, numbers)
        return cls(
            rows,
            count,
            matrix,
            names,
            reference,
            tops,
            places,
            runs,
            profile,
            profiled,
            np.array(misplaced, int),
            named[:-1],
        )


def _count_codes(page: Page, coders: list[tuple[int, Coder]]) -> Integers:
    return np.concatenate([np.bincount(c.of(page.column(slot)), minlength=c.size) for slot, c in coders])


def _counted_factors(rows: Rows, terms: list[Term]) -> list[tuple[Factor, Integers]]:
    """With the people at each code."""
    if not (found := factors(rows, terms)):
        return []
    coders = [(slot_of(rows.slots, factor.column), factor.coder) for factor in found]
    ends = np.cumsum([factor.coder.size for factor in found])
    counts = rows.table.pool.sum(sum(rows.map(_count_codes, coders), np.zeros(ends[-1], np.int64)))
    pairs = zip(found, people_at(rows, found, np.split(counts, ends[:-1])), strict=True)
    return [(factor.counted(its, rows.table.limits.min_people), its) for factor, its in pairs]


def _stated_reference(
    request: Glm, variable: ModelVariable, factor: Factor, present: list[int]
) -> int | None:
    """Its code; -1 if it may be one of the levels whose labels are withheld."""
    for name, wanted in (request.reference or {}).items():
        if name_key(name) == name_key(variable.name):
            codes = {written(label): code for code in present if (label := factor.labels[code]) is not None}
            if wanted not in factor.labels and str(wanted).lower() in TRUTH:
                wanted = str(wanted).lower()
            if not any(isinstance(label, str) for label in factor.labels):
                with suppress(ValueError, OverflowError):
                    wanted = float(TRUTH.get(wanted, wanted))
            if written(wanted) not in codes and None not in factor.labels:
                raise UsageError(f"the reference for {variable.name!r} is not a level of its complete rows")
            return codes.get(written(wanted), -1)
    return None


def _outcome(request: Glm, table: Table) -> Term:
    """Of a column of truth values, the event goes without saying."""
    (term,) = held_terms(request.outcome)
    if request.family == "binomial" and term.is_plain and term.column != PARTY:
        labels = table.agreed.labels[column := table.column_of(term)]
        has_others = labels is None or not set(labels) <= TRUTH.keys()
        if table.columns.text[column] and not table.pool.any(np.array([has_others]))[0]:
            return term.model_copy(update={"levels": ("true",)})
    return term


def model_variables(request: Glm, table: Table) -> list[ModelVariable]:
    """The predictors, and then the outcome."""
    columns, variables, references = table.columns, [], [*map(name_key, request.reference or ())]
    nominal = {*map(name_key, request.nominal), *references}
    for term in (*held_terms(request.predictors), _outcome(request, table)):
        column = table.column_of(term)
        name = PARTY if column < 0 else columns.names[column]
        categorical = (
            column < 0 or not term.is_plain or name_key(name) in nominal or columns.categorical[column]
        )
        variables.append(ModelVariable(term, name, column, bool(categorical)))
    names, outcome = [variable.name for variable in variables], variables[-1]
    for name in {name for name in names if names.count(name) > 1}:
        raise UsageError(f"the column {name!r} is in the model twice")
    for name in nominal - set(map(name_key, names)):
        raise UsageError(f"{name!r} is given as nominal or with a reference, but is not in the model")
    if outcome.term.is_event and request.family != "binomial":
        raise UsageError(f"an event as the outcome needs the binomial family, not {request.family}")
    if not outcome.term.is_event and (
        outcome.term.edges or outcome.column < 0 or columns.text[outcome.column]
    ):
        raise UsageError(
            f"the outcome {outcome.name!r} is not a number: say which of its levels are the event, "
            "as in COLUMN=LEVEL or Event(column, level)"
        )
    if outcome.term.is_event and name_key(outcome.name) in references:
        raise UsageError(f"the outcome {outcome.name!r} takes no reference")
    return [*variables[:-1], replace(outcome, categorical=outcome.term.is_event)]
