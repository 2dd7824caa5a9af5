"""What a column's cells have shown so far, how they are therefore read, and what is wrong with them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import ValueType

from .job import Job, state
from .notation import MARKED, NUMBERS, Sign
from .source import Source

_AS_TEXT = 'the column\'s type as "text"'
_WORDS = Sign.WORD | Sign.STRING | Sign.DRESSED | Sign.GRADE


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
    month_first: bool = False


@dataclass
class Evidence:
    name: str
    source: Source
    stated: str | None  # its type
    signs: int = 0
    spots: dict[Sign, Spot] = field(default_factory=dict)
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
    def way(self) -> Way:
        holds, signs = self.holds, self.signs
        if holds in ("text", "long"):
            return Way("labels")
        if holds in ("date", "timestamp"):
            order = self.source.date_order or ("mdy" if signs & Sign.MONTH_FIRST else "dmy")
            return Way(
                "dates", month_first=order == "mdy" and bool(signs & (Sign.MONTH_FIRST | Sign.EITHER_FIRST))
            )
        if holds == "nothing" or holds == "truth":
            return Way(holds)
        if holds == "duration":
            return Way("durations")
        shown = [Sign.POINT, Sign.COMMA, Sign.EITHER_POINT, Sign.EITHER_COMMA]
        marks = [mark for mark, sign in zip(".,.,", shown, strict=True) if signs & sign]
        # The files of a folder may each have their own mark.
        if signs & MARKED == Sign.POINT | Sign.COMMA and not self.source.decimal:
            return Way("numbers", ".,")
        return Way("numbers", (self.source.decimal or marks[0]) if marks else "")

    def misread(self, earlier: Way, signs: int) -> bool:
        """Whether cells that were read in an earlier way, with those signs, would now give other values."""
        now = self.way
        if earlier.form in ("nothing", now.form):
            turned = earlier.month_first != now.month_first and bool(signs & Sign.EITHER_FIRST)
            return turned or earlier.mark not in ("", now.mark)
        return True

    def sure_of_mark(self, others: str) -> bool:
        """`others` has the decimal marks that a cell such as 1.234 may be taken to have."""
        if self.source.decimal or self.signs & (Sign.POINT | Sign.COMMA) or not self.signs & MARKED:
            return True
        return self.signs & MARKED != Sign.EITHER_POINT | Sign.EITHER_COMMA and self.way.mark in others

    def first(self, signs: int) -> Spot:
        return next(spot for sign, spot in self.spots.items() if sign & signs)

    def fault(self, marks: str) -> tuple[DataError, Spot | None] | None:
        if self.refused:
            return self.refused, None
        if not (found := self._mixture() if self.holds == "text" else self._ambiguity(marks)):
            return None
        spot = self.first(found[0])
        private = spot.cell and f"the cell is {spot.cell!r}"
        return spot.job.error(found[1], spot.line, self.name, private), spot

    def _mixture(self) -> tuple[int, str] | None:
        kinds, counts = self._kinds, self.counts
        if self._coded:
            return None
        if self.signs & Sign.DRESSED:
            cause = "a number with a currency or percent sign; save it as a plain number"
            return Sign.DRESSED, f"{cause}, or {state(_AS_TEXT)}"
        fix = state(f"it as missing or {_AS_TEXT}")
        if NUMBERS in kinds and counts.get(Sign.WORD, 0) > counts.get(NUMBERS, 0):
            word = self.first(Sign.WORD)
            return (
                NUMBERS,
                f"a number, but {word.job.unit} {word.line} has a word; correct one, or {state(_AS_TEXT)}",
            )
        if NUMBERS in kinds or self.stated == "scale":
            what = "a word" if self.signs & (Sign.WORD | Sign.TRUTH) else "text or a date"
            return sum(kinds) & ~NUMBERS, f"{what} among numbers; correct it, or {fix}"
        if len(kinds) > 1 and counts.get(Sign.DATE, 0) > counts.get(Sign.WORD, 0):
            return sum(kinds) & ~Sign.DATE | Sign.NOT_FINITE, f"a word among dates; correct it, or {fix}"
        return None

    def _ambiguity(self, marks: str) -> tuple[int, str] | None:
        signs, source = self.signs, self.source
        apart = self.way.mark == ".," and self.first(Sign.POINT).job.path != self.first(Sign.COMMA).job.path
        if signs & (other := Sign.POINT if self.way.mark == "," else Sign.COMMA) and not apart:
            cause = "a number that does not have the column's decimal mark"
            return other, f"{cause}; correct it, or {state(f'decimal or {_AS_TEXT}')}"
        if not self.sure_of_mark(marks):
            cause = "the mark before a number's last three digits may be for decimals or thousands"
            return MARKED, f"""{cause}; {state('decimal = "." or decimal = ","')}"""
        other = Sign.DAY_FIRST if self.way.month_first or source.date_order == "mdy" else Sign.MONTH_FIRST
        settled = source.date_order or signs & (Sign.DAY_FIRST | Sign.MONTH_FIRST)
        if signs & other or (signs & Sign.EITHER_FIRST and not settled):
            fix = state(f'date_order = "dmy" or "mdy", or {_AS_TEXT},')
            cause = f"the dates do not settle whether the day or the month comes first; {fix}"
            return other if signs & other else Sign.EITHER_FIRST, cause
        if signs & Sign.CENTURY:
            fix = state("the earliest year that it can be, such as first_year = 1930,")
            return Sign.CENTURY, f"a year of two digits may be of either century; {fix}"
        return None
