"""Cells that spell a date, perhaps with a time."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import Integers, Mask, matches, strings, to_numpy, where

Order = Literal["dmy", "mdy", "ymd"]
ORDERS: tuple[Order, ...] = "dmy", "mdy", "ymd"
DAY = 86_400_000_000  # microseconds
NO_DATE = np.iinfo(np.int64).min
_FIRST_YEAR = 1970  # of the hundred that a year of two digits lies in, unless the source states another

_NAME = "(?P<month>[A-Za-z]{3,9})"
_CLOCK = (
    r"(?:[ T,:]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,6})\d*)?)? ?"
    r"(?P<half>[AaPp][Mm])? ?(?:Z|UTC|(?P<sign>[-+])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_DOTTED = r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})"  # the day is first, unless stated otherwise
_FORMS = {  # each with whether its parts may be in another order
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)": False,
    r"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/](?P<year>\d{4})": True,
    **{rf"(?P<day>\d\d?)[{mark}](?P<month>\d\d?)[{mark}](?P<year>\d\d)": True for mark in "/.-"},
    _DOTTED: False,
    rf"(?P<day>\d\d?)[- ]?{_NAME}[- ]?(?P<year>\d{{4}}|\d\d)": False,
    rf"{_NAME} (?P<day>\d\d?),? (?P<year>\d{{4}})": False,
}
_ANY_FORM = re.sub(r"\?P<\w+>", "?:", f"(?:{'|'.join(_FORMS)}){_CLOCK}")
_ISO = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_OF = {name[:size]: number for number, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)}


class Dates(NamedTuple):
    """A row for each of ORDERS."""

    moments: Integers  # microseconds since 1970 in UTC, or NO_DATE
    unclear_century: Mask

    def in_order(self, order: Order) -> Integers:
        return np.asarray(self.moments[ORDERS.index(order)])


def parse(cells: pa.Array, first_year: int | None = None, stated: Order | None = None) -> Dates:
    shape = len(ORDERS), len(cells)
    found = Dates(np.full(shape, NO_DATE), np.zeros(shape, np.bool_))
    left = np.flatnonzero(dated := matches(cells, _ANY_FORM))
    cells = where(cells, dated)
    if len(left) and matches(cells, _ISO).all():
        with suppress(pa.ArrowInvalid):
            moments = cells.cast(pa.timestamp("us")).cast(pa.int64())
            found.moments[:, left] = to_numpy(moments)
            return found
    for form, either in _FORMS.items():
        if not len(left):
            break
        parts = pc.extract_regex(cells, f"^{form}{_CLOCK}$")
        if (fits := to_numpy(parts.is_valid())).any():
            read = _read(where(parts, fits), either or (form, stated) == (_DOTTED, "mdy"), first_year)
            found.moments[:, left[fits]], found.unclear_century[:, left[fits]] = read
            cells, left = where(cells, ~fits), left[~fits]
    return found


def is_date(cell: str) -> bool:
    return bool(re.fullmatch(_ANY_FORM, cell)) and bool(parse(strings([cell])).moments.max() != NO_DATE)


def _read(parts: pa.StructArray, either: bool, first_year: int | None) -> Dates:
    def each(name: str, convert: Callable[[str], int] = lambda text: int(text or 0)) -> Integers:
        encoded = parts.field(name).dictionary_encode()
        distinct = np.array([*map(convert, encoded.dictionary.to_pylist())], np.int64)
        return distinct.take(to_numpy(encoded.indices))

    year, day, short, first = each("year"), each("day"), each("year", len) == 2, first_year or _FIRST_YEAR
    month = each("month", lambda text: int(text) if text.isdecimal() else _MONTH_OF.get(text.lower(), 0))
    hour, half = each("hour"), each("half", lambda text: ["", "am", "pm"].index(text.lower()))
    minute, second = each("minute"), each("second")
    on_clock = (hour < np.where(half, 13, 24)) & (minute < 60) & (second <= 60)
    zone = (each("zone") * 60 + each("zone_minute")) * each("sign", lambda text: int(f"{text}1"))
    minutes = np.where(half, hour % 12 + 12 * (half - 1), hour) * 60 + minute - zone
    clock = (minutes * 60 + second) * 10**6 + each("part", lambda text: int(text.ljust(6, "0")))

    def read(year: Integers, month: Integers, day: Integers) -> tuple[Integers, Mask]:
        year = np.where(short, first + (year - first) % 100, year)
        months = (year - 1970) * 12 + month + [[-1], [0]]
        start, end = months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
        real = on_clock & (year > 0) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
        # Such a year is one to come, or one of birth.
        unclear = short & (first_year is None) & (year > date.today().year)
        return np.where(real, (start + day - 1) * DAY + clock, NO_DATE), unclear

    readings = [read(year, month, day)] * len(ORDERS)
    if either:  # a year has at least two digits, and a day 0 is none
        readings[1:] = read(year, day, month), read(day, month, year * (each("day", len) == 2))
    return Dates(*map(np.array, zip(*readings, strict=True)))
