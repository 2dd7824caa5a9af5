"""A page is a run of rows as named arrays. Column pages hold the source; other kinds derive from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.arrays import Arrays, Flags, Floats, Integers, owners, starts_of

_LONG_RUN = 64  # it repays a few calls of its own
_TINIEST = np.nextafter(0, 1)
Watch = Callable[[str, float | None], None]  # hears of progress, and raises once the work is not wanted


@dataclass(frozen=True, eq=False)
class Page:
    """A run of rows. Its arrays are read-only, and stay valid for as long as they are held."""

    first_row: int
    rows: int
    arrays: Mapping[str, NDArray[Any]]
    facts: Any = None

    @property
    def sparse(self) -> bool:
        return "indices" in self.arrays

    @cached_property
    def values(self) -> Floats:
        return self.arrays["values"].reshape(-1)

    @cached_property
    def starts(self) -> Integers:
        """Where each slot (in a row page, each row) begins in `values`, and where the last one ends."""
        if "starts" in self.arrays:
            return self.arrays["starts"]
        runs, length = self.arrays["values"].shape
        return np.asarray(np.arange(runs + 1) * length)

    @cached_property
    def persons(self) -> Integers:
        """A number for each row's person, in ascending order. Unless a source says who, each row is one."""
        return self.arrays.get("persons", np.arange(self.first_row, self.first_row + self.rows))

    @cached_property
    def first_rows(self) -> Integers:
        """Of each person."""
        return np.flatnonzero(np.append(True, self.persons[1:] != self.persons[:-1]))

    def bounds(self, slots: Integers) -> tuple[Integers, Integers]:
        """Where each slot begins and ends. One that is negative, or past the last, is empty."""
        return self.starts.take(slots, mode="clip"), self.starts.take(slots + 1, mode="clip")

    def column(self, slot: int) -> Floats:
        """A column page's slot, with a value for every row."""
        begin, end = self.starts.take([slot, slot + 1], mode="clip")
        if not self.sparse and end > begin:
            return self.values[begin:end]
        values = np.zeros(self.rows)
        if self.sparse:
            values[self.arrays["indices"][begin:end]] = self.values[begin:end]
        return values

    def entries(self, slots: Integers) -> tuple[Integers, Integers]:
        """The places in `values` of these slots' entries, and which of the slots each is in."""
        begins, ends = self.bounds(slots)
        starts = starts_of(ends - begins)
        which = owners(starts).astype(np.int64)
        return np.arange(starts[-1]) + (begins - starts[:-1])[which], which

    def subset(self, slots: Integers, kept: Flags) -> Arrays:
        """A column page's arrays for only these slots and rows."""
        arrays: Arrays = {"keys": self.arrays["keys"][kept]} if "keys" in self.arrays else {}
        if arrays or "persons" in self.arrays:
            arrays["persons"] = self.persons[kept]
        if not self.sparse:
            there = np.less(*self.bounds(slots))
            values = arrays["values"] = np.zeros((len(slots), np.count_nonzero(kept)))
            values[there] = self.arrays["values"][slots[there]].compress(kept, axis=1)
            return arrays
        entries, which = self.entries(slots)
        stays = kept[rows := self.arrays["indices"][entries]]
        return arrays | {
            "values": self.values[entries[stays]],
            "starts": starts_of(np.bincount(which[stays], minlength=len(slots))),
            "indices": (np.cumsum(kept, dtype=np.int32) - 1)[rows[stays]],
        }


@dataclass(frozen=True)
class Kind:
    name: str  # names its files, so it must change with whatever `derive` depends on
    derive: Callable[[Page], Arrays] | None = None
    with_columns: bool = False  # it comes with the arrays of its column page


def _by_row(page: Page) -> Arrays:
    if not page.sparse:
        return {"values": page.arrays["values"].T}
    rows = page.arrays["indices"]
    order = np.argsort(rows, kind="stable")
    starts = starts_of(np.bincount(rows, minlength=page.rows))
    return {"values": page.values[order], "starts": starts, "indices": owners(page.starts)[order]}


def _order(page: Page) -> NDArray[np.intp]:
    if "starts" in page.arrays:
        return np.lexsort((page.values, owners(page.starts)))
    return (np.argsort(page.arrays["values"], kind="stable") + page.starts[:-1, None]).reshape(-1)


def _without_zeros(page: Page, **arrays: NDArray[Any]) -> Arrays:
    kept = (arrays["values"] > 0) | (arrays["values"] < 0)
    starts = page.starts - np.flatnonzero(~kept).searchsorted(page.starts)
    return {name: array if kept.all() else array[kept] for name, array in arrays.items()} | {"starts": starts}


def sort_runs(page: Page) -> Arrays:
    if len(page.values) < _LONG_RUN * len(page.starts):
        dense = "starts" not in page.arrays
        values = np.sort(page.arrays["values"]).reshape(-1) if dense else page.values[_order(page)]
        return _without_zeros(page, values=values)
    # One run at a time, while it is in the processor's cache.
    values, starts = np.empty_like(page.values), [0]
    for begin, end in pairwise(page.starts.tolist()):
        run = values[starts[-1] :][: end - begin]
        run[:] = page.values[begin:end]
        run.sort()
        zero, positive, missing = run.searchsorted([0, _TINIEST, np.nan]).tolist()
        run[zero : zero + missing - positive] = run[positive:missing]
        starts.append(starts[-1] + zero + missing - positive)
    return {"values": values[: starts[-1]], "starts": np.array(starts)}


def _sorted_with_rows(page: Page) -> Arrays:
    order = _order(page)
    rows = page.arrays["indices"][order] if page.sparse else (order % page.rows).astype(np.int32)
    return _without_zeros(page, values=page.values[order], indices=rows)


COLUMNS = Kind("columns")  # values (slots, rows), or CSC
ROWS = Kind("rows", _by_row)  # values (rows, slots), or CSR
# Each slot's values in order, without NaN and without 0: summaries count those, for dense and sparse alike.
SORTED = Kind("sorted", sort_runs)
# The same with each value's row in `indices`. It takes ten times as long to build, so it is apart.
SORTED_WITH_ROWS = Kind("sorted-rows", _sorted_with_rows)
