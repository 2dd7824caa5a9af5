"""A column's values as a few codes that mean the same at every party, and rows as parts by those codes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.errors import LimitError, UsageError
from unpooled.protocol.terms import PARTY, Label, Range, Term
from unpooled.protocol.types import days_of
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page

from .schema import ABSENT
from .table import Table

TRUTH: dict[Label, Label] = {"false": 0, "true": 1}


@dataclass(frozen=True)
class Coder:
    """A value with k edges at or below it has `codes[k]`. The last code is for a missing value."""

    size: int
    edges: Floats
    codes: Integers

    @classmethod
    def cutting(cls, edges: Any) -> Self:
        return cls(len(edges) + 2, np.array(edges, float), np.arange(len(edges) + 1))

    @classmethod
    def listing(cls, size: int, values: Any, codes: Any, other: int) -> Self:
        """Each of the values has its code, and any other value `other`."""
        order = np.argsort(values)
        values = np.array(values, float)[order]
        with np.errstate(over="ignore"):
            edges = np.array([values, np.where(values == np.inf, np.nan, np.nextafter(values, np.inf))]).T
        listed = np.full(edges.size + 1, other)
        listed[1::2] = np.array(codes, np.int64)[order]
        return cls(size, edges.ravel(), listed)

    @classmethod
    def of_labels(
        cls, size: int, codes: dict[Label, int], own_labels: Iterable[str] | None, other: int
    ) -> Self:
        """`own_labels` has what this party's values stand for, or is None in a column of numbers or dates."""
        if own_labels is None:
            held = {days_of(x) if isinstance(x, str) else x: code for x, code in codes.items()}
        else:
            held = {at: codes[x] for at, x in enumerate(own_labels) if x in codes}
        return cls.listing(size, [*held], [*held.values()], other)

    @property
    def listed(self) -> tuple[Floats, Integers]:
        """The values of a listing, in order, and their codes."""
        return self.edges[::2], self.codes[1::2]

    def of(self, values: Floats) -> Integers:
        return np.where(np.isnan(values), self.size - 1, self.codes[self.edges.searchsorted(values, "right")])


@dataclass(frozen=True)
class Factor:
    column: int  # -1 for the party
    title: str
    coder: Coder
    labels: list[Label | None]  # for each code but the last; None where too few people have it
    binned: bool = False

    def counted(self, counts: NDArray[Any], least: int) -> Self:
        """Between empty bins, the label of a small one would show where those few people's values lie."""
        if not self.binned or counts[:-1].all():
            return self
        labels = [None if 0 < n < least else label for label, n in zip(self.labels, counts, strict=False)]
        return replace(self, labels=labels)


@dataclass(frozen=True)
class Partition:
    coders: Sequence[tuple[int, Coder]]  # each with its slot
    parts: Integers  # for each combination of codes, its part, or -1
    size: int

    def of(self, page: Page) -> Integers:
        combined = np.zeros(page.rows, np.int64)
        for slot, coder in self.coders:
            combined = combined * coder.size + coder.of(page.column(slot))
        return self.parts[combined]


ALL_ROWS = Partition((), np.zeros(1, np.int64), 1)


def slot_of(slots: Integers, column: int) -> int:
    """The party has no slot, so it reads as 0."""
    return ABSENT if column < 0 else int(slots[column])


def stated_factors(table: Table, terms: Sequence[Term]) -> list[Factor]:
    """For events, bins and the party, whose labels do not come from the data."""
    factors, agreed = [], table.agreed
    for term in _as_held(table, terms):
        column = table.column_of(term)
        labels: list[Label | None] = ["no", "yes"]
        if column < 0:
            code = int(table.party in term.levels) if term.levels else table.pool.group.rank
            labels = labels if term.levels else [*agreed.parties]
            coder = Coder.listing(len(labels) + 1, [], [], code)
        elif term.levels:
            own = table.labels(column) if agreed.columns.text[column] else None
            coder = Coder.of_labels(3, dict.fromkeys(term.levels, 1), own, 0)
        elif term.range:
            edges = term.range[: 1 + (term.range[1] < np.inf)]
            coder = Coder(3, np.array(edges), np.arange(len(edges) + 1) % 2)
        else:
            bounds = (-np.inf, *term.cuts, np.inf)
            coder = Coder.cutting(term.cuts)
            labels = [str(Range(*bounds[at : at + 2])) for at in range(len(bounds) - 1)]
        title = term.title(PARTY if column < 0 else agreed.columns.names[column])
        factors.append(Factor(column, title, coder, labels, binned=bool(term.edges)))
    return factors


def _as_held(table: Table, terms: Sequence[Term]) -> list[Term]:
    """With their levels as the columns hold them. A misspelt label would pick no rows, unnoticed."""
    text = [(column := table.column_of(term)) < 0 or bool(table.columns.text[column]) for term in terms]
    terms = [_of_truth(table, term) for term in terms]
    asked = [term for term, is_text in zip(terms, text, strict=True) if is_text and term.levels]
    present, held = iter(_presence(table, asked)), []
    for term, is_text in zip(terms, text, strict=True):
        dated = not is_text and bool(table.columns.dated[table.column_of(term)])
        if (is_text or dated) and (term.range or term.edges):
            what = (
                "dates; compare them in a filter or a derived column"
                if dated
                else "text, so it has no ranges or bins"
            )
            raise UsageError(f"the column {term.column!r} holds {what}")
        levels: list[Label] = []
        for place, level in enumerate(term.levels or (), 1):
            if not is_text:
                levels.append(_as_date(level, term.column) if dated else _as_number(level, term.column))
                continue
            too_many, as_written, as_truth = next(present)
            if too_many:
                raise LimitError(f"the column {term.column!r} has too many labels for a condition")
            if not as_written and not as_truth:
                raise UsageError(
                    f"label {place} of the condition on {term.column!r} is in no row; check its spelling"
                )
            levels.append(str(level) if as_written else str(level).lower())
        held.append(term.model_copy(update={"levels": tuple(levels)}) if levels else term)
    return held


def _presence(table: Table, terms: Sequence[Term]) -> Flags:
    """Truth values are in lower case, and so are labels whose letter case was merged."""
    flags = []
    for term in terms:
        column = table.column_of(term)
        labels = table.agreed.parties if column < 0 else table.labels(column)
        table.require_sound(np.array([column]), labels=True)
        levels, folded = [*map(str, term.levels or ())], column in table.agreed.folded
        own = {*levels, *map(str.lower, levels)}.intersection(labels or ())
        for level in levels:
            lower = level.lower() in own and (folded or level.lower() in TRUTH)
            flags.append([labels is None, level in own, lower])
    return table.pool.any(np.array(flags)) if flags else np.zeros((0, 3), np.bool_)


def _of_truth(table: Table, term: Term) -> Term:
    """Where one party writes TRUE and another 1, either names the level."""
    if term.levels and (column := table.column_of(term)) >= 0 and table.columns.holds[column] == "truth":
        words: dict[Label, Label] = {0: "false", 1: "true", "0": "false", "1": "true"}
        return term.model_copy(update={"levels": tuple(words.get(level, level) for level in term.levels)})
    return term


def _as_date(level: Label, name: str) -> str:
    try:
        days_of(str(level))
    except ValueError, OverflowError:
        raise UsageError(f"the column {name!r} holds dates; write one as 2024-01-31") from None
    return str(level)


def _as_number(level: Label, name: str) -> float:
    try:
        return float(TRUTH.get(str(level).lower(), level)) + 0.0
    except ValueError, OverflowError:
        raise UsageError(f"the column {name!r} holds numbers, and its condition does not") from None
