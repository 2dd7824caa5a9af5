"""A model's terms, and the rules on which models may be fitted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.requests import MAX_PARAMETERS, Glm
from unpooled.protocol.terms import PARTY, Label, Term, written
from unpooled_worker.aggregates.products import chunks, top_of, tops_of
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.sorted_scan import Floats, Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.disclosure.columns import Flags, Screened, first
from unpooled_worker.disclosure.counts import counts_withheld, few_incomplete, means_withheld, own_constant
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.kinds import COLUMNS
from unpooled_worker.storage.page import Page

from .factors import TRUTH, column_of, require_rows
from .grouping import LACKED, OWN_FIGURES, Grouping, leaves_party_out, objected
from .partition import Coder, Partition
from .schema import ABSENT, listed
from .table import Job

INTERCEPT = "intercept"
_REMEDY = "leave it out, use an event or bins of it, or ask the parties to cap or merge its rare values"


@dataclass(frozen=True)
class Variable:
    term: Term
    name: str
    column: int  # -1 for the party
    slot: int
    categorical: bool


@dataclass(frozen=True)
class Matrix:
    """Makes a page's complete rows into the intercept, each predictor's terms, and the outcome."""

    slots: list[int]
    gaps: bool  # whether any row may be incomplete
    coded: dict[int, tuple[Coder, Integers]]  # for a categorical variable: by term and code, 0 or 1
    width: int

    def chunks(self, page: Page) -> Iterator[Floats]:
        for values in chunks(page, self.slots, self.width):
            if self.gaps:
                values = values[:, ~np.isnan(values).any(axis=0)]
            design, at = np.empty((self.width, values.shape[1])), 1
            design[0] = 1
            for place, row in enumerate(values):
                coding = self.coded.get(place)
                terms = coding[1][:, coding[0].of(row)] if coding else row[None]
                design[at : at + len(terms)], at = terms, at + len(terms)
            if values.size:
                yield design


@dataclass(frozen=True)
class Design:
    matrix: Matrix
    outcome: str
    terms: list[str]
    reference: dict[str, Label]
    tops: Integers  # of a grid for each term and the outcome
    rows: int

    @classmethod
    def of(cls, request: Glm, job: Job) -> Self:
        """Refuses a model that the rules do not allow."""
        require_rows(job, "a regression")
        variables = _variables(request, job)
        slots = [variable.slot for variable in variables]
        numeric = [variable for variable in variables if not variable.categorical]
        profile = Profile(
            ColumnValues.of(job.data, np.array([v.column for v in numeric], np.int64)), job.pool, 2
        )
        for at in np.flatnonzero(profile.moments.infinite.any(axis=0)):
            raise DataError(f"the column {numeric[at].name!r} has an infinite value")
        gaps = len(numeric) < len(variables) or bool(profile.missing.any())
        own, rows = _complete_rows(request, job, variables, gaps)

        levels = {v.name: Grouping.of(job, (), [v.term], slots) for v in variables if v.categorical}
        numeric_tops = iter(tops_of(profile.moments).tolist())
        terms, tops, coded, reference = [INTERCEPT], [top_of(1)], {}, {}
        for place, variable in enumerate(variables):
            if not (grouping := levels.get(variable.name)):
                terms.append(variable.name)
                tops.append(next(numeric_tops))
                continue
            labels, title = [key[0] for key in grouping.keys], grouping.titles[0]
            if len(labels) < 2:
                raise DataError(f"{title!r} is the same in every complete row")
            base = _reference(request, variable, labels)
            others = np.delete(np.arange(len(labels)), base)
            groups = np.append(grouping.group_of, -1)[grouping.cells.parts]
            coded[place] = grouping.cells.coders[0], (groups == others[:, None]).astype(np.int64)
            if variable.term.is_event and not base:
                terms.append(title)
            else:
                terms += [f"{title}[{written(labels[at])}]" for at in others]
                reference[title] = labels[base]
            tops += [top_of(1)] * len(others)

        *terms, outcome = terms
        _check_size(job, terms, rows)
        _screen_figures(request, job, variables, levels, Partition((), slots, np.zeros(1, np.int64), 1), own)
        return cls(Matrix(slots, gaps, coded, len(tops)), outcome, terms, reference, np.array(tops), rows)


def _outcome(request: Glm, job: Job) -> Term:
    """Of a column of truth values, the event goes without saying."""
    term, agreed = request.outcome, job.data.agreed
    if request.family == "binomial" and term.is_plain and term.column != PARTY:
        labels = agreed.labels[column := column_of(job, term.column)]
        has_others = labels is None or not set(labels) <= TRUTH.keys()
        if agreed.columns.text[column] and not job.pool.any(np.array([has_others]))[0]:
            return term.model_copy(update={"levels": ("true",)})
    return term


def _variables(request: Glm, job: Job) -> list[Variable]:
    """The predictors, and then the outcome."""
    agreed, variables = job.data.agreed, []
    nominal = {name_key(name) for name in (*request.nominal, *request.reference)}
    for term in (*request.predictors, _outcome(request, job)):
        if term.column == PARTY:
            variables.append(Variable(term, PARTY, -1, ABSENT, True))
            continue
        column = column_of(job, term.column)
        name = agreed.columns.names[column]
        categorical = (
            not term.is_plain or name_key(name) in nominal or agreed.columns.types[column] != "scale"
        )
        variables.append(Variable(term, name, column, int(agreed.slots[column]), categorical))
    names, outcome = [variable.name for variable in variables], variables[-1]
    for name in {name for name in names if names.count(name) > 1}:
        raise UsageError(f"the column {name!r} is in the model twice")
    for name in nominal - set(map(name_key, names)):
        raise UsageError(f"{name!r} is given as nominal or with a reference, but is not in the model")
    if outcome.term.is_event and request.family != "binomial":
        raise UsageError(f"an event as the outcome needs the binomial family, not {request.family}")
    if not outcome.term.is_event and (
        outcome.term.edges or outcome.column < 0 or agreed.columns.text[outcome.column]
    ):
        raise UsageError(
            f"the outcome {outcome.name!r} is not a number: say which of its levels are the event, "
            "as in COLUMN=LEVEL or Event(column, level)"
        )
    if outcome.term.is_event and name_key(outcome.name) in map(name_key, request.reference):
        raise UsageError(f"the outcome {outcome.name!r} takes no reference")
    return [*variables[:-1], replace(outcome, categorical=outcome.term.is_event)]


def _reference(request: Glm, variable: Variable, labels: list[Label]) -> int:
    for name, wanted in request.reference.items():
        if name_key(name) == name_key(variable.name):
            if wanted not in labels and str(wanted).lower() in TRUTH:
                wanted = str(wanted).lower()
            if not isinstance(labels[0], str):
                with suppress(ValueError, OverflowError):
                    wanted = float(TRUTH.get(wanted, wanted))
            if written(wanted) not in (spellings := [*map(written, labels)]):
                raise UsageError(f"the reference for {variable.name!r} is not a level of its complete rows")
            return spellings.index(written(wanted))
    return 0


def _faults(page: Page, slots: list[int]) -> Integers:
    """For each row: 0 if it is complete, 1 if it lacks several values, or 2 plus the place of the one."""
    faults = np.zeros(page.rows, np.int64)
    for at, slot in enumerate(slots, 2):
        missing = np.isnan(page.column(slot))
        faults[missing] = np.where(faults[missing], 1, at)
    return faults


def _page_gaps(page: Page, slots: list[int], family: str) -> Integers:
    """The rows with each fault, and the complete ones with a bad outcome."""
    faults = _faults(page, slots)
    y = page.column(slots[-1])[faults == 0]
    bad = {"binomial": (y != 0) & (y != 1), "poisson": (y < 0) | (y % 1 != 0)}.get(family, y[:0])
    return np.append(np.bincount(faults, minlength=len(slots) + 2), np.count_nonzero(bad))


def _page_gaps_by(page: Page, slots: list[int], cells: Partition) -> Integers:
    table = np.zeros((cells.size + 1, len(slots) + 2), np.int64)
    np.add.at(table, (cells.of(page), _faults(page, slots)), 1)
    return table[:-1]


def _left_out(faults: Integers) -> Integers:
    """From the rows with each fault: those left out through each column alone, and then in all."""
    return np.concatenate([faults[..., 2:], faults[..., 1:].sum(axis=-1, keepdims=True)], axis=-1)


def _culprits(variables: list[Variable], flags: Flags) -> str:
    return (
        listed([repr(v.name) for v, flag in zip(variables, flags[:-1], strict=False) if flag]) or "the model"
    )


def _require_many(job: Job, variables: list[Variable], left: Integers, within: str = "") -> None:
    least = job.rules.min_incomplete
    few = np.asarray(np.atleast_2d((left > 0) & (left < least)).any(axis=0))
    if few.any():
        raise PolicyError(
            f"{_culprits(variables, few)}{within}: {few_incomplete(least)}; fit the model without the "
            "column, or ask the parties to complete or remove those rows"
        )


def _complete_rows(request: Glm, job: Job, variables: list[Variable], gaps: bool) -> tuple[int, int]:
    """This party's, and the pooled."""
    rules, outcome = job.rules, variables[-1]
    slots = [variable.slot for variable in variables[0 if gaps else -1 :]]
    pages = job.data.map(COLUMNS, _page_gaps, slots, "" if outcome.categorical else request.family)
    counts = sum(pages, np.zeros(len(slots) + 3, np.int64))
    own, own_left = int(counts[0]), _left_out(counts[:-1])
    totals = job.pool.sum(np.append([own, counts[-1] > 0, own > 0], own_left))
    (rows, bad, holders), left = totals[:3].tolist(), totals[3:]
    _require_many(job, variables, left)
    if not rows:
        raise DataError("no row has a value in every column of the model")
    if holders < rules.min_parties:
        raise PolicyError(
            f"fewer than {rules.min_parties} parties have complete rows (min_parties); "
            "leave out the columns that some parties lack"
        )
    if (lacked := objected(job, leaves_party_out(job, own, own_left, left))).any():
        raise PolicyError(f"{_culprits(variables, lacked)}: {LACKED}; or fit the model without the column")
    if bad:
        needed = (
            "0 or 1; say which of its levels are the event" if request.family == "binomial" else "a count"
        )
        raise DataError(f"the {request.family} outcome {outcome.name!r} has a value that is not {needed}")
    return own, rows


def _check_size(job: Job, terms: list[str], rows: int) -> None:
    if len(terms) > MAX_PARAMETERS:
        raise LimitError(f"the model has {len(terms):,} parameters, past the limit of {MAX_PARAMETERS}")
    if len(set(terms)) < len(terms):
        raise UsageError(f"two terms would have the name {max(terms, key=terms.count)!r}; rename the column")
    if rows < (each := job.rules.rows_per_parameter) * len(terms):
        raise PolicyError(
            f"the policy needs {each} complete rows for each of the {len(terms)} parameters "
            "(rows_per_parameter); use fewer predictors"
        )


def _screen_figures(
    request: Glm,
    job: Job,
    variables: list[Variable],
    levels: dict[str, Grouping],
    complete: Partition,
    own: int,
) -> None:
    """A model holds the moments of its numbers, and their means and counts by each categorical variable."""
    rules = job.rules
    if rules.min_count <= 1 and rules.dominance == 1 and rules.per_party:
        return
    numeric = [variable for variable in variables if not variable.categorical]
    columns = np.array([variable.column for variable in numeric], np.int64)
    overall = Screened(ColumnValues.of(job.data, columns), job.pool, rules, 2)
    used = Screened(complete.bags(job, columns, np.array([own])), job.pool, rules, 2)
    reasons = first(overall.moment_reasons("variance"), used.moment_reasons("variance"))
    marked = objected(job, own_constant(used.profile))
    for variable, reason, marks in zip(numeric, reasons, marked, strict=True):
        if marks and variable is not variables[-1]:
            raise PolicyError(f"{variable.name!r} is constant within a party: {OWN_FIGURES}")
        if reason:
            raise PolicyError(
                f"a model with {variable.name!r} is withheld with its variance: {reason}; {_REMEDY}"
            )
    if rules.min_count <= 1:
        return

    groupings = levels | {
        variable.name: Grouping.of(job, (), [variable.term], complete.required)
        for variable, few in zip(numeric, used.could_group, strict=True)
        if few
    }
    outcome = variables[-1]
    # With a continuous predictor, unknown weights keep the predictors' own table from being solved for.
    weighted = request.family != "gaussian" and any(v.name not in groupings for v in variables[:-1])
    for name, grouping in groupings.items():
        # Such a model holds each level's sums, and those over all of the level's rows are known too.
        if not weighted and request.family != "binomial" and (name in levels or len(grouping.keys) == 2):
            cells, slots = replace(grouping.cells, required=()), [*complete.required]
            none = np.zeros((cells.size, len(slots) + 2), np.int64)
            faults = job.pool.sum(sum(job.data.map(COLUMNS, _page_gaps_by, slots, cells), none))
            _require_many(job, variables, _left_out(grouping.per_group(faults)), f", in a level of {name!r}")
        others = [v for v in variables if v.name != name and v.column >= 0]
        others = [v for v in others if not weighted or outcome.name in (name, v.name)]
        for variable, reason in zip(others, _by_group(grouping, others, groupings), strict=True):
            if reason:
                raise PolicyError(
                    f"the model is withheld with the figures of {variable.name!r} by {name!r}: {reason}; "
                    + _REMEDY
                )


def _by_group(grouping: Grouping, variables: list[Variable], groupings: dict[str, Grouping]) -> list[str]:
    """Why a variable's mean, or its counts, would be withheld in one of the groups."""
    numeric = [variable.column for variable in variables if not variable.categorical]
    means = iter(means_withheld(grouping, np.array(numeric, np.int64)) if numeric else ())
    return [
        counts_withheld(grouping, groupings[variable.name]) if variable.categorical else next(means)
        for variable in variables
    ]
