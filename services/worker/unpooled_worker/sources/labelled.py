"""SAS, SPSS and Stata: files whose codes have labels, and whose dates are numbers with a display format."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import webencodings

from .arrays import batch_of, present_in, strings, to_arrow, to_numpy
from .dense import DenseTable
from .epochs import Clock, clocks_of, format_name
from .job import Job, state
from .listing import catalogue
from .naming import Statements
from .notation import marker_values
from .source import Format
from .typed import Batches, batch_rows, feed

PORTABLE = rb".{40}ASCII SPSS PORT FILE"
# A value takes some 40 bytes while it is a Python object.
_CHUNK_VALUES = 2**19
_MAX_CHUNK_VALUES = 2**21
_XPT_RECORD = 80
_XPT_HEADER = b"HEADER RECORD*******"

_Chunk = tuple[list[pa.Array], int, float]  # doubles or text, the count of rows, and the share read so far


def read_labelled(job: Job, form: Format, table: DenseTable) -> None:
    library = job.library("pyreadstat", "sas")
    with job.reading():
        raw = job.path.open("rb")
    with raw:
        with job.reading():
            file = (_Transport if form == "xpt" else _File)(job, library, form, raw)
        feed(job, table, file.names, len(file.names), lambda kept: _batches(job, table, file, kept))


class _File:
    def __init__(self, job: Job, library: Any, form: Format, raw: BinaryIO) -> None:
        self._job, self._library, self._raw, self.form = job, library, raw, form
        self._size = os.fstat(raw.fileno()).st_size
        start = os.pread(raw.fileno(), 64, 0)
        # Stata's labels come last, and the library does not miss them.
        if start.startswith(b"<stata_dta>") and b"</stata_dta>" not in self._last_bytes(64):
            raise EOFError("the closing tag is missing")
        reader = "por" if re.match(PORTABLE, start, re.S) else "xport" if form == "xpt" else form
        self._reader = getattr(library, f"read_{reader}")
        self._options: dict[str, Any] = {"output_format": "dict"}
        if "encoding" in job.source.model_fields_set and reader != "por":
            self._options["encoding"] = webencodings.lookup(job.source.encoding).name
        self.described = self._parse(raw, metadataonly=True)[1]
        self.names: list[str] = self.described.column_names
        self._rows: int | None = self.described.number_rows

    def value_labels(self) -> dict[str, dict[Any, str]]:
        if self.form in ("sav", "dta") or not (path := catalogue(self._job.path)):
            return dict(self.described.variable_value_labels)
        self._job.note("value labels", path.name)
        try:
            sets = self._library.read_sas7bcat(path, **self._options)[1].value_labels
        except (self._library.ReadstatError, UnicodeDecodeError) as error:
            cause = f"its labels in {path.name} cannot be read; {state('encoding, or value_labels = false,')}"
            raise self._job.error(cause, private=str(error)) from None
        sets = {format_name(name): labels for name, labels in sets.items()}
        formats = self.described.original_variable_types
        return {name: sets.get(format_name(formats[name] or ""), {}) for name in self.names}

    def chunks(self, names: list[str]) -> Iterator[_Chunk]:
        wanted, done = names or self.names[:1], 0
        types, widths = self.described.readstat_variable_types, self.described.variable_storage_width
        weight = sum(2 + widths[name] // 32 if types[name] == "string" else 1 for name in wanted)
        while done != self._rows:
            step = self._step(done, weight)
            step = step if self._rows is None else min(step, self._rows - done)
            cells = self._cells(wanted, done, step)
            count = len(cells[wanted[0]])
            if count < step and self._rows is not None:
                raise EOFError(f"{done + count} of {self._rows} rows")
            done += count
            columns = [_column(cells.pop(name), types[name] == "string") for name in names]
            yield columns, count, done / self._rows if self._rows else 0.0
            if count < step:
                return

    def _step(self, done: int, weight: int) -> int:
        """The library passes over all earlier rows to reach a chunk, so later chunks are longer."""
        return max(1, _CHUNK_VALUES // weight, min(done // 8, _MAX_CHUNK_VALUES // weight))

    def _cells(self, names: list[str], start: int, count: int) -> dict[str, list[Any]]:
        return self._parse(self._raw, usecols=names, row_offset=start, row_limit=count)[0]

    def _parse(self, file: BinaryIO, **options: Any) -> tuple[dict[str, list[Any]], Any]:
        file.seek(0)
        with self._decoding():
            # Its own conversion knows few formats, and wraps a time of more than a day.
            cells, described = self._reader(
                file, disable_datetime_conversion=True, **self._options, **options
            )
        return cells, described

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (self._library.ReadstatError, UnicodeDecodeError) as error:
            if not isinstance(error, UnicodeDecodeError) and not re.search(
                "encoding|character set", str(error)
            ):
                raise
            fix = state('its encoding, such as encoding = "windows-1252",')
            raise self._job.error(f"its text cannot be decoded; {fix}", private=str(error)) from None

    def _last_bytes(self, count: int) -> bytes:
        return os.pread(self._raw.fileno(), count, max(0, self._size - count))


class _Transport(_File):
    """SAS's xpt: a header, then rows of one length, then spaces up to a multiple of 80 bytes.

    The library reads whatever follows the header as rows, so the file is checked and cut up here.
    """

    def __init__(self, job: Job, library: Any, form: Format, raw: BinaryIO) -> None:
        if raw.read(14) == b"**COMPRESSED**":
            raise job.error("files from PROC CPORT are not read; save the table with the XPORT engine")
        super().__init__(job, library, form, raw)
        raw.seek(0)
        records = [b""]
        while not records[-1].startswith(_XPT_HEADER + b"OBS"):
            records.append(raw.read(_XPT_RECORD))
            if not records[-1]:
                raise EOFError("the header has no end")
        self._header = b"".join(records)
        while data := raw.read(_XPT_RECORD * 2**14):
            if _XPT_HEADER + b"MEMB" in data:
                raise job.error("it holds several tables; save each in a file of its own")
        self._length = sum(self.described.variable_storage_width.values())
        size, last = self._size - len(self._header), self._last_bytes(_XPT_RECORD - 1)
        self._rows = max(0, -(-(size - (len(last) - len(last.rstrip(b" ")))) // self._length))
        stated = re.match(rb"OBSV8.{23} *(\d+) ", records[-1][len(_XPT_HEADER) :])
        if stated and len(stated[1]) <= 15:  # only version 8 counts its rows, and not from every writer
            self._rows = max(self._rows, int(stated[1]))
        if size % _XPT_RECORD or self._rows * self._length > size:
            raise EOFError("the last row is not whole")

    def _step(self, done: int, weight: int) -> int:
        return max(1, min(_CHUNK_VALUES // weight, 8 * _CHUNK_VALUES // self._length))

    def _cells(self, names: list[str], start: int, count: int) -> dict[str, list[Any]]:
        size = count * self._length
        data = os.pread(self._raw.fileno(), size, len(self._header) + start * self._length)
        if len(data) < size:
            raise EOFError("the file has shrunk")
        cells = self._parse(io.BytesIO(self._header + data), usecols=names)[0]
        # The library takes blank rows at the end for padding.
        return {name: values + [None] * (count - len(values)) for name, values in cells.items()}


def _column(cells: list[Any], is_text: bool) -> pa.Array:
    if is_text:
        return strings([cell or None for cell in cells])
    values = np.array(cells, np.float64)
    return to_arrow(values, ~np.isnan(values))


class _Labels:
    """The labels of a column's codes. A code that is stated to be missing needs none."""

    def __init__(self, labels: dict[Any, str], markers: tuple[str, ...], is_text: bool) -> None:
        # A numeric column's tagged missing values have labels too, under a letter.
        known: dict[Any, str | None] = {
            code: label
            for code, label in labels.items()
            if label.strip() and isinstance(code, str) == is_text
        }
        self.is_empty = not known
        known |= dict.fromkeys(markers if is_text else marker_values(markers))
        self._codes, self._texts = _column(list(known), is_text), strings(list(known.values()))

    def fits(self, column: pa.Array) -> bool:
        return bool(to_numpy(pc.is_in(column, value_set=self._codes))[present_in(column)].all())

    def convert(self, column: pa.Array) -> pa.Array:
        return self._texts.take(pc.index_in(column, value_set=self._codes, skip_nulls=True))


def _batches(job: Job, table: DenseTable, file: _File, kept: list[int]) -> Batches:
    source, stated, described = job.source, Statements(job.source), file.described
    served = dict(zip((file.names[at] for at in kept), table.names, strict=False))
    labels = {} if source.value_labels is False else file.value_labels()
    # For each column, the ways to read it. The first that fits all its values is taken.
    ways: dict[str, list[Clock | _Labels]] = {}
    for name, own in served.items():
        if title := described.column_names_to_labels[name]:
            table.titles[own] = title
        is_text = described.readstat_variable_types[name] == "string"
        markers = source.missing + stated.missing(own)
        if not is_text and (clocks := clocks_of(file.form, described.original_variable_types[name] or "")):
            ways[name] = [*clocks]
        elif name in labels and stated.declared(own) != "scale":
            coded = _Labels(labels[name], markers, is_text)
            ways |= {} if coded.is_empty else {name: [coded]}
    # What a date turns out to be needs no pass of its own.
    unsure = [name for name, options in ways.items() if len(options) > 1 or isinstance(options[0], _Labels)]
    for columns, _, share in file.chunks(unsure) if unsure else ():
        for name, column in zip(unsure, columns, strict=True):
            if ways[name] and not ways[name][0].fits(column):
                ways[name] = ways[name][1:] or [way for way in ways[name] if isinstance(way, Clock)]
        job.progress(share / 2)
    step = batch_rows(len(kept))
    for columns, count, share in file.chunks(list(served)):
        for at, (name, own) in enumerate(served.items()):
            if not ways.get(name) and described.readstat_variable_types[name] == "float":
                columns[at] = columns[at].cast(pa.float32())  # Stata's default
            for way in ways.get(name, [])[:1]:
                if way.fits(columns[at]):
                    columns[at] = way.convert(columns[at])
                    continue
                cause = "its values cannot be read as the dates that its display format states; change that"
                table.refuse(own, job.error(cause, column=own))
                columns[at] = pa.nulls(count)
        batch = batch_of(columns, count)
        for start in range(0, count, step):
            yield batch.slice(start, min(step, count - start)), (1 + share) / 2 if unsure else share
