"""Counts of each column's values between edges."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, asdict, dataclass
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from unpooled.analyses.summaries import BinCounts, Summaries
from unpooled.protocol.figures import Cell, Withheld, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import Columns, Request, Spelling, as_numbers, held_as
from unpooled.protocol.terms import MAX_GROUPS
from unpooled.protocol.types import DATED, date_text
from unpooled.render import charts
from unpooled.render.grid import Grid
from unpooled.render.result import Drawn

_LONGEST_BAR = 30


@dataclass(frozen=True)
class Bars:
    """Bin i holds the values from edge i up to edge i + 1. `withheld` says why a count is None, or absent."""

    edges: list[Any]  # numbers or, in a column of dates, text
    counts: list[int | None]
    withheld: str | None
    rounded: list[str]


def _bars(found: BinCounts, dated: bool) -> Bars:
    marks = marks_of(("counts", cell) for cell in found.counts.cells(int))
    counts = [*map(value_of, found.counts.cells(int))]
    edges = [date_text(edge) if dated and np.isfinite(edge) else edge for edge in found.edges]
    return Bars(edges, counts, found.unlisted or marks["withheld"].get("counts"), marks["rounded"])


class Histograms(Drawn):
    """`histograms["age"]` has its `Bars`."""

    def __init__(self, reply: Summaries) -> None:
        self.bins, self._dated = reply.bins, {name for name, holds in reply.timed.items() if holds in DATED}
        self.columns = {name: _bars(found, name in self._dated) for name, found in reply.bins.items()}

    def __getitem__(self, column: str) -> Bars:
        return self.columns[column]

    def _figures(self) -> dict[str, Any]:
        return {"columns": {name: asdict(bars) for name, bars in self.columns.items()}}

    def drawings(self) -> dict[str, str]:
        return {
            name: charts.histogram(
                found.edges,
                found.counts.cells(int),
                found.unlisted,
                date_text if name in self._dated else None,
            )
            for name, found in self.bins.items()
        }

    def _rows(self) -> Iterator[tuple[list[Cell], float]]:
        for name, found in self.bins.items():
            if not found.edges:
                yield [name, None, None, Withheld(found.unlisted) if found.unlisted else None], 0
            most = max(filter(None, self.columns[name].counts), default=1)
            for edges, count in zip(pairwise(self.columns[name].edges), found.counts.cells(int), strict=True):
                yield [name, *edges, count], (value_of(count) or 0) / most

    def _flat_grid(self) -> Grid:
        """A row for each bin."""
        return Grid(["column", "from", "to", "rows"], [row for row, _ in self._rows()])

    def _grids(self) -> list[Grid]:
        rows = [[*row, "#" * round(share * _LONGEST_BAR)] for row, share in self._rows()]
        return [Grid([*self._flat_grid().heads, ""], rows, digits=8)]


def _bins(given: Any) -> int | list[float] | None:
    if given is None:
        return None
    numbers = as_numbers(given)
    if not np.ndim(given) and numbers[0] in range(1, MAX_GROUPS):
        return int(numbers[0])
    if 1 < len(numbers) < MAX_GROUPS and np.isfinite(numbers).all() and (np.diff(numbers) > 0).all():
        return numbers
    raise ValueError(
        f"expected their number, or their edges, up to {MAX_GROUPS - 1}; finite edges must ascend"
    )


class Histogram(Request[Summaries, Histograms]):
    """Count each numeric column's values in bins."""

    kind, reply = "histogram", Summaries
    lets_out = "For each column, the edges of bins and the count in each."

    _: KW_ONLY
    columns: Columns = None
    bins: Annotated[
        ArrayLike | None,
        held_as(int | tuple[float, ...] | None, _bins),
        Spelling("bins"),
        Field(description="How many, or their edges; round edges unless set."),
    ] = None

    @property
    def in_overview(self) -> bool:
        return self.bins is None

    def result(self, answer: Answered[Summaries]) -> Histograms:
        return Histograms(answer.reply)
