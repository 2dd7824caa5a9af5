"""All that an analyst can ask: a closed set of typed messages, with no code, expressions or row numbers."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from unpooled.protocol.errors import UsageError, explain
from unpooled.protocol.messages import Model, Name
from unpooled.protocol.terms import MAX_GROUPS, ColumnName, Edges, Label, Term

MAX_QUANTILES = 1001
Statistic = Literal["sum", "sumsq", "count", "min", "max", "mean", "var", "std"]
Family = Literal["gaussian", "binomial", "poisson"]
MAX_PARAMETERS = 128


class Request(Model):
    kind: str
    dataset: Name
    columns: tuple[ColumnName, ...] | None = Field(None, min_length=1)  # all, unless given

    @classmethod
    def checked(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            raise UsageError(explain(error)[:500]) from None

    @property
    def title(self) -> str:
        """How `--stats` lists it."""
        return self.kind

    @property
    def datasets(self) -> tuple[str, ...]:
        """Every dataset that answering reads."""
        return (self.dataset,)


class Schema(Request):
    kind: Literal["schema"] = "schema"


class Grouped(Request):
    """About the rows that meet every condition, and about each group of them."""

    where: tuple[Term, ...] = Field((), max_length=16)
    by: tuple[Term, ...] = Field((), max_length=16)

    @field_validator("where")
    @classmethod
    def _are_conditions(cls, where: tuple[Term, ...]) -> tuple[Term, ...]:
        if not all(term.is_event for term in where):
            raise ValueError("each column needs levels or a range")
        return where


class Aggregate(Grouped):
    kind: Literal["aggregate"] = "aggregate"
    statistic: Statistic
    whole: bool  # one figure over all the columns, or one for each

    @property
    def title(self) -> str:
        return self.statistic if self.whole else f"{self.statistic} per column"


class PerRow(Request):
    kind: Literal["per_row"] = "per_row"
    statistic: Statistic

    @property
    def title(self) -> str:
        return f"{self.statistic} per row"


class Quantile(Grouped):
    kind: Literal["quantile"] = "quantile"
    q: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(min_length=1, max_length=MAX_QUANTILES)


class Describe(Grouped):
    kind: Literal["describe"] = "describe"
    nominal: tuple[ColumnName, ...] = ()


class Univar(Grouped):
    kind: Literal["univar"] = "univar"
    types: tuple[Literal[1, 2, 3], ...]


MAX_CLASSES = 1000
Objective = Literal["reg:squarederror", "binary:logistic", "multi:softprob", "multi:softmax", "count:poisson"]
Metric = Literal["rmse", "logloss", "auc", "mlogloss", "poisson-nloglik"]
Size = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
_METRICS: dict[str, tuple[Metric, ...]] = {
    "reg": ("rmse",),
    "binary": ("logloss", "auc", "rmse"),
    "multi": ("mlogloss",),
    "count": ("poisson-nloglik", "rmse"),
}


class Boost(Request):
    """With XGBoost's names and defaults. `columns` are the features."""

    model_config = ConfigDict(allow_inf_nan=False)

    kind: Literal["boost"] = "boost"
    label: ColumnName
    nominal: tuple[ColumnName, ...] = ()
    validation: Name | None = None
    eval_metric: tuple[Metric, ...] = Field((), max_length=5)
    objective: Objective = Field("reg:squarederror", description=f"One of {', '.join(get_args(Objective))}.")
    trees: int = Field(10, ge=1, le=100_000, description="Rounds; each adds a tree for every class.")
    early_stopping_rounds: int | None = Field(None, ge=1, description="Stop after so many with no gain.")
    max_depth: int = Field(6, ge=1, le=32, description="The most splits from a root to a leaf.")
    learning_rate: float = Field(0.3, gt=0, le=10, description="What each leaf's weight is multiplied by.")
    reg_lambda: Size = Field(1, description="The L2 penalty on leaf weights.")
    reg_alpha: Size = Field(0, description="The L1 penalty on leaf weights.")
    gamma: Size = Field(0, description="The least gain that a split needs.")
    min_child_weight: Size = Field(1, description="The least sum of hessians in a leaf.")
    max_delta_step: float | None = Field(
        None, ge=0, le=50, description="The largest weight of a leaf: 0.7 for count:poisson, else any."
    )
    max_bin: int = Field(256, ge=2, le=16384, description="The most bins for a numeric feature.")
    tree_method: Literal["hist", "approx"] = Field("hist", description="approx cuts anew in each round.")
    colsample_bytree: Share = Field(1, description="The share of the features for each tree.")
    colsample_bylevel: Share = Field(1, description="The share of those for each level.")
    colsample_bynode: Share = Field(1, description="The share of those for each node.")
    seed: int = Field(0, ge=0, lt=2**63, description="For the choice of features.")
    scale_pos_weight: float = Field(1, ge=1e-9, le=1e9, description="The weight of a row of class 1.")
    num_class: int | None = Field(None, ge=2, le=MAX_CLASSES, description="Unless set, from the label.")
    max_cat_to_onehot: int = Field(4, ge=1, le=10**9, description="Fewer categories split one at a time.")
    max_cat_threshold: int = Field(64, ge=2, le=10**9, description="Bounds the categories split off.")

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        fitting = _METRICS[self.objective.partition(":")[0]]
        if not self.validation and (self.eval_metric or self.early_stopping_rounds):
            raise ValueError("eval_metric and early_stopping_rounds need a validation dataset")
        if not set(self.eval_metric) <= set(fitting):
            raise ValueError(f"eval_metric: {self.objective} is measured by {', '.join(fitting)}")
        if self.scale_pos_weight != 1 and self.objective != "binary:logistic":
            raise ValueError("scale_pos_weight: it goes with binary:logistic")
        if self.num_class and not self.objective.startswith("multi:"):
            raise ValueError("num_class: it goes with multi:softprob and multi:softmax")
        return self

    @property
    def datasets(self) -> tuple[str, ...]:
        return (self.dataset, self.validation) if self.validation else (self.dataset,)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        usual = _METRICS[self.objective.partition(":")[0]][:1] if self.validation else ()
        return tuple(dict.fromkeys(self.eval_metric)) or usual

    @property
    def delta_step(self) -> float:
        return (
            0.7 * (self.objective == "count:poisson") if self.max_delta_step is None else self.max_delta_step
        )


class Histogram(Request):
    kind: Literal["histogram"] = "histogram"
    bins: int | None = Field(None, ge=1, lt=MAX_GROUPS)
    edges: Edges | None = Field(None, min_length=2)


class Covariance(Request):
    kind: Literal["covariance"] = "covariance"
    correlation: bool = False

    @property
    def title(self) -> str:
        return "correlation" if self.correlation else self.kind


class Glm(Request):
    kind: Literal["glm"] = "glm"
    columns: None = None
    outcome: Term
    predictors: tuple[Term, ...] = Field(max_length=MAX_PARAMETERS - 1)
    family: Family = "gaussian"
    nominal: tuple[ColumnName, ...] = ()
    reference: dict[ColumnName, Label] = Field(default_factory=dict)
    max_iterations: int = Field(100, ge=1, le=1000)


AnyRequest = Schema | Aggregate | PerRow | Quantile | Describe | Univar | Histogram | Covariance | Glm | Boost


class Question(Model):
    """What the analyst signs. The nonce and the time keep the tracker from asking it again."""

    request: Annotated[AnyRequest, Field(discriminator="kind")]
    nonce: str = Field(max_length=64)
    time: float = Field(allow_inf_nan=False)
