"""Covariance and correlation matrices."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from unpooled.protocol.figures import Figures, Rounded, Withheld, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Columns, Request
from unpooled.render.grid import Grid
from unpooled.render.result import Result, pandas


class Pairs(Reply):
    columns: list[str]
    figures: Figures
    rows: Figures


class Matrix(Result):
    """`values` and `rows` are square arrays, NaN where withheld. `matrix["a", "b"]` is one value.

    `withheld["a"]["b"]` has a pair's reason. `rounded` lists the pairs whose value or rows are rounded.
    """

    def __init__(self, reply: Pairs, statistic: str, method: str = "pearson") -> None:
        self.statistic, self.method, self.columns = statistic, method, reply.columns
        self.values, self.rows, self._reply = reply.figures.values, reply.rows.values, reply
        self.withheld: dict[str, dict[str, str]] = {}
        self.rounded: list[list[str]] = []
        for one, two in np.argwhere(~reply.figures.exact | ~reply.rows.exact).tolist():
            cells = reply.figures[one, two].cells() + reply.rows[one, two].cells()
            if isinstance(cells[0], Withheld):
                self.withheld.setdefault(self.columns[one], {})[self.columns[two]] = cells[0].reason
            if any(isinstance(cell, Rounded) for cell in cells):
                self.rounded.append([self.columns[one], self.columns[two]])

    def __getitem__(self, pair: tuple[str, str]) -> float:
        return float(self.values[self.columns.index(pair[0]), self.columns.index(pair[1])])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.values, dtype, copy=copy)

    def _figures(self) -> dict[str, Any]:
        values, rows = (
            [[*map(value_of, figures[at].cells(kind))] for at in range(len(self.columns))]
            for figures, kind in ((self._reply.figures, float), (self._reply.rows, int))
        )
        marks = {"withheld": self.withheld, "rounded": self.rounded}
        return (
            {"columns": self.columns, self.statistic: values, "rows": rows}
            | ({"method": self.method} if self.method == "spearman" else {})
            | marks
        )

    def _frame(self) -> Any:
        return pandas().DataFrame(self.values, index=self.columns, columns=self.columns)

    def _grids(self) -> list[Grid]:
        rows = [[name, *self._reply.figures[at].cells()] for at, name in enumerate(self.columns)]
        title, digits = (
            "Spearman's rank correlation" * (self.method == "spearman"),
            3 if self.statistic == "correlation" else 5,
        )
        return [Grid([self.statistic, *self.columns], rows, title, digits)]


class Covariance(Request[Pairs, Matrix]):
    """Compute the covariance of each pair of numeric columns, over the rows that have both."""

    kind, reply = "covariance", Pairs
    lets_out = "For each pair of columns, one figure and its number of rows."

    _: KW_ONLY
    columns: Columns = None
    correlation: bool = False
    method: Literal["pearson", "spearman"] = "pearson"

    def __post_init__(self) -> None:
        if self.method == "spearman" and not self.correlation:
            raise ValueError("method: spearman goes with corr, not cov")

    @property
    def title(self) -> str:
        return "correlation" if self.correlation else self.kind

    def result(self, answer: Answered[Pairs]) -> Matrix:
        return Matrix(answer.reply, self.title, self.method)


class Correlation(Covariance):
    """Compute the correlation of each pair of numeric columns, over the rows that have both."""

    _: KW_ONLY
    correlation: bool = True
    method: Annotated[
        Literal["pearson", "spearman"], Field(description="pearson, or spearman for ranks.")
    ] = "pearson"
