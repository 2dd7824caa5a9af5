"""Gathers entries, in row order, into sparse blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import Floats, Integers, Mask
from .job import MAX_BLOCK_ROWS, MAX_SPARSE_COLUMNS, Job
from .model import Block, Column, Contents
from .naming import Statements, column_names, distinct
from .notation import marker_values
from .source import Source


class _Entries(NamedTuple):
    rows: Integers
    slots: Integers
    values: Floats


class SparseTable:
    def __init__(self, source: Source, emit: Callable[[Block], None]) -> None:
        self._source = source
        self._emit = emit
        self.stated = Statements(source)
        self._names: list[str] | None = None
        self._left_out: list[int] = []
        self._markers: dict[int, list[float]] = {}
        self._waiting = [_Entries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
        self._emitted = 0
        self._block_values = 1
        self.rows = 0

    def begin(self, job: Job, width: int) -> None:
        """Start a matrix that states its width."""
        if width > MAX_SPARSE_COLUMNS:
            raise job.error(f"{width:,} columns are more than the limit of {MAX_SPARSE_COLUMNS:,}")
        if self._names is not None and len(self._names) != width:
            raise job.error(f"it has {width:,} columns, but the files before it have {len(self._names):,}")
        self._names = distinct(job, column_names(job, None, width))
        self.stated.check(job, self._names)
        mentioned = self._source.leave_out or self._source.column_missing or self._source.types
        self.apply_statements(job, dict(enumerate(self._names)) if mentioned else {})

    def apply_statements(self, job: Job, names: dict[int, str]) -> None:
        """`names` gives, by slot, at least the columns that the source mentions."""
        self._block_values = job.block_values
        self._left_out = [slot for slot, name in names.items() if not self.stated.keeps(name)]
        self._markers = {
            slot: values
            for slot, name in names.items()
            if (values := marker_values(self.stated.missing(name)))
        }
        if any(0 in values for values in [*self._markers.values(), marker_values(self._source.missing)]):
            raise job.error("0 cannot mark missing values in a sparse file, where every absent entry is 0")
        for name in filter(self.stated.is_text, names.values()):
            if name != "label":
                raise job.error('a sparse column cannot be text; state its type as "nominal"', column=name)

    def name(self, slot: int) -> str:
        return (self._names or [])[slot]

    def keeps(self, slots: Integers) -> Mask:
        return np.isin(slots, self._left_out, invert=True)

    def mark_missing(self, slots: Integers, values: Floats) -> Floats:
        missing = np.isin(values, marker_values(self._source.missing))
        for slot, markers in self._markers.items():
            missing |= (slots == slot) & np.isin(values, markers)
        return np.where(missing, np.nan, values)

    def add(self, count: int, rows: Integers, slots: Integers, values: Floats) -> None:
        """Take `count` more rows. `rows` ascends, and counts from the first of them."""
        stored = values != 0
        self._waiting.append(_Entries(rows[stored] + self.rows, slots[stored], values[stored]))
        self.rows += count
        while (
            sum(len(entries.rows) for entries in self._waiting) > self._block_values
            or self.rows - self._emitted > MAX_BLOCK_ROWS
        ):
            self._emit_block()

    def flush(self) -> None:
        while self._emitted < self.rows:
            self._emit_block()

    def finish(self, notes: dict[str, str]) -> Contents:
        self.flush()
        numbered = self._source.names is None
        columns = [self.column(name, slot, numbered) for slot, name in enumerate(self._names or [])]
        return Contents(
            self.rows, [c for c in columns if self.stated.keeps(c.name)], sparse=True, notes=notes
        )

    def column(self, name: str, slot: int, numbered: bool) -> Column:
        return Column(name, slot, "float" if self.rows else "nothing", self.stated.declared(name), numbered)

    def _emit_block(self) -> None:
        waiting = self._waiting
        rows, slots, values = (
            waiting[0] if len(waiting) == 1 else map(np.concatenate, zip(*waiting, strict=True))
        )
        stop = min(self.rows, self._emitted + MAX_BLOCK_ROWS)
        if len(rows) > self._block_values:
            stop = min(stop, max(int(rows[self._block_values]), self._emitted + 1))
        taken = int(np.searchsorted(rows, stop))
        # Sorting packed keys is several times faster than a stable argsort.
        order = np.sort(slots[:taken] << 32 | np.arange(taken)) & 0xFFFFFFFF
        starts = np.concatenate([[0], np.cumsum(np.bincount(slots[:taken]))]).astype(np.int64)
        indices = (rows[order] - self._emitted).astype(np.int32)
        self._emit(Block(stop - self._emitted, values[order], starts, indices))
        self._waiting, self._emitted = [_Entries(rows[taken:], slots[taken:], values[taken:])], stop
