"""A trial's result for a yes/no outcome. It follows from the released counts."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from pydantic import Field
lazy from scipy import special

from unpooled.analyses.comparisons import Comparison
from unpooled.analyses.summaries import Summaries
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, Withheld, following, marks_of, value_of
from unpooled.protocol.formulas import Predictor
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import OneVariable, Request, held_as, held_terms
from unpooled.protocol.terms import Label, as_label, written
from unpooled.render.grid import Grid, p_value, text_of
from unpooled.render.result import Result
lazy from unpooled.analyses.predictions import event_sql

_MEASURES = ("risk_difference", "risk_ratio", "odds_ratio", "number_needed_to_treat")
_ENDS = ("estimate", "ci_low", "ci_high")


@np.errstate(all="ignore")
def _measures(events: Any, rows: Any, confidence: float) -> list[list[float]]:
    """Wald intervals, for the second arm against the first."""
    risk, z = events / rows, np.array([0, -1, 1]) * special.ndtri((1 + confidence) / 2)
    odds = risk / (1 - risk)
    difference = risk[1] - risk[0] + z * np.sqrt((risk * (1 - risk) / rows).sum())
    errors = np.sqrt([(1 / events - 1 / rows).sum(), (1 / events + 1 / (rows - events)).sum()])
    ratios = [
        [ratio, *(ratio * np.exp(z[1:] * e) if e < np.inf else [math.nan] * 2)]
        for ratio, e in zip((risk[1] / risk[0], odds[1] / odds[0]), errors, strict=True)
    ]
    needed = -1 / difference
    return [difference.tolist(), *np.array(ratios).tolist(), needed.tolist()]


class TrialEffect(Result):
    """`arms` has each one's `events`, `rows` and `risk`.

    Each measure has `estimate`, `ci_low` and `ci_high`.
    """

    def __init__(self, answer: Answered[Summaries], request: Effect) -> None:
        reply, self.parties, self.confidence = answer.reply, answer.parties, request.confidence
        ((self.outcome, levels),), names = reply.levels.items(), reply.group_names
        self.reference = names[0] if request.reference is None and names else written(request.reference or 0)
        if len(names) != 2 or self.reference not in names:
            found = ", ".join(names + [f"others ({reply.unlisted})"] * bool(reply.unlisted))
            raise UsageError(f"an effect compares two arms, one of them the reference; there are {found}")
        self._arms: dict[str, dict[str, Cell]] = {}
        for part in sorted(range(2), key=lambda part: names[part] != self.reference):
            counts, rows = levels.of_part(part), reply.figures[part, 0, 0].cells(int)[0]
            unlisted = Withheld(levels.unlisted) if levels.unlisted else 0
            events, others = (
                counts.get(label, 0 if label in levels.labels else unlisted) for label in ("true", "false")
            )
            # With the rounding waived, a few events are what the others leave.
            known = rows - others if isinstance(rows, int) and isinstance(others, int) else events
            risk = following(value_of(rows) and (value_of(known) or 0) / value_of(rows), known, rows)
            self._arms[names[part]] = {"events": events, "rows": rows, "risk": risk, "known": known}
        inputs = [arm.pop("known") for arm in self._arms.values()] + [
            arm["rows"] for arm in self._arms.values()
        ]
        events_, rows_ = np.array([*map(value_of, inputs)], float).reshape(2, 2)
        self._measures = {
            name: {key: following(value, *inputs) for key, value in zip(_ENDS, found, strict=True)}
            for name, found in zip(_MEASURES, _measures(events_, rows_, self.confidence), strict=True)
        }
        test = Comparison.of_counts(np.nan_to_num([events_, rows_ - events_]).T)
        self._p, self.test = following(test.p_value, *inputs), test.test
        self.arms, self.p_value = (
            {n: {k: value_of(c) for k, c in arm.items()} for n, arm in self._arms.items()},
            value_of(self._p),
        )
        self.risk_difference, self.risk_ratio, self.odds_ratio, self.number_needed_to_treat = (
            {key: value_of(cell) for key, cell in cells.items()} for cells in self._measures.values()
        )
        named = [(f"{key} of {name}", cell) for name, arm in self._arms.items() for key, cell in arm.items()]
        marks = marks_of(
            [
                *named,
                *((name, cells["estimate"]) for name, cells in self._measures.items()),
                ("p_value", self._p),
            ]
        )
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def _figures(self) -> dict[str, Any]:
        names = (
            "parties",
            "outcome",
            "reference",
            "confidence",
            "arms",
            *_MEASURES,
            "test",
            "p_value",
            "withheld",
            "rounded",
        )
        return {name: getattr(self, name) for name in names}

    def _flat_grid(self) -> Grid:
        rows: list[list[Cell]] = [
            [f"{key} of {name}", cell, None, None]
            for name, arm in self._arms.items()
            for key, cell in arm.items()
        ]
        rows += [[name, *cells.values()] for name, cells in self._measures.items()]
        return Grid(["figure", *_ENDS], [*rows, ["p_value", self._p, None, None]])

    def _grids(self) -> list[Grid]:
        level, (control, treated) = f"{self.confidence * 100:g}%", self._arms
        arms = Grid(
            ["arm", "events", "rows", "risk"],
            [[name, *arm.values()] for name, arm in self._arms.items()],
            f"{self.outcome}, at {', '.join(self.parties)}",
            digits=3,
        )
        notes = [f"p {text_of(p_value(self._p))}{f' ({self.test})' * bool(self.test)}."]
        if min(value_of(cell) or 0 for cell in self._measures[_MEASURES[-1]].values()) < 0:
            notes.append(
                "A negative number needed to treat is one needed for one more event. Between ends of "
                "opposite sign, its interval passes through infinity."
            )
        rows = [[name.replace("_", " "), *cells.values()] for name, cells in self._measures.items()]
        return [
            arms,
            Grid(
                ["measure", "estimate", f"{level} low", f"{level} high"],
                rows,
                f"{treated} against {control}",
                digits=3,
                notes=notes,
                beside={"p": self._p},
            ),
        ]


class Effect(Request[Summaries, TrialEffect]):
    """Compare two arms' risks: their difference, risk ratio, odds ratio and the number needed to treat."""

    kind, reply = "effect", Summaries
    lets_out = "For each arm, how many rows have the event and how many do not."

    outcome: Annotated[OneVariable, Field(description="An event such as died=Yes, or a column of 0 and 1.")]
    arm: Annotated[OneVariable, Field(description="A column with two levels, or an event.")]
    _: KW_ONLY
    reference: Annotated[
        Label | None,
        held_as(Label | None, as_label),
        Field(description="The control arm; the first unless set."),
    ] = None
    confidence: Annotated[float, Field(gt=0, lt=1, description="The level of the intervals.")] = 0.95

    @property
    def permission(self) -> str:
        return "describe"

    @property
    def derived(self) -> dict[str, str]:
        (term,) = held_terms(self.outcome)
        return {
            term.title(term.column) if term.is_event else f"{term.column} = 1": event_sql(Predictor(term))
        }

    def result(self, answer: Answered[Summaries]) -> TrialEffect:
        return TrialEffect(answer, self)
