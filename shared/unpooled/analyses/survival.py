"""Kaplan-Meier curves, cumulative incidence and the log-rank test. The rest follows from a released curve."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
lazy from scipy import special

from unpooled.analyses.curves import Curve, ReleasedCurve, Times, ticks
from unpooled.analyses.models import FormulaRequest, FormulaText
from unpooled.analyses.summaries import sizes_of
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, Figures, following, marked, marks_of, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.terms import ColumnName
from unpooled.render.grid import Grid, p_value, rows_from, text_of
from unpooled.render.result import Drawn
lazy from unpooled.render import curves


class Curves(Reply):
    outcome: str
    rows: Figures  # used, and left out
    people: Figures | None
    stepped: bool  # a curve has a point only after enough events, and is a line from one to the next
    curves: dict[str, Curve]
    log_rank: Figures | None = None  # the root of its statistic
    df: int = 0
    rates: Figures | None = None  # by group, in rows: the events, and the time at risk
    follow_up: Figures | None = None  # its median


def _rates(found: Figures | None, request: Survival) -> Iterator[dict[str, Cell]]:
    """With the exact interval of a Poisson count."""
    for own in (found[:, at] for at in range(found.values.shape[1])) if found else ():
        (events, time), cells, tail = own.values / [1, request.per], own.cells(), (1 - request.confidence) / 2
        ends = special.gammaincinv(events, tail) if events else 0, special.gammaincinv(events + 1, 1 - tail)
        rates = (np.array([events, *ends]) / (time or np.nan)).tolist()
        yield {"events": own.cells(int)[0], "person_time": following(float(time), cells[1])} | {
            key: following(rate, *cells)
            for key, rate in zip(("rate", "rate_ci_low", "rate_ci_high"), rates, strict=True)
        }


class SurvivalCurves(Drawn):
    """`groups[label]` has `points` and `median`, and `log_rank` has `p_value`."""

    def __init__(self, answer: Answered[Curves], request: Survival) -> None:
        reply, self.parties, self._request = answer.reply, answer.parties, request
        self._reply, self.outcome, self.confidence = reply, reply.outcome, request.confidence
        self._at = np.array(request.at, float) if np.size(request.at) else None
        self._groups = {
            name: ReleasedCurve(its, reply.stepped, self.confidence) for name, its in reply.curves.items()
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
        self._rates = dict(zip(self._groups, _rates(reply.rates, request), strict=False))
        if reply.follow_up:
            (self._own["median_follow_up"],) = reply.follow_up.cells()
        self.median_follow_up = value_of(self._own.get("median_follow_up"))
        named = [*self._own.items(), ("log_rank", self._test.get("p_value"))]
        for name, group in self._groups.items():
            found = group.figures if self._at is None else group.at(self._at)
            named += [(f"curve of {name}", cell) for cell in found[~found.exact].cells()]
            named += [(f"{key} of {name}", cell) for key, cell in self._beside(name).items()]
        marks = marks_of(named)
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def _beside(self, name: str) -> dict[str, Cell]:
        return self._summaries[name] | self._rates.get(name, {})

    @cached_property
    def groups(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"points": [*map(marked, group.points(self._at))], **marked(self._beside(name))}
            for name, group in self._groups.items()
        }

    @cached_property
    def _ticks(self) -> NDArray[np.float64]:
        return ticks(max((group.times[-1] for group in self._groups.values()), default=0))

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
        """Each point, with what holds for its group and for all."""
        points, whole = (
            self._point_grid(self._at),
            {f"log_rank_{key}": cell for key, cell in self._test.items()},
        )
        whole |= {key: cell for key, cell in self._own.items() if key == "median_follow_up"}
        more = {name: self._beside(name) | whole for name in self._groups}
        rows = [[*row, *more[str(row[0])].values()] for row in points.rows]
        return Grid([*points.heads, *next(iter(more.values()), ())], rows, keys=2)

    def _grids(self) -> list[Grid]:
        notes = [
            "Between points that have enough events each, a curve is taken as straight."
        ] * self._reply.stepped
        if self._test:
            notes.append(f"Log-rank test: p {text_of(p_value(self._test['p_value']))}.")
        if self._own.get("median_follow_up") is not None:
            notes.append(f"Median follow-up: {text_of(self._own['median_follow_up'])}.")
        if self._request.weights:
            notes.append(
                f"Weighted by {self._request.weights}, with robust errors. Those at risk are counts of rows."
            )
        if self.incomplete != 0:
            notes.append(f"Incomplete rows left out: {text_of(self._own['incomplete'], ',')}.")
        title = f"Time to {self.outcome}: {rows_from(self._own, self.parties)}"
        per = f"Rates per {self._request.per:g} of time at risk" if self._request.per != 1 else "Rates"
        return [
            self._point_grid(self._ticks if self._at is None else self._at, title, beside=self._own),
            *([_by_group(self._rates, per)] if self._rates else []),
            _by_group(self._summaries, notes=notes, beside={"p": self._test.get("p_value")}),
        ]


def _by_group(groups: dict[str, dict[str, Cell]], title: str = "", **more: Any) -> Grid:
    heads = [key.replace("_", " ") for key in next(iter(groups.values()), {})]
    return Grid(["group", *heads], [[name, *cells.values()] for name, cells in groups.items()], title, **more)


class Survival(FormulaRequest[Curves, SurvivalCurves]):
    """Estimate survival by group, and compare the groups by the log-rank test.

    Give a formula, as in "Surv(days, died) ~ arm".
    """

    kind, reply = "survival", Curves
    lets_out = (
        "For each group, a curve with its errors and the numbers at risk, at times that each follow "
        "enough events, and at a few listed times; its events and time at risk; the median follow-up, "
        "and one test."
    )

    formula: FormulaText
    _: KW_ONLY
    at: Times = ()
    weights: Annotated[ColumnName | None, Field(description="A column with each row's weight.")] = None
    per: Annotated[
        float,
        Field(
            gt=0, allow_inf_nan=False, description="The unit of time of rates: 365.25 makes days into years."
        ),
    ] = 1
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
    def named_columns(self) -> tuple[str, ...]:
        return (*self.model.columns, *filter(None, [self.weights]))

    def result(self, answer: Answered[Curves]) -> SurvivalCurves:
        return SurvivalCurves(answer, self)
