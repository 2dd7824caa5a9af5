"""A dataset's shape."""

from typing import Any, Literal

from unpooled.analyses.summaries import ColumnType, sizes_of
from unpooled.protocol.figures import Figures, marked
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Request
from unpooled.protocol.types import ValueType
from unpooled.render.grid import Grid, rows_from
from unpooled.render.result import Result


class SchemaReply(Reply):
    split: Literal["rows", "columns", "blocks"]
    rows: Figures
    people: Figures | None = None
    columns: dict[str, ColumnType]
    holds: dict[str, ValueType]
    faults: dict[str, str]


class Layout(Result):
    """`holds` has the type that SQL sees in each column, and `faults` why a column cannot be used."""

    def __init__(self, answer: Answered[SchemaReply]) -> None:
        reply, self.parties = answer.reply, answer.parties
        self.split, self.columns, self.holds, self.faults = (
            reply.split,
            reply.columns,
            reply.holds,
            reply.faults,
        )
        own = marked(sizes := sizes_of(reply.rows, reply.people))
        self._sizes, self.people = sizes, own.get("people", own["rows"])
        self.rows, self.withheld, self.rounded = own["rows"], own["withheld"], own["rounded"]

    def _figures(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("split", "columns", "holds", "faults")} | marked(
            self._sizes
        )

    def _grids(self) -> list[Grid]:
        title = f"{rows_from(self._sizes, self.parties)}, split by {self.split}"
        rows = [[name, kind, self.holds[name]] for name, kind in self.columns.items()]
        notes = [*dict.fromkeys(self.faults.values())]
        return [Grid(["column", "type", "holds"], rows, title, notes=notes, beside=self._sizes)]


class Schema(Request[SchemaReply, Layout]):
    """Give the split, the number of rows, and each column's name and type."""

    kind, reply = "schema", SchemaReply
    lets_out = "The columns' names and types, and the number of rows."

    @property
    def in_overview(self) -> bool:
        return True

    def result(self, answer: Answered[SchemaReply]) -> Layout:
        return Layout(answer)
