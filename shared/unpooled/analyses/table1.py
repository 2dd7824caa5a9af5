"""A study's baseline table."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, asdict
from typing import Any

from unpooled.analyses.comparisons import Comparison
from unpooled.analyses.describe import Column, described, level_cell, percent_cell, timed_cell
from unpooled.analyses.summaries import OTHERS, Summaries
from unpooled.protocol.errors import LimitError
from unpooled.protocol.figures import Cell, Rounded, Withheld, cell_of, following, marked, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import By, Columns, Nominal, Request
from unpooled.render.grid import Grid, number, p_value, rows_from
from unpooled.render.result import Result

MAX_ARMS = 50
_MAX_LEVELS = 100
_OF_SCALE = ("count", "missing", "mean", "std", "median", "q1", "q3")


def _compared(groups: Sequence[Column], levels: list[str] | None, unlisted: list[Withheld]) -> Column:
    cells: list[list[Cell]]
    if levels is None:
        cells = [[cell_of(group, key) for group in groups] for key in ("count", "mean", "variance")]
    else:
        cells = [[level_cell(group, level) for level in levels] for group in groups]
    errors = [cell_of(group, "sem") for group in groups]  # withheld where rounding could sway the test
    inputs, found = [*unlisted, *(cell for row in cells for cell in row), *errors], Comparison()
    if not isinstance(following(0, *inputs), Withheld) and len(levels or ()) <= _MAX_LEVELS:
        values = [[*map(value_of, row)] for row in cells]
        found = Comparison.of_means(*values) if levels is None else Comparison.of_counts(values)
    figures = {key: following(value, *inputs) for key, value in asdict(found).items() if key != "test"}
    return {"test": found.test} | marked(figures)


def _text(cell: Cell, form: str = "") -> str:
    value = value_of(cell)
    if value is None:
        return "withheld" if isinstance(cell, Withheld) else "-"
    return format(value, form) if form or isinstance(value, str) else number(value, 4)


def _filled(form: str, first: Cell, *others: Cell, digits: str = "") -> Cell:
    """Several figures in one cell, which is marked as rounded if any of them is."""
    if value_of(first) is None:
        return first
    text = form.format(_text(first), *(_text(cell, digits) for cell in others))
    return Rounded(text) if any(isinstance(cell, Rounded) for cell in (first, *others)) else text


def _with_percent(column: Column, level: str) -> Cell:
    count, percent = level_cell(column, level), percent_cell(column, level)
    return count if value_of(percent) is None else _filled("{} ({}%)", count, percent, digits=".1f")


class Table1(Result):
    """`table["age"]` has the column's figures `overall` and in `groups`, with `smd` and `p_value`."""

    def __init__(self, answer: Answered[Summaries]) -> None:
        reply = Summaries.side_by_side(answer.replies)
        if len(names := reply.group_names) > MAX_ARMS:
            raise LimitError(f"{len(names):,} groups are past the limit of {MAX_ARMS} for a Table 1")
        *self._sizes, self._rows = reply.rows.cells(int)
        self._people, self._all = reply.people.cells(int) if reply.people else [], reply.sizes(-1)
        *arms, overall = (described(reply, part) for part in range(len(names) + 1))
        numbers = [described(reply, part, dates=False) for part in range(len(names))] if reply.timed else arms
        *people, self.people = map(value_of, self._people or [*self._sizes, self._rows])
        self.group_people = dict(zip(names, people, strict=True))
        self.rows, self.parties, self.by = value_of(self._rows), answer.parties, reply.by
        self.groups = {name: value_of(size) for name, size in zip(names, self._sizes, strict=True)}
        self._counts = reply.levels
        self._others = [Withheld(reply.unlisted)] if reply.unlisted else []
        sizes = [*self._all.items(), *(("group_people", n) for n in self._people[:-1])]
        marks = marks_of([*sizes, *(("groups", n) for n in [*self._others, *self._sizes])])
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]
        self.variables: dict[str, Column] = {}
        for name, column in overall.items():
            parts = {label: arm[name] for label, arm in zip(names, arms, strict=True)}
            unlisted = self._others + self._unlisted(name)
            compared = (
                _compared([arm[name] for arm in numbers], self._levels(name), unlisted) if self.by else {}
            )
            self.variables[name] = {"type": column["type"], "overall": column, "groups": parts, **compared}

    def __getitem__(self, column: str) -> Column:
        return self.variables[column]

    def _levels(self, name: str) -> list[str] | None:
        return [*map(str, self._counts[name].labels)] if name in self._counts else None

    def _unlisted(self, name: str) -> list[Withheld]:
        return [Withheld(why)] if name in self._counts and (why := self._counts[name].unlisted) else []

    def _figures(self) -> dict[str, Any]:
        names = ("rows", "parties", "by", "groups", "variables", "withheld", "rounded")
        return {name: getattr(self, name) for name in names + ("people", "group_people") * bool(self._people)}

    def _parts(self) -> Iterator[tuple[str, list[Column], list[str] | None, list[Cell]]]:
        for name, variable in self.variables.items():
            tests = [cell_of(variable, key) for key in ("smd", "p_value")] if self.by else []
            yield name, [variable["overall"], *variable["groups"].values()], self._levels(name), tests

    @property
    def _heads(self) -> list[str]:
        return ["overall", *self.groups, *[OTHERS] * len(self._others)]

    def _grids(self) -> list[Grid]:
        rows: list[list[Cell]] = [["n", "", self._rows, *self._sizes, *self._others]]
        rows += [["people", "", self._people[-1], *self._people[:-1], *self._others]] if self._people else []
        for name, columns, levels, tests in self._parts():
            lines: list[list[Cell]] = []
            if levels is None:
                for title, form, keys in (
                    ("mean (SD)", "{} ({})", _OF_SCALE[2:4]),
                    ("median [IQR]", "{} [{}, {}]", _OF_SCALE[4:]),
                ):
                    lines.append(
                        [title, *(_filled(form, *(timed_cell(c, key) for key in keys)) for c in columns)]
                    )
            elif len(levels) > _MAX_LEVELS:
                lines.append(["(levels)", *(cell_of(c, "categories") for c in columns)])
            else:
                lines += [[level, *(_with_percent(c, level) for c in columns)] for level in levels]
                lines += [
                    [OTHERS if levels else "(all)", *[why] * len(columns)] for why in self._unlisted(name)
                ]
            if columns[0]["missing"] != 0:
                lines.append(["(missing)", *(cell_of(c, "missing") for c in columns)])
            if tests:
                tests = [following(_text(tests[0], ".3f"), tests[0]), p_value(tests[1])]
            for at, line in enumerate(lines):
                rows.append(["", *line, *self._others] if at else [name, *line, *self._others, *tests])
        heads = ["", "", *self._heads, *(["SMD", "p"] if self.by else [])]
        title, notes = rows_from(self._all, self.parties), []
        if self.by:
            title += f", by {', '.join(self.by)}"
            means = "Welch's t-test" if len(self.groups) == 2 else "one-way ANOVA"
            notes.append(f"p: {means} for means, chi-square for counts. SMD: standardised mean difference.")
            if self._others:
                notes.append("To test the listed groups alone, pick them with `where`.")
            if not self.withheld and not self.rounded and (left := self.rows - sum(self.groups.values())):
                notes.append(f"Rows that count overall but are in no group: {left:,}.")
        return [
            Grid(heads, [[*row, *[""] * (len(heads) - len(row))] for row in rows], title, keys=2, notes=notes)
        ]

    def _flat_grid(self) -> Grid:
        """A row for each figure."""
        blank = [None] * 2 * bool(self.by)
        rows: list[list[Cell]] = [["", "rows", "", self._rows, *self._sizes, *self._others, *blank]]
        if self._people:
            rows.append(["", "people", "", self._people[-1], *self._people[:-1], *self._others, *blank])
        for name, columns, levels, tests in self._parts():
            last = [*self._others, *tests]
            for key in _OF_SCALE if levels is None else _OF_SCALE[:2]:
                rows.append([name, key, "", *(cell_of(c, key) for c in columns), *last])
            for level in levels or ():
                rows.append([name, "n", level, *(level_cell(c, level) for c in columns), *last])
                rows.append([name, "percent", level, *(percent_cell(c, level) for c in columns), *last])
            rows += [[name, "other levels", "", *[why] * len(columns), *last] for why in self._unlisted(name)]
        tested = ["smd", "p_value"] if self.by else []
        return Grid(["variable", "statistic", "level", *self._heads, *tested], rows, keys=3)


class Baseline(Request[Summaries, Table1]):
    """Make a baseline table: means, medians and counts by group, with standardised differences and tests."""

    kind, reply = "table1", Summaries
    lets_out = (
        "For each column and group: counts, the mean, the spread and the quartiles, with tests "
        "between the groups."
    )

    by: By = None
    _: KW_ONLY
    columns: Columns = None
    nominal: Nominal = ()

    @property
    def permission(self) -> str:
        return "describe"

    @property
    def in_overview(self) -> bool:
        return not self.by

    def result(self, answer: Answered[Summaries]) -> Table1:
        return Table1(answer)
