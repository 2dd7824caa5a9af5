"""A credit scorecard: bins, their weights of evidence, a logistic model of those, and points."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from unpooled.analyses.binned import Binned
from unpooled.analyses.boost import Directions
from unpooled.analyses.glm import L1Ratio, PenaltySize
from unpooled.analyses.models import Figured
from unpooled.analyses.summaries import sizes_of
from unpooled.analyses.trained import Trained
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Figures, following, marked, marks_of, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Columns, Gain, Nominal, OneVariable, Request
from unpooled.protocol.terms import Term
from unpooled.render.grid import Grid, rows_from, text_of
lazy from unpooled.analyses.predictions import double_sql, sum_sql
lazy from unpooled.render import lines
lazy from unpooled.scoring.scorers import SqlScorer


class Card(Reply):
    outcome: Term
    rows: Figures  # used, and left out
    people: Figures | None
    bins: dict[str, Binned]  # their sides are the others, and the events
    evidence: dict[str, Figures]  # by bin: the logarithm of its share of the others over that of the events
    coefficients: Figures  # of the event's log odds: the intercept, and each column's against its evidence
    withheld: dict[str, str]

    def scorer(self) -> SqlScorer:
        intercept, *slopes = self.coefficients.values.tolist()
        terms = [
            bins.sql(name, [double_sql(-slope * own) for own in self.evidence[name].values])
            for (name, bins), slope in zip(self.bins.items(), slopes, strict=True)
            if slope
        ]
        return SqlScorer(
            sql=f"1 / (1 + exp(-({sum_sql([double_sql(intercept), *terms])})))",
            outcome=self.outcome,
            binary=True,
        )


class ScorecardModel(Trained):
    """`bins[column]` has each bin's counts, `woe` and `points`. More points mean less risk."""

    def __init__(self, answer: Answered[Card], request: Scorecard) -> None:
        self._reply, self.parties, reply = answer.reply, answer.parties, answer.reply
        self.outcome, self._own = (
            reply.outcome.title(reply.outcome.column),
            sizes_of(reply.rows, reply.people),
        )
        self._own["incomplete"], (intercept, *slopes) = reply.rows.cells(int)[1], reply.coefficients.cells()
        factor = request.points_to_double / math.log(2)
        base = request.points - factor * (math.log(request.odds) + value_of(intercept))
        self._own |= {"intercept": intercept, "base_points": following(round(base), intercept)}
        self._bins, self._columns = dict[str, list[Figured]](), dict[str, Figured]()
        for (name, bins), slope in zip(reply.bins.items(), slopes, strict=True):
            counts, evidence, self._bins[name] = bins.counts.values, reply.evidence[name], []
            others, events = counts / counts.sum(axis=1, keepdims=True)
            self._columns[name] = {
                "information_value": following(float((others - events) @ evidence.values), *evidence.cells()),
                "coefficient": slope,
            }
            for at, (title, woe) in enumerate(zip(bins.titles, evidence.cells(), strict=True)):
                rows, points = int(counts[:, at].sum()), round(factor * value_of(slope) * value_of(woe))
                cells = {
                    "rows": rows,
                    "events": int(counts[1, at]),
                    "rate": float(counts[1, at] / rows),
                    "woe": value_of(woe),
                    "points": points,
                }
                self._bins[name].append(
                    {"bin": title} | {key: following(value, woe) for key, value in cells.items()}
                )
        self.bins = {name: [*map(marked, rows)] for name, rows in self._bins.items()}
        self.information_values, self.coefficients = (
            {name: value_of(own[key]) for name, own in self._columns.items()}
            for key in ("information_value", "coefficient")
        )
        self.rows, self.intercept, self.base_points = (
            value_of(self._own[key]) for key in ("rows", "intercept", "base_points")
        )
        marks = marks_of(
            [*self._own.items(), *((name, own["coefficient"]) for name, own in self._columns.items())]
        )
        self.withheld, self.rounded = reply.withheld | marks["withheld"], marks["rounded"]

    @cached_property
    def scorer(self) -> SqlScorer:
        return self._reply.scorer()

    @property
    def exact(self) -> bool:
        return bool(self._reply.coefficients.exact.all())

    def expression(self, what: str = "mean") -> str:
        if what != "mean":
            raise UsageError("weights come from a binomial glm of the treatment")
        return self.scorer.sql

    def to_sql(self) -> str:
        """An expression in standard SQL for a row's points."""
        cases = [
            bins.sql(name, [str(row["points"]) for row in self.bins[name]], plain=True)
            for name, bins in self._reply.bins.items()
            if any(row["points"] for row in self.bins[name])
        ]
        return "\n+ ".join([str(self.base_points), *cases]) + "\n"

    def _files(self) -> dict[str, Callable[[], str | bytes]]:
        return super()._files() | {".sql": self.to_sql}

    def drawings(self) -> dict[str, str]:
        names = sorted(self._columns, key=lambda name: -self.information_values[name])
        return {
            "Information value": lines.bars(
                {name: self._columns[name]["information_value"] for name in names}
            )
        }

    def _figures(self) -> dict[str, Any]:
        names = ("parties", "outcome", "coefficients", "information_values", "bins", "withheld", "rounded")
        return {key: value_of(cell) for key, cell in self._own.items()} | {
            name: getattr(self, name) for name in names
        }

    def _flat_grid(self) -> Grid:
        rows = [[name, *row.values()] for name, own in self._bins.items() for row in own]
        notes = [f"Every row starts with {text_of(self._own['base_points'])} points."]
        return Grid(
            ["column", "bin", "rows", "events", "rate", "woe", "points"], rows, "Points", keys=2, notes=notes
        )

    def _grids(self) -> list[Grid]:
        title, rows = (
            f"Scorecard of {self.outcome}: {rows_from(self._own, self.parties)}",
            [[name, *own.values()] for name, own in self._columns.items()],
        )
        notes = [f"{name}: {why}" for name, why in self._reply.withheld.items()]
        return [
            Grid(["column", "information value", "coefficient"], rows, title, notes=notes, beside=self._own),
            self._flat_grid(),
        ]


class Scorecard(Request[Card, ScorecardModel]):
    """Build a scorecard: bins with their weights of evidence, a logistic model of those, and points."""

    kind, reply = "scorecard", Card
    lets_out = (
        "For each column its bins, each with enough people who have the event and who lack it, and their "
        "counts. A coefficient for each column."
    )

    outcome: Annotated[OneVariable, Field(description="A column of 0 and 1, or an event such as Class=bad.")]
    _: KW_ONLY
    columns: Columns = None
    nominal: Nominal = ()
    bins: Annotated[int, Field(ge=2, le=100, description="For each column, before small ones merge.")] = 10
    min_share: Annotated[float, Field(ge=0, le=0.5, description="The least share of the rows in a bin.")] = (
        0.02
    )
    monotone: Annotated[
        bool, Field(description="Merge a numeric column's bins until its risk only rises or only falls.")
    ] = False
    monotone_constraints: Directions = None
    penalty: PenaltySize = 0
    l1_ratio: L1Ratio = 0
    points: Annotated[float, Field(ge=-1e6, le=1e6, description="The score at those odds.")] = 600
    odds: Annotated[float, Field(gt=0, le=1e9, description="Against the event, at that score.")] = 50
    points_to_double: Annotated[float, Field(gt=0, le=1e6, description="What doubles the odds.")] = 20
    gain: Gain = None

    def scorer(self, reply: Card) -> SqlScorer:
        return reply.scorer()

    def result(self, answer: Answered[Card]) -> ScorecardModel:
        return ScorecardModel(answer, self)
