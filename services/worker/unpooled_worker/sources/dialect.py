"""The separator and layout of delimited text, judged from its first lines."""

import csv
import re
from collections import Counter
from itertools import islice

from .arrays import strings, words_of
from .dates import is_date
from .job import MAX_LINE_LENGTH, Job, state
from .layout import FileLayout, Row, find_layout
from .notation import DEFAULT_MISSING, PADDING, is_number

SPACES = " "  # as a separator, any run of spaces and tabs
SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", SPACES: "spaces"}
_RARE_SEPARATORS = "\x1f\x01^~"
_SAMPLE_LINES = 300
_QUOTED_NAMES = re.compile(r'"[^"]*"(?: +"[^"]*")+')  # as R's write.table begins


def find_dialect(job: Job, head: list[str]) -> tuple[str, FileLayout | None]:
    source = job.source
    skipped = source.skip_lines or 0
    separator = source.separator
    if source.skip_lines is None and source.header is None and (layout := _nist_layout(head)):
        job.note("lines skipped at the top", f"{layout.first_line - 1}, a NIST reference file's preamble")
        return SPACES, layout
    if head[skipped:] and (hint := re.fullmatch(r'"?sep=([,;|\t])"?\W*', head[skipped])):
        separator, skipped = separator or hint[1], skipped + 1
    lines = head[skipped : skipped + _SAMPLE_LINES]
    while head[skipped + len(lines) :] and not any(line.strip(PADDING + ",;") for line in lines):
        lines = head[skipped : skipped + 2 * len(lines)]
    separator = separator or _likeliest(job, lines)
    rows = _rows(lines, separator, skipped)
    if _has_row_names(lines, rows):
        rows[0].cells.insert(0, "")
    layout = find_layout(job, rows)
    if layout and layout.width > 1:
        job.note("separator", SEPARATOR_NAMES.get(separator, repr(separator)))
    return separator, layout


def _has_row_names(lines: list[str], rows: list[Row]) -> bool:
    """As R writes them: quoted, and with no cell of their own in the header."""
    records = [row.cells for row in rows[1:] if row.filled]
    return (
        all(line.startswith('"') for line in lines if line.strip(PADDING))
        and any(cells[-1] for cells in records)
        and {len(cells) for cells in records} == {len(rows[0].cells) + 1}
        and (len(rows[0].cells) > 1 or all(cells[0].isdecimal() for cells in records))  # or it is a title
    )


def _nist_layout(head: list[str]) -> FileLayout | None:
    """Prose, then `Data:` with the names, perhaps a rule, and nothing but numbers."""
    at = max((at for at, line in enumerate(head[:_SAMPLE_LINES]) if line.startswith("Data: ")), default=0)
    if not at:
        return None
    names = head[at].split()[1:]
    start = at + 1 + (re.match(r"-+\s*$", "".join(head[at + 1 : at + 2])) is not None)
    cells = "".join(head[start : start + 1]).split()
    return (
        FileLayout(names, len(names), start + 1)
        if 0 < len(cells) == len(names) and all(map(is_number, cells))
        else None
    )


def _rows(lines: list[str], separator: str, skipped: int = 0) -> list[Row]:
    if separator == SPACES:
        words, counts = words_of(strings([" ".join(line.split()) for line in lines]), quoted=True)
        rest = (word.strip(PADDING) for word in words.to_pylist())
        return [Row(at, [*islice(rest, count)], at) for at, count in enumerate(counts.tolist(), skipped + 1)]
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_LENGTH))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    for cells in reader:
        line = rows[-1].last_line + 1 if rows else skipped + 1
        rows.append(Row(line, [cell.strip(PADDING) for cell in cells or [""]], skipped + reader.line_num))
    return rows


def _likeliest(job: Job, lines: list[str]) -> str:
    lines = [line for line in lines if line.strip(PADDING)]
    # One name above numbers with decimal commas is one column, not a title above two.
    top, *rest = [line.strip(PADDING) for line in lines] or [""]
    is_name = not is_number(top) and not re.search("[,;\t|]", top)
    if is_name and "," in "".join(rest) and all(is_number(cell) or cell in DEFAULT_MISSING for cell in rest):
        return "\t"
    if _QUOTED_NAMES.fullmatch(top) and all(" " in line for line in rest):
        return SPACES
    text = "".join(lines)
    scores = {}
    for separator in (separator for separator in "\t;|," if separator in text):
        rows = [row.cells for row in _rows(lines, separator)]
        tail = rows[len(rows) // 2 :][-20:]
        if 2 * sum(len(cells) > 1 for cells in tail) >= len(tail) or len(rows[0]) > 1:
            width, alike = Counter(map(len, rows)).most_common(1)[0]
            # A decimal comma leaves a number after it too, but the true separator frees more of them.
            values = sum(is_number(cell) or is_date(cell) for cells in tail[-5:] for cell in cells[:200])
            parts = width > 1 and (len(rows[0]) > 1 or any(any(cells[1:]) for cells in rows))
            scores[separator] = (parts, values, _numeric_share(tail), alike)
    usual = max(scores, key=scores.__getitem__, default=None)
    for separator in _RARE_SEPARATORS:
        if separator in text and _parts_cells(job, lines, separator, usual):
            return separator
    if usual:
        return usual
    rows = [row.cells for row in _rows(lines, SPACES)]
    tail = rows[len(rows) // 2 :][-20:]
    if 2 * sum(len(cells) > 1 for cells in tail) > len(tail):
        is_regular = 2 * sum(len(cells) == len(rows[0]) for cells in rows) > len(rows)
        needed = 0 if is_regular and ".csv" not in job.path.name.lower() else 0.7
        if _numeric_share(tail) > needed:
            return SPACES
    return ","


def _parts_cells(job: Job, lines: list[str], separator: str, usual: str | None) -> bool:
    """Whether a rare mark is the separator. Labels hold these too, as SMITH^JOHN and 10~19 do."""
    rows = [row.cells for row in _rows(lines, separator)]
    top = next((at for at, cells in enumerate(rows) if len(cells) > 1), 0)
    first, tail = rows[top], rows[len(rows) // 2 :][-20:]
    if len(first) < 2 or 2 * sum(len(cells) == len(first) for cells in rows[top:]) <= len(rows) - top:
        return False
    has_names = not any(re.match(r"\W*\d", cell) for cell in first)
    if usual:
        others = [row.cells for row in _rows(lines[top:], usual)]
        if len(others[0]) == len(others[-1]) > 1 and _numeric_share(others[-20:]) >= _numeric_share(tail):
            return False
    if not separator.isprintable():
        return True
    if top:  # the lines above are titles, or the name of a single column
        return has_names and any(
            all(is_number(cells[at]) for cells in tail if cells[at:]) for at in range(len(first))
        )
    if len(first) == 2 and not has_names:
        fix = state(f'separator = "{separator}", or separator = "," for one column,')
        raise job.error(f"the mark {separator} may be the separator or a part of each cell; {fix}")
    return True


def _numeric_share(rows: list[list[str]]) -> float:
    cells = [cell for cells in rows for cell in cells[:200] if cell]
    return sum(map(is_number, cells)) / max(1, len(cells))
