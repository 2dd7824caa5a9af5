"""Typed ways to pick rows and to put them in groups. None of them is an expression."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, FiniteFloat, model_validator

from unpooled.protocol.errors import UsageError
from unpooled.protocol.messages import Model

PARTY = "@party"  # stands for the party that holds a row, wherever a column can group
MAX_GROUPS = 1000
ColumnName = Annotated[str, Field(max_length=1000)]
Label = str | int | float


def _ascending(edges: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError("edges must ascend")
    return edges


Edges = Annotated[
    tuple[FiniteFloat, ...], Field(min_length=1, max_length=MAX_GROUPS - 1), AfterValidator(_ascending)
]


@dataclass(frozen=True)
class Range:
    """The values from `low` up to, but not including, `high`."""

    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        sides = [(self.low, ">=", ">"), (self.high, "<", "<=")]
        return " and ".join(_bound(*side) for side in sides if math.isfinite(side[0])) or "has a value"


def _bound(edge: float, sign: str, other: str) -> str:
    """`> 0` is kept as `>=` the next double, and reads better as it was written."""
    before = math.nextafter(edge, -math.inf)
    return min(f"{sign} {written(edge)}", f"{other} {written(before)}", key=lambda text: len(text.split()[1]))


def written(label: Label) -> str:
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)


Condition = Label | Iterable[Label] | Range


@dataclass(frozen=True)
class Event:
    """A column as "yes" where it meets the condition, and "no" where it has another value."""

    column: str
    condition: Condition


@dataclass(frozen=True)
class Bins:
    """A column cut at these edges. A value on an edge belongs to the bin above."""

    column: str
    edges: Sequence[float]


Variable = str | Event | Bins
Variables = Variable | Sequence[Variable]
Where = Mapping[str, Condition]


class Term(Model):
    """A `Variable`, or one condition of a `Where`, as it travels."""

    column: ColumnName
    levels: tuple[Label, ...] | None = Field(None, min_length=1, max_length=MAX_GROUPS)
    range: tuple[float, float] | None = None
    edges: Edges | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if [self.levels, self.range, self.edges].count(None) < 2:
            raise ValueError("a term has levels, a range or edges, and only one of them")
        if self.range and not self.range[0] < self.range[1]:
            raise ValueError(f"the range of {self.column!r} needs a low end below its high end")
        if any(level != level for level in self.levels or ()):
            raise ValueError(f"a level of {self.column!r} is NaN, which no value equals")
        return self

    @property
    def is_event(self) -> bool:
        return bool(self.levels or self.range)

    @property
    def is_plain(self) -> bool:
        return not self.is_event and not self.edges

    @property
    def cuts(self) -> tuple[float, ...]:
        return self.edges or tuple(filter(math.isfinite, self.range or ()))

    def title(self, name: str) -> str:
        if self.range:
            return f"{name} {Range(*self.range)}"
        return f"{name} = {', '.join(map(written, self.levels))}" if self.levels else name


def as_label(value: Any) -> Any:
    """A number of numpy's as Python's, and a truth value as a file's is read."""
    value = value.item() if hasattr(value, "item") else value
    return str(value).lower() if type(value) is bool else value


def _fields(variable: Any) -> Any:
    if isinstance(variable, Term) or (isinstance(variable, dict) and "column" in variable):
        return variable
    if isinstance(variable, Bins):
        return {"column": variable.column, "edges": variable.edges}
    if not isinstance(variable, Event):
        if not isinstance(variable, str):
            raise ValueError("expected a column's name, an Event or Bins, or a list of those")
        return {"column": variable}
    wanted = variable.condition
    if isinstance(wanted, Range):
        if isinstance(wanted.low, str) or isinstance(wanted.high, str):
            raise UsageError(
                f"the range of {variable.column!r} needs numbers; for text or dates, list the labels"
            )
        return {"column": variable.column, "range": (wanted.low, wanted.high)}
    levels = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
    levels = list(levels)
    if not levels or any(level is None for level in levels):
        raise UsageError(f"the condition on {variable.column!r} needs values; a missing one meets none")
    return {"column": variable.column, "levels": [*map(as_label, levels)]}


def term_fields(variables: Any) -> list[Any]:
    """From `Variables` to what a request checks as terms."""
    if variables is None:
        return []
    several = isinstance(variables, Iterable) and not isinstance(variables, str | dict | Term)
    return [*map(_fields, variables if several else [variables])]


def condition_fields(where: Any) -> list[Any]:
    """The same from a `Where`."""
    if isinstance(where, Mapping | None):
        return term_fields([Event(*pair) for pair in (where or {}).items()])
    travelled = isinstance(where, list | tuple) and all(isinstance(term, dict) for term in where)
    if not travelled or not all(term.get("levels") or term.get("range") for term in where):
        raise ValueError('expected columns and their conditions, as in {"age": Range(40, 60)}')
    return list(where)
