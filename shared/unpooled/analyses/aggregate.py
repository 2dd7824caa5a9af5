"""One statistic for each column, for each row, or over all the columns that hold numbers."""

import math
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from unpooled.analyses.groups import Groups, by_group
from unpooled.analyses.summaries import Summaries
from unpooled.analyses.values import Scalar, Values
from unpooled.protocol.errors import PolicyError
from unpooled.protocol.figures import Cell, Figures, Withheld, following
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import By, Columns, Request

Statistic = Literal["sum", "sumsq", "count", "min", "max", "mean", "var", "std"]
# What a figure over all the columns is made from, if those of the columns are rounded.
_PARTS = {"sum": 2, "mean": 2, "sumsq": 3, "var": 3, "std": 3}


class Aggregate(Request[Summaries, Values | Scalar | Groups[Values] | Groups[Scalar]]):
    """Compute one statistic of numeric columns."""

    kind, reply = "aggregate", Summaries
    lets_out = "One figure for each column and group."

    statistic: Statistic
    axis: Literal[0] | None = None
    _: KW_ONLY
    columns: Columns = None
    by: By = None

    @property
    def title(self) -> str:
        return self.statistic if self.axis is None else f"{self.statistic} per column"

    @property
    def in_overview(self) -> bool:
        return not self.by and (self.axis == 0 or len(self.columns or ()) == 1)

    @property
    def statistics(self) -> list[str]:
        parts = ["count", "mean", "variance"][: _PARTS.get(self.statistic, 0) * (self.axis is None)]
        return ["variance" if self.statistic == "var" else self.statistic, *parts]

    def result(self, answer: Answered[Summaries]) -> Values | Scalar | Groups[Values] | Groups[Scalar]:
        return by_group(answer, self._whole) if self.axis is None else by_group(answer, self._per_column)

    def _per_column(self, reply: Summaries, part: int) -> Values:
        return Values.of(
            reply.figures[part, 0], [self.statistic], reply.columns, reply.provenance, reply.timed
        )

    def _whole(self, reply: Summaries, part: int) -> Scalar:
        kind, figures = int if self.statistic == "count" else float, reply.figures[part]
        cell: Cell
        if reply.whole and reply.whole.exact[part]:
            (cell,) = reply.whole[part].cells(kind)
        elif len(reply.columns) == 1:
            (cell,) = figures[0].cells(kind)
        else:
            value = self._combined(*figures.values)
            cell = following(value if math.isnan(value) else kind(value), *figures.cells())
        if isinstance(cell, Withheld) and not reply.by:
            name = reply.columns[figures.withheld.any(axis=0).argmax()]
            rest = "; so is that over the columns together, unless you leave it out" * (
                len(reply.columns) > 1
            )
            raise PolicyError(f"the {self.statistic} of {name!r} is withheld: {cell.reason}{rest}")
        return Scalar.of(cell, self.statistic, reply.provenance)

    @np.errstate(all="ignore")
    def _combined(self, own: Any, counts: Any = None, means: Any = None, variances: Any = None) -> float:
        if self.statistic in ("min", "max"):
            return float((np.fmin if self.statistic == "min" else np.fmax).reduce(own, initial=np.nan))
        if self.statistic in ("count", "sum", "sumsq"):
            return float(own.sum())
        mean = np.nansum(counts * means) / counts.sum()
        if self.statistic == "mean":
            return float(mean)
        squares = np.nansum((counts - 1) * variances) + np.nansum(counts * (means - mean) ** 2)
        return float((squares / (counts.sum() - 1)) ** (0.5 if self.statistic == "std" else 1))


class PerRowReply(Reply):
    recorded = False  # or the log would be a copy of the rows

    figures: Figures


class PerRow(Request[PerRowReply, Values]):
    kind, reply = "per_row", PerRowReply

    statistic: Statistic
    _: KW_ONLY
    columns: Columns = None

    @property
    def title(self) -> str:
        return f"{self.statistic} per row"

    def result(self, answer: Answered[PerRowReply]) -> Values:
        parts = [reply.figures for reply in answer.replies if reply.figures.values.size]
        figures = Figures.joined(parts or [answer.reply.figures])
        return Values.of(figures, [self.statistic], (), answer.reply.provenance, {})
