"""The kinds of page. Column pages are read from the source; each other kind is derived from them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .page import Damaged, Page, fetch, write

Arrays = dict[str, NDArray[Any]]
T = TypeVar("T")


@dataclass(frozen=True)
class Kind:
    name: str  # names its files, so it must change with whatever `derive` depends on
    derive: Callable[[Page], Arrays] | None = None

    def path(self, folder: Path, number: int) -> Path:
        return folder / f"{self.name}.{number:06}"

    def page(self, folder: Path, number: int) -> Page:
        path = self.path(folder, number)
        try:
            return fetch(path)
        except Damaged:
            if self.derive is None:
                raise
        columns = COLUMNS.page(folder, number)
        write(path, Page(columns.first_row, columns.rows, self.derive(columns)))
        return fetch(path)


def on_page(kind: Kind, folder: Path, number: int, function: Callable[..., T], *arguments: Any) -> T:
    return function(kind.page(folder, number), *arguments)


def starts_of(sizes: NDArray[Any]) -> NDArray[np.int64]:
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=starts[1:])
    return starts


def owners(starts: NDArray[np.int64]) -> NDArray[np.int32]:
    """For each value, the run that it lies in."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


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
    if "starts" not in page.arrays:
        values = np.sort(page.arrays["values"]).reshape(-1)
    elif len(page.values) < 16 * len(page.starts):
        values = page.values[_order(page)]
    else:  # runs that are long enough to repay a call each
        values = page.values.copy()
        for begin, end in pairwise(page.starts.tolist()):
            values[begin:end].sort()
    return _without_zeros(page, values=values)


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
