"""Boosted trees, as the analyst asks for them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import product
from math import prod
from typing import Annotated, Any, ClassVar, Literal, Self, cast, get_args

from pydantic import Field, FiniteFloat

from unpooled.analyses.trees import BoostedTrees, Ensemble
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import (
    Columns,
    Gain,
    ModelName,
    Nominal,
    OneVariable,
    OtherTable,
    Request,
    Spelling,
    held_as,
    names_of,
)
from unpooled.protocol.spellings import names
from unpooled.protocol.terms import ColumnName, Term

MAX_CLASSES = 1000
Objective = Literal["reg:squarederror", "binary:logistic", "multi:softprob", "multi:softmax", "count:poisson"]
Metric = Literal["rmse", "logloss", "auc", "aucpr", "mlogloss", "poisson-nloglik"]
Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
_METRICS: dict[str, tuple[Metric, ...]] = {
    "reg": ("rmse",),
    "binary": ("logloss", "auc", "aucpr", "rmse"),
    "multi": ("mlogloss",),
    "count": ("poisson-nloglik", "rmse"),
}
MAX_CANDIDATES = 200
Directions = Annotated[
    Mapping[str, int] | None,
    held_as(dict[ColumnName, Annotated[int, Field(ge=-1, le=1)]], lambda given: given or {}),
    Spelling("pairs"),
    Field(description="COLUMN=1 for a prediction that never falls as it rises, or COLUMN=-1."),
]
Searchable = Literal[
    "trees", "max_depth", "learning_rate", "reg_lambda", "reg_alpha", "gamma", "min_child_weight",
    "max_delta_step", "subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode",
]  # fmt: skip


def _listed(given: Any) -> Any:
    return names(given) if isinstance(given, str) else given if hasattr(given, "__iter__") else [given]


def _searched(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given or {}
    return {Boost.aliases.get(name, name): _listed(values) for name, values in given.items()}


class Boost(Request[Ensemble, BoostedTrees]):
    """Train boosted trees. The parameters have XGBoost's names and defaults; `columns` are the features."""

    kind, reply = "boost", Ensemble
    lets_out = (
        "A model: each tree's splits and leaf values, and a score for each round. Trees can memorise "
        "small groups: who holds the model may tell whether someone like a given person was among the"
        " rows."
    )
    attempts = 6  # asking again waits for a lost party, and all go on from their checkpoints
    aliases: ClassVar = {
        "eta": "learning_rate",
        "lambda": "reg_lambda",
        "alpha": "reg_alpha",
        "min_split_loss": "gamma",
        "n_estimators": "trees",
        "num_boost_round": "trees",
        "random_state": "seed",
        "xgb_model": "start",
        "nfold": "folds",
    }

    label: Annotated[OneVariable, Field(description="The column to predict, or an event such as Class=bad.")]
    _: KW_ONLY
    columns: Columns = None
    nominal: Nominal = ()
    validation: Annotated[
        OtherTable,
        Field(description="The dataset to measure on. With files, one for each party, with commas between."),
    ] = None
    eval_metric: Annotated[
        Sequence[str],
        names_of(Metric),
        Spelling("names"),
        Field(description=f"Any of {', '.join(get_args(Metric))}. The last one stops early."),
    ] = ()
    objective: Annotated[
        Objective | None,
        Field(
            description=f"One of {', '.join(get_args(Objective))}. "
            "Unless set, binary for an event, else squared error."
        ),
    ] = None
    trees: Annotated[
        int, Field(ge=1, le=100_000, description="Rounds; each adds a tree for every class.")
    ] = 10
    early_stopping_rounds: Annotated[
        int | None, Field(ge=1, description="Stop after so many with no gain.")
    ] = None
    max_depth: Annotated[int, Field(ge=1, le=32, description="The most splits from a root to a leaf.")] = 6
    learning_rate: Annotated[
        float, Field(gt=0, le=10, description="What each leaf's weight is multiplied by.")
    ] = 0.3
    reg_lambda: Annotated[Penalty, Field(description="The L2 penalty on leaf weights.")] = 1
    reg_alpha: Annotated[Penalty, Field(description="The L1 penalty on leaf weights.")] = 0
    gamma: Annotated[Penalty, Field(description="The least gain that a split needs.")] = 0
    min_child_weight: Annotated[Penalty, Field(description="The least sum of hessians in a leaf.")] = 1
    max_delta_step: Annotated[
        float | None,
        Field(ge=0, le=50, description="The largest weight of a leaf: 0.7 for count:poisson, else any."),
    ] = None
    max_bin: Annotated[int, Field(ge=2, le=16384, description="The most bins for a numeric feature.")] = 256
    tree_method: Annotated[
        Literal["hist", "approx"], Field(description="approx cuts anew in each round.")
    ] = "hist"
    colsample_bytree: Annotated[Share, Field(description="The share of the features for each tree.")] = 1
    colsample_bylevel: Annotated[Share, Field(description="The share of those for each level.")] = 1
    colsample_bynode: Annotated[Share, Field(description="The share of those for each node.")] = 1
    seed: Annotated[
        int, Field(ge=0, lt=2**63, description="For the choice of features, people and folds.")
    ] = 0
    scale_pos_weight: Annotated[
        float, Field(ge=1e-9, le=1e9, description="The weight of a row of class 1.")
    ] = 1
    num_class: Annotated[
        int | None, Field(ge=2, le=MAX_CLASSES, description="Unless set, from the label.")
    ] = None
    max_cat_to_onehot: Annotated[
        int, Field(ge=1, le=10**9, description="Fewer categories split one at a time.")
    ] = 4
    max_cat_threshold: Annotated[
        int, Field(ge=2, le=10**9, description="Bounds the categories split off.")
    ] = 64

    weights: Annotated[ColumnName | None, Field(description="A column with each row's weight.")] = None
    base_margin: Annotated[ColumnName | None, Field(description="A column with each row's first margin.")] = (
        None
    )
    start: Annotated[ModelName, Field(description="An earlier model, to add trees to.")] = None
    subsample: Annotated[Share, Field(description="The share of the people for each round.")] = 1
    monotone_constraints: Directions = None
    interaction_constraints: Annotated[
        Sequence[Sequence[str]],
        held_as(tuple[tuple[ColumnName, ...], ...], lambda given: [*map(_listed, given or ())]),
        Spelling("texts"),
        Field(description="Columns that may meet in a branch, with commas between them."),
    ] = ()
    folds: Annotated[
        int | None, Field(ge=2, le=20, description="Cross-validate in so many folds, by person.")
    ] = None
    search: Annotated[
        Mapping[str, Sequence[float]] | None,
        held_as(dict[Searchable, Annotated[tuple[FiniteFloat, ...], Field(min_length=1)]], _searched),
        Spelling("pairs"),
        Field(description="PARAMETER=VALUE,VALUE,...: try each combination in the folds, and keep the best."),
    ] = None
    gain: Gain = None

    def __post_init__(self) -> None:
        if not (self.validation or self.folds) and (self.eval_metric or self.early_stopping_rounds):
            raise ValueError("eval_metric and early_stopping_rounds need a validation dataset, or folds")
        if (self.validation and self.folds) or (self.search and not self.folds):
            raise ValueError("a search needs folds, and those take the place of a validation dataset")
        if prod(map(len, (self.search or {}).values())) > MAX_CANDIDATES:
            raise ValueError(f"search: there may be up to {MAX_CANDIDATES} combinations")
        for changes in self.candidates if self.search else ():
            self.changed(search=None, **changes)
        if self.term.edges or (self.term.is_event and self.objective not in (None, "binary:logistic")):
            raise ValueError("label: it is a column, or an event for binary:logistic")
        if not self.objective:
            return
        if not set(self.eval_metric) <= set(fitting := _METRICS[self.objective.partition(":")[0]]):
            raise ValueError(f"eval_metric: {self.objective} is measured by {', '.join(fitting)}")
        if self.scale_pos_weight != 1 and self.objective != "binary:logistic":
            raise ValueError("scale_pos_weight: it goes with binary:logistic")
        if (self.num_class and not self.objective.startswith("multi:")) or (
            self.base_margin and self.objective.startswith("multi:")
        ):
            raise ValueError("num_class goes with multi:softprob and multi:softmax, and base_margin does not")

    def changed(self, **changes: Any) -> Self:
        return self.of(**self.parameters() | changes)

    def with_objective(self, objective: str) -> Self:
        return self if self.objective == objective else self.changed(objective=objective)

    @property
    def term(self) -> Term:
        return cast(Term, self.label)

    @property
    def candidates(self) -> list[dict[str, Any]]:
        search = self.search or {}
        whole = {name: [int(x) if x == int(x) else x for x in values] for name, values in search.items()}
        return [dict(zip(search, values, strict=True)) for values in product(*whole.values())]

    @property
    def metrics(self) -> tuple[str, ...]:
        usual = _METRICS[str(self.objective).partition(":")[0]][:1] if self.validation or self.folds else ()
        return tuple(dict.fromkeys(self.eval_metric)) or usual

    def scorer(self, reply: Ensemble) -> Any:
        return reply.scorer(self.term, self.base_margin)

    @property
    def delta_step(self) -> float:
        return (
            0.7 * (self.objective == "count:poisson") if self.max_delta_step is None else self.max_delta_step
        )

    @property
    def objective_parameters(self) -> dict[str, Any]:
        """As XGBoost's model file has them, but for the number of classes."""
        if self.objective == "count:poisson":
            return {"poisson_regression_param": {"max_delta_step": str(self.delta_step)}}
        weight = self.scale_pos_weight
        return {"reg_loss_param": {"scale_pos_weight": "1" if weight == 1 else str(weight)}}

    def result(self, answer: Answered[Ensemble]) -> BoostedTrees:
        return BoostedTrees(self, answer)
