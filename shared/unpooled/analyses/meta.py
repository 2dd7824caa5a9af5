"""A random-effects meta-analysis over the parties."""

from typing import Any

from unpooled.analyses.models import Fitted, FormulaText, ModelRequest
from unpooled.analyses.regression import named_cells, plain_values, term_grid
from unpooled.analyses.subgroups import require_treatment
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import following, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.render.grid import Grid, p_value, rows_from, text_of
from unpooled.render.result import Result


class MetaAnalysis(Result):
    """`random` and `fixed` have the pooled effect.

    `used` is how many parties have an estimate of their own.
    """

    def __init__(self, answer: Answered[Fitted], request: Meta) -> None:
        reply, self.parties, self._request = answer.reply, answer.parties, request
        self.outcome, self._rows = reply.outcome, reply.rows.cells(int)[0]
        self._effects = reply.figures("pooled", request.confidence, ratio=request.ratio)
        ((self.treatment, test),) = reply.tests().items()
        q, self.used = value_of(test["statistic"]), value_of(test["df"]) + 1
        self._own = {
            "rows": self._rows,
            "tau2": reply.scalar("tau2")[""],
            "q": test["statistic"],
            "q_p_value": test["p_value"],
            "i2": following(q and max(1 - (self.used - 1) / q, 0), test["statistic"]),
        }
        self.rows, self.tau2, self.q, self.q_p_value, self.i2 = map(value_of, self._own.values())
        self.random, self.fixed = plain_values(self._effects).values()
        marks = marks_of([*named_cells(self._effects), *self._own.items()])
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def _figures(self) -> dict[str, Any]:
        names = (
            "parties",
            "used",
            "outcome",
            "treatment",
            "random",
            "fixed",
            *self._own,
            "withheld",
            "rounded",
        )
        return {name: getattr(self, name) for name in names}

    def _flat_grid(self) -> Grid:
        rows = [[name, *cells.values(), *self._own.values()] for name, cells in self._effects.items()]
        return Grid(["model", *self._effects["random"], *self._own], rows)

    def _grids(self) -> list[Grid]:
        own = {key: text_of(cell, ".3g") for key, cell in self._own.items()}
        notes = [
            f"tau2 {own['tau2']}, I2 {own['i2']}; Q {own['q']}, p {text_of(p_value(self._own['q_p_value']))}."
        ]
        if absent := len(self.parties) - self.used:
            notes.append(f"Parties with no finite estimate of their own, and so with no weight: {absent}.")
        title = f"{self.treatment} on {self.outcome}: {rows_from({'rows': self._rows}, self.parties)}"
        return [
            term_grid(
                self._effects,
                self._request.confidence,
                self._request.ratio,
                title,
                notes=notes,
                beside=self._own,
            )
        ]


class Meta(ModelRequest[Fitted, MetaAnalysis]):
    """Fit a model at each party alone, and pool its first predictor's effect by DerSimonian and Laird."""

    kind, reply = "meta", Fitted
    lets_out = "The pooled effect with its error, and how much the parties' effects differ. No party's own."

    formula: FormulaText

    def __post_init__(self) -> None:
        super().__post_init__()
        require_treatment(self.model)
        if self.imputations or self.cluster or "@party" in self.named_columns:
            raise UsageError("a meta-analysis takes no imputations, cluster or @party")

    def result(self, answer: Answered[Fitted]) -> MetaAnalysis:
        return MetaAnalysis(answer, self)
