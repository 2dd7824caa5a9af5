"""Cox's model of proportional hazards."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from unpooled.analyses.curves import ReleasedCurve, Times, thinned, ticks
from unpooled.analyses.glm import Contrasts
from unpooled.analyses.models import Figured, Fitted, FormulaText, ModelRequest
from unpooled.analyses.regression import Regression, named_cells, plain_values, test_grid
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import following, marked, marks_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.terms import ColumnName
from unpooled.render.grid import Grid, text_of
lazy from unpooled.render import curves


class CoxFit(Regression):
    """With `concordance`, `proportional_hazards` and adjusted `curves`, where they were asked for."""

    def __init__(self, answer: Answered[Fitted], request: Cox) -> None:
        super().__init__(answer, request)
        reply, self._at = answer.reply, np.array(request.at, float) if np.size(request.at) else None
        lacking = following(None, *reply.estimates[0].cells())  # if nothing was fitted
        found = {"estimate": lacking, "std_error": lacking} | reply.scalar("concordance")
        self._concordance = found if request.concordance else {}
        self._hazards = reply.tests(kind="proportional hazards")
        self._curves = {
            name: ReleasedCurve(its, reply.stepped, self.confidence) for name, its in reply.curves.items()
        }
        self.concordance, self.proportional_hazards = (
            marked(found) if request.concordance else None,
            plain_values(self._hazards),
        )
        # The errors of the baseline hazard hold only for independent rows of equal weight.
        banded = not (request.weights or request.robust or request.cluster)
        self._keys = ["time", "survival", *["ci_low", "ci_high"] * banded]
        self._points = {name: self._listed(curve, self._at) for name, curve in self._curves.items()}
        self.curves = {name: {"points": [*map(marked, points)]} for name, points in self._points.items()}
        named = [("concordance", found["estimate"])] * request.concordance
        named += named_cells(self._hazards, "proportional hazards of ")
        named += [
            (f"curve of {name}", p["survival"]) for name, points in self._points.items() for p in points
        ]
        marks = marks_of(named)
        self.withheld, self.rounded = self.withheld | marks["withheld"], self.rounded + marks["rounded"]

    def _listed(self, curve: ReleasedCurve, times: NDArray[np.float64] | None) -> list[Figured]:
        return [{key: point[key] for key in self._keys} for point in curve.points(times)]

    @property
    def _ticks(self) -> NDArray[np.float64]:
        return ticks(max(curve.times[-1] for curve in self._curves.values()))

    def drawings(self) -> dict[str, str]:
        if not self._curves:
            return super().drawings()
        lines = {name: curves.CurveLine(its.times, its.figures, ()) for name, its in self._curves.items()}
        drawn = curves.drawn(lines, range(1, len(self._keys)), self._ticks, self._reply.stepped)
        return super().drawings() | {"Adjusted survival": drawn}

    def _figures(self) -> dict[str, Any]:
        names = ("concordance", "proportional_hazards", "curves")
        return super()._figures() | {name: getattr(self, name) for name in names if getattr(self, name)}

    def _lines(self) -> dict[str, Figured]:
        lines = super()._lines() | ({"concordance": self._concordance} if self._concordance else {})
        lines |= {f"proportional hazards of {name}": cells for name, cells in self._hazards.items()}
        for name, points in self._points.items():
            for point in points:
                cells = zip(("estimate", "ci_low", "ci_high"), [*point.values()][1:], strict=False)
                lines[f"survival of {name} at {point['time']}"] = dict(cells)
        return lines

    def _notes(self) -> list[str]:
        found = "Concordance {} (standard error {})."
        return super()._notes() + (
            [found.format(*map(text_of, self._concordance.values()))] if self._concordance else []
        )

    def _grids(self) -> list[Grid]:
        grids = super()._grids()
        if self._hazards:
            grids.append(test_grid(self._hazards, "chi-square", "Test of proportional hazards"))
        rows = [
            [name, *point.values()]
            for name, curve in self._curves.items()
            for point in self._listed(curve, thinned(curve.times, 8) if self._at is None else self._at)
        ]
        return grids + [Grid(["group", *self._keys], rows, "Adjusted survival", keys=2)] * bool(rows)


class Cox(ModelRequest[Fitted, CoxFit]):
    """Fit Cox's model of proportional hazards.

    Give a formula, as in "Surv(days, died) ~ arm + age + strata(@party)".
    """

    kind, reply = "cox", Fitted
    lets_out = (
        "For each term an estimate and its error, the names of the levels, the numbers of rows and events, "
        "and the likelihood. Nothing per person. An adjusted curve has points only after enough events."
    )

    formula: FormulaText
    _: KW_ONLY
    ties: Annotated[Literal["efron", "breslow"], Field(description="For events at the same time.")] = "efron"
    test: Annotated[Literal["wald", "lr"] | None, Field(description="Test whole terms: wald, or lr.")] = None
    contrasts: Contrasts = ()
    concordance: Annotated[bool, Field(description="Give Harrell's C.")] = False
    proportional_hazards: Annotated[bool, Field(description="Test that assumption, for each term.")] = False
    standardise: Annotated[
        ColumnName | None,
        Field(description="Give an adjusted survival curve for each level of this predictor."),
    ] = None
    at: Times = ()

    def __post_init__(self) -> None:
        if not self.model.times:
            raise UsageError("formula: expected Surv(time, event) or Surv(start, stop, event) before the ~")
        super().__post_init__()
        if self.test == "lr" and (self.robust or self.cluster or self.imputations):
            raise UsageError('with robust errors or imputations, terms are tested by test="wald"')
        if self.imputations and (self.concordance or self.proportional_hazards or self.standardise):
            raise UsageError("concordance, proportional_hazards and standardise take no imputations")
        if np.size(self.at) and not self.standardise:
            raise UsageError("at: it lists the times of the curves that `standardise` asks for")

    def result(self, answer: Answered[Fitted]) -> CoxFit:
        return CoxFit(answer, self)
