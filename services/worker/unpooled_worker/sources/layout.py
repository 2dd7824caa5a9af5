"""Where a table starts among a file's first rows, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from .dates import is_date
from .job import Job, state
from .naming import Statements
from .notation import is_number, missing_markers
from .source import name_key

_MAX_TITLE_ROWS = 50
_EVIDENCE_CELLS = 20_000
_SLIP = re.compile(r"[^\w]*\d|#[A-Z/0]+[!?]")  # more like a mistyped number than a name: <5, 12kg, #REF!


class Row(NamedTuple):
    line: int
    cells: list[str]  # trimmed
    last_line: int  # later than `line` where a cell holds a line break

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


class FileLayout(NamedTuple):
    header: list[str] | None
    width: int
    first_line: int  # of the data


def find_layout(job: Job, sample: list[Row]) -> FileLayout | None:
    """None if the file has no cells. `sample` starts after any lines that the source skips."""
    rows = [row for row in sample if row.filled]
    if not rows:
        are_records = job.source.split != "rows" and sample and sample[0].cells
        return FileLayout(None, len(sample[0].cells), sample[0].line) if are_records else None
    source = job.source
    markers = set(missing_markers(source)).union(*source.column_missing.values())
    has_header = True if source.header is None and source.header_rows else source.header
    titles = 0 if source.skip_lines is not None else _count_titles(rows, markers, has_header)
    first, below = rows[titles], rows[titles + 1 :]
    below = below[: max(20, _EVIDENCE_CELLS // len(first.cells))]
    if titles or source.skip_lines:
        job.note("lines skipped at the top", str(first.line - 1))
    height = source.header_rows or _qualtrics_height(below)
    if has_header is None:
        has_header = bool(height) or _is_header(job, first, below, markers)
    if not has_header:
        job.note("header", "none")
        return FileLayout(None, len(first.cells), first.line if titles else sample[0].line)
    job.note("header", f"{job.unit} {first.line}")
    last = sample[sample.index(first) :][: height or 1][-1]
    below = [row for row in below if row.line > last.line]
    if last is not first:
        job.note("rows skipped below the header", str((height or 1) - 1))
    elif not height and below and _describes_columns(job, first, below, markers):
        fix = state("header_rows = 2 to leave it out, or header_rows = 1 if it is a record,")
        raise job.error(f"this {job.unit} looks like the columns' labels or units; {fix}", below[0].line)
    header = [first.cells[0].removeprefix("# "), *first.cells[1:]]  # as numpy writes it
    # The header and the data need not agree on a separator at the end of the line.
    if below and all(len(row.cells) == len(header) + 1 and not row.cells[-1] for row in below):
        header = [*header, ""]
    elif below and not header[-1] and len(below[0].cells) == len(header) - 1:
        header = header[:-1]
    return FileLayout(header, len(header), last.last_line + 1)


def _qualtrics_height(below: list[Row]) -> int | None:
    """Qualtrics ends its header with a row that can be no record."""
    for height, row in enumerate(below[:2], 2):
        if all(cell.startswith(('{"ImportId":', "{'ImportId':")) for cell in row.cells if cell):
            return height
    return None


def _describes_columns(job: Job, header: Row, below: list[Row], markers: set[str]) -> bool:
    """Whether the first row below the header is like no record, and like labels or units in two columns."""
    second, *records = below
    stated = Statements(job.source)
    filled = signs = over_numbers = 0
    for at, (name, cell) in enumerate(zip(header.cells, second.cells, strict=False)):
        if cell in markers:
            continue
        column = [row.cells[at] for row in records if row.cells[at:] and row.cells[at] not in markers]
        if is_number(cell) or _is_value(cell) or cell in column:
            return False
        filled += 1
        if not column or _SLIP.match(cell):
            continue
        if 2 * sum(is_number(c) or is_date(c) for c in column) > len(column) and not stated.is_text(name):
            signs, over_numbers = signs + 1, over_numbers + 1
        else:
            signs += _is_caption(name, cell, column)
    is_lone_unit = over_numbers == filled == 1 < len(header.cells) and second.filled == 1
    return (signs >= 2 and 2 * signs >= filled) or is_lone_unit or second.cells == header.cells


def _is_caption(name: str, cell: str, column: list[str]) -> bool:
    """Whether `cell` is more like a longer name for a text column than one of its labels."""
    stem = name.casefold()[:4]
    echoes = [
        len(stem) > 1 and bool(re.search(rf"\b{re.escape(stem)}", c.casefold())) for c in (cell, *column)
    ]
    is_phrase = cell.count(" ") > max(c.count(" ") for c in column) and len(cell) > 2 * max(map(len, column))
    lacks_digits = not re.search(r"\d", cell) and all(re.search(r"\d", c) for c in column)
    return (echoes[0] and not any(echoes[1:])) or is_phrase or lacks_digits or _is_alone(column)


def _count_titles(rows: list[Row], markers: set[str], has_header: bool | None) -> int:
    """How many rows at the top are titles or export details. A row that may be a record is neither."""
    tail = rows[len(rows) // 2 :][-50:]
    width = Counter(len(row.cells) for row in reversed(tail)).most_common(1)[0][0]

    def is_word(cell: str) -> bool:
        return cell not in markers and not is_number(cell)

    if has_header is not False and (count := _rows_above_names(rows, tail, width, is_word)) is not None:
        return count
    for count, row in enumerate(rows):
        is_prose = _is_comment(row) or (len(row.cells) == 1 and is_word(row.cells[0]))
        if len(row.cells) == width or not is_prose:
            return count
    return 0


def _rows_above_names(
    rows: list[Row], tail: list[Row], width: int, is_word: Callable[[str], bool]
) -> int | None:
    """The place of the first full row of words, if only remarks stand above it."""
    used = len({at for row in tail for at, cell in enumerate(row.cells[:width]) if cell})
    has_numbers = not all(map(_all_words, tail))
    gaps = [False, *(later.line > earlier.last_line + 1 for earlier, later in pairwise(rows)), False]
    for count, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        names = [cell for cell in row.cells if cell]
        # The first column may go without a name, as an index does.
        is_full = len(names) >= used - (used > 1 and not row.cells[0]) and len(row.cells) >= width - 1
        # In a narrow table a title is as wide as the header, and only the gap below it tells.
        set_apart = gaps[count + 1] and not gaps[count + 2] and " " in "".join(names)
        heads_names = used <= 2 and has_numbers and set_apart and _all_words(rows[count + 1])
        if is_full and all(map(is_word, names)) and not heads_names and not _is_comment(row):
            most = len(names) - 1 if has_numbers else min(1, len(names) - 1)
            are_short = all(above.filled <= most or _is_comment(above) for above in rows[:count])
            return count if gaps[count] or are_short else None
        if not is_word(names[0]) or (len(names) > max(2, used // 2) and not _is_comment(row)):
            break
    return None


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _all_words(row: Row) -> bool:
    return not any(map(is_number, row.cells))


def _is_header(job: Job, first: Row, below: list[Row], markers: set[str]) -> bool:
    """Names leave the party and cells must not, so a first row that could be either is refused."""
    source, stated = job.source, Statements(job.source)
    names = source.names or [f"c{at}" for at in range(1, len(first.cells) + 1)]
    keys = list(map(name_key, first.cells))
    if source.names and keys == list(map(name_key, source.names)):
        return True
    if not source.names and any(name_key(name) in keys for name in [*source.types, *source.leave_out]):
        return True
    fix = state("header = true or header = false")
    others = [row.cells for row in below if row.cells != first.cells]
    columns = [
        [cells[at] for cells in others if at < len(cells) and cells[at] not in markers]
        for at in range(len(first.cells))
    ]
    may_mix = {at for at, name in enumerate(names) if stated.is_text(name) or not stated.keeps(name)}
    numeric = {at for at, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) >= len(cells) > 0}
    words = [at for at, cell in enumerate(first.cells) if cell not in markers and not is_number(cell)]
    numbers = [cell for cell in first.cells if cell not in markers and is_number(cell)]
    over_numbers = [at for at in words if at in numeric and at not in may_mix]
    like_data = any(_is_value(first.cells[at]) for at in words)
    # NA is left out, since it is also how a laboratory heads its column for sodium.
    like_data |= any(first.cells[at] in markers - {"", "NA"} for at in numeric)
    # A column may be named after one of its labels, so a word that recurs below is weighed against the rest.
    if recurring := [at for at in words if first.cells[at] in columns[at]]:
        odd = {
            first.cells[at]
            for at in words
            if at not in recurring and columns[at] and not _SLIP.match(first.cells[at])
            if at in over_numbers or _is_alone(columns[at]) or _looks_different(first.cells[at], columns[at])
        }
        if len(odd) == len(recurring) and not (numbers or like_data or over_numbers):
            raise job.error(f"this {job.unit} may be a header or a record; {fix}", first.line)
        like_data |= len(odd) <= len(recurring)
    if over_numbers and (numbers or like_data or all(_SLIP.match(first.cells[at]) for at in over_numbers)):
        cause = f"a word among numbers, unless this {job.unit} is a header; correct it, or {fix}"
        at = over_numbers[0]
        name = names[at] if at < len(names) else ""
        raise job.error(cause, first.line, name, f"the cell is {first.cells[at]!r}")
    if _counts_up(numbers, [cell for at in numeric for cell in columns[at]]):
        raise job.error(f"numbers that count up may be a header or a record; {fix}", first.line)
    if numbers or like_data or not words:
        return False
    is_mostly_named = 2 * len(words) >= sum(map(bool, columns))
    if is_mostly_named and (over_numbers or not any(columns)):
        return True
    if is_mostly_named and any(_stands_out(first.cells[at], columns[at]) for at in words):
        return True
    fix = state("header = true, header = false or, for a title, skip_lines")
    raise job.error(f"this {job.unit} may be a header or a record; {fix}", first.line)


def _counts_up(numbers: list[str], below: list[str]) -> bool:
    """Years, or the 0, 1, 2 that pandas writes for a header, above values of another kind."""
    if len(numbers) < 3 or not below or not all(cell.isdecimal() and len(cell) < 7 for cell in numbers):
        return False
    if any(int(later) != int(earlier) + 1 for earlier, later in pairwise(numbers)):
        return False
    if numbers[0] == "0":
        return not any(cell.lstrip("-").isdecimal() for cell in below)
    return 1900 <= int(numbers[0]) <= 2100 and not any(len(c) == 4 and c.isdecimal() for c in below)


def _stands_out(cell: str, column: list[str]) -> bool:
    """Whether `cell`, which is not in the text column below it, is unlikely to belong to it."""
    if not column:
        return False
    repeats = 2 * list(Counter(column).values()).count(1) <= len(column)
    return repeats or all(map(_is_value, column)) or _looks_different(cell, column)


def _is_alone(column: list[str]) -> bool:
    """Whether a label that is not in `column` would be the only one to occur once, among many."""
    return len(column) >= 20 and min(Counter(column).values()) > 2


def _is_value(cell: str) -> bool:
    return cell.lower() in ("true", "false") or is_date(cell)


def _looks_different(cell: str, column: list[str]) -> bool:
    def traits(text: str) -> tuple[bool, ...]:
        return text[0].islower(), text.isupper(), any(map(str.isdigit, text))

    theirs = zip(*map(traits, column), strict=True)
    return any(own not in others for own, others in zip(traits(cell), theirs, strict=True))
