"""Columns in which each cell has a type of its own, as in a workbook or SQLite."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import Mask, strings, to_arrow

EXACT_INTEGERS = 2**53  # past it, two integers can share a double


def column_of(cells: Sequence[object]) -> pa.Array:
    """None is missing. A number never passes through text, where its decimal mark would be guessed."""
    filled = np.array([cell is not None for cell in cells], np.bool_)
    if set(map(type, cells)) - {type(None)} == {timedelta}:
        spans = np.array(cells, "timedelta64[us]").view(np.int64)
        return only(to_arrow(spans), filled).view(pa.duration("us"))
    values = list(map(_number, cells))
    numeric = np.array([value is not None for value in values], np.bool_)
    wordy = filled & ~numeric
    if wordy.any():
        texts = strings([spelt(cell) if word else "" for cell, word in zip(cells, wordy, strict=True)])
    else:
        texts = pa.nulls(len(cells), pa.string())
    return numbers_or_text(only(to_arrow(np.array(values, np.float64)), numeric), only(texts, wordy))


def numbers_or_text(numbers: pa.Array, texts: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([numbers, texts], ["number", "text"])


def only(values: pa.Array, mask: Mask) -> pa.Array:
    """Null outside the mask."""
    return pc.if_else(to_arrow(mask), values, pa.nulls(len(values), values.type))


def spelt(cell: object) -> str:
    """As a CSV file would hold it. Python writes dates and times in ISO order."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else "" if cell is None else str(cell)


def _number(cell: object) -> float | None:
    if type(cell) is float or (type(cell) is int and abs(cell) <= EXACT_INTEGERS):
        return cell
    return cell.total_seconds() if type(cell) is timedelta else None
