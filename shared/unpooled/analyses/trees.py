"""Boosted trees, as the parties send them and as the analyst gets them."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from unpooled.analyses.summaries import sizes_of
from unpooled.analyses.trained import Trained
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, Figures, marks_of, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.terms import Label, Term, written
from unpooled.render.grid import Grid, rows_from
lazy from unpooled.scoring.scorers import NODE_FIELDS, TreeScorer, packed
lazy from unpooled.scoring.xgboost_json import xgboost_model

Importance = Literal["gain", "weight", "cover", "total_gain", "total_cover"]
_MAX_ROUNDS_SHOWN, _MAX_FEATURES_SHOWN = 10, 20


class Ensemble(Reply):
    """The fields of a `TreeScorer`, and how the training went."""

    rows: Figures
    people: Figures | None
    objective: str = "reg:squarederror"
    features: list[str]
    numbers: list[int] | None
    width: int
    categories: dict[str, list[Label]]
    withheld: dict[str, str]  # why a feature lacks some or all of its categories
    classes: list[Label]
    base_score: Figures  # for each class
    nodes: Figures
    sets: list[list[int]]
    history: Figures  # by round and metric
    resumed: int  # rounds that came from a checkpoint
    trials: Figures | None = None  # for each set of parameters: its rounds, and each metric's mean and spread
    chosen: int = 0  # among those

    def scorer(self, label: Term, base_margin: str | None) -> TreeScorer:
        binary = self.objective == "binary:logistic"
        if binary and label.is_plain and isinstance(self.classes[1], str):
            label = Term(column=label.column, levels=(self.classes[1],))
        shared = ("objective", "features", "numbers", "width", "categories", "classes", "sets")
        fields = {name: getattr(self, name) for name in shared} | packed(
            self.nodes.values, self.base_score.values
        )
        return TreeScorer(**fields, outcome=label, binary=binary, base_margin=base_margin)


class BoostedTrees(Trained):
    """A trained model. A category's code, and a class's, is its place in `categories` or `classes`."""

    def __init__(self, request: Any, answer: Answered[Ensemble]) -> None:
        self._reply = reply = answer.reply
        self._request = request = request.with_objective(reply.objective)
        self.objective = reply.objective
        self._nodes, self._sizes = reply.nodes.values, sizes_of(reply.rows, reply.people)
        self._rows = self._sizes["rows"]
        self.people = value_of(self._sizes.get("people", self._rows))
        self.rows, self.parties, self.features = value_of(self._rows), answer.parties, reply.features
        self.categories, self.classes, self.withheld = reply.categories, reply.classes, reply.withheld
        self.rounded = marks_of(("base_score", cell) for cell in reply.base_score.cells())["rounded"]
        self.history = dict(zip(request.metrics, reply.history.values.T.tolist(), strict=False))  # by round
        self.resumed = reply.resumed  # rounds that were finished before a party was lost
        leaves = int((self._nodes[:, 0] < 0).sum())
        self.trees = (2 * leaves - len(self._nodes)) // len(reply.base_score.values)  # for each class
        self.trials = [
            changes
            | {"trees": int(trees)}
            | {
                f"{name}{part}": value
                for name, pair in zip(request.metrics, zip(own[::2], own[1::2], strict=True), strict=True)
                for part, value in zip(("", "_std"), pair, strict=True)
            }
            for changes, (trees, *own) in zip(
                request.candidates, reply.trials.values.tolist() if reply.trials else (), strict=False
            )
        ]
        self.chosen = request.candidates[reply.chosen] | {"trees": self.trees} if self.trials else {}

    @cached_property
    def scorer(self) -> TreeScorer:
        return self._reply.scorer(self._request.label, self._request.base_margin)

    @property
    def positive(self) -> str | None:
        """What a binary model gives the probability of."""
        if not self.scorer.binary or not (term := self.scorer.outcome):
            return None
        return f"{term.column} = 1" if term.is_plain else term.title(term.column)

    def to_json(self) -> str:
        """XGBoost's JSON model."""
        model = xgboost_model(self.scorer, self._request.objective_parameters)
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
            "objective",
            "positive",
            "trees",
            "features",
            "categories",
            "classes",
            "withheld",
            "rounded",
        )
        return (
            {name: getattr(self, name) for name in shared}
            | {
                "history": self.history,
                "importance": self.importance(),
            }
            | ({"trials": self.trials, "chosen": self.chosen} if self.trials else {})
        )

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
        notes += [f"It predicts the probability of {self.positive}."] * bool(self.positive)
        rows = every.rows[:_MAX_FEATURES_SHOWN]
        grids = [Grid(every.heads, rows, title, notes=notes)]
        if rounds := list(zip(*self.history.values(), strict=True)):
            shown = {
                *np.linspace(1, len(rounds), _MAX_ROUNDS_SHOWN).round().astype(int).tolist(),
                min(self.trees, len(rounds)),
            }
            rows = [[number, *rounds[number - 1]] for number in sorted(shown)]
            stopped = [f"the model ends at its best tree, {self.trees}"] if self.trees < len(rounds) else []
            title = "mean over the folds" if self.trials else "validation"
            grids.append(Grid(["tree", *self.history], rows, title, digits=6, notes=stopped))
        if self.trials:
            chosen = ", ".join(f"{name} {written(value)}" for name, value in self.chosen.items())
            title = f"Cross-validation in {self._request.folds} folds"
            grids.append(
                Grid(
                    [*self.trials[0]],
                    [[*own.values()] for own in self.trials],
                    title,
                    notes=[f"Chosen: {chosen}."],
                )
            )
        return grids
