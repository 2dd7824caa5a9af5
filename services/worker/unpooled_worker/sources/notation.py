"""Which cells are numbers, which are missing, and which are words."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import Floats, Mask, matches, strings, to_numpy, where
from .source import Source

DEFAULT_MISSING = ("?", ".", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N", "<NA>")
PADDING = " \t\n\v\f\0\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"

# These patterns suit both Python's re and Arrow's RE2.
_SIGN = "[-+\u2212]?"
_SPACERS = " '\u2019\xa0\u2009\u202f"
_NOT_FINITE = f"{_SIGN}(?i:inf|infinity|nan)"
_EITHER_WAY = _SIGN + "[1-9][0-9]{0,2}[.,][0-9]{3}"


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


def reads_either_way(cells: pa.Array) -> Mask:
    return matches(cells, _EITHER_WAY)


def decimal_mark(cells: pa.Array, separator: str | None) -> str | None:
    """The mark that the cells show: None if they show none, and "" if they read both ways."""
    marked = where(cells, matches(cells, "[^A-DF-Za-df-z]*[.,][-+0-9eE.,]*"))
    point, comma = (matches(marked, _NUMBER[mark]) for mark in ".,")
    if (point & ~comma).any():
        return "."
    if (comma & ~point).any():
        return ","
    unsure = where(marked, reads_either_way(marked))
    if not len(unsure):
        return None
    # Semicolons separate the cells where the comma is taken as the decimal mark.
    usual = "," if separator == ";" else "."
    return usual if to_numpy(pc.match_substring(unsure, usual)).any() else ""


class Parsed(NamedTuple):
    values: Floats  # NaN for all but numbers
    numbers: Mask  # written in digits; "inf" is a number among numbers and a word among words
    words: Mask
    unclear: Mask  # words that are numbers in some other notation


def parse(cells: pa.Array, present: Mask, mark: str) -> Parsed:
    """Trimmed cells as the nearest doubles."""
    numbers = matches(cells, _NUMBER[mark]) & present
    readable = numbers | (matches(cells, _NOT_FINITE) & present)
    plain = where(cells, readable)
    if mark == "," or not matches(plain, "[-+.0-9A-Za-z]*").all():
        plain = pc.replace_substring_regex(plain, f"[{',' if mark == '.' else '.'}{_SPACERS}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
    values = np.full(len(cells), np.nan)
    values[readable] = to_numpy(plain.cast(pa.float64()))
    words = present & ~readable
    unclear = words.copy()
    if words.any():
        unclear[words] = matches(where(cells, words), "|".join([*_NUMBER.values(), _DRESSED]))
    return Parsed(values, numbers, words, unclear)
