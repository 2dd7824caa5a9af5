"""What all regression models share: their parameters, their reply, and the table of their terms."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
lazy from scipy import special

from unpooled.analyses.curves import Curve
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, Figures, following, value_of
from unpooled.protocol.formulas import Formula, formula_of
from unpooled.protocol.replies import Reply
from unpooled.protocol.requests import Nominal, Request, Spelling, held_as, names_of
from unpooled.protocol.terms import ColumnName, Label, as_label

Family = Literal["gaussian", "binomial", "poisson", "quasipoisson", "negative_binomial", "gamma"]
Link = Literal["identity", "log", "logit", "inverse"]
LINKS: dict[str, tuple[Link, ...]] = {  # the first is the usual one
    "gaussian": ("identity", "log"),
    "binomial": ("logit", "log", "identity"),
    "gamma": ("inverse", "log", "identity"),
    **dict.fromkeys(["poisson", "quasipoisson", "negative_binomial"], ("log", "identity")),
}
WITH_DISPERSION = ("gaussian", "gamma", "quasipoisson")
INTERCEPT = "intercept"
FormulaText = Annotated[
    str, Field(min_length=1, max_length=10_000, description='As in R: "died ~ arm * sex + ns(age, 3)".')
]
Figured = dict[str, Cell]


class Fitted(Reply):
    outcome: str
    terms: list[tuple[str, str]]  # each one's kind, such as coefficient or contrast, and its name
    # For each coefficient, what it multiplies: places among the formula's variables, each with its level.
    factors: list[list[tuple[int, Label | None]]] = Field(default_factory=list)
    levels: dict[int, list[Label]] = Field(default_factory=dict)  # by place, where none is withheld
    reference: dict[str, Label] = Field(default_factory=dict)
    knots: dict[str, Figures] = Field(default_factory=dict)  # with the boundaries
    rows: Figures  # used, and left out
    people: Figures | None
    estimates: Figures  # by term, in rows: the estimates, their standard errors and their test statistics
    scalars: list[tuple[str, str]]  # such as ("deviance", "") or ("test", "arm")
    values: Figures  # by scalar; of a test, the root of its statistic
    test_df: dict[str, int] = Field(default_factory=dict)
    parameters: int = 0  # that were fitted, whether or not they are shown
    iterations: int = 0
    curves: dict[str, Curve] = Field(default_factory=dict)  # of a Cox model, by level
    stepped: bool = False  # as in `Curves`

    def scalar(self, kind: str) -> Figured:
        """By name."""
        return {
            name: cell
            for (own, name), cell in zip(self.scalars, self.values.cells(), strict=True)
            if own == kind
        }

    @property
    def residual_df(self) -> Cell:
        """A row with no weight has none."""
        rows = self.scalar("weighed").get("", self.rows.cells()[0])
        return following(int(value_of(rows) or 0) - self.parameters, rows)

    def tests(self, usual_df: float = np.inf, kind: str = "test") -> dict[str, Figured]:
        found, imputed = {}, self.scalar("df of test")
        for name, cell in self.scalar(kind).items():
            residual_df = (value_of(imputed[name]) or 1) if name in imputed else usual_df
            statistic, df = (
                self.values.values[self.scalars.index((kind, name))] ** 2,
                self.test_df[f"{kind} {name}"],
            )
            by_f = special.fdtrc(df, residual_df, statistic / max(df, 1))
            p = special.chdtrc(df, statistic) if residual_df == np.inf else by_f
            found[name] = {
                "statistic": following(float(statistic / (1 if residual_df == np.inf else max(df, 1))), cell),
                "df": df,
                "p_value": following(float(p), cell),
            }
        return found

    @np.errstate(all="ignore")
    def figures(
        self, kind: str, confidence: float, df: float = np.inf, ratio: str | None = None
    ) -> dict[str, Figured]:
        """Each term of this kind with its Wald test and interval, by t if there are degrees of freedom."""
        found, own_df = {}, dict(zip(self.scalars, self.values.values.tolist(), strict=True))
        for at, (own, name) in enumerate(self.terms):
            if own != kind:
                continue
            cells, (estimate, error, statistic) = self.estimates[:, at].cells(), self.estimates.values[:, at]
            freedom = own_df.get((f"df of {kind}", name), df)
            reach = -special.stdtrit(freedom, (1 - confidence) / 2) * error
            # With no error at all, as in a perfect fit, there is nothing to test against.
            statistic = statistic if error > 0 else np.nan
            tested = {"statistic": statistic, "p_value": 2 * special.stdtr(freedom, -abs(statistic))}
            tested |= {"ci_low": estimate - reach, "ci_high": estimate + reach}
            found[name] = {"estimate": cells[0], "std_error": cells[1]}
            found[name] |= {key: following(float(value), cells[2]) for key, value in tested.items()}
            if ratio:
                found[name][ratio] = following(float(np.exp(estimate)), cells[0])
                found[name] |= {
                    f"{ratio}_{end}": following(float(np.exp(tested[end])), cells[2])
                    for end in ("ci_low", "ci_high")
                }
        return found


def _labels(reference: Any) -> Any:
    return (
        {k: as_label(v) for k, v in reference.items()} if isinstance(reference, Mapping) else reference or {}
    )


class FormulaRequest[R: Reply, T](Request[R, T]):
    """One with a field `formula`."""

    @property
    def model(self) -> Formula:
        return formula_of(vars(self)["formula"])

    @property
    def permission(self) -> str:
        return "glm"

    @property
    def derived(self) -> dict[str, str]:
        return self.model.derived


class ModelRequest[R: Reply, T](FormulaRequest[R, T]):
    _: KW_ONLY
    family: Annotated[Family, Field(description=f"One of {', '.join(LINKS)}.")] = "gaussian"
    link: Annotated[
        Link | None, Field(description="identity, log, logit or inverse; the family's usual one unless set.")
    ] = None
    nominal: Nominal = ()
    reference: Annotated[
        Mapping[str, Label] | None,
        held_as(dict[ColumnName, Label], _labels),
        Spelling("pairs"),
        Field(description="COLUMN=LEVEL, to compare its other levels with; the first in order unless set."),
    ] = None
    weights: Annotated[ColumnName | None, Field(description="A column with each row's weight.")] = None
    robust: Annotated[bool, Field(description="Sandwich standard errors (HC0).")] = False
    cluster: Annotated[
        ColumnName | None,
        Field(description="Robust errors for rows that share a value of this column, or @party."),
    ] = None
    imputations: Annotated[
        int, Field(ge=0, le=200, description="Impute missing predictors so many times, and combine the fits.")
    ] = 0
    auxiliary: Annotated[
        Sequence[str],
        names_of(ColumnName),
        Spelling("names"),
        Field(description="More columns to impute from."),
    ] = ()
    seed: Annotated[int, Field(ge=0, lt=2**63, description="For the imputations.")] = 0
    confidence: Annotated[float, Field(gt=0, lt=1, description="The level of the intervals.")] = 0.95
    max_iterations: Annotated[int, Field(ge=1, le=1000, description="A fit that needs more is an error.")] = (
        100
    )

    def __post_init__(self) -> None:
        if self.model.times and (
            self.kind not in ("cox", "subgroups") or self.link or self.family != "gaussian"
        ):
            raise UsageError("formula: Surv() is for cox and subgroups, and takes no family or link")
        if self.model.outcome.categorical:
            raise UsageError("formula: a Cox model is of one cause, as in Surv(time, cause == 1)")
        if not self.model.times and self.used_link not in LINKS[self.family]:
            raise UsageError(f"link: the {self.family} family has {', '.join(LINKS[self.family])}")
        if self.imputations == 1 or (self.auxiliary and not self.imputations):
            raise UsageError("imputations: it takes at least 2, and 20 is usual")
        if bool(self.model.random) != (self.kind == "mixed"):
            raise UsageError("formula: a mixed model, and no other, has a term such as (1 | group)")

    @property
    def used_family(self) -> str:
        return "cox" if self.model.times else self.family

    @property
    def used_link(self) -> Link:
        return "log" if self.model.times else self.link or LINKS[self.family][0]

    @property
    def ratio(self) -> str | None:
        """What an estimate's exponential is."""
        logged = {"binomial": "risk_ratio", "gaussian": "ratio", "gamma": "ratio", "cox": "hazard_ratio"}.get(
            self.used_family, "rate_ratio"
        )
        return {"logit": "odds_ratio", "log": logged}.get(self.used_link)

    @property
    def named_columns(self) -> tuple[str, ...]:
        return (*self.model.columns, *filter(None, [self.weights, self.cluster]), *self.auxiliary)
