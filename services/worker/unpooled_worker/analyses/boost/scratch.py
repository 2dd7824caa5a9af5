"""What a run keeps of each row."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.boost import Boost
from unpooled_worker.pages import Page
from unpooled_worker.tables.draws import shares
from unpooled_worker.tables.rows import Rows, RowStore

_FOR_FOLDS, _FOR_ROUNDS = 2, 3


class RowState(NamedTuple):
    """One page's rows, by class. Each step on them can be run twice, as Dask may."""

    gradients: NDArray[np.int64]  # (classes, rows, 2): with the hessian
    draws: NDArray[np.uint64]  # in one row, or in none if they are not needed
    margins: NDArray[np.float32]  # (2, classes, rows): after an even and after an odd number of rounds
    nodes: NDArray[np.int32]  # (classes, rows)
    labels: NDArray[np.float32]
    weights: NDArray[np.float32]  # as the draws


@dataclass(frozen=True)
class Scratch:
    store: RowStore
    classes: int
    request: Boost
    fold: int | None  # that is held out

    @classmethod
    def of(cls, rows: Rows, classes: int, memory: int, request: Boost, fold: int | None) -> Self:
        drawn, weighted = int(fold is not None or request.subsample < 1), int(bool(request.weights))
        forms = [
            ("i8", (classes, -1, 2)),
            ("u8", (drawn, -1)),
            ("f4", (2, classes, -1)),
            ("i4", (classes, -1)),
        ]
        return cls(
            rows.store([*forms, ("f4", (-1,)), ("f4", (weighted, -1))], memory), classes, request, fold
        )

    @contextmanager
    def rows(self, page: Page) -> Iterator[RowState]:
        with self.store.arrays(page) as arrays:
            yield RowState(*arrays)

    def weights(self, rows: RowState, rounds: int | None) -> NDArray[np.float32]:
        """To train the next round with or, with no `rounds`, to measure with. None at all, if all are 1."""
        request, factors = self.request, [*rows.weights]
        if self.fold is not None:
            folds = shares(rows.draws[0], _FOR_FOLDS, request.seed) * int(request.folds or 0) >> 32
            factors.append((folds == self.fold) == (rounds is None))
        if request.subsample < 1 and rounds is not None:
            factors.append(
                shares(rows.draws[0], _FOR_ROUNDS, request.seed, rounds) < request.subsample * 2**32
            )
        return np.prod(factors, axis=0, dtype=np.float32) if factors else np.zeros(0, np.float32)
