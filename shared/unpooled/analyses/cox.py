"""Cox's model of proportional hazards."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pydantic import Field

from unpooled.analyses.glm import Contrasts
from unpooled.analyses.models import Fitted, FormulaText, ModelRequest
from unpooled.analyses.regression import Regression
from unpooled.protocol.errors import UsageError
from unpooled.protocol.replies import Answered


class Cox(ModelRequest[Fitted, Regression]):
    """Fit Cox's model of proportional hazards.

    Give a formula, as in "Surv(days, died) ~ arm + age + strata(@party)".
    """

    kind, reply = "cox", Fitted
    lets_out = (
        "For each term an estimate and its error, the names of the levels, the numbers of rows and events, "
        "and the likelihood. Nothing per person or time."
    )

    formula: FormulaText
    _: KW_ONLY
    ties: Annotated[Literal["efron", "breslow"], Field(description="For events at the same time.")] = "efron"
    test: Annotated[Literal["wald", "lr"] | None, Field(description="Test whole terms: wald, or lr.")] = None
    contrasts: Contrasts = ()

    def __post_init__(self) -> None:
        if not self.model.times:
            raise UsageError("formula: expected Surv(time, event) or Surv(start, stop, event) before the ~")
        super().__post_init__()
        if self.test == "lr" and (self.robust or self.cluster or self.imputations):
            raise UsageError('with robust errors or imputations, terms are tested by test="wald"')

    def result(self, answer: Answered[Fitted]) -> Regression:
        return Regression(answer, self)
