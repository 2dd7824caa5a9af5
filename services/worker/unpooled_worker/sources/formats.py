"""Tells a file's format, and hands it to its reader."""

from collections.abc import Callable
from dataclasses import replace

from .coordinates import read_ijv, read_matrixmarket
from .databases import read_database
from .delimited import read_delimited
from .dense import DenseTable
from .job import Job, state
from .libsvm import LibsvmReader, looks_like_libsvm
from .listing import sidecar
from .model import Block, Contents
from .source import Format, Source
from .sparse import SparseTable
from .streams import COMPRESSIONS, head
from .typed import read_arrow, read_npy, read_parquet

_MAGIC: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "xlsx",
}
_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    ".npy": "npy",
    ".xlsx": "xlsx",
}
_TEXT_SUFFIXES: dict[str, Format] = {
    ".libsvm": "libsvm",
    ".svm": "libsvm",
    ".ijv": "ijv",
    ".mtx": "matrixmarket",
}
_FOREIGN = {".json", ".jsonl", ".ndjson", ".mtd", ".xml", ".html", ".pdf", ".md", ".docx", ".npz", ".tar"}
_FOREIGN |= {".ods", ".xlsb", ".sav", ".dta", ".sas7bdat", ".rds", ".rdata", ".pkl", ".sqlite", ".h5"}
_SAVE_AS = "save the table as CSV, Parquet or xlsx"


class Assembly:
    """The table that a source's files add up to."""

    def __init__(self, source: Source, emit: Callable[[Block], None]) -> None:
        self._dense = DenseTable(source, emit)
        self._sparse = SparseTable(source, emit)
        self._libsvm = LibsvmReader(source, self._sparse)
        self._family: str | None = None

    def add(self, job: Job) -> None:
        if job.source.url:
            read_database(replace(job, unit="row"), self._dense)
            return
        if sidecar(job.path.parent).is_file():
            raise job.error("it is one part of a SystemDS matrix; write the matrix as a single file")
        if sidecar(job.path).is_file():
            self._add_described(job)
            return
        form = _binary_format(job)
        lines = [] if form else head(job)
        form = form or job.source.format or _text_format(job, lines)
        self._join(job, form)
        if form == "csv":
            read_delimited(job, lines, self._dense)
        elif form == "libsvm":
            self._libsvm.read(job, lines)
        elif form == "matrixmarket":
            read_matrixmarket(job, lines, self._sparse)
        elif form == "ijv":
            raise job.error(f"an i-j-v file does not give its shape; put {sidecar(job.path).name} beside it")
        elif form == "xlsx":
            from .spreadsheet import read_xlsx

            read_xlsx(replace(job, unit="row"), self._dense)
        else:
            reader = {"parquet": read_parquet, "arrow": read_arrow, "npy": read_npy}[form]
            reader(replace(job, unit="row"), self._dense)

    def finish(self, notes: dict[str, str]) -> Contents:
        if self._family == "libsvm":
            return self._libsvm.finish(notes)
        return self._sparse.finish(notes) if self._family == "coordinates" else self._dense.finish(notes)

    def _add_described(self, job: Job) -> None:
        from .systemds import Metadata

        described = Metadata.beside(job)
        job.note("described by", "its .mtd file")
        if described.format == "csv":
            self._join(job, "csv")
            described.read_csv(job, self._dense)
        elif described.format == "libsvm":
            self._join(job, "libsvm")
            self._libsvm.read(job, head(job))
        elif described.format == "mm":
            self._join(job, "matrixmarket")
            read_matrixmarket(job, head(job), self._sparse)
        else:
            self._join(job, "ijv")
            read_ijv(job, described.shape(job), described.nnz, self._sparse)

    def _join(self, job: Job, form: Format) -> None:
        job.note("format", form)
        family = {"libsvm": "libsvm", "ijv": "coordinates", "matrixmarket": "coordinates"}.get(form, "dense")
        if self._family not in (None, family):
            raise job.error(f"it is {form}, which cannot be one table with the files before it; use a glob")
        self._family = family


def _binary_format(job: Job) -> Format | None:
    if job.source.format:
        return job.source.format if job.source.format in _MAGIC.values() else None
    with job.reading(), job.path.open("rb") as file:
        start = file.read(8)
    *_, inner, suffix = ["", "", *map(str.lower, job.path.suffixes)]
    if not start:
        return None
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise job.error(f"it is an old Excel workbook, or has a password; {_SAVE_AS}")
    if (kind := inner if suffix in COMPRESSIONS else suffix) in _FOREIGN:
        raise job.error(f"{kind} files are not read; {_SAVE_AS}")
    if suffix in COMPRESSIONS:
        if inner in _SUFFIXES:
            raise job.error("only text is read compressed; unpack the file")
        return None
    return next((form for magic, form in _MAGIC.items() if start.startswith(magic)), _SUFFIXES.get(suffix))


def _text_format(job: Job, lines: list[str]) -> Format:
    first = "".join(lines[:1])
    if first.lower().startswith("%%matrixmarket"):
        return "matrixmarket"
    if 4 * first.count("\0") > len(first) > 2:
        fix = state('its encoding, such as encoding = "utf-16le",')
        raise job.error(f"it is not text, or is UTF-16 without a byte order mark; {_SAVE_AS}, or {fix}")
    for suffix in job.path.suffixes[-2:]:
        if suffix.lower() in _TEXT_SUFFIXES:
            return _TEXT_SUFFIXES[suffix.lower()]
    return "libsvm" if looks_like_libsvm(job, lines[job.source.skip_lines :]) else "csv"
