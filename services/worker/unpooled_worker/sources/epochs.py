"""The dates and times that SAS, SPSS and Stata store as counts, told by their display formats."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from .arrays import Floats, from_times, present_in, to_arrow, to_numpy
from .extensions import periods
from .source import Format

_DAY = 86_400
_FROM_1960, _FROM_1582 = -3653 * _DAY, -141_428 * _DAY
_YEAR_1, _YEAR_10000 = -719_162 * _DAY, 2_932_897 * _DAY
_A_YEAR = {"half": 2, "Q": 4, "M": 12, "week of 52": 52}
# The months that began after a leap second, as YYMM.
_LEAPS = "7207 7301 7401 7501 7601 7701 7801 7901 8001 8107 8207 8307 8507 8801 9001 9101 9207 9307 9407 9601"
_LEAPS += " 9707 9901 0601 0901 1207 1507 1701"
_LEAP_SECONDS = np.array(
    [f"{19 if month > '7' else 20}{month[:2]}-{month[2:]}" for month in _LEAPS.split()], "M8[s]"
).view(np.int64) + np.arange(len(_LEAPS.split()))


@dataclass(frozen=True)
class Clock:
    kind: Literal["date", "timestamp", "time", "duration", "period", "unknown"]
    tick: float = 1.0  # in seconds
    origin: int = 0  # in seconds from 1970
    digits: int = 6  # of a second, that a double holds so far from the origin
    counts_leaps: bool = False
    frequency: str = ""

    def fits(self, column: pa.Array) -> bool:
        seconds = self._seconds(column)[present_in(column)]
        low, high = (0, _DAY) if self.kind == "time" else (_YEAR_1, _YEAR_10000)
        return self.kind != "unknown" and bool(((low <= seconds) & (seconds < high)).all())

    def convert(self, column: pa.Array) -> pa.Array:
        present, seconds = present_in(column), self._seconds(column)
        if self.kind == "period":
            counts = np.floor(seconds).astype(np.int64) - 10 * _A_YEAR[self.frequency]  # from 1960 to 1970
            return periods(to_arrow(counts, present), self.frequency)
        if self.kind == "date":
            return from_times((seconds // _DAY).astype(np.int64).astype("M8[D]"), present)
        if self.counts_leaps:
            seconds -= np.searchsorted(_LEAP_SECONDS, seconds, "right")
        whole, part = np.divmod(seconds, 1)
        ticks = whole.astype(np.int64) * 10**6 + np.rint(part.round(self.digits) * 1e6).astype(np.int64)
        kinds = {"timestamp": pa.timestamp, "time": pa.time64, "duration": pa.duration}
        return to_arrow(ticks, present, kinds[self.kind]("us"))

    def _seconds(self, column: pa.Array) -> Floats:
        counts = np.zeros(len(column))
        counts[present_in(column)] = to_numpy(column.drop_null())
        with np.errstate(over="ignore"):
            return counts * self.tick + self.origin


_DATE, _TIMESTAMP = Clock("date", _DAY, _FROM_1960), Clock("timestamp", 1, _FROM_1960)
_TIME, _DURATION = Clock("time"), Clock("duration")
_STATA = Clock("timestamp", 0.001, _FROM_1960, digits=3)
_SAS_FORMATS = {
    "DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(WEEK|WORD)DAT[EX]|MONYY|YYMON|JULIAN": [_DATE],
    "YEAR|QTRR?|MONTH|MONNAME|DAY|DOWNAME|WEEKDAY|WEEK[UVW]": [_DATE],  # these show a part of a date
    "(E|B|IS)8601DA|NLDATE[A-Z]*|EURDF(DD|DE|MY|WDX|WKX)|MINGUO|NENGO": [_DATE],
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)": [_TIMESTAMP],
    "(E|B|IS)8601(D[NTXZ]|LX)|NLDATM[A-Z]*|EURDFDT": [_TIMESTAMP],
    "TOD|TIMEAMPM": [_TIME, _TIMESTAMP],
    "TIME|HHMM|HOUR|MMSS|(E|B|IS)8601(T[MXZ]|LZ)|NLTIM(E|AP)": [_TIME, _DURATION],
}
_SPSS_FORMATS = {
    "[AEJS]?DATE|MOYR|QYR|WKYR": [Clock("date", 1, _FROM_1582)],
    "DATETIME|YMDHMS": [Clock("timestamp", 1, _FROM_1582, digits=5)],
    "TIME": [_TIME, _DURATION],
    "[DM]TIME": [_DURATION],
}
_STATA_FORMATS = {
    "%-?t?d.*": [_DATE],
    "%-?t[cC]_?[Hh][HhMmSsAaPp:._!]*": [Clock("time", 0.001, digits=3), _STATA],
    "%-?tc.*": [_STATA],
    "%-?tC.*": [replace(_STATA, counts_leaps=True)],
    **{f"%-?t{c}.*": [Clock("period", frequency=name)] for c, name in zip("hqmw", _A_YEAR, strict=True)},
    "%-?tb.*": [Clock("unknown")],  # business days, by a calendar that is not in the file
}


def clocks_of(form: Format, display_format: str) -> list[Clock]:
    """What a column of this format may count, the likeliest first. Empty for plain numbers."""
    formats = {"sav": _SPSS_FORMATS, "dta": _STATA_FORMATS}.get(form, _SAS_FORMATS)
    name = display_format if form == "dta" else format_name(display_format)
    return next((clocks for pattern, clocks in formats.items() if re.fullmatch(pattern, name)), [])


def format_name(display_format: str) -> str:
    """Without its width: DATE for date9."""
    return re.sub(r"\d*\.?\d*$", "", display_format).upper()
