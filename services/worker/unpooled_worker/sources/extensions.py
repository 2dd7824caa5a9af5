"""Columns whose meaning is not in their Arrow type: pandas' periods and intervals, UUIDs and the like."""

import json
import re
from collections.abc import Callable
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import from_times, present_in, strings, to_arrow, to_numpy

PARQUET_INTERVAL = "parquet.interval"  # our name, since Arrow reads the type as 12 bare bytes
_NAME, _DETAILS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
# By pandas' names for frequencies, old and new.
_UNITS = {"B": "D", "D": "D", "H": "h", "h": "h", "T": "m", "min": "m", "S": "s", "s": "s"}
_UNITS |= {"L": "ms", "ms": "ms", "U": "us", "us": "us", "N": "ns", "ns": "ns"}


def named(field: pa.Field, name: str) -> pa.Field:
    return field.with_metadata({_NAME: name})


def unwrapped(field: pa.Field, column: pa.Array) -> pa.Array | None:
    """The column in one of Arrow's own types. None if it is of an extension that is not known."""
    # Arrow leaves an extension in the field's metadata unless its library is loaded.
    metadata = field.metadata or {}
    name, details = metadata.get(_NAME, b"").decode(), metadata.get(_DETAILS, b"")
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    if pa.types.is_dictionary(column.type):
        values = unwrapped(field, column.dictionary)
        return None if values is None else pa.DictionaryArray.from_arrays(column.indices, values)
    if isinstance(column, pa.ExtensionArray):
        name, details = column.type.extension_name, getattr(column.type, "__arrow_ext_serialize__", bytes)()
        column = column.storage
    if name == "pandas.period":
        return periods(column, json.loads(details)["freq"])
    if name == "pandas.interval":
        closed = json.loads(details)["closed"]
        start, end = "(["[closed in ("left", "both")], ")]"[closed in ("right", "both")]
        return _spelt(column, lambda ends: f"{start}{ends['left']}, {ends['right']}{end}")
    if name == "arrow.uuid":
        return _spelt(column, lambda octets: str(UUID(bytes=octets)))
    if name == "arrow.bool8":
        return column.cast(pa.bool_())
    if name == PARQUET_INTERVAL:
        return _intervals(column)
    return column if name in ("", "arrow.json") else None


def periods(counts: pa.Array, frequency: str) -> pa.Array | None:
    """Periods counted from 1970, as pandas prints them. A day is a date, and a part of one a timestamp."""
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    if unit in _UNITS:
        present = present_in(counts)
        ticks = np.zeros(len(counts), np.int64)
        ticks[present] = to_numpy(counts.drop_null())
        if unit == "B":  # five to a week, from a Thursday
            ticks += (ticks + 3) // 5 * 2
        return from_times(ticks.astype(f"M8[{_UNITS[unit]}]"), present)

    def week(count: int) -> str:
        last = np.datetime64(7 * count - 4 + _WEEKDAYS.index(anchor or "SUN"), "D")
        return f"{last - np.timedelta64(6, 'D')}/{last}"

    spellings: dict[str, Callable[[int], str]] = {
        **dict.fromkeys(["A", "Y", "YE"], lambda count: str(1970 + count)),
        "half": lambda count: f"{1970 + count // 2}H{count % 2 + 1}",
        **dict.fromkeys(["Q", "QE"], lambda count: f"{1970 + count // 4}Q{count % 4 + 1}"),
        **dict.fromkeys(["M", "ME"], lambda count: f"{1970 + count // 12}-{count % 12 + 1:02}"),
        "W": week,
        "week of 52": lambda count: f"{1970 + count // 52}w{count % 52 + 1:02}",  # Stata's
    }
    if unit not in spellings:
        return None
    distinct = counts.dictionary_encode()
    return _spelt(distinct.dictionary, spellings[unit]).take(distinct.indices)


def _spelt(column: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    return strings([None if value is None else spell(value) for value in column.to_pylist()])


def _intervals(column: pa.Array) -> pa.Array:
    """Parquet has months, days and milliseconds where Arrow has months, days and nanoseconds."""
    stored = np.frombuffer(column.buffers()[1], "<i4,<i4,<u4", len(column), 12 * column.offset)
    wide = stored.astype("i4,i4,i8")
    wide["f2"] *= 10**6
    return to_arrow(wide, present_in(column), pa.month_day_nano_interval())
