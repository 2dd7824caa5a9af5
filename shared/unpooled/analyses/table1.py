"""Table 1 and cross tables, put together from descriptions by group."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict
from typing import Any

import numpy as np

from unpooled.analyses.comparisons import Comparison, expected_counts
from unpooled.analyses.describe import Description
from unpooled.analyses.groups import Groups
from unpooled.protocol.errors import LimitError, PolicyError
from unpooled.protocol.terms import MAX_GROUPS, written
from unpooled.render.grid import Cell, Grid, Shown, Withheld, frame, number, p_value, pandas

MAX_ARMS = 50
_MAX_LEVELS = 100
_OF_SCALE = ("count", "missing", "mean", "std", "median", "q1", "q3")
Column = dict[str, Any]


def _names(groups: Groups[Description]) -> list[str]:
    return [", ".join(map(written, key if isinstance(key, tuple) else [key])) for key in groups]


def _levels(columns: Iterable[Column]) -> list[str]:
    labels = {label for column in columns for label in column["levels"] or ()}
    with suppress(ValueError):
        return sorted(labels, key=lambda label: (float(label), label))
    return sorted(labels)


def _count(column: Column, level: str) -> int | None:
    """A level that is listed for some group is listed for every group that has it."""
    return None if column["levels"] is None else column["levels"].get(level, 0)


def _lacking(columns: Iterable[Column], *keys: str) -> str | None:
    return next((c["withheld"][key] for c in columns for key in keys if key in c["withheld"]), None)


def _compared(groups: Sequence[Column]) -> Column:
    scale = groups[0]["type"] == "scale"
    reason = _lacking(groups, *(("mean", "variance") if scale else ("levels",)))
    found = Comparison()
    if scale and not reason:
        found = Comparison.of_means(*([g[key] for g in groups] for key in ("count", "mean", "variance")))
    elif not reason and len(levels := _levels(groups)) <= _MAX_LEVELS:
        found = Comparison.of_counts([[_count(group, level) or 0 for level in levels] for group in groups])
    figures = {key: None if value != value else value for key, value in asdict(found).items()}
    return figures | {"withheld": dict.fromkeys(("statistic", "p_value", "smd"), reason) if reason else {}}


def _figure(column: Column, key: str) -> Cell:
    return Withheld(column["withheld"][key]) if key in column["withheld"] else column[key]


def _filled(column: Column, form: str, *keys: str) -> Cell:
    if reason := _lacking([column], keys[0]):
        return Withheld(reason)
    if column[keys[0]] is None:
        return None
    absent = {key: "withheld" if key in column["withheld"] else "-" for key in keys}
    return form.format(*(absent[key] if column[key] is None else number(column[key], 4) for key in keys))


def _share(column: Column, level: str) -> tuple[Cell, Cell]:
    if (count := _count(column, level)) is None:
        return (_figure(column, "levels"),) * 2
    return count, 100 * count / column["count"] if column["count"] else None


def _with_percent(count: Cell, percent: Cell) -> Cell:
    return f"{count} ({percent:.1f}%)" if isinstance(percent, float) else count


class Table1(Shown):
    """`table["age"]` has the column's figures `overall` and in `groups`, with `smd` and `p_value`."""

    def __init__(self, overall: Description, groups: Groups[Description] | None) -> None:
        if groups and len(groups) > MAX_ARMS:
            raise LimitError(f"{len(groups):,} groups are past the limit of {MAX_ARMS} for a Table 1")
        self.rows, self.parties, self.by = overall.rows, overall.parties, groups.by if groups else []
        arms = dict(zip(_names(groups), groups.values(), strict=True)) if groups else {}
        self.groups = {name: arm.rows for name, arm in arms.items()}
        self.variables: dict[str, Column] = {}
        for name, column in overall.columns.items():
            parts = {label: arm[name] for label, arm in arms.items()}
            compared = _compared([*parts.values()]) if parts else {}
            self.variables[name] = {"type": column["type"], "overall": column, "groups": parts, **compared}

    def __getitem__(self, column: str) -> Column:
        return self.variables[column]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_pandas(self) -> Any:
        """A row for each figure. A withheld one is NaN."""
        return frame(self.as_grid())

    def _tests(self, variable: Column) -> list[Cell]:
        return [_figure(variable, key) for key in ("smd", "p_value")] if self.by else []

    def _parts(self) -> Iterator[tuple[str, list[Column], list[str] | None, list[Cell]]]:
        for name, variable in self.variables.items():
            columns = [variable["overall"], *variable["groups"].values()]
            yield (
                name,
                columns,
                None if variable["type"] == "scale" else _levels(columns),
                self._tests(variable),
            )

    def grids(self) -> list[Grid]:
        rows: list[list[Cell]] = [["n", "", self.rows, *self.groups.values()]]
        for name, columns, levels, tests in self._parts():
            lines: list[list[Cell]] = []
            if levels is None:
                lines.append(["mean (SD)", *(_filled(c, "{} ({})", "mean", "std") for c in columns)])
                lines.append(["median [IQR]", *(_filled(c, "{} [{}, {}]", *_OF_SCALE[4:]) for c in columns)])
            elif len(levels) > _MAX_LEVELS:
                lines.append(["(levels)", *(_figure(c, "categories") for c in columns)])
            else:
                lines += [[level, *(_with_percent(*_share(c, level)) for c in columns)] for level in levels]
                if _lacking([c for c in columns if c["levels"] is not None or not levels], "levels"):
                    others = [Withheld(why) if (why := _lacking([c], "levels")) else 0 for c in columns]
                    lines.append(["(others)" if levels else "(all)", *others])
            if columns[0]["missing"]:
                lines.append(["(missing)", *(_figure(c, "missing") for c in columns)])
            if tests:
                tests = [f"{tests[0]:.3f}" if isinstance(tests[0], float) else tests[0], p_value(tests[1])]
            rows += [["", *line] if at else [name, *line, *tests] for at, line in enumerate(lines)]
        heads = ["", "", "overall", *self.groups, *(["SMD", "p"] if self.by else [])]
        title = f"{self.rows:,} rows from {', '.join(self.parties)}"
        notes = []
        if self.by:
            title += f", by {', '.join(self.by)}"
            means = "Welch's t-test" if len(self.groups) == 2 else "one-way ANOVA"
            notes.append(f"p: {means} for means, chi-square for counts. SMD: standardised mean difference.")
            if left := self.rows - sum(self.groups.values()):
                notes.append(f"Rows that count overall but are in no group: {left:,}.")
        return [
            Grid(heads, [[*row, *[""] * (len(heads) - len(row))] for row in rows], title, keys=2, notes=notes)
        ]

    def as_grid(self) -> Grid:
        rows: list[list[Cell]] = [
            ["", "rows", "", self.rows, *self.groups.values(), *[None] * 2 * bool(self.by)]
        ]
        for name, columns, levels, tests in self._parts():
            for key in _OF_SCALE if levels is None else _OF_SCALE[:2]:
                rows.append([name, key, "", *(_figure(c, key) for c in columns), *tests])
            for level in levels or ():
                counts, percents = zip(*(_share(c, level) for c in columns), strict=True)
                rows += [[name, "n", level, *counts, *tests], [name, "percent", level, *percents, *tests]]
            if _lacking(columns, "levels"):
                reasons = [Withheld(why) if (why := _lacking([c], "levels")) else None for c in columns]
                rows.append([name, "other levels", "", *reasons, *tests])
        tested = ["smd", "p_value"] if self.by else []
        return Grid(["variable", "statistic", "level", "overall", *self.groups, *tested], rows, keys=3)


class CrossTable(Shown):
    """`counts[row][column]` is None where withheld, and so is the test if any count is."""

    def __init__(self, groups: Groups[Description]) -> None:
        (column,) = next(iter(groups.values())).columns
        parts = [group[column] for group in groups.values()]
        self.row, self.column, self.levels = ", ".join(groups.by), column, _levels(parts)
        reason = _lacking(parts, "levels")
        if reason and not self.levels:
            raise PolicyError(f"the table of {self.row!r} by {column!r} is withheld: {reason}")
        if len(self.levels) > MAX_GROUPS:
            raise LimitError(f"the column {column!r} has more levels than the limit of {MAX_GROUPS:,}")
        named = dict(zip(_names(groups), parts, strict=True))
        self.counts = {name: {level: _count(c, level) for level in self.levels} for name, c in named.items()}
        self.withheld = {name: why for name, c in named.items() if (why := _lacking([c], "levels"))}
        self._totals, self._reason = [part["count"] for part in parts], reason
        table = np.array([[*row.values()] for row in self.counts.values()], float)
        test = Comparison() if reason else Comparison.of_counts(table, with_smd=False)
        self.chi_square, self.df, self.p_value = (
            None if math.isnan(value) else value for value in (test.statistic, test.df, test.p_value)
        )
        self._sparse = test.test and bool((expected_counts(table)[table.any(axis=1)] < 5).any())

    def transposed(self) -> "CrossTable":
        """Of a table that is whole, since counts are withheld row by row."""
        if self._reason:
            raise PolicyError(f"the table of {self.column!r} by {self.row!r} is withheld: {self._reason}")
        turned = copy(self)
        turned.row, turned.column, turned.levels = self.column, self.row, list(self.counts)
        turned.counts = {
            level: {name: row[level] for name, row in self.counts.items()} for level in self.levels
        }
        turned._totals = [sum(filter(None, row.values())) for row in turned.counts.values()]
        return turned

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def to_pandas(self) -> Any:
        """A withheld count is NaN."""
        table = pandas().DataFrame.from_dict(self.counts, orient="index").apply(pandas().to_numeric)
        return table.rename_axis(index=self.row, columns=self.column)

    def grids(self) -> list[Grid]:
        rows: list[list[Cell]] = [
            [name, *(Withheld(self.withheld[name]) if n is None else n for n in counts.values()), total]
            for (name, counts), total in zip(self.counts.items(), self._totals, strict=True)
        ]
        notes = [f"The chi-square test is withheld: {self._reason}"] if self._reason else []
        if self.chi_square is not None:
            notes.append(f"chi-square {self.chi_square:.4g}, df {self.df}, p {p_value(self.p_value)}")
        if self._sparse:
            notes.append("Some expected counts are below 5, so p is only a rough guide.")
        return [Grid([self.row, *self.levels, "total"], rows, f"{self.row} by {self.column}", notes=notes)]
