"""What a run keeps of each row."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.pages import Page
from unpooled_worker.tables.rows import Rows, RowStore


class RowState(NamedTuple):
    """One page's rows, by class. Each step on them can be run twice, as Dask may."""

    gradients: NDArray[np.int64]  # (classes, rows, 2): with the hessian
    margins: NDArray[np.float32]  # (2, classes, rows): after an even and after an odd number of rounds
    nodes: NDArray[np.int32]  # (classes, rows)
    labels: NDArray[np.float32]


@dataclass(frozen=True)
class Scratch:
    store: RowStore
    classes: int

    @classmethod
    def of(cls, rows: Rows, classes: int, memory: int) -> Self:
        forms = [("i8", (classes, -1, 2)), ("f4", (2, classes, -1)), ("i4", (classes, -1)), ("f4", (-1,))]
        return cls(rows.store(forms, memory), classes)

    @contextmanager
    def rows(self, page: Page) -> Iterator[RowState]:
        with self.store.arrays(page) as arrays:
            yield RowState(*arrays)
