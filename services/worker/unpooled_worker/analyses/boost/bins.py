"""The bins of each feature, and gradient index pages, which hold each row's bins."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import kernel
from unpooled_worker.arrays import Arrays, Integers, owners, starts_of
from unpooled_worker.pages import Kind, Page
from unpooled_worker.tables.coding import Coder

INDEX = "gradient-index"
_FORMAT = 1


@dataclass(frozen=True)
class FeatureBins:
    """The same at every party. A histogram has a cell for each bin of each feature, then one for the total.

    A feature's last bin is for missing values.
    """

    categorical: NDArray[np.bool_]
    sizes: Integers
    cuts: NDArray[np.float32]  # of the numeric features, one after another
    zero_is_missing: NDArray[np.bool_]

    @cached_property
    def starts(self) -> Integers:
        return starts_of(self.sizes)

    @cached_property
    def cut_starts(self) -> Integers:
        return starts_of((self.sizes - 2) * ~self.categorical)


@kernel("f8[:] i8[:] i8[:] f8[:] i8[:] i8[:] b1[:] i8[:] i8[:] !u2[:]")
def _locate(
    values: Any,
    begins: Any,
    ends: Any,
    edges: Any,
    starts: Any,
    categories: Any,
    categorical: Any,
    missing: Any,
    places: Any,
    bins: Any,
) -> None:
    for feature in range(len(begins)):
        own, first = values[begins[feature] : ends[feature]], starts[feature]
        found, count = bins[places[feature] :], starts[feature + 1] - first
        exact, top = categorical[feature], 1
        while top <= count:
            top *= 2
        ladder = np.full(top, np.nan)  # never at or below a value, so the search needs no bounds
        ladder[1 : count + 1] = edges[first : first + count]
        # A step of the search for a run of values at a time, so that no step waits on the one before.
        sought, below = np.empty(256), np.empty(256, np.uint64)
        for start in range(0, len(own), 256):
            part = own[start : start + 256]
            for at in range(len(part)):
                sought[at], below[at] = part[at] if exact else np.float64(np.float32(part[at])), 0
            step = np.uint64(top // 2)
            while step:
                for at in range(len(part)):
                    below[at] += step * np.uint64(ladder[below[at] + step] <= sought[at])
                step >>= np.uint64(1)
            for at in range(len(part)):
                place = np.int64(below[at])
                if exact:
                    place = categories[first + place - 1] if ladder[place] == part[at] else missing[feature]
                found[start + at] = place if part[at] == part[at] else missing[feature]


class Index:
    """FeatureBins as one party reads them off its pages.

    A dense page has `bins` (features, rows). A sparse one has each row's ascending cells in `indices`.
    Both have `counts`, of the rows in each cell.
    """

    def __init__(self, bins: FeatureBins, slots: Integers, coders: dict[int, Coder]) -> None:
        self.bins, self._slots = bins, slots
        sizes = np.diff(bins.cut_starts)
        sizes[[*coders]] = [len(coder.listed[0]) for coder in coders.values()]
        starts = starts_of(sizes)
        edges, categories = np.zeros(starts[-1]), np.zeros(starts[-1], np.int64)
        edges[~bins.categorical[owners(starts)]] = bins.cuts
        for feature, coder in coders.items():
            own = slice(*starts[feature : feature + 2])
            edges[own], categories[own] = coder.listed
        self._tables = edges, starts, categories, bins.categorical

        zeros, each = np.zeros(len(slots), np.uint16), np.arange(len(slots))
        _locate(np.zeros(1), each * 0, each * 0 + 1, *self._tables, bins.sizes - 1, each, zeros)
        self.zeros: Integers = zeros.astype(np.int64)
        self.missing = np.where(bins.zero_is_missing, self.zeros, bins.sizes - 1)

    @property
    def kind(self) -> Kind:
        parts = (self._slots, self.bins.sizes, self.missing, *self._tables)
        digest = hashlib.sha256(repr([_FORMAT, *(hashlib.sha256(p.data).digest() for p in parts)]).encode())
        return Kind(f"{INDEX}-{digest.hexdigest()[:24]}", partial(Index._derive, self))

    def _derive(self, page: Page) -> Arrays:
        begins, ends = page.bounds(self._slots)
        starts, cells = self.bins.starts[:-1], self.bins.starts[-1]
        places = starts_of(ends - begins if page.sparse else np.full(len(begins), page.rows))
        found = np.repeat(self.zeros.astype(np.uint16), np.diff(places))
        _locate(page.values, begins, ends, *self._tables, self.missing, places, found)
        if not page.sparse:
            table = found.reshape(len(begins), page.rows)
            counts = [np.bincount(own, minlength=n) for own, n in zip(table, self.bins.sizes, strict=True)]
            return {
                "bins": table.astype(np.min_scalar_type(table.max(initial=0))),
                "counts": np.concatenate(counts),
            }
        features = owners(places)
        rows = page.arrays["indices"][np.arange(len(found)) + (begins - places[:-1])[features]]
        indices = (starts[features] + found).astype(np.uint32)
        tally = np.bincount(indices, minlength=cells)
        tally[starts + self.zeros] += page.rows - (ends - begins)
        return {
            "indices": indices[np.argsort(rows, kind="stable")],
            "starts": starts_of(np.bincount(rows, minlength=page.rows)),
            "counts": tally,
        }


def cell_counts(page: Page) -> Integers:
    return page.arrays["counts"]
