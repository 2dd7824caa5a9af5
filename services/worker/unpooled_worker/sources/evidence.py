"""What a column's cells have shown so far, how they are therefore read, and what is wrong with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import ValueType

from .dates import Order
from .job import Job, state
from .notation import MARKED, NOT_IN, NUMBERS, Sign
from .source import Source

_AS_TEXT = 'the column\'s type as "text"'
_WORDS = Sign.WORD | Sign.STRING | Sign.DRESSED | Sign.GRADE
_SURE = {".": Sign.POINT, ",": Sign.COMMA}
_EITHER = {".": Sign.EITHER_POINT, ",": Sign.EITHER_COMMA}


class Spot(NamedTuple):
    """Where a sign first stood."""

    job: Job
    line: int
    cell: str = ""
    no_record: bool = False  # its row looks like a footer, or like the header again


class Way(NamedTuple):
    """How cells become doubles."""

    form: Literal["nothing", "numbers", "dates", "durations", "truth", "labels"]
    mark: str = ""  # the decimal mark, once a cell has one
    order: Order = "dmy"


@dataclass
class Evidence:
    name: str
    source: Source
    stated: str | None  # its type
    file: Path  # the one that is being read
    signs: int = 0
    marked: dict[Path, int] = field(default_factory=dict)  # each file has its own decimal mark
    spots: dict[tuple[Sign, Path], Spot] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)  # of its words, numbers and dates
    refused: DataError | None = None

    @property
    def _coded(self) -> bool:
        """Its numerals are names."""
        if self.stated == "scale":
            return False
        padded = self.signs & Sign.PADDED and self.stated != "ordinal"
        return self.stated == "text" or bool(padded or self.signs & Sign.GRADE or self._past(Sign.HUGE))

    def _past(self, size: Sign) -> bool:
        whole = not self.signs & (NUMBERS | Sign.NOT_FINITE) & ~Sign.PLAIN
        return bool(self.signs & size) and whole and self.stated != "scale"

    @property
    def _kinds(self) -> list[int]:
        kinds = NUMBERS, Sign.DATE, Sign.DURATION, Sign.TRUTH, _WORDS
        others = [kind for kind in kinds if self.signs & kind]
        if not self.signs & Sign.NOT_FINITE or NUMBERS in others or _WORDS in others:
            return others
        return [*others, _WORDS if others else NUMBERS]

    @property
    def holds(self) -> ValueType:
        """A column of numbers is an integer here unless its type says otherwise, whatever its values."""
        kinds, signs = self._kinds, self.signs
        if not kinds:
            return "nothing"
        if len(kinds) > 1 or kinds == [_WORDS] or self._coded:
            return "text"
        if kinds == [Sign.DATE]:
            return "timestamp" if signs & Sign.TIME else "date"
        if kinds != [NUMBERS]:
            return "truth" if signs & Sign.TRUTH else "duration"
        if self._past(Sign.LONG):
            return "long"
        if signs & NUMBERS == Sign.SINGLE:
            return "single"
        if signs & (Sign.FLOAT | Sign.SINGLE):
            return "float"
        return "integer" if not signs & Sign.DECIMAL else "float" if signs & MARKED else "decimal"

    @property
    def _orders(self) -> list[Order]:
        """Those that fit each of its dates."""
        return [order for order, sign in NOT_IN.items() if not self.signs & sign]

    @property
    def way(self) -> Way:
        holds = self.holds
        if holds in ("text", "long"):
            return Way("labels")
        if holds in ("date", "timestamp"):
            return Way("dates", order=self.source.date_order or next(iter(self._orders), "dmy"))
        if holds == "nothing" or holds == "truth":
            return Way(holds)
        if holds == "duration":
            return Way("durations")
        return Way("numbers", self.mark(self.file))

    def mark(self, file: Path) -> str:
        shown = [Sign.POINT, Sign.COMMA, Sign.EITHER_POINT, Sign.EITHER_COMMA]
        marks = [mark for mark, sign in zip(".,.,", shown, strict=True) if self.marked.get(file, 0) & sign]
        return (self.source.decimal or marks[0]) if marks else ""

    def misread(self, earlier: Way, signs: int) -> bool:
        """Whether cells that were read in an earlier way, with those signs, would now give other values."""
        now = self.way
        if earlier.form in ("nothing", now.form):
            turned = earlier.order != now.order and bool(signs & Sign.EITHER_FIRST)
            return turned or earlier.mark not in ("", now.mark)
        return True

    def sure_of_mark(self, file: Path, shown: str) -> bool:
        """A cell such as 1.234 needs another with that decimal mark, or a file that has `shown` only one."""
        signs, mark = self.marked.get(file, 0), self.mark(file)
        if self.source.decimal or not signs or signs & ~_EITHER[mark] == _SURE[mark]:
            return True
        return signs != Sign.EITHER_POINT | Sign.EITHER_COMMA and mark == shown

    def first(self, signs: int, file: Path | None = None) -> Spot:
        return next(
            spot for (sign, path), spot in self.spots.items() if sign & signs and file in (None, path)
        )

    def fault(self, shown: Mapping[Path, str]) -> tuple[DataError, Spot | None] | None:
        if self.refused:
            return self.refused, None
        if not (found := self._mixture() if self.holds == "text" else self._ambiguity(shown)):
            return None
        spot, cause = found
        private = spot.cell and f"the cell is {spot.cell!r}"
        return spot.job.error(cause, spot.line, self.name, private), spot

    def _mixture(self) -> tuple[Spot, str] | None:
        kinds, counts = self._kinds, self.counts
        stray = 0 < counts.get(Sign.WORD, 0) < counts.get(NUMBERS, 0) and self.first(Sign.WORD).no_record
        if self._coded and not stray:
            return None
        if self.signs & Sign.DRESSED:
            cause = "a number with a currency or percent sign; save it as a plain number"
            return self.first(Sign.DRESSED), f"{cause}, or {state(_AS_TEXT)}"
        fix = state(f"it as missing or {_AS_TEXT}")
        if NUMBERS in kinds and counts.get(Sign.WORD, 0) > counts.get(NUMBERS, 0):
            word = self.first(Sign.WORD)
            cause = f"a number, but {word.job.unit} {word.line} has a word"
            return self.first(NUMBERS), f"{cause}; correct one, or {state(_AS_TEXT)}"
        if NUMBERS in kinds and self.signs & Sign.STRING:
            return self.first(Sign.STRING), f"""text among numbers; {state(f'{_AS_TEXT} or "scale"')}"""
        if NUMBERS in kinds or self.stated == "scale":
            what = "a word" if self.signs & (Sign.WORD | Sign.TRUTH) else "text or a date"
            return self.first(sum(kinds) & ~NUMBERS), f"{what} among numbers; correct it, or {fix}"
        if len(kinds) > 1 and counts.get(Sign.DATE, 0) > counts.get(Sign.WORD, 0):
            word = self.first(sum(kinds) & ~Sign.DATE | Sign.NOT_FINITE)
            return word, f"a word among dates; correct it, or {fix}"
        return None

    def _ambiguity(self, shown: Mapping[Path, str]) -> tuple[Spot, str] | None:
        for file, signs in self.marked.items():
            if signs & (other := Sign.POINT if self.mark(file) == "," else Sign.COMMA):
                cause = "a number that does not have the column's decimal mark"
                return self.first(other, file), f"{cause}; correct it, or {state(f'decimal or {_AS_TEXT}')}"
            if not self.sure_of_mark(file, shown[file]):
                cause = "the mark before a number's last three digits may be for decimals or thousands"
                fix = state('decimal = "." or decimal = ","')
                return self.first(signs & ~_SURE[self.mark(file)], file), f"{cause}; {fix}"
        order, orders = self.way.order, self._orders
        if self.source.date_order and order not in orders:
            fix = state(f"another order or {_AS_TEXT}")
            return self.first(
                NOT_IN[order]
            ), f'a date does not fit date_order = "{order}"; correct it, or {fix}'
        if not orders or (self.signs & Sign.EITHER_FIRST and len(orders) > 1 and not self.source.date_order):
            fix = state(f'date_order = "dmy", "mdy" or "ymd", or {_AS_TEXT},')
            cause = f"the dates do not settle the order of day, month and year; {fix}"
            if orders:
                return self.first(Sign.EITHER_FIRST), cause
            return max(map(self.first, NOT_IN.values()), key=lambda spot: spot.line), cause
        if self.signs & (century := Sign.CENTURY_FIRST if order == "ymd" else Sign.CENTURY):
            fix = state("the earliest year that it can be, such as first_year = 1930,")
            return self.first(century), f"a year of two digits may be of either century; {fix}"
        return None
