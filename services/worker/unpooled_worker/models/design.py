"""A model's terms on the pooled rows: the levels that there are, their coding, and the terms' names."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from typing import NamedTuple, Self

import numpy as np

from unpooled.analyses.models import INTERCEPT
from unpooled.analyses.splines import pieces
from unpooled.protocol.errors import DataError, LimitError, UsageError
from unpooled.protocol.formulas import MAX_PARAMETERS, Formula
from unpooled.protocol.terms import Label, Term, written
from unpooled_worker.aggregates.products import top_of, tops_of
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import TRUTH, Coder, Factor, slot_of
from unpooled_worker.tables.grouping import factors, people_at
from unpooled_worker.tables.rows import Rows

from .matrix import DesignMatrix, Pieces
from .variables import ModelVariable, Variables

_SPLINE_BITS = 40  # beyond its boundaries, a spline can be so much larger than 1
_IMPUTED_BITS = 8  # and imputed values than those that are known


class Coding(NamedTuple):
    """Of a variable with levels."""

    factor: Factor
    rows: Integers  # by code
    present: list[int]
    base: int
    misplaced: bool  # its stated reference has too few people, and so is not used

    def label(self, code: int) -> str:
        labels = self.factor.labels
        hidden = [each for each in self.present if labels[each] is None and each != self.base]
        label = labels[code]
        return (
            f"withheld {hidden.index(code) + 1 if code in hidden else 0}" if label is None else written(label)
        )


class TermPart(NamedTuple):
    """What one variable gives to a coefficient."""

    variable: int
    code: int
    name: str
    contrast: bool = False  # it is compared with the reference


@dataclass(frozen=True)
class Design:
    """Its lists and arrays have a place for the intercept, each coefficient and the outcome."""

    rows: Rows
    formula: Formula
    variables: Variables
    matrix: DesignMatrix
    codings: dict[int, Coding]
    parts: list[tuple[TermPart, ...]]
    terms: Integers  # each one's place among the formula's terms; -1 for the intercept
    tops: Integers  # of a grid for the values
    profile: Profile  # of the numeric variables
    runs: dict[int, int]  # by variable, its place in `profile`

    @classmethod
    def of(
        cls,
        formula: Formula,
        variables: Variables,
        rows: Rows,
        knots: Mapping[int, Floats],
        imputing: bool,
        picked: Hashable,
    ) -> Self:
        """`picked` stands for the way in which the rows were picked."""
        every, outcome = variables.every, len(variables.predictors)
        runs = dict(
            zip((at for at, variable in enumerate(every) if not variable.categorical), count(), strict=False)
        )
        columns = np.array([every[at].column for at in runs], np.int64)
        levelled = {at: variable for at, variable in enumerate(every) if variable.categorical}
        key, watched = (tuple(v.term for v in levelled.values()), picked), rows.table.limits.watched_levels

        def profiled() -> Profile:
            found = rows.profile(rows.values(columns), 3 if imputing or watched else 2, 2 * imputing)
            _ = watched and found.levels  # now, while other rounds are under way
            return found

        profile, counted = rows.table.pool.together(
            profiled,
            lambda: rows.table.remembered(key, lambda: counted_factors(rows, [*key[0]])) if levelled else [],
        )
        for run in np.flatnonzero(profile.moments.infinite.any(axis=0)).tolist():
            raise DataError(f"the column {every[[*runs][run]].name!r} has an infinite value")
        if variables.weights and profile.negative[-1]:
            raise DataError(f"the weights {variables.weights.name!r} have a negative value")
        codings = {
            at: _coding(
                variable,
                factor,
                own,
                people,
                0 if at == outcome else rows.table.limits.min_people,
                at == outcome,
            )
            for (at, variable), (factor, own, people) in zip(levelled.items(), counted, strict=True)
        }
        parts: list[tuple[TermPart, ...]] = [()]
        terms = [-1]
        for place, own in enumerate(_coded_terms(formula, every, codings)):
            parts, terms = parts + own, terms + [place] * len(own)
        name = (
            codings[outcome].factor.title
            if outcome in codings and not variables.outcome.predictor.sql
            else variables.outcome.name
        )
        parts.append((TermPart(outcome, int(outcome in codings), name),))
        splines = {at: Pieces(its, *pieces(its.tolist())) for at, its in knots.items()}
        matrix = DesignMatrix(
            [slot_of(rows.slots, variable.column) for variable in every],
            {at: coding.factor.coder for at, coding in codings.items()},
            splines,
            [tuple((part.variable, part.code) for part in own) for own in parts],
            outcome + 1 if variables.offset else None,
            len(every) - 1 if variables.weights else None,
        )
        lengths = tops_of(profile.moments).tolist()
        sizes = {at: lengths[run] + _IMPUTED_BITS * imputing for at, run in runs.items()}
        sizes |= dict.fromkeys(splines, _SPLINE_BITS)
        tops = np.array([sum(sizes.get(part.variable, 0) for part in own) + top_of(1) for own in parts])
        design = cls(
            rows,
            formula,
            variables,
            matrix,
            codings,
            parts,
            np.array([*terms, len(formula.terms)]),
            tops,
            profile,
            runs,
        )
        if len({*(names := design.names[:-1])}) < len(names):
            raise UsageError(
                f"two terms would have the name {max(names, key=names.count)!r}; rename the column"
            )
        return design

    @property
    def names(self) -> list[str]:
        return [":".join(part.name for part in own) or INTERCEPT for own in self.parts]

    @property
    def width(self) -> int:
        return len(self.parts) - 1

    @property
    def fitted(self) -> Flags:
        """The intercept has its row even where the model has none."""
        return (np.arange(self.width) > 0) | (self.formula.intercept and not self.formula.times)

    @property
    def count(self) -> int:
        """The rows that have a weight."""
        return self.rows.count - int(self.profile.zeros[-1] if self.variables.weights else 0)

    @property
    def numeric(self) -> Integers:
        """For each that is a numeric variable as it is, its place in `profile`; else -1."""
        plain = [own[0].variable if len(own) == 1 else -1 for own in self.parts]
        return np.array([-1 if at in self.matrix.splines else self.runs.get(at, -1) for at in plain])

    def having(self, variable: int) -> Flags:
        """The coefficients that it is part of."""
        return np.array([any(part.variable == variable for part in own) for own in self.parts[:-1]])

    def standing_for(self, variable: int, code: int) -> Flags:
        """The coefficient that rests on a level's people. Each rests on the reference's, so any will do."""
        coding = self.codings[variable]
        if code == coding.base:
            code = max({*coding.present} - {code}, key=lambda other: (coding.rows[other], other))
        return np.array(
            [[(p.variable, p.code) for p in own] == [(variable, code)] for own in self.parts[:-1]]
        )

    def title(self, variable: int) -> str:
        found = self.variables.every[variable]
        spline = found.predictor.spline
        return (
            self.codings[variable].factor.title
            if variable in self.codings
            else spline.name
            if spline
            else found.name
        )

    @property
    def reference(self) -> dict[str, Label]:
        compared = {
            part.variable
            for own in self.parts
            for part in own
            if part.contrast and part.name != self.title(part.variable)
        }
        labels = {
            self.title(at): self.codings[at].factor.labels[self.codings[at].base] for at in sorted(compared)
        }
        return {name: label for name, label in labels.items() if label is not None}


def _coded_terms(
    formula: Formula, every: list[ModelVariable], codings: dict[int, Coding]
) -> Iterator[list[tuple[TermPart, ...]]]:
    """As R codes them: a variable lacks its reference where the term without it is in the model already."""

    def parts(at: int, contrast: bool) -> list[TermPart]:
        variable = every[at]
        if spline := variable.predictor.spline:
            return [TermPart(at, number, f"{spline.name}[{number + 1}]") for number in range(spline.df)]
        if not (coding := codings.get(at)):
            return [TermPart(at, 0, variable.name)]
        title, bare = coding.factor.title, variable.term.is_event and contrast and not coding.base
        codes = [code for code in coding.present if code != coding.base or not contrast]
        return [
            TermPart(at, code, title if bare else f"{title}[{coding.label(code)}]", contrast)
            for code in codes
        ]

    constant, total = formula.intercept, 1
    for place, term in enumerate(formula.terms):
        choices = []
        for at in term:
            rest = {*term} - {at}
            choices.append(
                parts(at, any(rest <= {*earlier} for earlier in formula.terms[:place]) if rest else constant)
            )
        constant |= len(term) == 1 and term[0] in codings
        if (total := total + int(np.prod([*map(len, choices)], dtype=float))) > MAX_PARAMETERS:
            raise LimitError(
                f"the model has at least {total:,} parameters, past the limit of {MAX_PARAMETERS}"
            )
        yield [own[::-1] for own in product(*choices[::-1])]


def _coding(
    variable: ModelVariable, factor: Factor, rows: Integers, people: Integers, least: int, is_outcome: bool
) -> Coding:
    present = np.flatnonzero(people[:-1]).tolist()
    if len(present) < 2:
        raise DataError(f"{factor.title!r} is the same in every complete row")
    # Every other term of the variable would rest on a rare reference's people.
    usable = [code for code in present if people[code] >= least] or present
    stated = _stated_reference(variable, factor, present)
    base = 0 if is_outcome else stated if stated in usable else usable[0]
    return Coding(factor, rows, present, base, stated not in (None, base))


def _count_codes(page: Page, coders: list[tuple[int, Coder]]) -> Integers:
    return np.concatenate([np.bincount(c.of(page.column(slot)), minlength=c.size) for slot, c in coders])


def counted_factors(rows: Rows, terms: list[Term]) -> list[tuple[Factor, Integers, Integers]]:
    """With the rows and the people at each code."""
    found = [factor for factor, _ in factors(rows, terms)]
    coders = [(slot_of(rows.slots, factor.column), factor.coder) for factor in found]
    ends = np.cumsum([factor.coder.size for factor in found])
    pooled = rows.table.pool.sum(sum(rows.map(_count_codes, coders), np.zeros(ends[-1], np.int64)))
    counts = np.split(pooled, ends[:-1])
    every = zip(found, counts, people_at(rows, found, counts), strict=True)
    return [
        (factor.counted(people, rows.table.limits.min_people), own, people) for factor, own, people in every
    ]


def _stated_reference(variable: ModelVariable, factor: Factor, present: list[int]) -> int | None:
    """Its code; -1 if it may be one of the levels whose labels are withheld."""
    if (wanted := variable.reference) is None:
        return None
    codes = {written(label): code for code in present if (label := factor.labels[code]) is not None}
    if wanted not in factor.labels and str(wanted).lower() in TRUTH:
        wanted = str(wanted).lower()
    if not any(isinstance(label, str) for label in factor.labels):
        with suppress(ValueError, OverflowError):
            wanted = float(TRUTH.get(wanted, wanted))
    if written(wanted) not in codes and None not in factor.labels:
        raise UsageError(f"the reference for {variable.name!r} is not a level of its complete rows")
    return codes.get(written(wanted), -1)
