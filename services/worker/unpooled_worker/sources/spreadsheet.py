"""One sheet of an xlsx, xlsb, xls or ods workbook."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, datetime, time, timedelta
from itertools import chain, islice, repeat
from typing import Any, BinaryIO
from zipfile import ZipFile

import numpy as np
import python_calamine as calamine

from .arrays import batch_of
from .cells import column_of, spelt
from .dense import DenseTable
from .job import Job, state
from .layout import Row, find_layout
from .notation import PADDING
from .sheet_markup import Markup, Span, XlsxMarkup, ods_markup

_SAMPLE_ROWS = 200
_BATCH_CELLS = 2**16
_MAX_REMARKS = 20
# calamine holds a sheet as a rectangle, at 32 bytes a cell whether or not it is filled.
_MAX_CELLS = 100_000_000
_SMALL_CELLS = 2**23
_MAX_CELLS_PER_VALUE = 100
_PADDING = PADDING + "\r\n"
_ERROR = calamine.CellError(calamine.CellErrorType.NA, "#N/A")
_UNSAVED = "has no saved result; open the workbook in a spreadsheet program, recalculate it and save it"
_XLS_EMPTY_RESULT = re.compile(rb"\x06\0.{8}\x03\0{5}\xff\xff", re.S)  # the start of such a record
_ODS_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M([\d.]+)S")
_TRIAL = """
import contextlib, sys, python_calamine
with contextlib.suppress(Exception):
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
book = python_calamine.load_workbook(sys.stdin.buffer)
for name in book.sheet_names:
    with contextlib.suppress(Exception):
        book.get_sheet_by_name(name, load_merged_cells=True)
"""
_TRIAL_SECONDS = 300

Cells = tuple[int, list[Any]]  # a row's number, and its values up to the last


def read_workbook(job: Job, table: DenseTable) -> None:
    with ExitStack() as stack, _reading(job):
        book = _Workbook(job, stack)
        sheet, markup = book.sheet(name := _choose_sheet(job, book))
    job.note("sheet", name)
    rows = _rows(job, sheet, markup, book.is_ods)
    sample: list[Cells] = []
    filled = 0
    for row in rows:
        sample.append(row)
        if (filled := filled + bool(row[1])) == _SAMPLE_ROWS:
            break
    width = max((len(cells) for _, cells in sample), default=0)
    layout = find_layout(job, [Row(line, _texts(cells, width), line) for line, cells in sample])
    if layout is None:
        _refuse_unsaved(job, table, markup, (job.source.skip_lines or 0) + 1, {}, 0)
        return
    kept = table.begin(job, layout.header, width)
    names = {at + 1: name for at, name in zip(kept, table.names, strict=True)}
    _refuse_unsaved(job, table, markup, layout.first_line - (layout.header is not None), names, width)
    _refuse_merged(job, table, markup, layout.first_line, names)
    records = _records(job, chain(sample, rows), layout.first_line, width)
    while batch := list(islice(records, max(16, _BATCH_CELLS // width))):
        lines, values = zip(*batch, strict=True)
        columns = list(zip(*values, strict=True))
        table.add(
            batch_of([column_of(_values(job, columns[at])) for at in kept], len(batch)), np.array(lines)
        )
        job.progress(lines[-1] / max(markup.height, lines[-1]))


@contextmanager
def _reading(job: Job) -> Iterator[None]:
    """A damaged file can make Rust panic, which is no Exception and has no name to import."""
    with job.reading():
        try:
            yield
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
            raise ValueError(str(error)) from None


def _try_apart(job: Job) -> None:
    """Rust ends a process that asks for too much memory, and xls and xlsb have no XML to foresee that by."""
    with job.path.open("rb") as file:
        command = [sys.executable, "-P", "-c", _TRIAL, str(2**29 + 200 * job.path.stat().st_size)]
        trial = subprocess.run(command, stdin=file, stderr=subprocess.DEVNULL, timeout=_TRIAL_SECONDS)
    if trial.returncode not in (0, 1):  # an ordinary error will come again, with its cause
        raise job.error(
            "the workbook is damaged, or has cells far from its table; delete those, or save it as CSV"
        )


class _Workbook:
    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._job, self._file = job, stack.enter_context(job.path.open("rb"))
        self._xlsx: XlsxMarkup | None = None
        self._markup: dict[str, Markup] = {}
        self.is_ods = False
        if self._file.read(2) == b"PK":
            archive = stack.enter_context(ZipFile(self._file))
            parts = archive.namelist()
            if "META-INF/manifest.xml" in parts and b"encryption-data" in archive.read(
                "META-INF/manifest.xml"
            ):
                raise self._locked()
            if "content.xml" in parts:  # calamine loads every sheet of these at once
                self.is_ods, self._markup = True, ods_markup(archive, self._tick)
                for markup in self._markup.values():
                    self._refuse_large(markup)
            elif "xl/workbook.bin" not in parts:
                self._xlsx = XlsxMarkup(archive)
        if not self._xlsx and not self.is_ods:
            _try_apart(job)
        self._book = stack.enter_context(self._open(self._file))
        self.sheets = [s for s in self._book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]

    def _open(self, file: BinaryIO) -> calamine.CalamineWorkbook:
        try:
            return calamine.CalamineWorkbook.from_path(self._job.path)
        except calamine.PasswordError:
            raise self._locked() from None
        except calamine.CalamineError:  # it goes by the suffix, which may be another format's
            file.seek(0)
            if "EncryptedPackage".encode("utf-16le") in file.read():
                raise self._locked() from None
            file.seek(0)
            return calamine.CalamineWorkbook.from_filelike(file)

    def markup(self, name: str) -> Markup:
        if name not in self._markup:
            self._markup[name] = self._xlsx.sheet(name, self._tick) if self._xlsx else Markup()
        return self._markup[name]

    def sheet(self, name: str) -> tuple[calamine.CalamineSheet, Markup]:
        self._refuse_large(markup := self.markup(name))
        sheet = self._book.get_sheet_by_name(name, load_merged_cells=not self.is_ods)
        if not self.is_ods:
            markup.merged = [Span(*(at + 1 for at in (*a, *b))) for a, b in sheet.merged_cell_ranges]
        markup.height = sheet.end[0] + 1 if sheet.end else 0
        if self._lacks_results():
            markup.unsaved.clear()
            for line, row in enumerate(sheet.iter_rows(empty_as_none=True), 1):
                for column, cell in enumerate(row, 1 + (sheet.start or (0, 0))[1]):
                    if cell == "":
                        markup.unsaved[column].append(line)
        return sheet, markup

    def _lacks_results(self) -> bool:
        """Whether it is an xls file from a library that saves empty text as each formula's result."""
        if self._xlsx or self.is_ods or self._book.workbook_properties.created:
            return False
        self._file.seek(0)
        return _XLS_EMPTY_RESULT.search(self._file.read()) is not None

    def _refuse_large(self, markup: Markup) -> None:
        area = markup.height * markup.width
        if area > max(_SMALL_CELLS, _MAX_CELLS_PER_VALUE * markup.filled):
            reach = f"a sheet reaches to row {markup.height:,} and column {markup.width:,}"
            raise self._job.error(f"{reach} but is nearly empty; delete the cells far from the table")
        if area > _MAX_CELLS:
            raise self._job.error(f"a sheet has more than {_MAX_CELLS:,} cells; save it as CSV")

    def _locked(self) -> Exception:
        return self._job.error("the workbook has a password; save a copy without one")

    def _tick(self) -> None:
        self._job.progress(0.0)


def _choose_sheet(job: Job, book: _Workbook) -> str:
    names = [sheet.name for sheet in book.sheets]
    titles = f"the sheets are {', '.join(names)}"
    if (wanted := job.source.sheet) is not None:
        names = [name for name in names if name.casefold() == wanted.casefold()]
        if not names:
            raise job.error(f"it has no sheet named {wanted!r}", private=titles)
        return names[0]
    names = [s.name for s in book.sheets if s.visible == calamine.SheetVisibleEnum.Visible] or names
    if len(names) > 1:
        likeness = [_likeness_to_table(job, book, name) for name in names]
        names = [name for name, like in zip(names, likeness, strict=True) if like == max(likeness)]
        if len(names) > 1 and max(likeness):
            raise job.error(
                f"{len(names)} sheets hold data; {state('the one to read as sheet')}", private=titles
            )
    return names[0]


def _likeness_to_table(job: Job, book: _Workbook, name: str) -> int:
    """0 if it is empty, 1 if it holds only a few lines of remarks, else 2."""
    if book.markup(name).filled > 100 * _MAX_REMARKS:  # no need to load it
        return 2
    rows = ([cell for cell in row if cell != ""] for row in _stored_rows(job, book.sheet(name)[0]))
    filled = list(islice(filter(None, rows), _MAX_REMARKS + 1))
    are_remarks = len(filled) <= _MAX_REMARKS and all(len(r) == 1 and isinstance(r[0], str) for r in filled)
    return bool(filled or book.markup(name).unsaved) + (not are_remarks)


def _stored_rows(job: Job, sheet: calamine.CalamineSheet) -> Iterator[list[Any]]:
    """From cell A1. calamine gives the empty rows above the values, but not the empty columns before them."""
    if sheet.start:
        margin: list[Any] = [""] * sheet.start[1]
        with _reading(job):
            yield from (margin + row for row in sheet.iter_rows(preserve_errors=True))


def _rows(job: Job, sheet: calamine.CalamineSheet, markup: Markup, is_ods: bool) -> Iterator[Cells]:
    errors: dict[int, list[int]] = defaultdict(list)
    for span in markup.errors:
        for line in range(span.top, span.bottom + 1):
            errors[line] += range(span.left - 1, span.right)
    totals = {line: span for span in markup.totals for line in range(span.top, span.bottom + 1)}
    stored = chain(_stored_rows(job, sheet), repeat([], markup.rows - markup.height))
    for line, row in islice(enumerate(stored, 1), job.source.skip_lines, job.source.last_line):
        cells = [
            cell.strip(_PADDING).replace("\r\n", "\n") or None if type(cell) is str else cell for cell in row
        ]
        if is_ods:
            cells = [
                _ERROR if at in errors.get(line, ()) else _from_ods(cell) for at, cell in enumerate(cells)
            ]
        while cells and cells[-1] is None:
            cells.pop()
        if line not in totals:
            yield line, cells
        elif len(cells) > totals[line].right or any(c is not None for c in cells[: totals[line].left - 1]):
            raise job.error("a table's totals share their row with other cells; remove them", line)
        else:
            job.count("rows of totals skipped", 1)


def _from_ods(cell: object) -> object:
    """calamine leaves as text a duration that is no time of day."""
    if isinstance(cell, str) and (parts := _ODS_DURATION.fullmatch(cell)):
        span = timedelta(hours=int(parts[2]), minutes=int(parts[3]), seconds=float(parts[4]))
        return -span if parts[1] else span
    return cell


def _texts(cells: list[Any], width: int) -> list[str]:
    texts = [cell.value if isinstance(cell, calamine.CellError) else spelt(cell) for cell in cells]
    return texts + [""] * (width - len(cells))


def _records(job: Job, rows: Iterator[Cells], first: int, width: int) -> Iterator[Cells]:
    for line, cells in rows:
        if len(cells) > width:
            raise job.error(f"a ragged row, with a cell beyond the table's {width} columns; remove it", line)
        if line < first:
            continue
        if cells or job.source.split != "rows":
            yield line, cells + [None] * (width - len(cells))
        else:
            job.count("empty rows skipped", 1)


def _values(job: Job, cells: tuple[Any, ...]) -> list[Any]:
    kinds, values = set(map(type, cells)), list(cells)
    if calamine.CellError in kinds:
        values = [None if isinstance(cell, calamine.CellError) else cell for cell in cells]
        job.count("error cells read as missing", values.count(None) - cells.count(None))
    if {time, timedelta} <= kinds:  # ods saves a duration of under a day as it does a time
        values = [datetime.combine(date.min, v) - datetime.min if type(v) is time else v for v in values]
    return values


def _refuse_unsaved(
    job: Job, table: DenseTable, markup: Markup, first: int, names: dict[int, str], width: int
) -> None:
    """A formula that was never computed would pass for a missing value, or for 0."""
    totals = {line for span in markup.totals for line in range(span.top, span.bottom + 1)}
    last = job.source.last_line

    def earliest(formulas: dict[int, list[int]], column: int) -> int:
        read = (n for n in formulas.get(column, ()) if first <= n <= (last or n) and n not in totals)
        return next(read, 0)

    for column in sorted({*markup.unsaved, *markup.zero}):
        # Beside other results, a 0 is one too.
        zero = 0 if earliest(markup.saved, column) else earliest(markup.zero, column)
        if line := earliest(markup.unsaved, column) or zero:
            error = job.error(
                f"the formula in {_letters(column)}{line} {_UNSAVED}", line, names.get(column, "")
            )
            if column in names:
                table.refuse(names[column], error)
            elif column > width:
                raise error


def _letters(column: int) -> str:
    return _letters((column - 1) // 26) + chr(ord("A") + (column - 1) % 26) if column else ""


def _refuse_merged(job: Job, table: DenseTable, markup: Markup, first: int, names: dict[int, str]) -> None:
    """A value merged over several records is stored for the first alone, and the rest would be missing."""
    names = dict(names)
    for top, left, bottom, right in sorted(markup.merged):
        if first <= top < min(bottom, job.source.last_line or bottom):
            for name in [names.pop(column) for column in range(left, right + 1) if column in names]:
                cause = "a cell is merged over several rows; unmerge it, and fill each"
                table.refuse(name, job.error(cause, top, name))
