"""Boosted trees, as the analyst asks for them and gets them back."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from unpooled.analyses.boost_reply import NODE_FIELDS, Ensemble
from unpooled.analyses.xgboost_json import xgboost_model
from unpooled.protocol.errors import PeerError, UsageError
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import Boost
from unpooled.render.grid import Cell, Grid, Shown, frame

if TYPE_CHECKING:
    from unpooled.client.federation import Federation, OnProgress

Importance = Literal["gain", "weight", "cover", "total_gain", "total_cover"]
_ALIASES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "n_estimators": "trees",
    "num_boost_round": "trees",
    "random_state": "seed",
}
_MAX_LOSSES = 5
_MAX_ROUNDS_SHOWN, _MAX_FEATURES_SHOWN = 10, 20


class BoostedTrees(Shown):
    """A trained model. A category's code, and a class's, is its place in `categories` or `classes`."""

    def __init__(self, request: Boost, answer: Answered[Ensemble]) -> None:
        self._request, self._head = request, (head := answer.replies[0].head)
        self._nodes = answer.replies[0].values.reshape(-1, len(NODE_FIELDS))
        self.rows, self.parties, self.features = head.rows, answer.parties, head.features
        self.categories, self.classes, self.withheld = head.categories, head.classes, head.withheld
        self.history = head.history  # each metric after each round
        self.resumed = head.resumed  # rounds that were finished before a party was lost
        leaves = int((self._nodes[:, 0] < 0).sum())
        self.trees = (2 * leaves - len(self._nodes)) // len(head.base_score)  # for each class

    def to_json(self) -> str:
        """XGBoost's JSON model."""
        model = xgboost_model(self._request, self._head, self._nodes)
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

    def to_dict(self) -> dict[str, Any]:
        shared = ("rows", "parties", "trees", "features", "categories", "classes", "withheld", "history")
        return {name: getattr(self, name) for name in shared} | {"importance": self.importance()}

    def to_pandas(self) -> Any:
        """A row for each feature in use, with its splits and gains."""
        return frame(self.as_grid())

    def as_grid(self) -> Grid:
        gains, splits, totals = self.importance(), self.importance("weight"), self.importance("total_gain")
        rows: list[list[Cell]] = [[name, int(splits[name]), gains[name], totals[name]] for name in totals]
        return Grid(["feature", "splits", "gain", "total gain"], rows)

    def grids(self) -> list[Grid]:
        every = self.as_grid()
        title = f"{self._request.objective}: {self.trees:,} trees on {self.rows:,} rows"
        fates = {True: "categories withheld, and read as missing", False: "left out"}
        notes = [f"{name}: {fates[name in self.categories]}: {why}" for name, why in self.withheld.items()]
        if (more := len(every.rows) - _MAX_FEATURES_SHOWN) > 0:
            notes.insert(0, f"and {more:,} more features")
        rows = every.rows[:_MAX_FEATURES_SHOWN]
        grids = [Grid(every.heads, rows, f"{title} from {', '.join(self.parties)}", notes=notes)]
        if rounds := list(zip(*self.history.values(), strict=True)):
            shown = {
                *np.linspace(1, len(rounds), _MAX_ROUNDS_SHOWN).round().astype(int).tolist(),
                self.trees,
            }
            rows = [[number, *rounds[number - 1]] for number in sorted(shown)]
            stopped = [f"the model ends at its best tree, {self.trees}"] if self.trees < len(rounds) else []
            grids.append(Grid(["tree", *self.history], rows, "validation", digits=6, notes=stopped))
        return grids


async def train(
    federation: "Federation", given: dict[str, Any], progress: "OnProgress | None"
) -> BoostedTrees:
    named = {_ALIASES.get(name, name): value for name, value in given.items()}
    if len(named) < len(given):
        raise UsageError("a parameter is given under two of its names")
    if unknown := named.keys() - Boost.model_fields.keys():
        raise UsageError(f"{min(unknown)} is not a parameter of boosting")
    request = Boost.checked(**named)
    for _ in range(_MAX_LOSSES):
        with suppress(PeerError):  # asking again waits for the party, and all go on from their checkpoints
            return BoostedTrees(request, await federation.ask(request, Ensemble, progress))
    return BoostedTrees(request, await federation.ask(request, Ensemble, progress))
