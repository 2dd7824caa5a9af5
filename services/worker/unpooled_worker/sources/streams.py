"""A file's bytes, decompressed, and its text in runs of whole lines."""

import io
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple
lazy import lzma
lazy import zipfile

import numpy as np
import pyarrow as pa
import webencodings

from .arrays import Integers, cut
from .job import MAX_LINE_LENGTH, Job, state

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz", ".zip": "zip"}
SAVE_AS = "save the table as CSV, Parquet or xlsx"
CHUNK_BYTES = 2**20
_HEAD_BYTES = 2**17
_HEAD_LINES = 20
# A crash or a failed copy leaves NUL bytes in place of rows. Some exports also pad their cells with them.
_WIPED = re.compile(rb"\0{512}|\0{8}[-+.\w\x80-\xff]|(?<![^\n])\0{2,}\n")


class Lines(NamedTuple):
    data: bytes  # UTF-8 with \n for every line end; it may run on past the last of `ends`
    ends: Integers
    numbers: Integers  # each line's place in the file, from 1
    share: float = 0.0  # how much of the file has been read

    def texts(self) -> pa.Array:
        return cut(self.data, self.ends)


@contextmanager
def _unpacked(job: Job, raw: io.BufferedReader) -> Iterator[Any]:
    compression = COMPRESSIONS.get(job.path.suffix.lower())
    if compression:
        job.note("compression", compression)
    with ExitStack() as stack:
        if compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(raw))
            names = [name for name in archive.namelist() if name[-1] != "/" and "__MACOSX/" not in name]
            if len(names) != 1:
                raise job.error(f"the archive holds {len(names)} files; unpack it and name the folder")
            yield stack.enter_context(archive.open(names[0]))
        elif compression == "xz":
            yield stack.enter_context(lzma.open(raw))
        else:
            yield stack.enter_context(pa.CompressedInputStream(raw, compression)) if compression else raw


def line_runs(job: Job, size: int = CHUNK_BYTES) -> Generator[Lines]:
    """The file from its first line on, about `size` bytes at a time."""
    decoder = webencodings.IncrementalDecoder(job.source.encoding, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    rest, line, more = b"", 1, True
    with job.reading(), job.path.open("rb") as raw, _unpacked(job, raw) as stream:
        total = max(1, job.path.stat().st_size)
        while more:
            more = bool(data := stream.read(size))
            try:
                data = rest + newlines.decode(decoder.decode(data, final=not more), final=not more).encode()
            except UnicodeDecodeError as error:
                line += newlines.decode(error.object[: error.start].decode(error.encoding), True).count("\n")
                fix = state('its encoding, such as encoding = "windows-1252",')
                raise job.error(f"the text is not {decoder.encoding.name}; {fix}", line) from None
            if b"\0" in data:
                _refuse_wiped(job, data, line, is_last=not more)
            if data and not more and not data.endswith(b"\n"):
                data += b"\n"
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
            if (ends[0] if len(ends) else len(data)) > MAX_LINE_LENGTH:
                raise job.error(f"the line is longer than the limit of {MAX_LINE_LENGTH:,} bytes", line)
            rest = data[ends[-1] :] if len(ends) else data
            if len(ends):
                yield Lines(data, ends, np.arange(line, line + len(ends)), raw.tell() / total)
                line += len(ends)


def _refuse_wiped(job: Job, data: bytes, line: int, is_last: bool) -> None:
    found = _WIPED.search(data)
    first = data.partition(b"\n")[0]
    if not found and line == 1 and 4 * first.count(b"\0") > len(first) > 2:
        fix = state('its encoding, such as encoding = "utf-16le",')
        raise job.error(f"it is not text, or is UTF-16 without a byte order mark; {SAVE_AS}, or {fix}")
    if found or (is_last and data.endswith(b"\0")):
        line += data.count(b"\n", 0, found.start() if found else None)
        if job.source.last_line is None or line <= job.source.last_line:
            raise job.error("NUL bytes stand in place of text, so the file is damaged; copy it again", line)


def body(job: Job, first: int, size: int = CHUNK_BYTES) -> Generator[Lines]:
    """The lines from number `first` to the source's `last_line`, with progress reported."""
    last = job.source.last_line
    with closing(line_runs(job, size)) as runs:
        for run in runs:
            start = max(0, first - int(run.numbers[0]))
            stop = len(run.ends) if last is None else min(len(run.ends), last + 1 - int(run.numbers[0]))
            if start < stop:
                offset = run.ends[start - 1] if start else 0
                yield Lines(run.data[offset:], run.ends[start:stop] - offset, run.numbers[start:stop])
            job.progress(run.share)
            if stop < len(run.ends):
                job.note("last line", f"{last}, as stated")
                return


def head(job: Job) -> list[str]:
    """The first lines, from which the format and the layout are judged. Lines to skip are among them."""
    lines: list[str] = []
    skipped, size = job.source.skip_lines or 0, 0
    with closing(line_runs(job, _HEAD_BYTES)) as runs:
        for run in runs:
            lines += run.texts().to_pylist()
            size += len(run.data) if len(lines) > skipped else 0
            if size >= _HEAD_BYTES and (len(lines) > skipped + _HEAD_LINES or size > MAX_LINE_LENGTH):
                break
    return lines[: job.source.last_line]


def is_blank(job: Job) -> bool:
    with closing(line_runs(job, _HEAD_BYTES)) as runs:
        return not any(run.data.strip() for run in runs)
