"""A trained model as it is kept: by the analyst to predict with, and by the parties to evaluate."""

import hashlib
import math
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from unpooled.protocol.errors import UsageError
from unpooled.protocol.messages import Model
from unpooled.protocol.terms import Label, Term
lazy from unpooled.scoring import frames, walking

NODE_FIELDS = ("feature", "condition", "default_left", "weight", "gain", "cover")


class Scorer(Model):
    format: Literal[1] = 1
    outcome: Term | None  # None in a file that does not say
    outcome_sql: str | None = None  # if it is no column
    binary: bool

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def scorer(self) -> Scorer:
        return self

    def predict(self, frame: Any) -> NDArray[np.float64]:
        """For each row of a data frame of your own: a mean, or the probability of the event or of
        each class.
        """
        raise NotImplementedError


class SqlScorer(Scorer):
    kind: Literal["sql"] = "sql"
    sql: str

    def predict(self, frame: Any) -> NDArray[np.float64]:
        return frames.numbers(frame, self.sql)


class TreeScorer(Scorer):
    """A leaf has the feature -1, and its value as its condition."""

    kind: Literal["trees"] = "trees"
    objective: str
    features: list[str]
    numbers: list[int] | None  # the features' numbers in XGBoost's model, where the columns have no names
    width: int  # of the matrix that XGBoost reads
    categories: dict[str, list[Label]]
    classes: list[Label]
    base_score: float  # a probability or a mean. Each class's margin is in its first tree.
    base_margin: str | None = None  # the column that takes its place
    packed: bytes = Field(repr=False)  # NODE_FIELDS as float32: by round, by class, and breadth first
    sets: list[list[int]] = Field(repr=False)  # for each categorical split, the categories that go right

    @property
    def nodes(self) -> NDArray[np.float32]:
        return np.frombuffer(self.packed, "<f4").reshape(-1, len(NODE_FIELDS))

    @property
    def groups(self) -> int:
        """The trees of one round."""
        return len(self.classes) if self.objective.startswith("multi:") else 1

    @property
    def start(self) -> float:
        return first_margin(self.objective, self.base_score)

    @cached_property
    def walk(self) -> walking.Walk:
        sizes = [len(self.categories.get(name, ())) for name in self.features]
        return walking.Walk.of(
            self.nodes, tree_starts(self.nodes), self.sets, np.array(sizes, np.int64), self.groups
        )

    def margins(self, values: NDArray[np.float64], start: Any = None) -> NDArray[np.float32]:
        """By class and row, from the values by feature and row.

        A category is its place among its feature's.
        """
        return self.walk.margins(values, self.start if start is None else start)

    def means(self, margins: NDArray[np.float32]) -> NDArray[np.float64]:
        if self.groups > 1:
            odds = walking.exponentials(margins - margins.max(axis=0).astype(float))
            return np.asarray(odds / odds.sum(axis=0))
        if self.binary:
            return 1 / (1 + walking.exponentials(-margins))
        return walking.exponentials(margins) if self.objective == "count:poisson" else margins.astype(float)

    def predict(self, frame: Any) -> NDArray[np.float64]:
        names = [*self.features, *filter(None, [self.base_margin])]
        values = frames.coded(frame, names, self.categories, self.numbers)
        if self.base_margin and np.isnan(values[-1]).any():
            raise UsageError(f"predict: the base margin {self.base_margin!r} is missing in some rows")
        found = self.means(
            self.margins(values[: len(self.features)], values[-1] if self.base_margin else None)
        )
        return found.T if self.groups > 1 else found[0]


def first_margin(objective: str, score: float) -> float:
    """With XGBoost's roundings."""
    if objective == "binary:logistic":
        return float(np.float32(-math.log(1 / np.float32(score) - 1)))
    return float(np.float32(math.log(score))) if objective == "count:poisson" else score


def tree_starts(nodes: NDArray[Any]) -> NDArray[np.int64]:
    """And where the last one ends, which is where it has one more leaf than splits."""
    surplus = np.cumsum(np.where(nodes[:, 0] < 0, 1, -1))
    return np.append(0, np.flatnonzero(np.diff(np.maximum.accumulate(surplus.clip(0)), prepend=0)) + 1)


def packed(nodes: NDArray[Any], scores: NDArray[Any]) -> dict[str, Any]:
    """The fields `packed` and `base_score`. XGBoost before 3.1 knows only one such score for all classes."""
    nodes, starts = nodes.astype("<f4") + 0, tree_starts(nodes)
    for score, first, end in zip(scores if len(scores) > 1 else (), starts, starts[1:], strict=False):
        nodes[first:end, [1, 3]] += np.float32(score) * (nodes[first:end, :1] < 0)
    return {
        "packed": nodes.tobytes(),
        "base_score": float(np.float32(scores[0])) if len(scores) == 1 else 0.0,
    }


def scorer_of(text: str | bytes) -> Scorer:
    kinds: Any = Annotated[SqlScorer | TreeScorer, Field(discriminator="kind")]
    return TypeAdapter[Scorer](kinds).validate_json(text)
