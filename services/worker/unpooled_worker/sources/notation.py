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
    *("#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#ERROR!"),
    *("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#ÜBERLAUF!", "#KALK!"),  # in German
    *("#VALEUR!", "#NOM?", "#NOMBRE!", "#NUL!", "#N/D", "#¡VALOR!", "#¡REF!", "#¡DIV/0!"),  # French, Spanish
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


def reads_two_ways(marker: str) -> bool:
    """As 1,000 does. A number in a TOML file has no comma, and loses a last 0."""
    return re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3}|\.\d\d0)", marker) is not None


def marker_values(markers: tuple[str, ...]) -> list[float]:
    """The markers that are surely one number, so that -9 also matches -9.0."""
    plain = (marker.replace(",", ".") for marker in markers if not reads_two_ways(marker))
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
    NOT_DMY = 1 << 15
    NOT_MDY = 1 << 16
    NOT_YMD = 1 << 17
    EITHER_FIRST = 1 << 18  # two orders give two dates
    CENTURY = 1 << 19
    CENTURY_FIRST = 1 << 20  # if the year comes first
    RESPELLED = 1 << 21  # an integer such as 1E5 or +1
    # Only in formats that have types.
    STRING = 1 << 22
    FLOAT = 1 << 23
    SINGLE = 1 << 24
    DECIMAL = 1 << 25
    DURATION = 1 << 26


NOT_IN = dict(zip(dates.ORDERS, (Sign.NOT_DMY, Sign.NOT_MDY, Sign.NOT_YMD), strict=True))
MARKED = Sign.POINT | Sign.COMMA | Sign.EITHER_POINT | Sign.EITHER_COMMA
NUMBERS = MARKED | Sign.PLAIN | Sign.FLOAT | Sign.SINGLE | Sign.DECIMAL


class Spellings:
    """Trimmed cells, and what each could mean."""

    def __init__(
        self, cells: pa.Array, first_year: int | None = None, order: dates.Order | None = None
    ) -> None:
        self.cells, self._first_year, self._order = cells, first_year, order
        self._numbers: dict[str, Floats] = {}

    @cached_property
    def dates(self) -> dates.Dates:
        return dates.parse(self.cells, self._first_year, self._order)

    @cached_property
    def signs(self) -> Integers:
        signs = np.full(len(self.cells), Sign.WORD, np.int64)
        moments, century = self.dates
        real, latest = moments != dates.NO_DATE, moments.max(axis=0)
        if (dated := real.any(axis=0)).any():
            shown = np.array([*NOT_IN.values()]) @ ~real | Sign.DATE | Sign.TIME * (latest % dates.DAY > 0)
            shown |= Sign.EITHER_FIRST * (real & (moments != latest)).any(axis=0)
            signs[dated] = (shown | Sign.CENTURY * century[0] | Sign.CENTURY_FIRST * century[2])[dated]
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
    ("-?[0-9]+", Sign.PLAIN),
    (
        f"{_SIGN}(?:[0-9]+(?:[eE][-+]?[0-9]+)?|[1-9][0-9]{{0,2}}(?:[{_SPACERS}][0-9]{{3}})+)",
        Sign.PLAIN | Sign.RESPELLED,
    ),
    (_SIGN + "[1-9][0-9]{0,2}[.][0-9]{3}", Sign.EITHER_POINT),
    (_SIGN + "[1-9][0-9]{0,2},[0-9]{3}", Sign.EITHER_COMMA),
    (_NUMBER["."], Sign.POINT),
    (_NUMBER[","], Sign.COMMA),
    ("(?i:true|false)", Sign.TRUTH),
    (_NOT_FINITE, Sign.NOT_FINITE),
    ("[0-9][+]", Sign.GRADE),
    (_DRESSED, Sign.DRESSED),
]
