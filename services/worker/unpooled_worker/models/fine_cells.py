"""Columns cut into fine cells, from which a scorecard or a measure of stability merges its bins."""

from typing import NamedTuple

import numpy as np

from unpooled.analyses.binned import Binned
from unpooled.exact.pool import Pool
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import Label
from unpooled_worker.aggregates.merging import Merging
from unpooled_worker.aggregates.steps import steps_in_memory
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.tables.coding import Coder

_CELLS = 200


class FineCells(NamedTuple):
    """Of numbers, each range; of categories, each label and then any other.

    The last is for missing values.
    """

    edges: Floats | None
    labels: list[Label]

    @property
    def size(self) -> int:
        return len(self.labels if self.edges is None else self.edges) + 2

    def of(self, values: Floats) -> Integers:
        """Categories come as their codes."""
        return values.astype(np.int64) if self.edges is None else Coder.cutting(self.edges).of(values)

    def merged(
        self, merging: Merging, counts: Integers, shared_out: Integers, keys: Floats, direction: int = 0
    ) -> Integers:
        """Each cell's bin. Categories are neighbours in the order of their `keys`."""
        order = (
            np.arange(self.size)
            if self.edges is not None
            else np.append(np.argsort(keys[:-1], kind="stable"), self.size - 1)
        )
        return merging.assigned(counts[:, order], shared_out[order], direction)[np.argsort(order)]

    def binned(self, places: Integers, counts: Figures, release: Release, dated: bool) -> Binned:
        if self.edges is None:
            return Binned(edges=None, labels=self.labels, places=places.tolist(), counts=counts)
        edges = release.within_limits(self.edges[np.diff(places[:-1]) > 0])
        return Binned(edges=edges, labels=[], places=places[-1:].tolist(), counts=counts, dated=dated)


def fine_cells(pool: Pool, values: Floats, labels: list[list[Label]], least: int) -> list[FineCells]:
    """A row of values is of numbers unless it has labels."""
    runs = [own for own, its in zip(values, labels, strict=True) if not its]
    steps = iter(steps_in_memory(pool, runs, least, _CELLS) if runs else ())
    return [FineCells(None if its else next(steps).lows[1:].clip(-1e308, 1e308), its) for its in labels]


def by_bin(counts: Integers, places: Integers) -> Integers:
    return np.array([np.bincount(places, side) for side in counts], np.int64)
