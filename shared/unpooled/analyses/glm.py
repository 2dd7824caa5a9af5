"""Generalised linear models."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from unpooled.analyses.models import Fitted, ModelRequest
from unpooled.analyses.regression import Regression, scorer_of_fit
from unpooled.protocol.errors import UsageError
from unpooled.protocol.formulas import MAX_PARAMETERS, Formula, formula_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import (
    Gain,
    OptionalVariable,
    Spelling,
    held_terms,
    names_of,
    terms_of,
)
from unpooled.protocol.terms import ColumnName, Term, Variables

Contrasts = Annotated[
    Sequence[str],
    names_of(Annotated[str, Field(max_length=2000)]),
    Spelling("texts"),
    Field(description='A sum of terms to estimate, such as "arm[b] + arm[b]:sex[m]" or "10 * age".'),
]
PenaltySize = Annotated[
    float,
    Field(
        ge=0, le=1e12, description="The size of a penalty on the coefficients, beside the mean loss of a row."
    ),
]
L1Ratio = Annotated[float, Field(ge=0, le=1, description="The penalty's kind: 0 is ridge, 1 is the lasso.")]


class Glm(ModelRequest[Fitted, Regression]):
    """Fit a generalised linear model to the rows that have all of its columns.

    Give a formula, as in "died ~ arm * sex + ns(age, 3)", or else an outcome and its predictors.
    """

    kind, reply = "glm", Fitted
    lets_out = (
        "For each term an estimate and its error, the names of the levels, the number of rows and the "
        "deviance. Nothing per person."
    )

    outcome: Annotated[
        OptionalVariable,
        Field(
            description="A numeric column or, for the binomial family, an event such as num>0 or died=Yes."
        ),
    ] = None
    predictors: Annotated[
        Variables,
        terms_of(MAX_PARAMETERS - 1),
        Spelling("variables"),
        Field(description="Columns, events, bins or @party."),
    ] = ()
    _: KW_ONLY
    formula: Annotated[
        str | None,
        Field(max_length=10_000, description='In place of those two: "died ~ arm * sex + ns(age, 3)".'),
    ] = None
    firth: Annotated[bool, Field(description="Firth's correction, for a logistic model with few events.")] = (
        False
    )
    test: Annotated[Literal["wald", "lr"] | None, Field(description="Test whole terms: wald, or lr.")] = None
    contrasts: Contrasts = ()
    standardise: Annotated[
        ColumnName | None,
        Field(description="Give the adjusted mean or risk at each level of this predictor."),
    ] = None
    party_terms: Annotated[
        Literal["shown", "hidden"], Field(description="hidden: adjust for @party, but leave its terms out.")
    ] = "shown"

    penalty: PenaltySize = 0
    l1_ratio: L1Ratio = 0
    gain: Gain = None

    @classmethod
    def by_name(cls, /, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        match arguments:
            case (str(text),) if "~" in text and "predictors" not in keywords:
                return super().by_name(formula=text, **keywords)
        return super().by_name(*arguments, **keywords)

    def __post_init__(self) -> None:
        if bool(self.formula) == bool(self.outcome) or (self.formula and self.predictors):
            raise UsageError("glm takes either a formula, or an outcome and its predictors")
        super().__post_init__()
        if self.firth and self.used_link != "logit":
            raise UsageError("firth: it is for the binomial family with the logit link")
        if self.test == "lr" and (self.robust or self.cluster or self.imputations or self.firth):
            raise UsageError('with robust errors, imputations or firth, terms are tested by test="wald"')
        inferring = (
            self.test or self.firth or self.robust or self.cluster or self.imputations or self.standardise
        )
        if self.penalty and (inferring or self.family == "negative_binomial"):
            raise UsageError(
                "a penalised model has no standard errors, so it takes no test, firth, robust, cluster, "
                "imputations or standardise; nor the negative binomial family"
            )
        if len(self.contrasts) > MAX_PARAMETERS:
            raise UsageError(f"contrasts: there may be up to {MAX_PARAMETERS}")

    @property
    def model(self) -> Formula:
        if self.formula:
            return formula_of(self.formula)
        return Formula.of_terms(cast(Term, self.outcome), held_terms(self.predictors))

    def scorer(self, reply: Fitted) -> Any:
        return scorer_of_fit(reply, self)

    def result(self, answer: Answered[Fitted]) -> Regression:
        return Regression(answer, self)
