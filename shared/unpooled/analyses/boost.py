"""Boosted trees, as the analyst asks for them and gets them back."""

import json
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

import numpy as np
from pydantic import Field

from unpooled.analyses.summaries import sizes_of
from unpooled.analyses.xgboost_json import NODE_FIELDS, Ensemble, xgboost_model
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, marks_of, value_of
from unpooled.protocol.messages import Name
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import Columns, Nominal, Request, Spelling, held_as, names_of
from unpooled.protocol.terms import ColumnName
from unpooled.render.grid import Grid, rows_from
from unpooled.render.result import Result

MAX_CLASSES = 1000
Importance = Literal["gain", "weight", "cover", "total_gain", "total_cover"]
Objective = Literal["reg:squarederror", "binary:logistic", "multi:softprob", "multi:softmax", "count:poisson"]
Metric = Literal["rmse", "logloss", "auc", "mlogloss", "poisson-nloglik"]
Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
_METRICS: dict[str, tuple[Metric, ...]] = {
    "reg": ("rmse",),
    "binary": ("logloss", "auc", "rmse"),
    "multi": ("mlogloss",),
    "count": ("poisson-nloglik", "rmse"),
}
_MAX_ROUNDS_SHOWN, _MAX_FEATURES_SHOWN = 10, 20


class BoostedTrees(Result):
    """A trained model. A category's code, and a class's, is its place in `categories` or `classes`."""

    def __init__(self, request: Boost, answer: Answered[Ensemble]) -> None:
        self._request, self._reply = request, (reply := answer.reply)
        self._nodes, self._sizes = reply.nodes.values, sizes_of(reply.rows, reply.people)
        self._rows = self._sizes["rows"]
        self.people = value_of(self._sizes.get("people", self._rows))
        self.rows, self.parties, self.features = value_of(self._rows), answer.parties, reply.features
        self.categories, self.classes, self.withheld = reply.categories, reply.classes, reply.withheld
        self.rounded = marks_of(("base_score", cell) for cell in reply.base_score.cells())["rounded"]
        self.history = dict(zip(request.metrics, reply.history.values.T.tolist(), strict=True))  # by round
        self.resumed = reply.resumed  # rounds that were finished before a party was lost
        leaves = int((self._nodes[:, 0] < 0).sum())
        self.trees = (2 * leaves - len(self._nodes)) // len(reply.base_score.values)  # for each class

    def to_json(self) -> str:
        """XGBoost's JSON model."""
        model = xgboost_model(self._reply, self._request.objective, self._request.objective_parameters)
        return json.dumps(model, separators=(",", ":"), ensure_ascii=False)  # XGBoost keeps \u escapes

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.to_json(), "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write the model to {path}: {error.strerror}") from None

    def to_xgboost(self) -> Any:
        """An `xgboost.Booster`."""
        try:
            from xgboost import Booster
        except ImportError:
            raise UsageError("to_xgboost() needs XGBoost: install xgboost") from None
        return Booster(model_file=bytearray(self.to_json().encode()))

    def importance(self, kind: Importance = "gain") -> dict[str, float]:
        """As XGBoost's `get_score` defines it, for the features in use, largest first."""
        if kind not in ("gain", "weight", "cover", "total_gain", "total_cover"):
            raise UsageError(f"kind must be gain, weight, cover, total_gain or total_cover, not {kind!r}")
        splits = self._nodes[self._nodes[:, 0] >= 0]
        features = splits[:, 0].astype(int)
        scores = counts = np.bincount(features).astype(float)
        if kind != "weight":
            scores = np.bincount(features, splits[:, NODE_FIELDS.index(kind.removeprefix("total_"))])
            scores = scores if kind.startswith("total_") else scores / counts.clip(1)
        order = np.argsort(-scores, kind="stable")
        return {self.features[at]: float(scores[at]) for at in order if counts[at]}

    def _figures(self) -> dict[str, Any]:
        shared = (
            *self._sizes,
            "parties",
            "trees",
            "features",
            "categories",
            "classes",
            "withheld",
            "rounded",
        )
        return {name: getattr(self, name) for name in shared} | {
            "history": self.history,
            "importance": self.importance(),
        }

    def _flat_grid(self) -> Grid:
        """A row for each feature in use, with its splits and gains."""
        gains, splits, totals = self.importance(), self.importance("weight"), self.importance("total_gain")
        rows: list[list[Cell]] = [[name, int(splits[name]), gains[name], totals[name]] for name in totals]
        return Grid(["feature", "splits", "gain", "total gain"], rows)

    def _grids(self) -> list[Grid]:
        every = self._flat_grid()
        title = f"{self._request.objective}: {self.trees:,} trees on {rows_from(self._sizes, self.parties)}"
        fates = {True: "categories withheld, and read as missing", False: "left out"}
        notes = [f"{name}: {fates[name in self.categories]}: {why}" for name, why in self.withheld.items()]
        if (more := len(every.rows) - _MAX_FEATURES_SHOWN) > 0:
            notes.insert(0, f"and {more:,} more features")
        notes += ["Training started from the label's rounded mean."] * bool(self.rounded)
        rows = every.rows[:_MAX_FEATURES_SHOWN]
        grids = [Grid(every.heads, rows, title, notes=notes)]
        if rounds := list(zip(*self.history.values(), strict=True)):
            shown = {
                *np.linspace(1, len(rounds), _MAX_ROUNDS_SHOWN).round().astype(int).tolist(),
                self.trees,
            }
            rows = [[number, *rounds[number - 1]] for number in sorted(shown)]
            stopped = [f"the model ends at its best tree, {self.trees}"] if self.trees < len(rounds) else []
            grids.append(Grid(["tree", *self.history], rows, "validation", digits=6, notes=stopped))
        return grids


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
    }

    label: Annotated[ColumnName, Field(description="The column to predict.")]
    _: KW_ONLY
    columns: Columns = None
    nominal: Nominal = ()
    validation: Annotated[
        Any,
        held_as(Name | None, lambda dataset: getattr(dataset, "name", dataset)),
        Field(description="The dataset to measure on. With files, one for each party, with commas between."),
    ] = None
    eval_metric: Annotated[
        Sequence[str],
        names_of(Metric),
        Spelling("names"),
        Field(description=f"Any of {', '.join(get_args(Metric))}. The last one stops early."),
    ] = ()
    objective: Annotated[Objective, Field(description=f"One of {', '.join(get_args(Objective))}.")] = (
        "reg:squarederror"
    )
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
    seed: Annotated[int, Field(ge=0, lt=2**63, description="For the choice of features.")] = 0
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

    def __post_init__(self) -> None:
        fitting = _METRICS[self.objective.partition(":")[0]]
        if not self.validation and (self.eval_metric or self.early_stopping_rounds):
            raise ValueError("eval_metric and early_stopping_rounds need a validation dataset")
        if not set(self.eval_metric) <= set(fitting):
            raise ValueError(f"eval_metric: {self.objective} is measured by {', '.join(fitting)}")
        if self.scale_pos_weight != 1 and self.objective != "binary:logistic":
            raise ValueError("scale_pos_weight: it goes with binary:logistic")
        if self.num_class and not self.objective.startswith("multi:"):
            raise ValueError("num_class: it goes with multi:softprob and multi:softmax")

    @property
    def other_datasets(self) -> tuple[str, ...]:
        return (self.validation,) if self.validation else ()

    @property
    def metrics(self) -> tuple[str, ...]:
        usual = _METRICS[self.objective.partition(":")[0]][:1] if self.validation else ()
        return tuple(dict.fromkeys(self.eval_metric)) or usual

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
