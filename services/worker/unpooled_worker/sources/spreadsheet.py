"""One sheet of an xlsx workbook."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import timedelta
from itertools import chain, islice
from typing import Any

import numpy as np
import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.worksheet.cell_range import CellRange

from .arrays import batch_of, strings
from .dense import DenseTable
from .job import Job, state
from .layout import Row, find_layout
from .notation import PADDING

_SAMPLE_ROWS = 200
_BATCH_CELLS = 2**15
_MAX_REMARKS = 20
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_workbook(job: Job, table: DenseTable) -> None:
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and such, which are not read
        with job.reading():
            sheet, stated_rows = _choose_sheet(job, _open(job, stack, data_only=True))
        rows = _rows(job, stack, sheet)
        sample: list[Row] = []
        filled = 0
        for row in rows:
            sample.append(row)
            if (filled := filled + bool(row.cells)) == _SAMPLE_ROWS:
                break
        width = max((len(row.cells) for row in sample), default=0)
        layout = find_layout(job, [row._replace(cells=_padded(row, width)) for row in sample])
        if layout is None:
            return
        kept = table.begin(job, layout.header, width)
        _refuse_merged(job, sheet, layout.first_line, dict(zip(kept, table.names, strict=True)))
        records = _records(job, chain(sample, rows), layout.first_line, width)
        while batch := list(islice(records, max(16, _BATCH_CELLS // width))):
            columns = list(zip(*(_padded(row, width) for row in batch), strict=True))
            cells = batch_of([strings(columns[at]) for at in kept], len(batch))
            table.add(cells, np.array([row.line for row in batch]))
            job.progress(batch[-1].line / max(stated_rows, batch[-1].line))


def _refuse_merged(job: Job, sheet: Any, first: int, names: dict[int, str]) -> None:
    """A value merged over several records is stored for the first alone, and the rest would be missing."""
    # When it streams, openpyxl has no public way to list merged cells.
    with job.reading(), sheet._get_source() as xml:
        overlap = b""
        while data := xml.read(2**20):
            for span in _MERGED.findall(overlap + data):
                left, top, right, bottom = CellRange(span.decode()).bounds
                hit = [name for at, name in names.items() if left <= at + 1 <= right]
                if hit and first <= top < min(bottom, job.source.last_line or bottom):
                    raise job.error(
                        "a cell is merged over several rows; unmerge it, and fill each", top, hit[0]
                    )
            overlap = data[-64:]


def _padded(row: Row, width: int) -> list[str]:
    return row.cells + [""] * (width - len(row.cells))


def _records(job: Job, rows: Iterator[Row], first: int, width: int) -> Iterator[Row]:
    for row in rows:
        if len(row.cells) > width:
            raise job.error(
                f"a ragged row, with a cell beyond the table's {width} columns; remove it", row.line
            )
        if row.line < first:
            continue
        if row.cells or job.source.split != "rows":
            yield row
        else:
            job.count("empty rows skipped", 1)


def _open(job: Job, stack: ExitStack, data_only: bool) -> Any:
    file = stack.enter_context(job.path.open("rb"))
    book = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
    return stack.enter_context(closing(book))


def _cells(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some writers state too small a range, which would cut the table short
    return sheet.iter_rows()


def _rows(job: Job, stack: ExitStack, sheet: Any) -> Iterator[Row]:
    """Each row as text, without its trailing empty cells."""
    source = job.source
    with job.reading():
        formulas: Iterator[tuple[int, Any]] | None = None
        for line, cells in islice(enumerate(_cells(sheet), 1), source.skip_lines, source.last_line):
            # A formula with no saved result reads as an empty cell; only a second reading tells.
            blank = [
                at
                for at, cell in enumerate(cells)
                if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"
            ]
            if blank:
                formulas = formulas or enumerate(_cells(_open(job, stack, data_only=False)[sheet.title]), 1)
                written = next(row for number, row in formulas if number == line)
                if uncomputed := [written[at].coordinate for at in blank if written[at].data_type == "f"]:
                    cause = f"the formula in {uncomputed[0]} has no saved result"
                    raise job.error(f"{cause}; open the workbook in a spreadsheet program and save it", line)
            texts = [_text(cell.value, source.decimal or ".") for cell in cells]
            while texts and not texts[-1]:
                texts.pop()
            yield Row(line, texts, line)


def _choose_sheet(job: Job, book: Any) -> tuple[Any, int]:
    """The sheet to read, and how many rows it claims to have."""
    titles = f"the sheets are {', '.join(book.sheetnames)}"
    sizes = {sheet.title: sheet.max_row or 0 for sheet in book.worksheets}
    if (wanted := job.source.sheet) is not None:
        sheets = [sheet for sheet in book.worksheets if sheet.title.casefold() == wanted.casefold()]
        if not sheets:
            raise job.error(f"it has no sheet named {wanted!r}", private=titles)
    else:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
        if len(sheets) > 1:
            likeness = list(map(_likeness_to_table, sheets))
            sheets = [s for s, like in zip(sheets, likeness, strict=True) if like == max(likeness)]
            if len(sheets) > 1 and max(likeness):
                cause = f"{len(sheets)} sheets hold data; {state('the one to read as sheet')}"
                raise job.error(cause, private=titles)
    job.note("sheet", sheets[0].title)
    return sheets[0], sizes[sheets[0].title]


def _likeness_to_table(sheet: Any) -> int:
    """0 if it is empty, 1 if it holds only a few lines of remarks, else 2."""
    rows = ([cell.value for cell in row if cell.value is not None] for row in _cells(sheet))
    filled = list(islice(filter(None, rows), _MAX_REMARKS + 1))
    are_remarks = len(filled) <= _MAX_REMARKS and all(len(r) == 1 and isinstance(r[0], str) for r in filled)
    return bool(filled) + (not are_remarks)


def _text(value: object, mark: str) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return repr(value).replace(".", mark)
    return "" if value is None else str(value).strip(PADDING)
