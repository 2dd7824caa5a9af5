"""Kaplan-Meier curves, cumulative incidence and the log-rank test. The rest follows from a released curve."""

import math
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
lazy from scipy import special

from unpooled.analyses.models import FormulaText
from unpooled.analyses.summaries import sizes_of
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, Figures, Withheld, following, marked, marks_of, value_of
from unpooled.protocol.formulas import Formula, formula_of
from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Request, Spelling, as_numbers, held_as
from unpooled.render.grid import Grid, p_value, rows_from, text_of
from unpooled.render.result import Drawn
lazy from unpooled.render import curves

_PAST_THE_END = "the released curve does not reach so far, as it steps only after enough events"
Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Curve(Model):
    times: Figures
    figures: Figures  # in rows: those at risk, the survival, its standard error, and each cause's incidence


class Curves(Reply):
    outcome: str
    rows: Figures  # used, and left out
    people: Figures | None
    stepped: bool  # a curve has a point only after enough events, and is a line from one to the next
    curves: dict[str, Curve]
    log_rank: Figures | None = None  # the root of its statistic
    df: int = 0


class _Group:
    @np.errstate(all="ignore")
    def __init__(self, curve: Curve, stepped: bool, confidence: float) -> None:
        self.times, self._stepped, found = curve.times.values, stepped, curve.figures
        at_risk, survival, error, *causes = found.values
        # Rounding must not make a curve turn back.
        survival = np.minimum.accumulate(survival).clip(0, 1)
        reach = np.exp(special.ndtri((1 + confidence) / 2) * error / (survival * -np.log(survival)))
        self.names = [
            "at_risk",
            "survival",
            "ci_low",
            "ci_high",
            *(f"cause_{n + 1}" for n in range(len(causes))),
        ]
        values = [
            at_risk,
            survival,
            survival**reach,
            survival ** (1 / reach),
            *np.fmax.accumulate(causes or [[]], axis=1)[: len(causes)],
        ]
        self.figures = found[[0, 1, 2, 2, *range(3, 3 + len(causes))]].following(values)

    def at(self, times: NDArray[np.float64]) -> Figures:
        known, values = self.times, self.figures.values
        if self._stepped:
            before = self.figures[:, (known.searchsorted(times, "right") - 1).clip(0)]
            after = self.figures[:, known.searchsorted(times).clip(max=len(known) - 1)]
            between = np.array([np.interp(times, known, row) for row in values])
            between[0] = np.rint(between[0])
            return after.following(between, before).withhold(
                (times > known[-1]) | (times < known[0]), _PAST_THE_END
            )
        passed = known.searchsorted(times, "right")
        steps = np.column_stack([[0, 1, 1, 1, *[0] * (len(values) - 4)], values])[:, passed]
        steps[:, (times > known[-1]) & (values[1, -1] > 0)] = np.nan
        steps[0] = np.append(values[0], 0)[known.searchsorted(times)]
        return self.figures[:, (passed - 1).clip(0)].following(steps)

    def points(self, times: NDArray[np.float64] | None) -> list[dict[str, Cell]]:
        times, found = (self.times, self.figures) if times is None else (times, self.at(times))
        columns = [
            times.tolist(),
            *(found[row].cells(float if row else int) for row in range(len(self.names))),
        ]
        return [dict(zip(["time", *self.names], row, strict=True)) for row in zip(*columns, strict=True)]

    def median(self, row: int = 1) -> Cell:
        """Where the curve, or an end of its interval, comes down to a half."""
        curve, last = self.figures.values[row], self.figures[row, -1:].cells()[0]
        if not len(below := np.flatnonzero(curve <= 0.5 + 1e-12)):
            return last if isinstance(last, Withheld) else Withheld(_PAST_THE_END) if self._stepped else None
        if not (at := below[0]) and self._stepped:
            return Withheld(_PAST_THE_END)
        if self._stepped:
            time = np.interp(0.5, curve[[at, at - 1]], self.times[[at, at - 1]])
            return self.figures[row, at : at + 1].round(True, time).cells()[0]  # type: ignore[no-any-return]
        past = [*np.flatnonzero(curve < 0.5 - 1e-12)[:1], len(curve) - 1][0]  # R's rule for a flat at a half
        return following(float(self.times[[at, past]].mean()), last)

    def mean(self, end: float) -> Cell:
        """The area under the curve, which goes on level after its last time, as in R."""
        inside, curve = self.times < end, self.figures.values[1]
        times = np.array([0, *self.times[inside], end])
        if not self._stepped:
            return following(
                float(np.append(1, curve[inside]) @ np.diff(times)), *self.figures[1, -1:].cells()
            )
        ends = self.at(np.array([0, np.nextafter(end, 0)]))[1]
        return following(float(np.trapezoid([1, *curve[inside], ends.values[1]], times)), *ends.cells())


class SurvivalCurves(Drawn):
    """`groups[label]` has `points` and `median`, and `log_rank` has `p_value`."""

    def __init__(self, answer: Answered[Curves], request: Survival) -> None:
        reply, self.parties, self._request = answer.reply, answer.parties, request
        self._reply, self.outcome, self.confidence = reply, reply.outcome, request.confidence
        self._at = np.array(request.at, float) if np.size(request.at) else None
        self._groups = {
            name: _Group(its, reply.stepped, self.confidence) for name, its in reply.curves.items()
        }
        self._own = sizes_of(reply.rows, reply.people) | {"incomplete": reply.rows.cells(int)[1]}
        self.rows, self.incomplete = (value_of(self._own[key]) for key in ("rows", "incomplete"))
        self._test: dict[str, Cell] = {}
        for root in reply.log_rank.cells() if reply.log_rank else ():
            statistic = math.nan if value_of(root) is None else value_of(root) ** 2
            p = following(float(special.chdtrc(reply.df, statistic)), root)
            self._test = {"statistic": following(statistic, root), "df": reply.df, "p_value": p}
        self.log_rank = marked(self._test) if self._test else None
        self._summaries = {
            name: {
                "median": group.median(),
                "median_ci_low": group.median(2),
                "median_ci_high": group.median(3),
            }
            | ({"restricted_mean": group.mean(request.restricted)} if request.restricted else {})
            for name, group in self._groups.items()
        }
        named = [*self._own.items(), ("log_rank", self._test.get("p_value"))]
        for name, group in self._groups.items():
            found = group.figures if self._at is None else group.at(self._at)
            named += [(f"curve of {name}", cell) for cell in found[~found.exact].cells()]
            named += [(f"{key} of {name}", cell) for key, cell in self._summaries[name].items()]
        marks = marks_of(named)
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    @cached_property
    def groups(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"points": [*map(marked, group.points(self._at))], **marked(self._summaries[name])}
            for name, group in self._groups.items()
        }

    @cached_property
    def _ticks(self) -> NDArray[np.float64]:
        return curves.ticks(max((group.times[-1] for group in self._groups.values()), default=0))

    def drawings(self) -> dict[str, str]:
        lines = {
            name: curves.CurveLine(group.times, group.figures, group.at(self._ticks)[0].cells(int))
            for name, group in self._groups.items()
        }
        causes = max((len(group.names) - 4 for group in self._groups.values()), default=0)
        titles = {f"Cumulative incidence of cause {n + 1}": [n + 4] for n in range(causes)} or {
            f"Kaplan-Meier curves with {self.confidence * 100:g}% intervals": [1, 2, 3]
        }
        return {
            title: curves.drawn(lines, rows, self._ticks, self._reply.stepped)
            for title, rows in titles.items()
        }

    def _figures(self) -> dict[str, Any]:
        names = ("parties", "outcome", "confidence", "groups", "log_rank", "withheld", "rounded")
        return {key: value_of(cell) for key, cell in self._own.items()} | {n: getattr(self, n) for n in names}

    def _point_grid(self, times: NDArray[np.float64] | None, title: str = "", **more: Any) -> Grid:
        heads = next((group.names for group in self._groups.values()), [])
        rows = [
            [name, *point.values()] for name, group in self._groups.items() for point in group.points(times)
        ]
        return Grid(["group", "time", *heads], rows, title, keys=2, **more)

    def _flat_grid(self) -> Grid:
        return self._point_grid(self._at)

    def _grids(self) -> list[Grid]:
        notes = [
            "Between points that have enough events each, a curve is taken as straight."
        ] * self._reply.stepped
        if self._test:
            notes.append(f"Log-rank test: p {text_of(p_value(self._test['p_value']))}.")
        if self.incomplete != 0:
            notes.append(f"Incomplete rows left out: {text_of(self._own['incomplete'], ',')}.")
        heads = [key.replace("_", " ") for key in next(iter(self._summaries.values()), {})]
        rows = [[name, *cells.values()] for name, cells in self._summaries.items()]
        title = f"Time to {self.outcome}: {rows_from(self._own, self.parties)}"
        return [
            self._point_grid(self._ticks if self._at is None else self._at, title, beside=self._own),
            Grid(["group", *heads], rows, notes=notes, beside={"p": self._test.get("p_value")}),
        ]


class Survival(Request[Curves, SurvivalCurves]):
    """Estimate survival by group, and compare the groups by the log-rank test.

    Give a formula, as in "Surv(days, died) ~ arm".
    """

    kind, reply = "survival", Curves
    lets_out = (
        "For each group, a curve with its errors and the numbers at risk, at times that each follow "
        "enough events; and one test."
    )

    formula: FormulaText
    _: KW_ONLY
    at: Annotated[
        ArrayLike,
        held_as(Annotated[tuple[Time, ...], Field(max_length=1000)], as_numbers),
        Spelling("numbers"),
        Field(description="The times to list; every point of a curve unless set."),
    ] = ()
    restricted: Annotated[
        float | None, Field(gt=0, allow_inf_nan=False, description="Give the mean survival up to this time.")
    ] = None
    confidence: Annotated[float, Field(gt=0, lt=1, description="The level of the intervals.")] = 0.95

    def __post_init__(self) -> None:
        model = self.model
        if not model.times or model.terms not in ((), ((0,),)) or model.offset or model.random:
            raise UsageError(
                "formula: expected Surv(time, event) ~ group, or ~ 1, and perhaps + strata(column)"
            )

    @property
    def model(self) -> Formula:
        return formula_of(self.formula)

    @property
    def permission(self) -> str:
        return "glm"

    @property
    def derived(self) -> dict[str, str]:
        return self.model.derived

    @property
    def named_columns(self) -> tuple[str, ...]:
        return self.model.columns

    def result(self, answer: Answered[Curves]) -> SurvivalCurves:
        return SurvivalCurves(answer, self)
