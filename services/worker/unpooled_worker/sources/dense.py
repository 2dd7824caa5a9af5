"""Gathers batches into dense blocks, and holds each column to one type.

A late cell can change how a column is read, as 007 does below 7. The rows are then read a second time, with
what the first time has shown.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from unpooled.protocol.errors import DataError
from unpooled_worker.disk import Spill

from . import persons
from .arrays import Floats, Integers, strings, to_arrow
from .blocks import rows_of, stacked
from .columns import BatchCells, ColumnReader
from .evidence import Evidence
from .job import MAX_DENSE_COLUMNS, Job, state
from .model import Block, Contents, Known, Misread
from .naming import Statements, column_names, repeated
from .notation import Sign
from .source import Source, name_key

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.I)
_REMARK = re.compile(r"\b[^\W\d]{2}|=")  # unlike <5, 12kg and V45
_MAX_FOOTER_ROWS = 5
_EXACT_BYTES_A_VALUE = 24  # only long texts pass this, and their blocks end early


class DenseTable:
    """A reader calls `begin` for its file, then `add` for each batch.

    With `verbatim`, text is taken as it is, and may be empty.
    """

    def __init__(
        self,
        source: Source,
        emit: Callable[[Block], None],
        known: Known | None = None,
        verbatim: bool = False,
    ) -> None:
        self._source, self._emit, self._known, self._verbatim = source, emit, known or {}, verbatim
        self._stated = Statements(source)
        self._columns: dict[str, ColumnReader] = {}  # by the name's key
        self._own: list[ColumnReader] = []  # those of this file, and then its constants
        self._first: Job | None = None
        self._waiting: list[Block] = []
        self._sums = np.zeros(0)
        self._last: tuple[Job, int, Floats, pa.RecordBatch] | None = None
        self._separator = ""
        self._separators: dict[Path, str] = {}
        self.rows = self._width = self._exact_bytes = 0
        self.constants: dict[str, str | None] = {}  # cells that each row of the next file has
        self.titles: dict[str, str] = {}

    def begin(
        self, job: Job, header: list[str] | None, width: int, separator: str = "", empty: float | None = None
    ) -> list[int]:
        """The positions of the columns that batches must hold, in order. `empty` stands for an empty cell.

        With a `separator`, strings are cells of delimited text, which have no type.
        """
        if width > MAX_DENSE_COLUMNS:
            raise job.error(f"{width:,} columns are more than the limit of {MAX_DENSE_COLUMNS:,}")
        self._refuse_total()
        self._job, self._separator, self._empty = job, separator, empty
        self._separators[job.path] = separator
        names, given = column_names(job, header, width), self._source.names or header
        faults, keys = repeated(job, names) if given else {}, set(map(name_key, names))
        constants = {name: cell for name, cell in self.constants.items() if name_key(name) not in keys}
        names += constants
        self._stated.check(job, names)
        kept: dict[str, int] = {}
        for at, name in enumerate(names):
            if self._stated.keeps(name):
                kept.setdefault(name_key(name), at)
        if self._first is None:
            self._spill = Spill(job.scratch)
        for key, at in kept.items():
            if key not in self._columns:
                column = self._columns[key] = ColumnReader(
                    names[at], len(self._columns), self._stated, job, self._spill
                )
                column.numbered = given is None and at < width
                column.unnamed = given is not None and at < width and not given[at].strip()
                if self._first:
                    faults[key] = _lacking(job, self._first, column.name)
        if self._first is None:
            self._first, self._width = job, len(kept)
            self._block_rows = max(1, job.block_values // max(1, len(kept)))
        for key, column in self._columns.items():
            column.begin(job.path, self._known)
            if key not in kept or key in faults:
                self.refuse(key, faults.get(key) or _lacking(column.job, job, column.name))
        held = sorted((at >= width, column.slot, key, at) for key, at in kept.items()
                      if (column := self._columns[key]).slot < self._width)  # fmt: skip
        self._own = [self._columns[key] for _, _, key, _ in held]
        self._constants = [constants[names[at]] or "" for added, _, _, at in held if added]
        self._sums = np.zeros(self._width)
        return [at for added, _, _, at in held if not added]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self._own[: len(self._own) - len(self._constants)]]

    def refuse(self, name: str, error: DataError) -> None:
        """Fail the requests that use this column."""
        self._columns[name_key(name)].refuse(error)

    def plain_marks(self) -> list[str | None]:
        """For each column that a reader may parse as numbers itself, its decimal mark; "" for integers."""
        shown = self._shown([self._job.path])[self._job.path]
        return [column.plain_mark(shown) for column in self._own[: len(self._own) - len(self._constants)]]

    def _shown(self, files: Iterable[Path]) -> dict[Path, str]:
        """The decimal marks that each file surely has, or else those of the files with its separator."""
        numeric = [column.evidence for column in self._columns.values() if column.way.form == "numbers"]
        own, alike = dict.fromkeys(files, 0), dict[str, int]()
        for file in own:
            for evidence in numeric:
                own[file] |= evidence.marked.get(file, 0) & (Sign.POINT | Sign.COMMA)
            alike[self._separators[file]] = alike.get(self._separators[file], 0) | own[file]
        shown = {}
        for file, signs in own.items():
            # Semicolons separate the cells where the comma is the decimal mark.
            separator = self._separators[file]
            signs = signs or alike[separator] or (Sign.COMMA if separator == ";" else Sign.POINT)
            shown[file] = "." * bool(signs & Sign.POINT) + "," * bool(signs & Sign.COMMA)
        return shown

    def add(self, batch: pa.RecordBatch, lines: Integers, people: Integers | None = None) -> None:
        """Take a row for each of `lines`. A column of `number` and `text` has a workbook's cells."""
        if not len(lines):
            return
        values, exact, typed = np.empty((self._width, len(lines))), dict[str, pa.Array](), not self._separator
        if len(self._own) < self._width:
            values[:] = np.nan
        plain = [c.takes_plainly(kind, typed) for c, kind in zip(self._own, batch.schema.types, strict=False)]
        for place in self._add_plain(batch, np.flatnonzero(plain), values):
            plain[place] = False
        others = [(self._own[at], batch.column(at)) for at, flag in enumerate(plain) if not flag]
        for column, cell in zip(self._own[len(plain) :], self._constants, strict=True):
            cells = strings([cell]).take(to_arrow(np.zeros(len(lines), np.int32)))
            others.append((column, pa.StructArray.from_arrays([cells], ["text"])))
        cells = BatchCells(self._job, lines, others, typed, self._empty, self._verbatim)
        row = cells.header_row([column for column in self._own[: len(plain)] if not column.unnamed])
        if row is not None and self._source.header_rows != 1:  # which states that such a row is a record
            raise self._job.error("the header is repeated among the rows; remove it", lines[row])
        for column, _ in others:
            values[column.slot], kept = column.read(cells)
            exact |= {} if kept is None else {str(column.slot): kept}
        self._mark_missing(values)
        self._watch_numbers(values)
        if cells.untyped or not typed:
            with np.errstate(all="ignore"):
                self._sums += np.add.reduce(values, axis=1, where=values == values)
            self._last = self._job, int(lines[-1]), values[:, -1].copy(), batch.slice(len(lines) - 1)
        if self._source.person and people is None:
            people = self._people(values, exact, lines)
        self._store(Block(len(lines), values, exact=pa.table(exact) if exact else None, persons=people))

    def _add_plain(self, batch: pa.RecordBatch, places: Integers, values: Floats) -> list[int]:
        """All together, for columns that are known to hold numbers. Returns those that need a closer look."""
        if not len(places):
            return []
        chosen = batch if len(places) == batch.num_columns else batch.select(places.tolist())
        numbers = np.asarray(chosen.to_tensor(null_to_nan=True, row_major=False)).T
        values[[self._own[at].slot for at in places]] = numbers
        integers = np.flatnonzero([kind == pa.int64() for kind in chosen.schema.types])
        return places[integers[(np.abs(numbers[integers]) >= 2**53).any(axis=1)]].tolist()  # type: ignore[no-any-return]

    def _mark_missing(self, values: Floats) -> None:
        for column in self._own:
            if column.markers and (stated := column.marker_values()):
                values[column.slot, np.isin(values[column.slot], stated)] = np.nan

    def _watch_numbers(self, values: Floats) -> None:
        if columns := [column for column in self._own if column.whole and column.way.form == "numbers"]:
            numbers = values[[column.slot for column in columns]]
            low, high = np.fmin.reduce(numbers, axis=1), np.fmax.reduce(numbers, axis=1)
            broken = (numbers > np.floor(numbers)).any(axis=1) | (np.fmax(-low, high) > 2**53)
            for column, other, wide in zip(
                columns, broken.tolist(), ((low < 0) | (high > 1)).tolist(), strict=True
            ):
                column.whole, column.flags = not other, column.flags and not other and not wide

    def _people(self, values: Floats, exact: dict[str, pa.Array], lines: Integers) -> Integers:
        if (
            not (column := self._columns.get(name_key(str(self._source.person))))
            or column.slot >= self._width
        ):
            raise self._job.error("person names a column that is left out, or that another file lacks")
        if (gaps := np.isnan(ids := values[column.slot])).any():
            cause = "the person's id is missing; correct it, or leave the row out with a query"
            raise self._job.error(cause, lines[gaps.argmax()], column.name)
        if column.way.form != "labels":
            return persons.of_numbers(ids)
        return persons.of_values(column.texts)

    def _store(self, block: Block) -> None:
        self.rows += block.rows
        if any(column.misread for column in self._own):
            self._emit = lambda _: None
        room = self._block_rows - sum(part.rows for part in self._waiting)
        while block.rows >= room:
            self._waiting.append(rows_of(block, slice(0, room)))
            self.flush()
            block, room = rows_of(block, slice(room, block.rows)), self._block_rows
        if block.rows:
            self._waiting.append(block)
            self._exact_bytes += 0 if block.exact is None else block.exact.nbytes
            if self._exact_bytes > _EXACT_BYTES_A_VALUE * self._job.block_values:
                self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._emit(stacked(self._waiting))
        self._waiting, self._exact_bytes = [], 0

    def finish(self, notes: dict[str, str]) -> Contents:
        self._refuse_total()
        readers, marks = self._columns.values(), self._shown(self._separators)
        if any(column.misread for column in readers):
            raise Misread({key: signs for column in readers for key, signs in column.known.items()})
        self.flush()
        titles = {name_key(name): title for name, title in self.titles.items()}
        columns = [
            replace(column.finish(marks), title=title) if (title := titles.get(key)) else column.finish(marks)
            for key, column in self._columns.items()
            # With neither name nor values, it is only a separator at the end of each line.
            if not (column.unnamed and column.way.form == "nothing")
        ]
        if used := {c.evidence.mark(f) for c in readers if c.way.form == "numbers" for f in marks} - {""}:
            notes["decimal mark"] = " | ".join({".": "point", ",": "comma"}[mark] for mark in sorted(used))
        return Contents(self.rows, columns, notes=notes)

    def _refuse_total(self) -> None:
        """A file's last row is no record if it is labelled as the total that it has, or is a footer."""
        if self._last is None:
            return
        (job, line, last, row), self._last = self._last, None
        with np.errstate(all="ignore"):
            sums = np.isclose(self._sums, 2 * last, rtol=1e-3, atol=0) & (last != 0)
        totals = [c for c in self._own if sums[c.slot] and c.way.form == "numbers"]
        # With no label, it takes two totals and an empty first cell.
        bare = (
            sum(abs(last[c.slot]) > 1 for c in totals) > 1
            and self.rows > 3
            and np.isnan(last[self._own[0].slot])
        )
        filled = [
            (c, cell) for c, cell in zip(self._own, _texts(row), strict=False) if not np.isnan(last[c.slot])
        ]
        for column, cell in filled:
            start = (
                line
                if bare or (totals and column.evidence.stated != "text" and _TOTAL.fullmatch(cell))
                else 0
            )
            if column is filled[0][0] and self._width > 1 and self.rows > 3:
                start = _footer_start(column.evidence, job, line) or start
            if start:
                fix = state(
                    f'last_line = {start - 1} or, for a record, the cell as missing or its column as "text"'
                )
                cause = f"a row of totals or a footer is not a record; remove it, or {fix}"
                raise job.error(cause, start, column.name, f"the last row has {cell!r}")


def _footer_start(evidence: Evidence, job: Job, last_line: int) -> int:
    """The line from which remarks end a column that has no other words, or 0."""
    words = evidence.counts.get(Sign.WORD, 0)
    if not 0 < words <= _MAX_FOOTER_ROWS or 2 * words >= sum(evidence.counts.values()):
        return 0
    word = evidence.first(Sign.WORD)
    return word.line if word.job is job and word.line + words > last_line and _REMARK.search(word.cell) else 0


def _lacking(has: Job, lacks: Job, name: str) -> DataError:
    return lacks.error(f"{has.path.name} has this column, but {lacks.path.name} lacks it", column=name)


def _texts(row: pa.RecordBatch) -> Iterator[str]:
    for column in row.columns:
        with suppress(AttributeError, KeyError):
            column = column.field("text")
        yield (column[0].as_py() or "").strip() if column.type == pa.string() else ""
