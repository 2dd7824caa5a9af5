"""A party's rows of the training or the validation dataset, for the length of a run."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.storage.kinds import COLUMNS
from unpooled_worker.storage.page import Page

from .bins import Coding, FeatureBins, Index
from .forest import Forest
from .plan import Reading
from .scan import add_leaves
from .scratch import Scratch

T = TypeVar("T")


def _start(
    page: Page, scratch: Scratch, slot: int, classes: Coding | None, base: NDArray[np.float32]
) -> None:
    labels = page.column(slot)
    scratch.create(page)
    with scratch.rows(page) as rows:
        rows.labels[:] = classes.categories[classes.values.searchsorted(labels)] if classes else labels
        rows.margins[0] = base[:, None]


class Sample:
    index: Index

    def __init__(self, reading: Reading, scratch: Scratch, base: NDArray[np.float32]) -> None:
        self.reading, self.data, self.scratch = reading, reading.data, scratch
        engine = self.data.shard.pages.engine
        self.in_turn = engine.threads == 1 and not engine.remote  # then a page waits for the one before
        list(self.data.map(COLUMNS, _start, scratch, reading.label, reading.classes, base))

    def rebin(self, bins: FeatureBins) -> None:
        self.index = Index(bins, self.reading.slots, self.reading.codings, self.data.shard.pages.folder)
        self._kind = self.index.kind
        self.scratch.keep_only(self._kind.name)

    def map(self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        """Over the gradient index pages."""
        return self.data.shard.pages.map(
            self._kind, function, *arguments, watch=self.data.watch, light=self.in_turn
        )

    def scan(self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        """The same, for a function that takes the scratch after the page."""
        return self.map(function, self.scratch, *arguments)

    def add(self, forest: Forest, learning_rate: float, rounds: int, grown_here: bool) -> None:
        routes, leaves = forest.routes(self.index), forest.leaves(learning_rate)
        list(self.scan(add_leaves, routes, leaves, rounds, None if grown_here else forest.depth))
