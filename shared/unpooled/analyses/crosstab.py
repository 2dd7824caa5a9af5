"""The rows with each pair of levels."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from unpooled.analyses.comparisons import FISHER, TOO_LARGE, Comparison, CountsTest, wants_fisher
from unpooled.analyses.describe import percent_of
from unpooled.analyses.journal import with_percent
from unpooled.analyses.summaries import OTHERS, Summaries
from unpooled.protocol.errors import LimitError
from unpooled.protocol.figures import Cell, Withheld, following, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import OneVariable, Request, held_terms
from unpooled.protocol.terms import MAX_GROUPS, PARTY, Term
from unpooled.render.grid import Grid, p_value, text_of
from unpooled.render.result import Result, pandas


def _with_others(labels: list[str]) -> list[str]:
    """In more brackets, should the data have that label."""
    others = OTHERS
    while others in labels:
        others = f"({others})"
    return [*labels, others]


class CrossTable(Result):
    """`counts[row][column]` is None where withheld. `withheld` and `rounded` go by row, and name the test.

    `percents` has each count as a share of its row. `p_value` is that of the `test`.
    Levels whose labels are withheld stand together as the row or column `(others)`.
    """

    def __init__(self, reply: Summaries, transposed: bool, test: str = "auto") -> None:
        ((self.column, found),), self.row = reply.levels.items(), ", ".join(reply.by)
        if len(found.labels) > MAX_GROUPS:
            raise LimitError(f"the column {self.column!r} has more levels than the limit of {MAX_GROUPS:,}")
        parts = [found.of_part(part) for part in range(len(reply.groups))]
        listed = [label for label in found.labels if any(label in part for part in parts)]
        names, self.levels = reply.group_names, [*map(str, listed)]
        cells: list[list[Cell]] = [[part.get(label, 0) for label in listed] for part in parts]
        self._totals = reply.figures[:, 0, 0].cells(int)
        if found.unlisted:
            self.levels, cells = (
                _with_others(self.levels),
                [[*row, Withheld(found.unlisted)] for row in cells],
            )
        if reply.unlisted:
            names, cells = _with_others(names), [*cells, [Withheld(reply.unlisted)] * len(self.levels)]
            self._totals.append(Withheld(reply.unlisted))
        if transposed:
            self.row, self.column, self.levels, names = self.column, self.row, names, self.levels
            cells = [list(row) for row in zip(*cells, strict=True)]
            self._totals = [following(sum(value_of(cell) or 0 for cell in row), *row) for row in cells]
        self._cells = dict(zip(names, cells, strict=True))
        self.counts = {
            n: dict(zip(self.levels, map(value_of, row), strict=True)) for n, row in self._cells.items()
        }

        self._percents = {
            name: [percent_of(cell, total) for cell in row]
            for (name, row), total in zip(self._cells.items(), self._totals, strict=True)
        }
        self.percents = {
            n: dict(zip(self.levels, map(value_of, row), strict=True)) for n, row in self._percents.items()
        }
        shares = [("percents", cell) for row in self._percents.values() for cell in row]

        every = [cell for row in cells for cell in row]
        table = np.array([[*map(value_of, row)] for row in cells], float)
        known = bool(every) and not np.isnan(table).any()
        pearson, chosen = (
            Comparison.of_counts(table, its) if known else Comparison() for its in ("chi-square", test)
        )
        figures = {"chi_square": pearson.statistic, "df": pearson.df, "p_value": chosen.p_value}
        self._test = {key: following(value, *every) for key, value in figures.items()}
        self.chi_square, self.df, self.p_value = map(value_of, self._test.values())
        self.test, self._rough = chosen.test, bool(chosen.test) and wants_fisher(table, test)
        marks = marks_of(
            [*((n, cell) for n, row in self._cells.items() for cell in row), *shares, *self._test.items()]
        )
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def _figures(self) -> dict[str, Any]:
        names = ("row", "column", "levels", "counts", "percents", "withheld", "rounded", "test", *self._test)
        return {name: getattr(self, name) for name in names}

    def _frame(self) -> Any:
        table = pandas().DataFrame.from_dict(self.counts, orient="index").apply(pandas().to_numeric)
        return table.rename_axis(index=self.row, columns=self.column)

    def _flat_grid(self) -> Grid:
        rows = [
            [name, *row, total] for (name, row), total in zip(self._cells.items(), self._totals, strict=True)
        ]
        return Grid([self.row, *self.levels, "total"], rows)

    def _grids(self) -> list[Grid]:
        flat, p = self._flat_grid(), text_of(p_value(self._test["p_value"]))
        rows = [
            [name, *map(with_percent, counts, shares, strict=True), total]
            for (name, *counts, total), shares in zip(flat.rows, self._percents.values(), strict=True)
        ]
        notes = ["The test is withheld with the counts."] if "p_value" in self.withheld else []
        if self.test == FISHER:
            notes.append(f"Fisher's exact test, p {p}")
        elif self.test:
            notes.append(f"chi-square {text_of(self._test['chi_square'], '.4g')}, df {self.df}, p {p}")
            notes += [f"The table is {TOO_LARGE}."] * self._rough
        return [
            Grid(flat.heads, rows, f"{self.row} by {self.column}, with percentages of each row", notes=notes)
        ]


def _is_column(term: Term) -> bool:
    return term.is_plain and term.column != PARTY


class Crosstab(Request[Summaries, CrossTable]):
    """Count the rows with each pair of levels, and test for independence."""

    kind, reply = "crosstab", Summaries
    lets_out = "The levels of two columns, and the count of each pair of levels."

    row: Annotated[
        OneVariable, Field(description="A column, an event such as num>0, or bins such as age:40,60.")
    ]
    column: Annotated[OneVariable, Field(description="The same, to go across. One must be a plain column.")]
    _: KW_ONLY
    test: CountsTest = "auto"

    def __post_init__(self) -> None:
        if not _is_column(self.terms[1]):
            raise ValueError("a cross table needs `row` and `column`, and one of them a plain column")

    @property
    def permission(self) -> str:
        return "describe"

    @property
    def terms(self) -> tuple[Term, Term]:
        """The one that makes the groups, and the column that is counted in each."""
        (row,), (column,) = held_terms(self.row), held_terms(self.column)
        return (row, column) if _is_column(column) else (column, row)

    def result(self, answer: Answered[Summaries]) -> CrossTable:
        return CrossTable(answer.reply, not _is_column(held_terms(self.column)[0]), self.test)
