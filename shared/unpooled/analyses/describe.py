"""Every column's summary."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any

from unpooled.analyses.groups import Groups, by_group
from unpooled.analyses.summaries import DESCRIBED, OTHERS, Summaries
from unpooled.protocol.figures import Cell, Rounded, Withheld, cell_of, following, marked, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import By, Columns, Nominal, Request
from unpooled.protocol.types import duration_text, statistic_as
from unpooled.render.grid import Grid, Precise, elided, number, rows_from
from unpooled.render.result import Result, pandas

Column = dict[str, Any]
_IN_TABLE = ("count", "missing", "mean", "std", "min", "q1", "median", "q3", "max")
_OF_LEVELS = ("categories", "mode", "modes", "levels")
_MAX_LEVELS_SHOWN = 12


def described(reply: Summaries, part: int, dates: bool = True) -> dict[str, Column]:
    """Each column's figures in one part of the rows. Without `dates`, those are numbers of days."""
    figures, width = reply.figures[part], len(reply.columns)
    cells = figures[:2].cells(int) + figures[2:].cells()
    columns = {}
    for at, (name, kind) in enumerate(zip(reply.columns, reply.types, strict=True)):
        own = dict(zip(reply.statistics, cells[at::width], strict=True))
        if not (levels := reply.levels.get(name)):
            holds = reply.timed.get(name)
            if holds and dates:
                own = {key: following(statistic_as(holds, key, value_of(c)), c) for key, c in own.items()}
            columns[name] = {"type": "date" if kind == "date" else "scale", **marked(own)}
            columns[name] |= {"unit": "seconds" if holds == "duration" else "days"} if holds else {}
            continue
        counts = levels.of_part(part)
        own = {"count": own["count"], "missing": own["missing"]} | levels.figures(counts, own["count"])
        column = columns[name] = {"type": "ordinal" if kind == "ordinal" else "nominal", **marked(own)}
        listed = counts or not levels.unlisted
        column["levels"] = {str(label): value_of(n) for label, n in counts.items()} if listed else None
        if "levels" in column["withheld"] and any(isinstance(n, Rounded) for n in counts.values()):
            column["rounded"].append("levels")
    return columns


def level_cell(column: Column, level: str) -> Cell:
    """A level that is not listed for this part has no rows in it, unless none is listed."""
    count: int | None = None if column["levels"] is None else column["levels"].get(level, 0)
    if count is None:
        return Withheld(column["withheld"]["levels"])
    return Rounded(count) if count and "levels" in column["rounded"] else count


def percent_of(count: Cell, total: Cell) -> Cell:
    known = value_of(count) is not None and value_of(total)
    return following(min(100 * value_of(count) / value_of(total), 100.0) if known else None, count, total)


def percent_cell(column: Column, level: str) -> Cell:
    return percent_of(level_cell(column, level), cell_of(column, "weight" if "weight" in column else "count"))


class Description(Result):
    """Every column's summary. `description["age"]["mean"]` is a figure, or None if withheld or undefined."""

    def __init__(self, reply: Summaries, part: int, parties: list[str]) -> None:
        self.parties, self.provenance, self.columns = parties, reply.provenance, described(reply, part)
        self._sizes = reply.sizes(part)
        self._unlisted = {name for name, levels in reply.levels.items() if levels.unlisted}
        own = marked(self._sizes)
        self.people = own.get("people", own["rows"])
        self.rows, self.withheld, self.rounded = own["rows"], own["withheld"], own["rounded"]

    def __getitem__(self, column: str) -> Column:
        return self.columns[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def _figures(self) -> dict[str, Any]:
        return marked(self._sizes) | {"parties": self.parties, "columns": self.columns}

    def _frame(self) -> Any:
        """A row for each column."""
        return pandas().DataFrame.from_dict(self.columns, orient="index")

    def _grids(self) -> list[Grid]:
        scale = [[name, *_scale_cells(c)] for name, c in self.columns.items() if "levels" not in c]
        nominal = [row for n, c in self.columns.items() if "levels" in c for row in self._level_rows(n)]
        title, beside = rows_from(self._sizes, self.parties), self._sizes
        grids = [Grid(["column", *_IN_TABLE], scale, title, beside=beside)] if scale or not nominal else []
        heads = ["column", "count", "missing", "categories", "level", "rows", "%"]
        notes = [
            f"{name} has labels that differ only in letter case; they are counted apart"
            for name, column in self.columns.items()
            if len(levels := column.get("levels") or ()) > len({label.casefold() for label in levels})
        ]
        if nominal:
            grids.append(
                Grid(heads, nominal, "" if grids else title, notes=notes, beside={} if grids else beside)
            )
        return grids

    def _flat_grid(self) -> Grid:
        keys = ("type", *DESCRIBED, *_OF_LEVELS[:-1])
        rows = [
            [name, *(cell_of(c, key) for key in keys), self._listed(name)] for name, c in self.columns.items()
        ]
        return Grid(["column", *keys, "levels"], rows)

    def _listed(self, name: str) -> Cell:
        column = self.columns[name]
        if not column.get("levels"):
            return Withheld(column["withheld"]["levels"]) if "levels" in column["withheld"] else None
        items = [f"{label}: {'withheld' if n is None else n}" for label, n in column["levels"].items()]
        if reason := column["withheld"].get("levels"):
            items.append(f"withheld: {reason}")
        return Rounded("; ".join(items)) if "levels" in column["rounded"] else "; ".join(items)

    def _level_rows(self, name: str) -> list[list[Cell]]:
        column = self.columns[name]
        labels = list(column["levels"] or ())
        if len(labels) > _MAX_LEVELS_SHOWN:
            labels.sort(key=lambda label: -(column["levels"][label] or 0))
            rest = [level_cell(column, label) for label in labels[_MAX_LEVELS_SHOWN - 1 :]]
            labels[_MAX_LEVELS_SHOWN - 1 :] = [more := f"({len(rest):,} more)"]
            total = value_of(following(sum(value_of(cell) or 0 for cell in rest), *rest))
            column = column | {"levels": column["levels"] | {more: total}}
        cells: list[list[Cell]] = []
        for label in labels:
            percent = percent_cell(column, label)
            short = value_of(percent) and float(number(value_of(percent), 3))
            cells.append([elided(label, 20), level_cell(column, label), following(short, percent)])
        if name in self._unlisted:
            cells.append([OTHERS if cells else "(all)", *[Withheld(column["withheld"]["levels"])] * 2])
        first, *others = cells or [[None] * 3]
        lead = [name, *(cell_of(column, key) for key in ("count", "missing", "categories"))]
        return [[*lead, *first], *([*[""] * len(lead), *row] for row in others)]


def timed_cell(column: Column, key: str) -> Cell:
    """For people: a duration with its unit, and a time to the second."""
    value = value_of(cell := cell_of(column, key))
    if isinstance(value, float) and "unit" in column:
        return following(duration_text(value * (86400 if column["unit"] == "days" else 1)), cell)
    return following(value[:19], cell) if isinstance(value, str) else cell


def _scale_cells(column: Column) -> list[Cell]:
    """With digits enough to show the spread of values that lie far from 0, such as years."""
    if "unit" in column:
        return [timed_cell(column, key) for key in _IN_TABLE]
    size, spread = abs(column["mean"] or 0), column["std"] or math.inf
    if 100 * spread < size < math.inf:
        digits = min(math.ceil(math.log10(size / spread)) + 2, 15)
        wide = [key for key in _IN_TABLE if isinstance(column[key], float) and key != "std"]
        column = column | {key: Precise(column[key], digits) for key in wide}
    return [cell_of(column, key) for key in _IN_TABLE]


class Describe(Request[Summaries, Description | Groups[Description]]):
    """Summarise every column. Text is counted by level. JSON and CSV have more figures than the table."""

    kind, reply = "describe", Summaries
    lets_out = "For each column and group: counts, moments and quantiles, or its levels with their counts."

    _: KW_ONLY
    nominal: Nominal = ()
    columns: Columns = None
    by: By = None

    @property
    def in_overview(self) -> bool:
        return not self.by

    def result(self, answer: Answered[Summaries]) -> Description | Groups[Description]:
        return by_group(answer, lambda reply, part: Description(reply, part, answer.parties))
