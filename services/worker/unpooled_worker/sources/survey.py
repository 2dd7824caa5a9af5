"""One pass over a source that counts what each column holds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unpooled.protocol.errors import DataError

from .model import Block, Column
from .reading import read
from .source import Source

_BLOCK_VALUES = 2**19
_FIRST_LABELS = 10


class _Tally:
    """Per slot: how many cells are stored, how many of those are missing, and their range."""

    def __init__(self) -> None:
        self.stored, self.missing = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.least, self.most = np.zeros(0), np.zeros(0)

    def widen(self, width: int) -> None:
        if (more := width - len(self.stored)) > 0:
            self.stored, self.missing = (np.pad(counts, (0, more)) for counts in (self.stored, self.missing))
            self.least, self.most = (
                np.pad(e, (0, more), constant_values=np.nan) for e in (self.least, self.most)
            )

    def add(self, block: Block) -> None:
        starts = np.arange(len(block.values) + 1) * block.rows if block.starts is None else block.starts
        self.widen(len(starts) - 1)
        slots = np.flatnonzero(np.diff(starts))
        values, firsts = block.values.ravel(), starts[slots]
        self.stored[slots] += np.diff(starts)[slots]
        self.missing[slots] += np.add.reduceat(np.isnan(values), firsts, dtype=np.int64)
        self.least[slots] = np.fmin(self.least[slots], np.fmin.reduceat(values, firsts))
        self.most[slots] = np.fmax(self.most[slots], np.fmax.reduceat(values, firsts))

    def report(self, column: Column, rows: int) -> dict[str, Any]:
        slot = column.slot
        missing = int(self.missing[slot])
        usual = {"numbers": "scale", "text": "nominal", "nothing": None}[column.holds]
        found = {
            "holds": column.holds,
            "type": column.declared or usual,
            "count": rows - missing,
            "missing": missing,
        }
        if column.holds == "text":
            labels = column.labels
            categories = None if labels is None else len(labels)
            return found | {"categories": categories, "first_labels": (labels or [])[:_FIRST_LABELS]}
        if missing == rows:
            return found
        absent = 0.0 if self.stored[slot] < rows else np.nan
        ends = {
            "min": float(np.fmin(self.least[slot], absent)),
            "max": float(np.fmax(self.most[slot], absent)),
        }
        # JSON has no infinities.
        return found | {key: end if math.isfinite(end) else str(end) for key, end in ends.items()}


def survey(source: Source, threads: int, progress: Callable[[float], None]) -> dict[str, Any]:
    """What `unpooled inspect` prints. It holds cells' values, so it is for the party's own eyes."""
    tally = _Tally()
    table = read(source, tally.add, {}, block_values=_BLOCK_VALUES, threads=threads, progress=progress)
    tally.widen(max((column.slot + 1 for column in table.columns), default=0))
    notes = dict(table.notes)
    if source.leave_out:
        notes["left out"] = ", ".join(source.leave_out)
    for what, span, size in (
        ("rows", source.rows, table.rows),
        ("columns", source.columns, len(table.columns)),
    ):
        if span and span[1] - span[0] != size and not (table.open_ended and what == "columns"):
            raise DataError(
                f"{source.path.name}: {what} = {list(span)} is stated, but it has {size:,} {what}"
            )
    return {
        "source": source.path.name,
        "split": source.split,
        "rows": table.rows,
        "sparse": table.sparse,
        "notes": notes,
        "columns": {column.name: tally.report(column, table.rows) for column in table.columns},
    }
