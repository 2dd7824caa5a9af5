"""Which cells are numbers, dates, words or missing."""

import re
from enum import IntEnum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import dates
from .arrays import Floats, Integers, Mask, matches, strings, to_arrow, to_numpy, where
from .source import Source

DEFAULT_MISSING = (
    *("?", ".", "NA", "N/A", "n/a", "NaN", "nan", "NaT", "NULL", "null", "\\N", "<NA>"),
    *("#N/A", "#NULL!", "#REF!", "#DIV/0!", "#VALUE!", "#NUM!", "#NAME?"),  # SPSS and spreadsheets
    *(f".{case(letter)}" for letter in "abcdefghijklmnopqrstuvwxyz_" for case in (str.lower, str.upper)),
)
PADDING = " \t\n\v\f\0\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"

# These patterns suit both Python's re and Arrow's RE2.
_SIGN = "[-+\u2212]?"
_SPACERS = " '\u2019\xa0\u2009\u202f"
_NOT_FINITE = f"{_SIGN}(?i:inf|infinity|nan)"


def _written_with(mark: str) -> str:
    group = "," if mark == "." else "."
    grouped = f"[1-9][0-9]{{0,2}}(?:(?:[{group}][0-9]{{3}})+|(?:[{_SPACERS}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
    return f"{_SIGN}(?:(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?|{grouped})"


_NUMBER = {mark: _written_with(mark) for mark in ".,"}
_ANY_NUMBER = re.compile("|".join([*_NUMBER.values(), _NOT_FINITE]))
# Read as labels, a column of these would pass for text without anyone noticing.
_CURRENCY = "[$\u20ac\xa3\xa5]"
_FIGURE = f"{_SIGN}[0-9][0-9.,{_SPACERS}]*"
_DRESSED = f"{_SIGN}{_CURRENCY} ?{_FIGURE}|{_FIGURE}(?:%|{_CURRENCY})"


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    return _ANY_NUMBER.fullmatch(cell) is not None


def missing_markers(source: Source) -> list[str]:
    stated = [marker.strip(PADDING) for marker in source.missing]
    return ["", *(DEFAULT_MISSING if source.default_missing else ()), *stated]


def marker_values(markers: tuple[str, ...]) -> list[float]:
    """The markers that are numbers, so that -9 also matches -9.0."""
    plain = (marker.replace(",", ".") for marker in markers)
    return [float(marker) for marker in plain if re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", marker)]


def among(cells: pa.Array, markers: list[str]) -> Mask:
    return to_numpy(pc.is_in(cells, value_set=strings(markers)))


class Sign(IntEnum):
    """What a cell shows of its column. The signs of all its cells decide how a column is read."""

    PLAIN = 1 << 0  # a number with no mark
    POINT = 1 << 1  # one only if the point is the decimal mark
    COMMA = 1 << 2
    EITHER_POINT = 1 << 3  # 1.234
    EITHER_COMMA = 1 << 4
    LONG = 1 << 5  # an integer that a double would round
    HUGE = 1 << 6  # and that 64 bits may not hold
    PADDED = 1 << 7  # 007
    NOT_FINITE = 1 << 8  # a number among numbers, and a word among words
    DRESSED = 1 << 9  # 5%
    GRADE = 1 << 10  # 3+
    WORD = 1 << 11
    TRUTH = 1 << 12
    DATE = 1 << 13
    TIME = 1 << 14  # of day, beside a date
    DAY_FIRST = 1 << 15
    MONTH_FIRST = 1 << 16
    EITHER_FIRST = 1 << 17
    CENTURY = 1 << 18
    # Only in formats that have types.
    STRING = 1 << 19
    FLOAT = 1 << 20
    SINGLE = 1 << 21
    DECIMAL = 1 << 22
    DURATION = 1 << 23


MARKED = Sign.POINT | Sign.COMMA | Sign.EITHER_POINT | Sign.EITHER_COMMA
NUMBERS = MARKED | Sign.PLAIN | Sign.FLOAT | Sign.SINGLE | Sign.DECIMAL


class Spellings:
    """Trimmed cells, and what each could mean."""

    def __init__(self, cells: pa.Array, first_year: int | None = None) -> None:
        self.cells, self._first_year = cells, first_year
        self._numbers: dict[str, Floats] = {}

    @cached_property
    def dates(self) -> dates.Dates:
        return dates.parse(self.cells, self._first_year)

    @cached_property
    def signs(self) -> Integers:
        signs = np.full(len(self.cells), Sign.WORD, np.int64)
        day_first, month_first, century = self.dates
        by_day, by_month = day_first != dates.NO_DATE, month_first != dates.NO_DATE
        if (dated := by_day | by_month).any():
            orders = [~by_month, ~by_day, day_first != month_first]
            order = np.select(orders, [Sign.DAY_FIRST, Sign.MONTH_FIRST, Sign.EITHER_FIRST])
            timed = np.maximum(day_first, month_first) % dates.DAY > 0
            signs[dated] = (Sign.DATE | order | Sign.TIME * timed | Sign.CENTURY * century)[dated]
        left = np.flatnonzero(matches(self.cells, _NO_MERE_WORD) & ~dated)
        cells = self.cells.take(to_arrow(left))
        for pattern, sign in _KINDS:
            if len(left) and (fits := matches(cells, pattern)).any():
                signs[left[fits]], cells, left = sign, where(cells, ~fits), left[~fits]
        if (long := signs & Sign.LONG > 0).any():
            signs[long & (np.abs(self.numbers(".")) < 2**53)] = Sign.PLAIN
        return signs

    def numbers(self, mark: str) -> Floats:
        """The nearest doubles, and NaN for a cell that is no number with this decimal mark."""
        if mark == ".,":
            return np.asarray(np.fmax(self.numbers("."), self.numbers(",")))
        if mark not in self._numbers:
            readable = matches(self.cells, f"{_NUMBER[mark]}|{_NOT_FINITE}")
            plain = where(self.cells, readable)
            if mark == "," or not matches(plain, "[-+.0-9A-Za-z]*").all():
                plain = pc.replace_substring_regex(plain, f"[{',' if mark == '.' else '.'}{_SPACERS}]", "")
                plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
            self._numbers[mark] = np.full(len(self.cells), np.nan)
            self._numbers[mark][readable] = to_numpy(plain.cast(pa.float64()))
        return self._numbers[mark]


_NO_MERE_WORD = f"{_SIGN}{_CURRENCY}? ?[.,]?[0-9].*|{_NOT_FINITE}|(?i:true|false)"
_KINDS = [  # the first that fits
    ("0[0-9]+", Sign.PLAIN | Sign.PADDED),
    (r"0[0-9]+\.[0-9]+", Sign.POINT | Sign.PADDED),
    ("-?[0-9]{19,}", Sign.PLAIN | Sign.HUGE),
    ("-?[0-9]{16,}", Sign.PLAIN | Sign.LONG),
    (f"{_SIGN}(?:[0-9]+(?:[eE][-+]?[0-9]+)?|[1-9][0-9]{{0,2}}(?:[{_SPACERS}][0-9]{{3}})+)", Sign.PLAIN),
    (_SIGN + "[1-9][0-9]{0,2}[.][0-9]{3}", Sign.EITHER_POINT),
    (_SIGN + "[1-9][0-9]{0,2},[0-9]{3}", Sign.EITHER_COMMA),
    (_NUMBER["."], Sign.POINT),
    (_NUMBER[","], Sign.COMMA),
    ("(?i:true|false)", Sign.TRUTH),
    (_NOT_FINITE, Sign.NOT_FINITE),
    ("[0-9][+]", Sign.GRADE),
    (_DRESSED, Sign.DRESSED),
]
