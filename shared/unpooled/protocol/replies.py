"""A worker's part of an answer: a typed head, and doubles that need no parsing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from unpooled.protocol.messages import Model
from unpooled.protocol.terms import Label as Label

Withheld = dict[str, dict[str, str]]  # column, statistic, reason
Head = TypeVar("Head", bound=Model, covariant=True)

# A description's figures for a column of type scale; the first two also for a nominal one.
FIGURES = (
    *("count", "missing", "min", "max", "range", "mean", "variance", "std", "sem", "cv", "skewness"),
    *("kurtosis", "skewness_se", "kurtosis_se", "q1", "median", "q3", "iq_mean"),
)
UNIVAR_ROWS = (*FIGURES[2:14], "median", "iq_mean", "largest_category", "mode", "modes")


class Layout(Model):
    """A dataset's shape."""

    split: Literal["rows", "columns", "blocks"]
    rows: int
    columns: dict[str, Literal["scale", "nominal", "ordinal"]]


class Categories(Model):
    categories: int | None = None
    mode: Label | None = None
    modes: int | None = None
    levels: list[tuple[Label, int | None]] | None = None


class Figures(Model):
    """Heads a matrix of statistics by columns. In a split by columns, each party sends its own columns."""

    rows: int
    columns: list[str]
    places: list[int]  # among the columns that were asked for
    withheld: Withheld = Field(default_factory=dict)
    nominal: dict[str, Categories] = Field(default_factory=dict)
    ordinal: list[str] = Field(default_factory=list)
    # With `by`: its titles, and each group's labels and own head. Their matrices follow one another.
    by: list[str] = Field(default_factory=list)
    groups: "list[tuple[tuple[Label, ...], Figures]]" = Field(default_factory=list)

    @classmethod
    def side_by_side(cls, heads: "Sequence[Figures]") -> "Figures":
        return cls.model_construct(
            rows=heads[0].rows,
            columns=[name for head in heads for name in head.columns],
            places=[place for head in heads for place in head.places],
            withheld={name: reasons for head in heads for name, reasons in head.withheld.items()},
            nominal={name: found for head in heads for name, found in head.nominal.items()},
            ordinal=[name for head in heads for name in head.ordinal],
            by=[],
            groups=[],
        )


class Bars(Model):
    """Bin i holds the values from edge i up to edge i + 1. A count that is None is withheld."""

    edges: list[float] = Field(default_factory=list)
    counts: list[int | None] = Field(default_factory=list)
    withheld: str | None = None


class Binned(Model):
    columns: dict[str, Bars]


class Pairs(Model):
    """Heads three matrices: a figure for each pair of columns, its rows, and its place in `reasons`."""

    columns: list[str]
    reasons: list[str]  # the first is ""


class Fitted(Model):
    """Heads a model's estimates, and then their standard errors."""

    outcome: str
    terms: list[str]
    reference: dict[str, Label]
    rows: int
    incomplete: int
    deviance: float
    null_deviance: float
    log_likelihood: float
    iterations: int


class Rows(Model):
    """Heads a figure for each of a run of rows."""

    rows: int


@dataclass(frozen=True)
class Reply(Generic[Head]):
    head: Head
    values: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    joint: bool = False  # every party has this same reply, so only rank 0 sends it

    def pack(self) -> memoryview:
        text = self.head.model_dump_json().encode()
        text += b" " * (-len(text) % 8)
        values = np.ascontiguousarray(self.values, "<f8").reshape(-1).view(np.uint8)
        return memoryview(b"".join([len(text).to_bytes(8), text, values.data]))


@dataclass(frozen=True)
class Answered(Generic[Head]):
    parties: list[str]
    replies: list[Reply[Head]]  # one, or each party's in rank order
    received: memoryview = field(default_factory=lambda: memoryview(b""))  # what the replies' values lie in

    def run_together(self) -> NDArray[np.float64]:
        """All their values as one array, in the same memory, so the replies are of no use afterwards."""
        values, at = np.frombuffer(self.received, "<f8"), 0
        for reply in self.replies:
            values[at : at + len(reply.values)] = reply.values
            at += len(reply.values)
        return values[:at]


def unpack(raw: memoryview, kind: type[Head]) -> Reply[Head]:
    end = 8 + int.from_bytes(raw[:8])
    return Reply(kind.model_validate_json(bytes(raw[8:end])), np.frombuffer(raw[end:], "<f8"))
