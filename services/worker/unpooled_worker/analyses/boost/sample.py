"""A party's rows of the training or the validation dataset, for the length of a run."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from unpooled.scoring.scorers import TreeScorer, first_margin
from unpooled_worker.aggregates.binned import pooled_tops
from unpooled_worker.pages import Page
from unpooled_worker.tables.row_keys import Words
from unpooled_worker.tables.rows import Rows

from .bins import INDEX, FeatureBins, Index
from .forest import Forest
from .plan import Plan, Reading
from .scan import add_leaves
from .scratch import Scratch


def _start(
    page: Page,
    scratch: Scratch,
    reading: Reading,
    start: Any,
    earlier: TreeScorer | None,
    drawn: Words | None,
) -> None:
    labels = page.column(reading.label)
    start = start if reading.base_margin is None else page.column(reading.base_margin)
    scratch.store.create(page)
    with scratch.rows(page) as rows:
        rows.labels[:] = reading.classes.of(labels) if reading.classes else labels
        rows.margins[0] = earlier.margins(reading.features.values(page), start) if earlier else start
        rows.weights[:] = 1 if reading.weights is None else page.column(reading.weights)
        rows.draws[:] = 0 if drawn is None else drawn[page.first_row :][: page.rows]


def _largest_weight(page: Page, scratch: Scratch) -> float:
    with scratch.rows(page) as rows:
        return float(rows.weights.max())


class Sample:
    index: Index

    def __init__(
        self, plan: Plan, rows: Rows, reading: Reading, scratch: Scratch, drawn: Words | None
    ) -> None:
        self.features, self.rows, self.scratch = reading.features, rows, scratch
        engine, objective = self.rows.pages.engine, str(plan.request.objective)
        self.in_turn = engine.threads == 1 and not engine.remote  # then a page waits for the one before
        start = np.array([[first_margin(objective, score)] for score in plan.base_score.values.tolist()])
        list(self.rows.map(_start, scratch, reading, start, plan.earlier, drawn))

    @cached_property
    def weights_top(self) -> int:
        """No party has a weight past 2 to this power. It takes a round."""
        own = np.array([[0, *self.rows.map(_largest_weight, self.scratch)]])
        return int(pooled_tops(self.rows.table.pool, own)[0])

    def rebin(self, bins: FeatureBins) -> None:
        self.index = Index(bins, self.features.slots, self.features.coders)
        self._kind = self.index.kind
        self.scratch.store.keep_only(self._kind, INDEX)

    def map[T](self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        """Over the gradient index pages."""
        return self.rows.map(function, *arguments, kind=self._kind, light=self.in_turn)

    def scan[T](self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        """The same, for a function that takes the scratch after the page."""
        return self.map(function, self.scratch, *arguments)

    def add(self, forest: Forest, learning_rate: float, rounds: int, grown_here: bool) -> None:
        routes, leaves = forest.routes(self.index), forest.leaves(learning_rate)
        list(self.scan(add_leaves, routes, leaves, rounds, None if grown_here else forest.depth))
