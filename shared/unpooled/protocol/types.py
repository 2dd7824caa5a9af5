"""The types of values. Dates and timestamps travel as days since 1970, and durations as seconds."""

import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

ValueType = Literal[
    "nothing",
    "integer",
    "long",
    "decimal",
    "single",
    "float",
    "date",
    "timestamp",
    "duration",
    "truth",
    "text",
]
# A long is an integer past 2 ** 53. Doubles would merge those, so they are counted like text.
LABELLED = ("text", "truth", "long")
DATED = ("date", "timestamp")
TIMED = (*DATED, "duration")
_EPOCH, _DAY = datetime(1970, 1, 1), timedelta(1)


def date_text(days: float) -> str:
    """Without the time at midnight."""
    unit = 1000 if abs(days) > 2**16 else 1  # a double has no more digits there
    with suppress(OverflowError, ValueError):
        micros = round(days % 1 * 86400e6 / unit) * unit
        moment = _EPOCH + timedelta(math.floor(days), microseconds=micros)
        return moment.isoformat(" ").removesuffix(" 00:00:00")
    return f"{days:g} days from 1970"


def duration_text(seconds: float) -> str:
    units = ("day", 86400), ("hour", 3600), ("minute", 60)
    unit, size = next((pair for pair in units if abs(seconds) >= pair[1]), ("second", 1))
    return f"{seconds / size:.4g} {unit}{'s' * (seconds != size)}"


def statistic_as(holds: str, statistic: str, value: float | None) -> float | str | None:
    """A date's mean and quantiles are dates. Its spread is a number of days."""
    placed = statistic in ("min", "max", "mean", "q1", "median", "q3", "iq_mean") or statistic[0].isdecimal()
    if holds not in DATED or not placed or value is None or not math.isfinite(value):
        return value
    return date_text(math.floor(value) if holds == "date" else value)


def days_of(text: str) -> float:
    """Raises ValueError unless it is a date or a timestamp as ISO 8601 has them."""
    moment = datetime.fromisoformat(text)
    whole, rest = divmod(
        (moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment) - _EPOCH, _DAY
    )
    return whole + rest / _DAY
