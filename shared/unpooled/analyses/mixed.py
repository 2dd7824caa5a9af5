"""Mixed models with one grouping factor."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pydantic import Field

from unpooled.analyses.glm import Contrasts
from unpooled.analyses.models import Fitted, FormulaText, ModelRequest
from unpooled.analyses.regression import Regression, scorer_of_fit
from unpooled.protocol.errors import UsageError
from unpooled.protocol.replies import Answered


class Mixed(ModelRequest[Fitted, Regression]):
    """Fit a mixed model whose groups each lie within one party.

    Give a formula, as in "score ~ day + (day | id)".
    """

    kind, reply = "mixed", Fitted
    lets_out = (
        "For each term an estimate and its error, the variances, the numbers of rows and groups, and the "
        "likelihood. Nothing per group."
    )

    formula: FormulaText
    _: KW_ONLY
    method: Annotated[Literal["reml", "ml"], Field(description="How a linear model is fitted.")] = "reml"
    points: Annotated[
        int,
        Field(ge=1, le=51, description="Of the quadrature, for a binomial or Poisson model. 1 is Laplace's."),
    ] = 1
    test: Annotated[Literal["wald"] | None, Field(description="wald: test whole terms.")] = None
    contrasts: Contrasts = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.model.random
        if (self.family, self.used_link) not in (
            ("gaussian", "identity"),
            ("binomial", "logit"),
            ("poisson", "log"),
        ):
            raise UsageError("a mixed model is gaussian, binomial or poisson, with its usual link")
        if self.family != "gaussian" and self.model.random.slopes:
            raise UsageError("formula: a binomial or Poisson mixed model has only a random intercept")
        if self.weights or self.robust or self.cluster:
            raise UsageError("a mixed model takes no weights, robust or cluster")

    def scorer(self, reply: Fitted) -> Any:
        return scorer_of_fit(reply, self)

    def result(self, answer: Answered[Fitted]) -> Regression:
        return Regression(answer, self)
