"""Where a table starts among a file's first rows, and whether it has a header."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from .job import Job, state
from .labels import standard
from .notation import is_number, missing_markers

_MOST_TITLE_ROWS = 50
_EVIDENCE_CELLS = 20_000


class Row(NamedTuple):
    line: int
    cells: list[str]  # trimmed
    last_line: int  # later than `line` where a cell holds a line break

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


class Layout(NamedTuple):
    header: list[str] | None
    width: int
    first_line: int  # of the data


def find_layout(job: Job, sample: list[Row]) -> Layout | None:
    """None if the file has no cells. `sample` starts after any lines that the source skips."""
    rows = [row for row in sample if row.filled]
    if not rows:
        return Layout(None, len(sample[0].cells), sample[0].line) if sample and sample[0].cells else None
    source = job.source
    markers = set(missing_markers(source)).union(*source.column_missing.values())
    titles = 0 if source.skip_lines is not None else _count_titles(rows, markers, source.header)
    first, below = rows[titles], rows[titles + 1 :]
    below = below[: max(20, _EVIDENCE_CELLS // len(first.cells))]
    if titles or source.skip_lines:
        job.note("lines skipped at the top", str(first.line - 1))
    if not (_is_header(job, first, below, markers) if source.header is None else source.header):
        job.note("header", "none")
        return Layout(None, len(first.cells), first.line if titles else sample[0].line)
    job.note("header", f"{job.unit} {first.line}")
    header = first.cells
    # The header and the data need not agree on a separator at the end of the line.
    if below and all(len(row.cells) == len(header) + 1 and not row.cells[-1] for row in below):
        header = [*header, ""]
    elif below and not header[-1] and len(below[0].cells) == len(header) - 1:
        header = header[:-1]
    return Layout(header, len(header), first.last_line + 1)


def _count_titles(rows: list[Row], markers: set[str], has_header: bool | None) -> int:
    """How many rows at the top are titles or export details. A row that may be a record is neither."""
    tail = rows[len(rows) // 2 :][-50:]
    width = Counter(len(row.cells) for row in reversed(tail)).most_common(1)[0][0]
    used = len({at for row in tail for at, cell in enumerate(row.cells[:width]) if cell})

    def is_word(cell: str) -> bool:
        return cell not in markers and not is_number(cell)

    for count, row in enumerate(rows[:_MOST_TITLE_ROWS] if has_header is not False else ()):
        names = [cell for cell in row.cells if cell]
        after_gap = count > 0 and row.line > rows[count - 1].last_line + 1
        is_wide = len(names) >= used - (used > 1 and not row.cells[0]) and len(row.cells) >= width - 1
        if is_wide and all(map(is_word, names)) and not names[0].startswith("#"):
            next_row = rows[count + 1] if count + 1 < len(rows) else row
            is_title_too = used <= 2 and next_row.line > row.last_line + 1 and _all_words(next_row)
            if is_title_too and any(not _all_words(later) for later in rows[count + 2 :]):
                continue
            if after_gap or all(above.filled < len(names) or _is_comment(above) for above in rows[:count]):
                # Above a row of words in a table of words, a short row is a header or a record.
                if after_gap or not all(map(_all_words, tail)) or all(r.filled == 1 for r in rows[:count]):
                    return count
            break
        if not is_word(names[0]) or (len(names) > max(2, used // 2) and not _is_comment(row)):
            break
    count = 0
    while count < len(rows) - 1 and len(rows[count].cells) != width:
        row = rows[count]
        if not (_is_comment(row) or (len(row.cells) == 1 and is_word(row.cells[0]))):
            break
        count += 1
    return count


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _all_words(row: Row) -> bool:
    return not any(map(is_number, row.cells))


def _is_header(job: Job, first: Row, below: list[Row], markers: set[str]) -> bool:
    """Names leave the party and cells must not, so a first row that could be either is refused."""
    names = job.source.names
    if names and [name.casefold() for name in names] == [cell.casefold() for cell in first.cells]:
        return True
    fix = state("header = true or header = false")
    fitting = [row.cells for row in below if row.cells != first.cells]
    columns = [
        [cells[at] for cells in fitting if at < len(cells) and cells[at] not in markers]
        for at in range(len(first.cells))
    ]
    numeric = [bool(column) and 2 * sum(map(is_number, column)) >= len(column) for column in columns]
    words = [at for at, cell in enumerate(first.cells) if cell not in markers and not is_number(cell)]
    numbers = [cell for cell in first.cells if cell not in markers and is_number(cell)]
    over_numbers = [at for at in words if numeric[at]]
    like_data = any(first.cells[at] in columns[at] or standard(first.cells[at]) for at in words)
    if over_numbers and (numbers or like_data):
        cause = f"a word among numbers, unless this {job.unit} is a header; correct it, or {fix}"
        at = over_numbers[0]
        raise job.error(cause, first.line, f"c{at + 1}", f"the cell is {first.cells[at]!r}")
    if _counts_up(numbers, [cell for at, column in enumerate(columns) if numeric[at] for cell in column]):
        raise job.error(f"numbers that count up may be a header or a record; {fix}", first.line)
    if numbers or like_data or not words:
        return False
    if over_numbers or not any(columns) or any(_stands_out(first.cells[at], columns[at]) for at in words):
        return True
    raise job.error(f"with only text below it, this may be a header or a record; {fix}", first.line)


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
    if 2 * list(Counter(column).values()).count(1) <= len(column) or all(map(standard, column)):
        return True

    def traits(text: str) -> tuple[bool, ...]:
        return text[0].islower(), text.isupper(), any(map(str.isdigit, text))

    theirs = zip(*map(traits, column), strict=True)
    return any(own not in others for own, others in zip(traits(cell), theirs, strict=True))
