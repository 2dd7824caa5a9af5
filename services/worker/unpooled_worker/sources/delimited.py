"""CSV, TSV and columns set apart by spaces."""

from collections import deque
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from unpooled.protocol.errors import DataError

from .arrays import Integers, batch_of, joined, matches, to_arrow, to_numpy, where, words_of
from .dense import DenseTable
from .dialect import SPACES, find_dialect
from .job import Job, state
from .notation import DEFAULT_MISSING, PADDING, is_number, missing_markers
from .records import records
from .streams import CHUNK_BYTES, Lines, body

_MAX_CHUNK_BYTES = 2**22
_BYTES_PER_COLUMN = 2**12  # a wide file needs longer chunks, as each costs some time per column
_FIRST_CELLS = 2**13
_RARE_MARKERS = frozenset(DEFAULT_MISSING) - {"NA", "NULL", "."}


def read_delimited(job: Job, head: list[str], table: DenseTable, empty: float | None = None) -> int:
    """Returns the file's width. With `empty`, an empty cell is that number."""
    separator, layout = find_dialect(job, head)
    if layout is None:
        _check_empty(job, len(head) + 1, separator)
        return 0
    kept = table.begin(job, layout.header, layout.width, separator, empty)
    keeps_empty_rows = job.source.split != "rows"
    markers = [marker for marker in missing_markers(job.source) if marker or empty is None]
    parser = _Parser(job, separator, layout.width, kept, [m for m in markers if not is_number(m)])
    size = min(max(CHUNK_BYTES, layout.width * _BYTES_PER_COLUMN, job.block_values), _MAX_CHUNK_BYTES)
    # Chunks in flight must not outweigh a block, however many cores there are.
    threads = min(job.threads, max(2, 16 * job.block_values // size))
    pending: deque[tuple[Future[pa.RecordBatch], Integers]] = deque()
    is_first = True
    with closing(body(job, layout.first_line, size)) as runs, ThreadPoolExecutor(threads) as pool:
        for run in runs if separator == SPACES else records(job, runs, separator):
            texts, lines = _without_blanks(job, run, separator, layout.width, keeps_empty_rows)
            if is_first and len(lines):
                # A few rows read as text show which columns Arrow can parse straight to doubles.
                count, is_first = max(20, _FIRST_CELLS // layout.width), False
                table.add(parser.parse(texts[:count], lines[:count], []), lines[:count])
                texts, lines = texts[count:], lines[count:]
            if not len(lines):
                continue
            marks = table.plain_marks()
            if threads == 1:
                table.add(parser.parse(texts, lines, marks), lines)
                continue
            pending.append((pool.submit(parser.parse, texts, lines, marks), lines))
            if len(pending) > threads:
                batch, lines = pending.popleft()
                table.add(batch.result(), lines)
        for batch, lines in pending:
            table.add(batch.result(), lines)
    return layout.width


def _check_empty(job: Job, first: int, separator: str) -> None:
    with closing(body(job, first)) as runs:
        for run in runs:
            if len(lines := _without_blanks(job, run, separator, 1, False)[1]):
                raise job.error(f"the table starts too far down to be found; {state('skip_lines')}", lines[0])


def _without_blanks(
    job: Job, run: Lines, separator: str, width: int, keeps_empty_rows: bool
) -> tuple[pa.Array, Integers]:
    texts = run.texts()
    firsts = np.frombuffer(run.data, np.uint8)[np.concatenate([[0], run.ends[:-1]])]
    blank = (firsts <= ord('"')) | (firsts == ord(separator)) | (firsts > 127)
    if not blank.any():
        return texts, run.numbers
    filler = PADDING.replace("\0", "\\x00") + "\x1a"  # the last is DOS's end of file
    blank[blank] = matches(where(texts, blank), f'(?:[{filler}\\x{ord(separator):02x}]|"[ \\t]*")*')
    if keeps_empty_rows and (separator != SPACES or width == 1):
        cells = to_numpy(pc.count_substring(where(texts, blank), separator)) + 1
        blank[blank] = (cells != width) & (width > 1)
    job.count("empty rows skipped", int(blank.sum()))
    return where(texts, ~blank), run.numbers[~blank]


@dataclass
class _Parser:
    job: Job
    separator: str
    width: int
    kept: list[int]
    markers: list[str]
    rare: Container[str] = (
        _RARE_MARKERS  # left out until a chunk fails, since Arrow indexes them for each column
    )

    def parse(self, texts: pa.Array, lines: Integers, marks: list[str | None]) -> pa.RecordBatch:
        """Numbers for the columns that have a mark, if all of those are plain, and text otherwise."""
        data = joined(texts)
        mark = "," if self.separator != SPACES and marks.count(",") > marks.count(".") else "."
        padded = self._padded(data) if set(marks) - {None} else ()
        types = {"": pa.int64(), mark: pa.float64()}
        kinds = [
            pa.string() if own not in types or at in padded else types[own]
            for at, own in zip(self.kept, marks, strict=False)
        ]
        if self.separator == SPACES:
            return self._split_at_spaces(texts, lines, kinds)
        attempts = [(kinds, self.rare)] * bool(self.rare) + [(kinds, ())] if kinds else []
        for attempt, rare in [*attempts, ([], _RARE_MARKERS)]:
            with suppress(pa.ArrowInvalid):
                batch = self._split(data, attempt, mark, [m for m in self.markers if m not in rare])
                if batch.num_rows == len(lines):
                    return batch if self.kept else batch.select([])
            self.rare = ()
        unquoted = pc.replace_substring_regex(texts, '"[^"]*"', "")
        raise self._ragged(texts, lines, to_numpy(pc.count_substring(unquoted, self.separator)) + 1)

    def _padded(self, data: pa.Buffer) -> Container[int]:
        """The columns that may have a cell such as 007 or 0x7, which Arrow would take for 7."""
        octets = np.frombuffer(data, np.uint8)
        before, after = octets[:-2], octets[2:]
        found = (before <= ord('"')) | (before == ord(self.separator))
        found &= octets[1:-1] == ord("0")
        found &= (after >= ord("0")) & (after != ord(self.separator)) & (after | 32 != ord("e"))
        first = [0] if octets[0] == ord("0") <= octets[1] != ord(self.separator) else []
        if not len(zeros := np.append(np.flatnonzero(found) + 1, first)):
            return ()
        if self.separator == SPACES:
            return range(self.width)
        ends = np.flatnonzero((octets == ord(self.separator)) | (octets == ord("\n")))
        if len(quotes := np.flatnonzero(octets == ord('"'))):
            ends = ends[quotes.searchsorted(ends) % 2 == 0]
        return set(np.flatnonzero(np.bincount(ends.searchsorted(zeros) % self.width)).tolist())

    def _split(
        self, data: pa.Buffer, kinds: list[pa.DataType], mark: str, markers: list[str]
    ) -> pa.RecordBatch:
        has_quotes = bool((np.frombuffer(data, np.uint8) == ord('"')).any())  # Arrow is faster without
        names = [str(at) for at in self.kept or [0]]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(self.width))), use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=has_quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(names, kinds or [pa.string()] * len(names), strict=True)),
                include_columns=names,
                null_values=markers,
                decimal_point=mark,
                check_utf8=False,
            ),
        )
        return table.combine_chunks().to_batches()[0]

    def _split_at_spaces(self, texts: pa.Array, lines: Integers, kinds: list[pa.DataType]) -> pa.RecordBatch:
        words, counts = words_of(texts, quoted=True)
        if (counts != self.width).any():
            raise self._ragged(texts, lines, counts)
        columns = [words.take(to_arrow(np.arange(at, len(words), self.width))) for at in self.kept]
        for at, kind in enumerate(kinds):
            with suppress(pa.ArrowInvalid):
                columns[at] = columns[at].cast(kind)
        return batch_of(columns, len(lines))

    def _ragged(self, texts: pa.Array, lines: Integers, counts: Integers) -> DataError:
        row = int((counts != self.width).argmax())
        fix = state("separator, skip_lines or last_line")
        cause = (
            f"a ragged row: the table has {self.width} columns, this row {counts[row]}; correct it, or {fix}"
        )
        return self.job.error(cause, lines[row], private=f"the line is {texts[row].as_py()!r}")
