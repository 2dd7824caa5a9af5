"""How alike the groups are before and after weighting."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from pydantic import Field

from unpooled.analyses.journal import text
from unpooled.analyses.summaries import Summaries
from unpooled.analyses.table1 import Labels, Table1, Wording
from unpooled.protocol.figures import Cell, cell_of, following, marked
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import By, Columns, Nominal, Request
from unpooled.protocol.terms import ColumnName
from unpooled.render import charts
from unpooled.render.grid import Grid, text_of
from unpooled.render.result import Drawn


class GroupBalance(Drawn):
    """`balance["age"]` has the standardised differences `before` and `after`."""

    def __init__(self, table: Table1) -> None:
        self._table, self.by, self.weights = table, table.by, table.weights
        self.variables = {
            name: marked({"before": cell_of(found, "unweighted_smd"), "after": cell_of(found, "smd")})
            for name, found in table.variables.items()
        }

    def __getitem__(self, column: str) -> dict[str, Any]:
        return self.variables[column]

    def _figures(self) -> dict[str, Any]:
        whole = self._table.to_dict()
        names = ("rows", "parties", "by", "groups", "weights", "effective_sizes", "withheld", "rounded")
        return {name: whole[name] for name in names} | {"variables": self.variables}

    def _flat_grid(self) -> Grid:
        rows: list[list[Cell]] = [
            [name, cell_of(found, "before"), cell_of(found, "after")]
            for name, found in self.variables.items()
        ]
        return Grid(["variable", "before", "after"], rows)

    def _labelled(self) -> list[list[Cell]]:
        return [[self._table.wording.title(str(name)), *cells] for name, *cells in self._flat_grid().rows]

    def _grids(self) -> list[Grid]:
        rows = [
            [name, *(following(text(cell, ".3f"), cell) for cell in cells)]
            for name, *cells in self._labelled()
        ]
        sizes = self._table.effective_cells
        note = f"Effective sizes: {'; '.join(f'{name} {text_of(n, ",.0f")}' for name, n in sizes.items())}."
        title = (
            f"Standardised differences by {', '.join(self.by)}, before and after weighting by {self.weights}"
        )
        return [Grid(["variable", "before", "after"], rows, title, notes=[note], beside=sizes)]

    def drawings(self) -> dict[str, str]:
        return {"Standardised differences": charts.balance(self._labelled())}


class Balance(Request[Summaries, GroupBalance]):
    """Compare the groups before and after weighting, by each column's standardised difference."""

    kind, reply = "balance", Summaries
    lets_out = (
        "For each column and group: counts, the mean, the spread and the quartiles; the counts, mean and "
        "spread with weights; and each group's effective size."
    )

    by: By = None
    _: KW_ONLY
    weights: Annotated[ColumnName, Field(description="The column of weights.")]
    columns: Columns = None
    nominal: Nominal = ()
    labels: Labels = None

    def __post_init__(self) -> None:
        if not self.by:
            raise ValueError("balance needs `by`, which names the groups")

    @property
    def permission(self) -> str:
        return "describe"

    def result(self, answer: Answered[Summaries]) -> GroupBalance:
        return GroupBalance(Table1(answer, Wording(self.labels or {})))
