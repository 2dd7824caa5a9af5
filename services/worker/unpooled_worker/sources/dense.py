"""Gathers batches of cells into dense blocks, and holds each column to one type."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import notation
from .arrays import Floats, Integers, Mask, strings, to_arrow, to_numpy
from .job import MAX_BLOCK_ROWS, MAX_DENSE_COLUMNS, Job, state
from .labels import Labels
from .model import Block, Column, Contents
from .naming import Statements, column_names
from .source import Source, name_key

_AS_TEXT = 'the column\'s type as "text"'
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.I)


@dataclass
class _Column:
    name: str
    numbered: bool
    unnamed: bool  # its header cell is empty
    labels: Labels
    holds: Literal["numbers", "text", "nothing"] = "nothing"
    job: Job | None = None  # where its first value stands
    line: int | None = None


class DenseTable:
    """A reader calls `begin` for its file, then `add` for each batch."""

    def __init__(self, source: Source, emit: Callable[[Block], None]) -> None:
        self._source = source
        self._emit = emit
        self._stated = Statements(source)
        self._columns: list[_Column] = []
        self._first: Job | None = None
        self._block = np.empty((0, 0))
        self._filled = 0
        self._sums = np.zeros(0)
        self._last: tuple[Job, int, Floats] | None = None
        self.rows = 0
        self.mark: str | None = None  # this file's decimal mark, once known

    def begin(
        self, job: Job, header: list[str] | None, width: int, separator: str = "", empty: float | None = None
    ) -> list[int]:
        """The positions of the columns that batches must hold, in order. `empty` stands for an empty cell."""
        if width > MAX_DENSE_COLUMNS:
            raise job.error(f"{width:,} columns are more than the limit of {MAX_DENSE_COLUMNS:,}")
        self._refuse_total()
        self._job, self._separator, self._empty, self.mark = job, separator, empty, job.source.decimal
        self._markers = notation.missing_markers(job.source)
        names = column_names(job, header, width)
        self._stated.check(job, names)
        kept = {name_key(name): at for at, name in enumerate(names) if self._stated.keeps(name)}
        if self._first is None:
            self._first = job
            given = self._source.names or header
            for at in kept.values():
                labels = Labels(self._stated.is_text(names[at]), self._source.date_order)
                unnamed = given is not None and not given[at].strip()
                self._columns.append(_Column(names[at], given is None, unnamed, labels))
            self._block_rows = min(MAX_BLOCK_ROWS, max(1, job.block_values // max(1, len(kept))))
            self._own_markers = {
                slot: markers
                for slot, column in enumerate(self._columns)
                if (markers := self._stated.missing(column.name))
            }
        self._sums = np.zeros(len(self._columns))
        ours = {name_key(column.name): column.name for column in self._columns}
        for key in sorted(ours.keys() ^ kept.keys()):
            has, lacks = (self._first, job) if key in ours else (job, self._first)
            cause = f"{has.path.name} has this column, but {lacks.path.name} lacks it"
            raise job.error(cause, column=ours.get(key) or names[kept[key]])
        return [kept[key] for key in ours]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self._columns]

    def known_numbers(self) -> list[bool]:
        """For each column, whether a reader may parse it as numbers itself."""
        return [column.holds == "numbers" for column in self._columns]

    def add(self, batch: pa.RecordBatch, lines: Integers) -> None:
        """Take a row for each of `lines`. Columns are float64 or string, and null is missing."""
        if not len(lines):
            return
        numeric = np.array([kind == pa.float64() for kind in batch.schema.types], dtype=np.bool_)
        if len(numeric) and numeric.all():
            values = self._numbers(batch, np.flatnonzero(numeric), lines)
        else:
            values = np.empty((len(numeric), len(lines)))
            for slots, convert in (
                (np.flatnonzero(numeric), self._numbers),
                (np.flatnonzero(~numeric), self._cells),
            ):
                if len(slots):
                    values[slots] = convert(batch.select(slots.tolist()), slots, lines)
        if stated := notation.marker_values(self._job.source.missing):
            values[np.isin(values, stated) & np.array(self.known_numbers())[:, None]] = np.nan
        for slot, markers in self._own_markers.items():
            if self._columns[slot].holds == "numbers":
                values[slot, np.isin(values[slot], notation.marker_values(markers))] = np.nan
        if not numeric.all():
            with np.errstate(all="ignore"):
                self._sums += np.nansum(values, axis=1)
            self._last = self._job, int(lines[-1]), values[:, -1].copy()
        self._store(values)

    def finish(self, notes: dict[str, str]) -> Contents:
        self._refuse_total()
        if self._filled:
            self._emit(Block(self._filled, self._block[:, : self._filled].copy()))
        columns = [
            Column(c.name, slot, c.holds, self._stated.declared(c.name), c.numbered, c.line, self._labels(c))
            for slot, c in enumerate(self._columns)
            # With neither name nor values, it is only a separator at the end of each line.
            if not (c.unnamed and c.holds == "nothing")
        ]
        return Contents(self.rows, columns, notes=notes)

    def _store(self, values: Floats) -> None:
        self.rows += values.shape[1]
        while values.shape[1]:
            if not self._filled:
                self._block = np.empty((len(values), self._block_rows))
            taken = min(values.shape[1], self._block_rows - self._filled)
            self._block[:, self._filled : self._filled + taken] = values[:, :taken]
            self._filled, values = self._filled + taken, values[:, taken:]
            if self._filled == self._block_rows:
                self._emit(Block(self._filled, self._block))
                self._filled = 0

    def _numbers(self, batch: pa.RecordBatch, slots: Integers, lines: Integers) -> Floats:
        values: Floats = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False)).T
        for slot, row in zip(slots.tolist(), values, strict=True):
            if self._columns[slot].holds != "numbers":
                self._settle(self._columns[slot], "numbers", ~np.isnan(row), lines)
        return values

    def _cells(self, batch: pa.RecordBatch, slots: Integers, lines: Integers) -> Floats:
        """Convert text columns together, each distinct spelling once."""
        encoded = pa.concat_arrays(batch.columns).fill_null(strings([""])[0]).dictionary_encode()
        cells = pc.utf8_trim(encoded.dictionary, notation.PADDING)
        codes = to_numpy(encoded.indices).reshape(len(slots), len(lines))
        columns = [self._columns[slot] for slot in slots]
        present = ~notation.among(cells, self._markers)
        if self.mark is None:
            self._find_mark(cells, present, codes, columns, lines)
        parsed = notation.parse(cells, present, self.mark or ".")
        if self._empty is not None:
            empty = notation.among(cells, [""])
            parsed.values[empty], parsed.numbers[empty] = self._empty, True
        values: Floats = parsed.values[codes]
        wordy = parsed.words[codes].any(axis=1)
        for at, column in enumerate(columns):
            if column.holds == "numbers" and not wordy[at]:
                self._refuse_padded_codes(column, batch[at], lines)
                continue
            spelt = codes[at]
            filled = present[spelt]
            if markers := self._own_markers.get(int(slots[at])):
                filled &= ~notation.among(cells, list(markers))[spelt]
            words = parsed.words[spelt] & filled
            if self._stated.is_text(column.name):
                words = filled
            elif words.any() or column.holds == "text":
                numbers = parsed.numbers[spelt] & filled
                self._refuse_mixture(column, numbers, words, parsed.unclear[spelt] & filled, batch[at], lines)
                words = filled
            else:
                self._refuse_padded_codes(column, batch[at], lines)
                self._settle(column, "numbers", ~np.isnan(values[at]), lines)
                continue
            self._settle(column, "text", words, lines)
            values[at] = np.nan
            values[at, words] = _encode(column.labels, cells, spelt[words])
        return values

    def _find_mark(
        self, cells: pa.Array, present: Mask, codes: Integers, columns: list[_Column], lines: Integers
    ) -> None:
        telling = np.zeros(len(cells), np.bool_)
        telling[codes[[not self._stated.is_text(column.name) for column in columns]]] = True
        self.mark = notation.decimal_mark(cells.filter(to_arrow(telling & present)), self._separator)
        if self.mark == "":
            at, row = np.argwhere((notation.reads_either_way(cells) & telling)[codes])[0]
            fix = state('decimal = "." or decimal = ","')
            cause = f"the mark before a number's last three digits may be for decimals or thousands; {fix}"
            raise self._job.error(cause, lines[row], columns[at].name, f"the cell is {cells[codes[at, row]]}")
        if self.mark:
            self._job.note("decimal mark", "point" if self.mark == "." else "comma")

    def _settle(
        self, column: _Column, kind: Literal["numbers", "text"], filled: Mask, lines: Integers
    ) -> None:
        if column.holds == kind or not filled.any():
            return
        line = int(lines[filled.argmax()])
        if column.holds != "nothing":
            cause = f"{kind} here, but {column.holds} earlier; {state(_AS_TEXT)}"
            raise self._job.error(cause, line, column.name)
        column.holds, column.job, column.line = kind, self._job, line

    def _refuse_mixture(
        self, column: _Column, numbers: Mask, words: Mask, unclear: Mask, cells: pa.Array, lines: Integers
    ) -> None:
        if unclear.any():
            odd = unclear
            cause = "a number with a currency or percent sign, or not with the file's decimal mark"
            cause += f"; save it as a plain number, or {state(f'decimal or {_AS_TEXT}')}"
        elif column.holds == "text" or (column.holds == "nothing" and words.sum() > numbers.sum() > 0):
            odd = numbers
            first = column.line or lines[words.argmax()]
            cause = f"a number, but {self._job.unit} {first} has a word; correct one, or {state(_AS_TEXT)}"
        elif column.holds == "numbers" or numbers.any() or self._stated.declared(column.name) == "scale":
            odd = words
            cause = f"a word among numbers; correct it, or {state(f'it as missing or {_AS_TEXT}')}"
        else:
            return
        if odd.any():
            row = int(odd.argmax())
            raise self._job.error(cause, lines[row], column.name, f"the cell is {cells[row].as_py()!r}")

    def _refuse_padded_codes(self, column: _Column, cells: pa.Array, lines: Integers) -> None:
        """Where a format has types, text such as 01234 was saved as text on purpose."""
        if self._job.unit == "row" and not self._stated.declared(column.name):
            row = pc.index(pc.match_substring_regex(cells, r"^\s*0\d"), True).as_py()
            if row >= 0:
                cause = f"text that reads as a number with leading zeros; {state(f'{_AS_TEXT} or as scale')}"
                raise self._job.error(cause, lines[row], column.name, f"the cell is {cells[row].as_py()!r}")

    def _labels(self, column: _Column) -> list[str] | None:
        if column.holds != "text" or column.job is None:
            return None
        try:
            return column.labels.finish()
        except ValueError as error:
            fix = state('date_order = "dmy" or "mdy", or the column\'s type as "text",')
            cause, private = f"{error.args[0]}; {fix}", f"one date is {error.args[1]}"
            raise column.job.error(cause, column.line or 0, column.name, private) from None

    def _refuse_total(self) -> None:
        """A file's last row is no record if it is labelled as a total and sums a column."""
        if self._last is None:
            return
        (job, line, last), self._last = self._last, None
        with np.errstate(all="ignore"):
            sums = np.isclose(self._sums, 2 * last, rtol=1e-3, atol=0) & (last != 0) & self.known_numbers()
        for column, code in zip(self._columns, last, strict=True) if sums.any() else ():
            if not self._stated.is_text(column.name) and _TOTAL.fullmatch(column.labels.label(code)):
                fix = state(f"last_line = {line - 1}")
                raise job.error(f"a row of totals is not a record; remove it, or {fix}", line, column.name)


def _encode(labels: Labels, cells: pa.Array, spelt: Integers) -> Floats | float:
    if labels.overflowed or not len(spelt):
        return 0.0
    distinct = to_arrow(spelt).dictionary_encode()
    codes = np.array(list(map(labels.code, cells.take(distinct.dictionary).to_pylist())), np.float64)
    return codes.take(to_numpy(distinct.indices))
