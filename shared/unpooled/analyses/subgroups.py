"""A treatment's effect within subgroups."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from unpooled.analyses.models import WITH_DISPERSION, Figured, Fitted, FormulaText, ModelRequest
from unpooled.analyses.regression import forest, named_cells, plain_values
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, following, marks_of, value_of
from unpooled.protocol.formulas import Formula
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Spelling, held_terms, terms_of
from unpooled.protocol.terms import Variables
from unpooled.render.grid import Grid, p_value, rows_from
from unpooled.render.result import Drawn


def require_treatment(formula: Formula) -> None:
    if (
        formula.terms[:1] != ((0,),)
        or any(0 in term for term in formula.terms[1:])
        or formula.variables[0].spline
    ):
        raise UsageError("formula: the treatment comes first and in no interaction, as in died ~ arm + age")
    formula.require_apart(0)


class SubgroupFits(Reply):
    fits: dict[str, Fitted]  # by each variable's title, after "" for all the rows


class SubgroupEffects(Drawn):
    """`effects["sex"]["f"]` has a subgroup's figures, `overall` everyone's, and
    `interactions["sex"]` the test.
    """

    def __init__(self, answer: Answered[SubgroupFits], request: Subgroups) -> None:
        self.parties, self._request, fits = answer.parties, request, answer.reply.fits
        self.outcome, self.treatment = fits[""].outcome, fits[""].terms[0][1]
        self._effects: dict[str, dict[str, Figured]] = {}
        by_t = request.used_family in WITH_DISPERSION and not (request.robust or request.cluster)
        self._tests: dict[str, Figured] = {}
        for name, fit in fits.items():
            df = value_of(fit.residual_df) or 0 if by_t else np.inf
            sizes, found = fit.scalar("rows"), fit.figures("effect", request.confidence, df, request.ratio)
            self._effects[name] = {
                level: {"rows": _whole(sizes.get(level, fit.rows.cells()[0]))} | cells
                for level, cells in found.items()
            }
            self._tests |= dict(zip([name], fit.tests(df).values(), strict=False))
        self._overall = self._effects.pop("")[self.treatment]
        self.overall, self.interactions = plain_values({"": self._overall})[""], plain_values(self._tests)
        self.effects = {name: plain_values(levels) for name, levels in self._effects.items()}
        marks = marks_of([*named_cells(self._lines()), *named_cells(self._tests, "interaction with ")])
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def _lines(self) -> dict[str, Figured]:
        parts = {
            f"{name}: {level}": cells
            for name, levels in self._effects.items()
            for level, cells in levels.items()
        }
        return {"overall": self._overall} | parts

    def drawings(self) -> dict[str, str]:
        return forest(self._lines(), self._request.confidence, self._request.ratio)

    def _figures(self) -> dict[str, Any]:
        names = (
            "parties",
            "outcome",
            "treatment",
            "overall",
            "effects",
            "interactions",
            "withheld",
            "rounded",
        )
        return {name: getattr(self, name) for name in names}

    def _rows(self, keys: list[str]) -> list[list[Cell]]:
        rows: list[list[Cell]] = [["overall", "", *map(self._overall.get, keys), None]]
        for name, levels in self._effects.items():
            test = self._tests.get(name, {}).get("p_value")
            rows += [[name, level, *map(cells.get, keys), test] for level, cells in levels.items()]
        return rows

    def _flat_grid(self) -> Grid:
        return Grid(
            ["subgroup", "level", *self._overall, "interaction_p_value"], self._rows([*self._overall]), keys=2
        )

    def _grids(self) -> list[Grid]:
        ratio, level = self._request.ratio, f"{self._request.confidence * 100:g}%"
        keys = [ratio, f"{ratio}_ci_low", f"{ratio}_ci_high"] if ratio else ["estimate", "ci_low", "ci_high"]
        every = self._rows(["rows", *keys])
        rows = [
            ["", *row[1:-1], ""] if at and row[0] == every[at - 1][0] else [*row[:-1], p_value(row[-1])]
            for at, row in enumerate(every)
        ]
        heads = [
            "subgroup",
            "level",
            "rows",
            keys[0].replace("_", " "),
            f"{level} low",
            f"{level} high",
            "p of interaction",
        ]
        title = (
            f"{self.treatment} on {self.outcome}: {rows_from({'rows': self._overall['rows']}, self.parties)}"
        )
        return [Grid(heads, rows, title, keys=2)]


def _whole(cell: Cell) -> Cell:
    return following(value_of(cell) and int(value_of(cell)), cell)


class Subgroups(ModelRequest[SubgroupFits, SubgroupEffects]):
    """Estimate the effect of a formula's first predictor in each subgroup, and test whether it differs."""

    kind, reply = "subgroups", SubgroupFits
    lets_out = (
        "For each subgroup its number of rows, and the effect with its error. A test for each variable."
    )

    formula: FormulaText
    by: Annotated[
        Variables,
        terms_of(32),
        Spelling("variables"),
        Field(description="Each of these makes subgroups: a column, an event, bins or @party."),
    ]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_treatment(self.model)
        if not held_terms(self.by):
            raise UsageError("by: name what makes the subgroups")

    def result(self, answer: Answered[SubgroupFits]) -> SubgroupEffects:
        return SubgroupEffects(answer, self)
