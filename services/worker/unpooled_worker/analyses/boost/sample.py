"""A party's rows of the training or the validation dataset, for the length of a run."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import Coder

from .bins import INDEX, FeatureBins, Index
from .forest import Forest
from .plan import Reading
from .scan import add_leaves
from .scratch import Scratch


def _start(page: Page, scratch: Scratch, slot: int, classes: Coder | None, base: NDArray[np.float32]) -> None:
    labels = page.column(slot)
    scratch.store.create(page)
    with scratch.rows(page) as rows:
        rows.labels[:] = classes.of(labels) if classes else labels
        rows.margins[0] = base[:, None]


class Sample:
    index: Index

    def __init__(self, reading: Reading, scratch: Scratch, base: NDArray[np.float32]) -> None:
        self.reading, self.rows, self.scratch = reading, reading.rows, scratch
        engine = self.rows.pages.engine
        self.in_turn = engine.threads == 1 and not engine.remote  # then a page waits for the one before
        list(self.rows.map(_start, scratch, reading.label, reading.classes, base))

    def rebin(self, bins: FeatureBins) -> None:
        self.index = Index(bins, self.reading.slots, self.reading.coders)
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
