"""A study's baseline table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Annotated, Any

from pydantic import Field

from unpooled.analyses import journal
from unpooled.analyses.comparisons import (
    CHI_SQUARE,
    FISHER,
    TOO_LARGE,
    Comparison,
    CountsTest,
    smd_of_counts,
    smd_of_means,
    wants_fisher,
)
from unpooled.analyses.describe import Column, described, level_cell, percent_cell
from unpooled.analyses.summaries import OTHERS, Summaries
from unpooled.analyses.weighting import weighted
from unpooled.protocol.errors import LimitError
from unpooled.protocol.figures import Cell, Withheld, cell_of, following, marked, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import By, Columns, Nominal, Request, Spelling, held_as, names_of
from unpooled.protocol.terms import ColumnName
from unpooled.render.grid import Grid, p_value, rows_from
from unpooled.render.result import Result

MAX_ARMS = 50
_MAX_LEVELS = 100
_OF_SCALE = ("count", "missing", "mean", "std", "median", "q1", "q3")
_OF_WEIGHTS = {"weight": "sum of weights", "effective_size": "effective size"}
_TEXTS = held_as(dict[ColumnName, Annotated[str, Field(max_length=10_000)]], lambda texts: texts or {})
Labels = Annotated[
    Mapping[str, str] | None,
    _TEXTS,
    Spelling("pairs"),
    Field(description="COLUMN=TEXT, to print in place of its name."),
]


@dataclass(frozen=True)
class Wording:
    """How the variables are printed. As everywhere, a column's name matches in any letter case."""

    labels: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    median: Sequence[str] = ()

    def title(self, name: str) -> str:
        label, unit = (
            {key.casefold(): text for key, text in texts.items()}.get(name.casefold())
            for texts in (self.labels, self.units)
        )
        return ", ".join(filter(None, [label or name, unit]))

    def by_median(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.median)


class _Compared:
    """One variable's groups. `unlisted` stands for the groups and levels that are withheld."""

    def __init__(self, groups: Sequence[Column], levels: list[str] | None, unlisted: list[Withheld]) -> None:
        self._groups, self._levels, self._unlisted = groups, levels, unlisted
        if levels is None:
            cells = [[cell_of(group, key) for group in groups] for key in ("count", "mean", "std")]
        else:
            cells = [[level_cell(group, level) for level in levels] for group in groups]
        errors = [cell_of(group, "sem") for group in groups]  # withheld where rounding could sway the test
        self._mark = following(0, *unlisted, *(cell for row in cells for cell in row), *errors)
        self._known = not isinstance(self._mark, Withheld) and len(levels or ()) <= _MAX_LEVELS
        self.values = [[*map(value_of, row)] for row in cells]

    @property
    def smd(self) -> Cell:
        if not self._known:
            return following(None, self._mark)
        return following(
            smd_of_means(*self.values) if self._levels is None else smd_of_counts(self.values), self._mark
        )

    def test(self, of_counts: str, ranks: list[Cell] | None) -> tuple[Comparison, Cell]:
        """With its mark."""
        if ranks:
            counts = [cell_of(group, "count") for group in self._groups]
            if isinstance(mark := following(0, *self._unlisted, *counts, *ranks), Withheld):
                return Comparison(), mark
            return Comparison.of_ranks([*map(value_of, counts)], *map(value_of, ranks)), mark
        if not self._known:
            return Comparison(), self._mark
        if self._levels is None:
            return Comparison.of_means(*self.values), self._mark
        return Comparison.of_counts(self.values, of_counts), self._mark


class Table1(Result):
    """`table["age"]` has the column's figures `overall` and in `groups`, with `smd` and `p_value`."""

    def __init__(self, answer: Answered[Summaries], wording: Wording, test: str = "auto") -> None:
        reply, self.wording = Summaries.side_by_side(answer.replies), wording
        if len(names := reply.group_names) > MAX_ARMS:
            raise LimitError(f"{len(names):,} groups are past the limit of {MAX_ARMS} for a Table 1")
        *self._sizes, self._rows = reply.rows.cells(int)
        self._people, self._all = reply.people.cells(int) if reply.people else [], reply.sizes(-1)
        *people, self.people = map(value_of, self._people or [*self._sizes, self._rows])
        self.group_people = dict(zip(names, people, strict=True))
        self.rows, self.parties, self.by = value_of(self._rows), answer.parties, reply.by
        self.groups = {name: value_of(size) for name, size in zip(names, self._sizes, strict=True)}
        self._counts = reply.levels
        self._others = [Withheld(reply.unlisted)] if reply.unlisted else []

        # The last part has all the rows. Dates are compared as numbers.
        parts = [described(reply, part) for part in range(len(names) + 1)]
        plain = (
            [described(reply, part, dates=False) for part in range(len(names))] if reply.timed else parts[:-1]
        )
        self.weights, numbers = reply.columns[-1] if reply.weighted else None, plain
        self._of_weights: dict[str, list[Cell]] = {}
        if self.weights:
            parts = [weighted(reply, at, part) for at, part in enumerate(parts)]
            numbers = [weighted(reply, at, part, dates=False) for at, part in enumerate(plain)]
            own = [part.pop(self.weights) for part in parts]
            self._of_weights = {key: [cell_of(c, key) for c in (own[-1], *own[:-1])] for key in _OF_WEIGHTS}
        self.effective_cells = dict(zip(names, self._of_weights.get("effective_size", [])[1:], strict=False))
        self.effective_sizes = {name: value_of(cell) for name, cell in self.effective_cells.items()}

        sizes = [*self._all.items(), *(("group_people", n) for n in self._people[:-1])]
        sizes += [("effective_sizes", cell) for cell in self.effective_cells.values()]
        marks = marks_of([*sizes, *(("groups", n) for n in [*self._others, *self._sizes])])
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]
        self.variables: dict[str, Column] = {}
        self._rough: list[str] = []
        for name, column in parts[-1].items():
            arms = {label: part[name] for label, part in zip(names, parts, strict=False)}
            self.variables[name] = {"type": column["type"], "overall": column, "groups": arms}
            if self.by:
                ranks = reply.ranks[name].cells() if name in reply.ranks else None
                self.variables[name] |= self._compared(name, numbers, plain, test, ranks)

    def _compared(
        self,
        name: str,
        parts: list[dict[str, Column]],
        plain: list[dict[str, Column]],
        test: str,
        ranks: list[Cell] | None,
    ) -> Column:
        levels, unlisted = self._levels(name), self._others + self._unlisted(name)
        groups = _Compared([part[name] for part in parts], levels, unlisted)
        # With weights, the usual tests would take their sum for a number of people.
        found, mark = (Comparison(), None) if self.weights else groups.test(test, ranks)
        if found.test == CHI_SQUARE and wants_fisher(groups.values, test):
            self._rough.append(self.wording.title(name))
        figures = {key: following(value, mark) for key, value in asdict(found).items() if key != "test"}
        figures["smd"] = groups.smd
        if self.weights:
            figures["unweighted_smd"] = _Compared([part[name] for part in plain], levels, unlisted).smd
        return {"test": found.test} | marked(figures)

    def __getitem__(self, column: str) -> Column:
        return self.variables[column]

    def _levels(self, name: str) -> list[str] | None:
        return [*map(str, self._counts[name].labels)] if name in self._counts else None

    def _unlisted(self, name: str) -> list[Withheld]:
        return [Withheld(why)] if name in self._counts and (why := self._counts[name].unlisted) else []

    def _figures(self) -> dict[str, Any]:
        names = ("rows", "parties", "by", "groups", "variables", "withheld", "rounded")
        more = ("people", "group_people") * bool(self._people) + ("weights", "effective_sizes") * bool(
            self.weights
        )
        return {name: getattr(self, name) for name in (*names, *more)}

    @property
    def _tested(self) -> dict[str, str]:
        """The keys of the last columns, with their printed heads."""
        return {"smd": "SMD"} | ({} if self.weights else {"p_value": "p"}) if self.by else {}

    def _parts(self) -> Iterator[tuple[str, list[Column], list[str] | None, list[Cell]]]:
        for name, variable in self.variables.items():
            tests = [cell_of(variable, key) for key in self._tested]
            yield name, [variable["overall"], *variable["groups"].values()], self._levels(name), tests

    @property
    def _heads(self) -> list[str]:
        return ["overall", *self.groups, *[OTHERS] * len(self._others)]

    def _lines(self, name: str, columns: list[Column], levels: list[str] | None) -> list[list[Cell]]:
        if levels is None:
            centres = ["median" if self.wording.by_median(name) else "mean"]
            # A date's spread says little, and a withheld one nothing, so the quartiles follow.
            if not self.weights and (columns[0]["type"] == "date" or "std" in columns[0]["withheld"]):
                centres = [*dict.fromkeys([*centres, "median"])]
            return [journal.scale_line(columns, centre) for centre in centres]
        if len(levels) > _MAX_LEVELS:
            return [["(levels)", *(cell_of(c, "categories") for c in columns)]]
        others: list[list[Cell]] = [
            [OTHERS if levels else "(all)", *[why] * len(columns)] for why in self._unlisted(name)
        ]
        return journal.level_lines(columns, levels if others else journal.without_no(levels)) + others

    def _notes(self) -> Iterator[str]:
        if self.weights:
            yield "Means, SDs and counts by level are weighted; n and the missing values are not."
        if not self.by:
            return
        uses, exact = {}, []
        for name, variable in self.variables.items():
            if variable["test"] == FISHER:
                exact.append(self.wording.title(name))
            elif variable["test"]:
                scale = "medians" if self.wording.by_median(name) else "means"
                uses[variable["test"]] = "counts" if name in self._counts else scale
        if uses := uses | ({FISHER: ", ".join(exact)} if exact else {}):
            yield f"p: {'; '.join(f'{test} for {use}' for test, use in uses.items())}."
        if self._rough:
            yield f"The tables of {', '.join(self._rough)} are {TOO_LARGE}."
        yield "SMD: standardised mean difference."
        if self._others:
            yield "To test the listed groups alone, pick them with `where`."
        if not self.withheld and not self.rounded and (left := self.rows - sum(self.groups.values())):
            yield f"Rows that count overall but are in no group: {left:,}."

    def _grids(self) -> list[Grid]:
        rows: list[list[Cell]] = [["n", "", self._rows, *self._sizes, *self._others]]
        rows += [["people", "", self._people[-1], *self._people[:-1], *self._others]] if self._people else []
        for key, cells in self._of_weights.items():
            rows.append(
                [_OF_WEIGHTS[key], "", *(following(journal.text(c, ".1f"), c) for c in cells), *self._others]
            )
        for name, columns, levels, tests in self._parts():
            tests = [
                *(following(journal.text(smd, ".3f"), smd) for smd in tests[:1]),
                *map(p_value, tests[1:]),
            ]
            for at, line in enumerate(self._lines(name, columns, levels) + journal.missing_lines(columns)):
                rows.append(
                    ["", *line, *self._others]
                    if at
                    else [self.wording.title(name), *line, *self._others, *tests]
                )
        heads = ["", "", *self._heads, *self._tested.values()]
        title = rows_from(self._all, self.parties) + f", by {', '.join(self.by)}" * bool(self.by)
        title += f", weighted by {self.weights}" * bool(self.weights)
        rows = [[*row, *[""] * (len(heads) - len(row))] for row in rows]
        return [Grid(heads, rows, title, keys=2, notes=[*self._notes()])]

    def _flat_grid(self) -> Grid:
        """A row for each figure."""
        blank = [*self._others, *[None] * len(self._tested)]
        rows: list[list[Cell]] = [["", "rows", "", self._rows, *self._sizes, *blank]]
        if self._people:
            rows.append(["", "people", "", self._people[-1], *self._people[:-1], *blank])
        rows += [["", key, "", *cells, *blank] for key, cells in self._of_weights.items()]
        for name, columns, levels, tests in self._parts():
            last = [*self._others, *tests]
            for key in _OF_SCALE[: 2 if levels is not None else 4 if self.weights else None]:
                rows.append([name, key, "", *(cell_of(c, key) for c in columns), *last])
            for level in levels or ():
                rows.append([name, "n", level, *(level_cell(c, level) for c in columns), *last])
                rows.append([name, "percent", level, *(percent_cell(c, level) for c in columns), *last])
            rows += [[name, "other levels", "", *[why] * len(columns), *last] for why in self._unlisted(name)]
        return Grid(["variable", "statistic", "level", *self._heads, *self._tested], rows, keys=3)


class Baseline(Request[Summaries, Table1]):
    """Make a baseline table: means, medians and counts by group, with standardised differences and tests."""

    kind, reply = "table1", Summaries
    lets_out = (
        "For each column and group: counts, the mean, the spread and the quartiles, with tests "
        "between the groups. With `median`, a test of ranks. With `weights`, also the weighted counts, mean "
        "and spread, and each group's effective size."
    )

    by: By = None
    _: KW_ONLY
    columns: Columns = None
    nominal: Nominal = ()
    median: Annotated[
        Sequence[str],
        names_of(ColumnName),
        Spelling("names"),
        Field(description="Columns to show by their median and quartiles, and to test by their ranks."),
    ] = ()
    test: CountsTest = "auto"
    labels: Labels = None
    units: Annotated[
        Mapping[str, str] | None,
        _TEXTS,
        Spelling("pairs"),
        Field(description="COLUMN=UNIT, to print after its label."),
    ] = None
    weights: Annotated[
        ColumnName | None, Field(description="A column of weights for the means and counts.")
    ] = None

    def __post_init__(self) -> None:
        if self.weights and self.median:
            raise ValueError("a weighted table has means, so `median` does not go with `weights`")

    @property
    def permission(self) -> str:
        return "describe"

    @property
    def in_overview(self) -> bool:
        return not self.by and not self.weights

    def result(self, answer: Answered[Summaries]) -> Table1:
        return Table1(answer, Wording(self.labels or {}, self.units or {}, self.median), self.test)
