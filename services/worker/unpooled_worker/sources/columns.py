"""One column's cells, batch by batch, as doubles."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import LABELLED, ValueType
from unpooled_worker.disk import Spill
from unpooled_worker.labels import Labels

from . import dates, notation
from .arrays import (
    Floats,
    Integers,
    Mask,
    labels_of,
    matches,
    present_in,
    strings,
    strings_of,
    to_numpy,
    where,
)
from .blocks import ARROW_TYPES, days, with_gaps
from .codes import Codebook, tidied
from .evidence import Evidence, Spot
from .job import Job, state
from .model import Column, Known
from .naming import Statements
from .notation import MARKED, NUMBERS, Sign, Spellings
from .real_types import Converted, as_doubles, as_text, blank, off_calendar, signs_of, simplified
from .source import name_key

_FLOAT, _INTEGER = pa.float64(), pa.int64()


class BatchCells:
    """A batch's columns, but those of plain numbers. Their text is looked at together, each spelling once."""

    def __init__(
        self,
        job: Job,
        lines: Integers,
        columns: list[tuple[ColumnReader, pa.Array]],
        typed: bool,
        empty: float | None,
        verbatim: bool,
    ) -> None:
        self.job, self.lines, self.empty, self.verbatim = job, lines, empty, verbatim
        self.typed: dict[int, pa.Array] = {}  # by slot, the values that are no text
        self.untyped: set[int] = set()  # the slots whose text may spell something else
        self.stored: set[int] = set()  # of those, the ones that a workbook or SQLite holds as text
        self.texts: dict[int, pa.Array] = {}
        self._width = len(columns)
        self.parsed = not typed  # the reader has made the numbers from text
        for column, array in columns:
            self._sort(column, array, typed)
        if not self.texts:
            return
        encoded = pa.concat_arrays([*self.texts.values()]).fill_null(blank()).dictionary_encode()
        spellings = encoded.dictionary if verbatim else tidied(encoded.dictionary)
        self.spellings = Spellings(spellings, job.source.first_year, job.source.date_order)
        self.places = dict(zip(self.texts, to_numpy(encoded.indices).reshape(-1, len(lines)), strict=True))
        self.blank = notation.among(spellings, [""])
        self.usually_missing = notation.among(spellings, notation.missing_markers(job.source))

    def _sort(self, column: ColumnReader, array: pa.Array, typed: bool) -> None:
        kind = array.type
        if pa.types.is_struct(kind) and {field.name for field in kind} in ({"text"}, {"number", "text"}):
            parts = dict(zip((field.name for field in kind), array.flatten(), strict=True))
            array, typed, self.parsed = parts.pop("text").cast(pa.string()), False, True
            self.typed |= {column.slot: parts["number"]} if parts else {}
            self.stored.add(column.slot)
        if off_calendar(array):
            cause = (
                "a date is infinite, or outside the years 1 to 9999; replace it in a query, as with nullif"
            )
            column.refuse(self.job.error(cause, column=column.name))
            array = pa.nulls(len(array))
        try:
            array = simplified(array) if typed else array
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:
            cause = f"it holds neither numbers nor text; {state('it under leave_out')}"
            column.refuse(self.job.error(cause, column=column.name, private=f"its type is {kind}"))
            array = pa.nulls(len(array))
        (self.texts if array.type == pa.string() else self.typed)[column.slot] = array
        if array.type == pa.string() and (not typed or column.evidence.stated == "scale"):
            self.untyped.add(column.slot)

    def header_row(self, columns: list[ColumnReader]) -> int | None:
        """The first row in which each of several columns has its own name."""
        if len(columns) < 2 or not all(column.slot in self.untyped for column in columns):
            return None
        same = np.ones(len(self.lines), np.bool_)
        for column in columns:
            same &= notation.among(self.spellings.cells, [column.name])[self.places[column.slot]]
            if not same.any():
                return None
        return int(same.argmax())

    def alone(self, row: int) -> bool:
        """Whether one cell is all that a row has, in a table of several columns."""
        return self._filled[row] == 1 and self._width > 2

    @cached_property
    def _filled(self) -> list[int]:
        each = chain(
            (~self.blank[places] for places in self.places.values()), map(present_in, self.typed.values())
        )
        return list(sum(each, np.zeros(len(self.lines), np.int64)).tolist())


class ColumnReader:
    def __init__(self, name: str, slot: int, stated: Statements, job: Job, spill: Spill) -> None:
        self.name, self.slot, self.job, self._declared = name, slot, job, stated.declared(name)
        self.evidence = Evidence(
            name, job.source, "text" if stated.is_text(name) else self._declared, job.path
        )
        self.markers = (*job.source.missing, *stated.missing(name))
        self.way, self._read = self.evidence.way, 0  # and the signs of the cells that were read so far
        self.numbered = self.unnamed = self.misread = False
        self.whole = self.flags = True  # its numbers are all integers; all 0 or 1
        self.texts: pa.Array = None  # of the last batch
        self._spill, self._digits = spill, (1, 0)

    def begin(self, file: Path, known: Known) -> None:
        """Of the decimal marks, nothing carries over from the files before."""
        evidence, key = self.evidence, name_key(self.name)
        evidence.signs |= known.get((key, None), 0)
        evidence.file, evidence.marked[file] = file, known.get((key, file), 0)
        self._read = self._read & ~MARKED | Sign.PLAIN * bool(self._read & MARKED)
        self.way = evidence.way

    @property
    def known(self) -> Known:
        shown = [(None, self.evidence.signs), *self.evidence.marked.items()]
        return {(name_key(self.name), file): signs for file, signs in shown}

    def _know(self, signs: int) -> None:
        evidence = self.evidence
        if signs & ~self._read:
            evidence.signs |= signs
            evidence.marked[evidence.file] |= signs & MARKED
            self.misread |= bool(self._read) and evidence.misread(self.way, self._read)
            self.way, self._read = evidence.way, self._read | signs

    def refuse(self, error: DataError) -> None:
        self.evidence.refused = self.evidence.refused or error

    def plain_mark(self, shown: str) -> str | None:
        plain = self.way.form == "numbers" and self._read and not self.evidence.signs & Sign.NOT_FINITE
        plain = plain and not any(map(notation.reads_two_ways, self.markers))  # these match only as written
        # On a second reading, a fault still needs the place of a cell such as 1.234.
        unseen = self.evidence.marked[self.evidence.file] & ~self._read
        plain = plain and not unseen & (Sign.EITHER_POINT | Sign.EITHER_COMMA)
        return self.way.mark if plain and self.evidence.sure_of_mark(self.evidence.file, shown) else None

    def takes_plainly(self, kind: pa.DataType, typed: bool) -> bool:
        sign = Sign.FLOAT if kind == _FLOAT else Sign.PLAIN if kind == _INTEGER else 0
        return bool(sign and self.way.form == "numbers" and self._read & (sign if typed else NUMBERS))

    def marker_values(self) -> list[float]:
        """So that -9 also matches -9.0, and a date its other spellings."""
        if self.way.form == "dates":
            source = self.job.source
            moments = dates.parse(strings(self.markers), source.first_year, source.date_order).in_order(
                self.way.order
            )
            return [*days(moments[moments != dates.NO_DATE])]
        values = notation.marker_values(self.markers) if self.way.form in ("numbers", "durations") else []
        with np.errstate(over="ignore"):
            singles = np.array(values if self.evidence.signs & Sign.SINGLE else [], np.float32)
        return [*values, *singles[np.isfinite(singles)].tolist()]

    def read(self, cells: BatchCells) -> Converted:
        typed, places = (
            cells.typed.get(self.slot),
            cells.places[self.slot] if self.slot in cells.texts else None,
        )
        present, signs = np.zeros(len(cells.lines), np.bool_), 0
        if places is not None:
            present = self._present(cells, places)
            signs = self._see_text(cells, places, present)
        if typed is not None and typed.null_count < len(typed):
            signs |= self._see_typed(cells, typed)
        else:
            typed = None
        self._know(signs)
        if self.way.form in ("labels", "truth"):
            return self._as_labels(cells, typed, places, present)
        values, exact = (np.full(len(present), np.nan), None) if typed is None else as_doubles(typed)
        if places is not None and self.way.form == "dates":
            moments = cells.spellings.dates.in_order(self.way.order)[places]
            present = present & (moments != dates.NO_DATE)
            values = np.where(present, days(moments), values)
            if signs & Sign.TIME:
                exact = with_gaps(moments, present).cast(ARROW_TYPES["timestamp"])
        elif places is not None and self.way.form == "numbers":
            values = np.where(present, cells.spellings.numbers(self.way.mark or ".")[places], values)
            if cells.empty is not None:
                values[cells.blank[places]] = cells.empty
            if self.slot in cells.stored and self.evidence.stated != "scale":
                self._keep_apart(cells, places, np.flatnonzero(present & (values == values)), values)
        return Converted(values, exact)

    @cached_property
    def _labels(self) -> Codebook:
        return Codebook(self._spill)

    @cached_property
    def _stored(self) -> tuple[Codebook, Codebook]:
        """The texts that numbers were stored as, and those numbers' bytes."""
        return Codebook(self._spill), Codebook(self._spill)

    def _keep_apart(self, cells: BatchCells, places: Integers, rows: Integers, values: Floats) -> None:
        """What was stored as the texts 250.0 and 250.00 may be two codes."""
        texts, numbers = self._stored
        if texts.full or self.evidence.refused or not len(rows):
            return
        rows = np.sort(rows[np.unique(places[rows], return_index=True)[1]])
        own, every = labels_of(cells.spellings.cells), np.ones(len(rows), np.bool_)
        bits = Labels(8 * np.arange(len(rows) + 1, dtype=np.int32), (values[rows] + 0.0).view(np.uint8))
        # The two codes agree until a number has a second spelling.
        firsts = numbers.encode(bits, np.arange(len(rows), dtype=np.int32), every)
        if len(second := np.flatnonzero(texts.encode(own, places[rows], every) > firsts)):
            fix = state('the column\'s type as "text" or "scale"')
            cause = f"two cells of text spell one number differently, as codes may; {fix}"
            both = f"they are {texts.labels[int(firsts[second[0]])]!r} and {own[places[rows[second[0]]]]!r}"
            self.refuse(cells.job.error(cause, int(cells.lines[rows[second[0]]]), self.name, both))

    def _present(self, cells: BatchCells, places: Integers) -> Mask:
        if cells.verbatim:
            return to_numpy(cells.texts[self.slot].is_valid())
        # Text that has a type, or is stated as such, means what it says: NA is Namibia.
        literal = self.slot not in cells.untyped or self.evidence.stated == "text"
        missing = cells.blank if literal else cells.usually_missing
        if self.markers:
            missing = missing | notation.among(cells.spellings.cells, [*self.markers])
        if self.markers and not literal:  # or a marker written as 099 would make codes of the numbers
            clear = (
                cells.spellings.signs & (Sign.EITHER_POINT | Sign.EITHER_COMMA | Sign.LONG | Sign.HUGE) == 0
            )
            missing |= clear & np.isin(cells.spellings.numbers("."), notation.marker_values(self.markers))
        return np.asarray(~missing[places])

    def _see_text(self, cells: BatchCells, places: Integers, present: Mask) -> int:
        evidence, literal = self.evidence, self.slot not in cells.untyped or self.evidence.stated == "text"
        each = present * (Sign.STRING if literal else cells.spellings.signs[places])
        if cells.empty is not None:
            each[cells.blank[places]] = Sign.PLAIN
        signs = int(np.bitwise_or.reduce(each))
        for kind in (Sign.WORD, NUMBERS, Sign.DATE):
            if signs & kind:
                evidence.counts[kind] = evidence.counts.get(kind, 0) + int(np.count_nonzero(each & kind))
        if new := signs & ~self._read:
            for row, sign in sorted((int((each & sign > 0).argmax()), sign) for sign in _each_sign(new)):
                cell = cells.spellings.cells[places[row]].as_py()
                stray = sign == Sign.WORD and (name_key(cell) == name_key(self.name) or cells.alone(row))
                evidence.spots[sign, evidence.file] = Spot(cells.job, int(cells.lines[row]), cell, stray)
        return signs

    def _see_typed(self, cells: BatchCells, array: pa.Array) -> int:
        signs = signs_of(array)
        if cells.parsed and signs == Sign.FLOAT:  # a cell's number has no type of its own
            signs = Sign.PLAIN
        if signs == Sign.DECIMAL:
            before, after = array.type.precision - array.type.scale, array.type.scale
            self._digits = max(self._digits[0], before), max(self._digits[1], after)
        if signs & NUMBERS:
            self.evidence.counts[NUMBERS] = (
                self.evidence.counts.get(NUMBERS, 0) + len(array) - array.null_count
            )
        for sign in _each_sign(signs & ~self._read):
            first = to_numpy(pc.invert(array.is_null(nan_is_null=True))).argmax()
            self.evidence.spots.setdefault(
                (sign, self.evidence.file), Spot(cells.job, int(cells.lines[first]))
            )
        return signs

    def _as_labels(
        self, cells: BatchCells, typed: pa.Array, places: Integers | None, present: Mask
    ) -> Converted:
        spellings = None if places is None else cells.spellings.cells
        if typed is not None:
            texts = as_text(typed)
            if self.markers:
                stated = notation.among(texts.fill_null(blank()), [*self.markers])
                texts = texts.take(with_gaps(np.arange(len(texts)), ~stated))
            if spellings is not None:
                texts = pc.coalesce(texts, spellings.take(with_gaps(np.asarray(places), present)))
            encoded, present = texts.fill_null(blank()).dictionary_encode(), to_numpy(texts.is_valid())
            spellings, places = encoded.dictionary, to_numpy(encoded.indices)
        if spellings is None or places is None:
            return Converted(np.full(len(present), np.nan))
        if self.way.form == "truth":
            spellings = pc.ascii_lower(spellings)
        values = self._labels.encode(labels_of(spellings), places, present)
        if self._labels.full or self.job.source.person:
            self.texts = spellings.take(with_gaps(places, present))
        return Converted(values, self.texts if self._labels.full else None)

    def finish(self, shown: Mapping[Path, str]) -> Column:
        evidence, holds = self.evidence, self.evidence.holds
        fault, spot = evidence.fault(shown) or (None, None)
        if fault and (
            (spot and spot.no_record) or name_key(self.name) == name_key(str(self.job.source.person))
        ):
            raise fault  # that row would count in every other column too
        if fault and (evidence.refused or holds != "text"):  # mixed cells are still of use as text, in SQL
            holds = "nothing"
        elif (holds == "integer" and not self.whole) or (holds == "decimal" and sum(self._digits) > 38):
            holds = "float"
        labels = self._labels.labels if holds in LABELLED else None
        texts = strings_of(labels) if labels and holds == "text" else None
        return Column(
            self.name,
            self.slot,
            holds,
            self._declared,
            self.numbered,
            next((spot.line for spot in evidence.spots.values()), None),
            labels,
            labels is not None and self._labels.full,
            self._digits if holds == "decimal" else (0, 0),
            self._fits(holds, texts),
            "" if texts is None else _numerals(texts),
            fault=str(fault or ""),
            private=fault.private if fault else "",
        )

    def _fits(self, holds: ValueType, texts: pa.Array | None) -> tuple[ValueType, ...]:
        if self.way.form == "numbers" and holds != "nothing":
            whole: tuple[ValueType, ...] = ("integer", "long", "decimal") if self.whole else ()
            if self.whole and not self.evidence.signs & (MARKED | Sign.RESPELLED):  # 250.0 would become 250
                whole += ("text",)
            return "float", *whole, *(("truth",) if self.flags else ())
        if holds != "text":
            return ("timestamp",) if holds == "date" else ("text",) if holds == "long" else ()
        # Strings of a typed file may spell what the other parties have as numbers or dates.
        if texts is None or self._labels.full or self.evidence.signs != Sign.STRING or self.evidence.stated:
            return ()
        if matches(texts, "0[0-9x].*").any():
            return ()
        return tuple(
            kind for kind in ("integer", "float", "date", "timestamp", "truth") if _casts(texts, kind)
        )


def _each_sign(signs: int) -> list[Sign]:
    return [Sign(1 << bit) for bit in range(signs.bit_length()) if signs >> bit & 1]


def _casts(texts: pa.Array, kind: ValueType) -> bool:
    with suppress(pa.ArrowInvalid):
        texts[:20].cast(ARROW_TYPES[kind])  # most fail here
        distinct = len(texts.cast(ARROW_TYPES[kind]).unique()) == len(texts)
        return distinct or kind not in ("integer", "float")  # 250 and 250.0 may be two codes
    return False


def _numerals(texts: pa.Array) -> Literal["", "1", "1.0", "other"]:
    if not len(numerals := where(texts, matches(texts, r"-?[0-9]+(\.[0-9]+|\+)?"))):
        return ""
    if matches(numerals, r"-?[0-9]+\+?").all():
        return "1"
    return "1.0" if matches(numerals, r"-?[0-9]+\.0").all() else "other"
