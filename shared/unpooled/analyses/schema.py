"""A dataset's shape."""

from typing import Any, Literal

from unpooled.analyses.summaries import ColumnType
from unpooled.protocol.figures import Figures, marked
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Request
from unpooled.render.grid import Grid, rows_from
from unpooled.render.result import Result


class SchemaReply(Reply):
    split: Literal["rows", "columns", "blocks"]
    rows: Figures
    columns: dict[str, ColumnType]


class Layout(Result):
    def __init__(self, answer: Answered[SchemaReply]) -> None:
        reply, self.parties = answer.reply, answer.parties
        self.split, self.columns = reply.split, reply.columns
        (self._rows,) = reply.rows.cells(int)
        own = marked({"rows": self._rows})
        self.rows, self.withheld, self.rounded = own["rows"], own["withheld"], own["rounded"]

    def _figures(self) -> dict[str, Any]:
        return {"split": self.split, "columns": self.columns} | marked({"rows": self._rows})

    def _grids(self) -> list[Grid]:
        title = f"{rows_from(self._rows, self.parties)}, split by {self.split}"
        return [Grid(["column", "type"], [*self.columns.items()], title, beside={"rows": self._rows})]


class Schema(Request[SchemaReply, Layout]):
    """Give the split, the number of rows, and each column's name and type."""

    kind, reply = "schema", SchemaReply

    @property
    def in_overview(self) -> bool:
        return True

    def result(self, answer: Answered[SchemaReply]) -> Layout:
        return Layout(answer)
