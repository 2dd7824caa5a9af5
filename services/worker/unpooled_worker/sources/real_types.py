"""A typed column's values as doubles or as text, and what they show of the column."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import Floats, strings, to_numpy
from .blocks import days, filled, with_gaps
from .dates import DAY
from .notation import Sign

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_INTERVAL = np.dtype([("months", "<i4"), ("days", "<i4"), ("nanoseconds", "<i8")])
_DAYS = -719_162, 2_932_897  # of the years 1 to 9999, from 1970
types = pa.types


def off_calendar(array: pa.Array) -> bool:
    """Whether a date is outside the years 1 to 9999. Databases write infinity as the largest number."""
    if not (timed := types.is_timestamp(array.type)) and not types.is_date32(array.type):
        return False
    values = to_numpy(array.drop_null().view(pa.int64() if timed else pa.int32()))
    per_day = 86_400 * _TICKS_A_SECOND[array.type.unit] if timed else 1
    low, high = max(_DAYS[0] * per_day, 2 - 2**63), min(_DAYS[1] * per_day, 2**63 - 1)
    return len(values) > 0 and not low <= int(values.min()) <= int(values.max()) < high


def simplified(array: pa.Array) -> pa.Array:
    """With one type for each kind of value. Raises Arrow's errors for what is no number, time or text."""
    if isinstance(array, pa.ExtensionArray):
        return simplified(array.storage)
    if types.is_dictionary(kind := array.type):
        return simplified(array.dictionary).take(array.indices)
    if types.is_integer(kind) or (types.is_decimal(kind) and kind.scale <= 0):
        with suppress(pa.ArrowInvalid):
            return array.cast(pa.int64())
    elif types.is_floating(kind):
        return array.cast(pa.float32()) if kind == pa.float16() else array
    elif types.is_date(kind):
        return array.cast(pa.date32(), safe=False)
    elif types.is_timestamp(kind):
        return array.cast(pa.timestamp(kind.unit)).cast(pa.timestamp("us"), safe=kind.unit != "ns")
    elif types.is_time(kind):  # each unit pads it with its own number of zeros
        return pc.replace_substring_regex(array.cast(pa.string()), r"\.0+$|(\.\d*[1-9])0+$", r"\1")
    elif types.is_decimal(kind) or types.is_temporal(kind) or kind in (pa.bool_(), pa.null()):
        return array
    text = array.cast(pa.string())
    text.validate(full=True)
    if not types.is_string(kind) and pc.any(pc.match_substring_regex(text, r"[\x00-\x08]")).as_py():
        raise pa.ArrowInvalid("binary data")
    return text


def signs_of(array: pa.Array) -> int:
    kind = array.type
    if array.null_count == len(array):
        return 0
    if types.is_integer(kind):
        low, high = (end.as_py() for end in pc.min_max(array).values())
        return Sign.PLAIN | (Sign.LONG if max(-low, high) > 2**53 else 0)
    if types.is_floating(kind):
        return Sign.SINGLE if kind == pa.float32() else Sign.FLOAT
    if types.is_decimal(kind):
        return Sign.DECIMAL if kind.precision <= 38 else Sign.FLOAT
    if types.is_date(kind) or types.is_timestamp(kind):
        return Sign.DATE if types.is_date(kind) else Sign.DATE | Sign.TIME
    return Sign.TRUTH if kind == pa.bool_() else Sign.STRING if kind == pa.string() else Sign.DURATION


class Converted(NamedTuple):
    values: Floats
    exact: pa.Array | None = None


def as_doubles(array: pa.Array) -> Converted:
    kind, exact = array.type, None
    if types.is_decimal(kind):  # Arrow's direct cast misses the nearest double
        values = filled((exact := array.cast(pa.string())).cast(pa.float64()))
    elif types.is_date(kind):
        values = filled(array.cast(pa.int32()))
    elif types.is_timestamp(kind):
        values, exact = days(filled(array.cast(pa.int64()))), array
    elif types.is_duration(kind):
        values = filled(array.cast(pa.int64())) / _TICKS_A_SECOND[kind.unit]
    elif types.is_interval(kind):  # as in SQL, a month has 30 days
        parts = np.frombuffer(array.buffers()[1], _INTERVAL, len(array), array.offset * _INTERVAL.itemsize)
        values = (30.0 * parts["months"] + parts["days"]) * (DAY // 10**6) + parts["nanoseconds"] / 1e9
    else:
        values = filled(array)
    return Converted(np.where(to_numpy(array.is_valid()), values, np.nan), exact)


def as_text(array: pa.Array) -> pa.Array:
    if types.is_duration(array.type) or types.is_interval(array.type) or types.is_floating(array.type):
        values = as_doubles(array).values
        array = with_gaps(values, values == values).cast(
            array.type if array.type == pa.float32() else pa.float64()
        )
        with suppress(pa.ArrowInvalid):
            array = array.cast(pa.int64())  # or a large one would get an exponent
    text = array.cast(pa.string())
    return (
        pc.replace_substring_regex(text, r"( 00:00:00)?\.0+$", "") if types.is_timestamp(array.type) else text
    )


def blank() -> pa.Scalar:
    return strings([""])[0]
