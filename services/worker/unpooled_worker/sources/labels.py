"""A text column's labels, with one spelling for each date and truth value."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime, time

from .model import MAX_LABELS

MAX_LABEL_CHARACTERS = 2**24

_CLOCK = r"(?:[ T,]+(?P<clock>\d\d?:\d\d.*))?"
_DATES = [
    (re.compile(f"(?P<day>{pattern}){_CLOCK}"), formats)
    for pattern, formats in [
        (r"\d{4}[-/.]\d\d?[-/.]\d\d?", ["%Y %m %d"]),
        (r"\d\d?\.\d\d?\.\d{4}", ["%d %m %Y"]),
        (r"\d\d?[- ]?[A-Za-z]{3,9}[- ]?\d{4}", ["%d %b %Y", "%d %B %Y", "%d%b%Y"]),
        (r"[A-Za-z]{3,9} \d\d?,? \d{4}", ["%b %d %Y", "%B %d %Y"]),
    ]
]
_EITHER_ORDER = re.compile(rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/](?P<year>\d{{4}}){_CLOCK}")


def _clock(text: str | None) -> time:
    for form in ("%I:%M %p", "%I:%M:%S %p") if text and text[-1] in "Mm" else ():
        with suppress(ValueError):
            return datetime.strptime(text or "", form).time()
    return time.fromisoformat(re.sub(r"^\d:", r"0\g<0>", text)) if text else time()


def _iso(moment: datetime) -> str:
    if moment.tzinfo:
        return moment.astimezone(UTC).isoformat(" ")
    return moment.isoformat(" ").removesuffix(" 00:00:00")


def standard(label: str, order: str | None = None) -> str | None:
    """The one spelling of a date or a truth value, and None for any other label."""
    if label.lower() in ("true", "false"):
        return label.lower()
    if not 8 <= len(label) <= 40 or not re.search(r"\d{4}", label):
        return None
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d($|[ T]\d\d:\d\d(?!.*[Mm]))", label):
            return _iso(datetime.fromisoformat(label))
        if found := _EITHER_ORDER.fullmatch(label):
            first, second, year = map(int, found.group("first", "second", "year"))
            clock = _clock(found["clock"])
            if order is None:
                datetime(year, min(first, second), max(first, second))  # raises unless it is a date
                return f"{first:02}/{second:02}/{year:04} {clock}".removesuffix(" 00:00:00")
            day, month = (first, second) if order == "dmy" else (second, first)
            return _iso(datetime.combine(datetime(year, month, day), clock))
        for pattern, formats in _DATES:
            for form in formats if (found := pattern.fullmatch(label)) else ():
                with suppress(ValueError):
                    assert found
                    date = datetime.strptime(re.sub("[-/., ]+", " ", found["day"]), form)
                    return _iso(datetime.combine(date, _clock(found["clock"])))
    return None


class Labels:
    """Gives each label a code, in order of appearance."""

    def __init__(self, verbatim: bool, date_order: str | None) -> None:
        self._verbatim = verbatim
        self._date_order = date_order
        self._codes: dict[str, int] = {}
        self._spellings: dict[str, int] = {}
        self._characters = 0
        self.overflowed = False

    def code(self, spelling: str) -> int:
        code = self._spellings.get(spelling)
        if code is not None or self.overflowed:
            return code or 0
        label = unicodedata.normalize("NFC", spelling).replace("\xa0", " ")
        if not self._verbatim:
            label = standard(label, self._date_order) or label
        code = self._spellings[spelling] = self._codes.setdefault(label, len(self._codes))
        self._characters += len(spelling)
        if len(self._codes) > MAX_LABELS or self._characters > MAX_LABEL_CHARACTERS:
            self.overflowed, self._codes, self._spellings = True, {}, {}
        return code

    def label(self, code: float) -> str:
        return next((label for label, known in self._codes.items() if known == code), "")

    def finish(self) -> list[str] | None:
        """The labels by code. Raises ValueError, with a cause and a date, if they need a `date_order`."""
        if self.overflowed:
            return None
        labels = list(self._codes)
        if self._verbatim:
            return labels
        dates = [label for label in labels if _EITHER_ORDER.fullmatch(label) and standard(label)]
        orders = [self._date_order] if self._date_order else ["dmy", "mdy"]
        readings = [[standard(date, order) for date in dates] for order in orders]
        readings = [reading for reading in readings if all(reading)]
        if not readings or readings[0] != readings[-1]:
            raise ValueError("the dates do not settle whether the day or the month comes first", dates[0])
        settled = dict(zip(dates, readings[0], strict=True))
        labels = [settled.get(label) or label for label in labels]
        if len(set(labels)) < len(labels):
            raise ValueError("a date is spelt in two ways, one of them with the day or month first", dates[0])
        return labels
