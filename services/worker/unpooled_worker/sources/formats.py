"""Tells a file's format, and hands it to its reader."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from .coordinates import read_ijv, read_matrixmarket
from .databases import read_database
from .delimited import read_delimited
from .delta import read_delta
from .dense import DenseTable
from .job import Job, state
from .labelled import PORTABLE, read_labelled
from .libsvm import LibsvmReader, looks_like_libsvm
from .listing import folders_between, is_delta, partitions, sidecar
from .model import Block, Contents, Known
from .source import Format, Source
from .sparse import SparseTable
from .streams import COMPRESSIONS, SAVE_AS, head, is_blank
from .typed import read_arrow, read_npy, read_parquet
lazy from .spreadsheet import read_workbook
lazy from .systemds import Metadata

_MAGIC: dict[Format, bytes] = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0|\xff{4}",
    "npy": rb"\x93NUMPY",
    "ods": rb"PK\x03\x04.{26}mimetype",
    "xlsx": rb"PK\x03\x04",
    "xls": rb"\xd0\xcf\x11\xe0",  # or any workbook that has a password
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xpt": rb"HEADER RECORD\*{7}LIB|\*\*COMPRESSED\*\* ",
    "sav": rb"\$FL[23]@|" + PORTABLE,
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\0",
}
_DATABASE = rb"SQLite format 3\0|.{8}DUCK.\0"
_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb"], "xlsx"),
    **dict.fromkeys([".xpt", ".xport"], "xpt"),
    **dict.fromkeys([".sav", ".zsav", ".por"], "sav"),
    ".npy": "npy",
    ".xls": "xls",
    ".ods": "ods",
    ".sas7bdat": "sas7bdat",
    ".dta": "dta",
}
_READERS = {"parquet": read_parquet, "arrow": read_arrow, "npy": read_npy, "delta": read_delta}
_TEXT_SUFFIXES: dict[str, Format] = {
    ".libsvm": "libsvm",
    ".svm": "libsvm",
    ".ijv": "ijv",
    ".mtx": "matrixmarket",
}
_FOREIGN = {".json", ".jsonl", ".ndjson", ".mtd", ".xml", ".html", ".pdf", ".md", ".docx", ".npz", ".tar"}
_FOREIGN |= {".rds", ".rdata", ".pkl", ".h5", ".orc", ".avro", ".sas7bcat"}
_EMPTY = "the file is empty; export it again, with a header if it has no rows"


class Assembly:
    """The table that a source's files add up to."""

    def __init__(self, source: Source, emit: Callable[[Block], None], known: Known) -> None:
        self._dense = DenseTable(source, emit, known)
        self._sparse = SparseTable(source, emit)
        self._libsvm = LibsvmReader(source, self._sparse)
        self._family: str | None = None

    def add(self, job: Job) -> None:
        if job.source.url:
            read_database(replace(job, unit="row"), self._dense)
            return
        if sidecar(job.path.parent).is_file():
            raise job.error("it is one part of a SystemDS matrix; write the matrix as a single file")
        self._dense.constants = partitions(job.source.path, job.path)
        if sidecar(job.path).is_file():
            self._add_described(job)
            return
        form = _binary_format(job)
        with job.reading():
            if form and job.path.is_file() and not job.path.stat().st_size:
                raise job.error("the file is empty; export it again")
        lines = [] if form else head(job)
        if not form and not any(map(str.strip, lines)) and is_blank(job):
            _refuse_empty(job)
            return
        form = form or job.source.format or _text_format(job, lines)
        self._join(job, form)
        if form == "csv":
            if not read_delimited(job, lines, self._dense):
                raise job.error(_EMPTY)
        elif form == "libsvm":
            self._libsvm.read(job, lines)
        elif form == "matrixmarket":
            read_matrixmarket(job, lines, self._sparse)
        elif form == "ijv":
            raise job.error(f"an i-j-v file does not give its shape; put {sidecar(job.path).name} beside it")
        elif form in ("xlsx", "xls", "ods"):
            read_workbook(replace(job, unit="row"), self._dense)
        elif form in _READERS:
            _READERS[form](replace(job, unit="row"), self._dense)
        else:
            read_labelled(replace(job, unit="row"), form, self._dense)

    def finish(self, notes: dict[str, str]) -> Contents:
        if self._family == "libsvm":
            return self._libsvm.finish(notes)
        return self._sparse.finish(notes) if self._family == "coordinates" else self._dense.finish(notes)

    def _add_described(self, job: Job) -> None:
        described = Metadata.beside(job)
        job.note("described by", "its .mtd file")
        if described.format == "csv":
            self._join(job, "csv")
            described.read_csv(job, self._dense)
        elif described.format == "libsvm":
            self._join(job, "libsvm")
            if described.rows > 0 and is_blank(job):
                raise job.error("the file is empty, but its .mtd file states rows; export it again")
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
    if stated := job.source.format:
        return stated if stated in _MAGIC or stated == "delta" else None
    if is_delta(job.path):
        return "delta"
    with job.reading(), job.path.open("rb") as file:
        start = file.read(512)
    *_, inner, suffix = ["", "", *map(str.lower, job.path.suffixes)]
    if suffix in (".sqlite", ".sqlite3", ".duckdb", ".db") or re.match(_DATABASE, start, re.S):
        raise job.error(f"it is a database; {state('its url and a query, in place of path,')}")
    if (kind := inner if suffix in COMPRESSIONS else suffix) in _FOREIGN:
        raise job.error(f"{kind} files are not read; {SAVE_AS}")
    if suffix in COMPRESSIONS:
        if inner in _SUFFIXES:
            raise job.error("only text is read compressed; unpack the file")
        return None
    if form := next((form for form, magic in _MAGIC.items() if re.match(magic, start, re.S)), None):
        return form
    # Many systems give the suffix .xls to text with tabs.
    is_text = b"\t" in start and b"<" not in start[:8] and (b"\0" not in start or start[:2] == b"\xff\xfe")
    return None if suffix == ".xls" and is_text else _SUFFIXES.get(suffix)


def _refuse_empty(job: Job) -> None:
    """Spark writes a part with no rows as empty text, and a marker once all the parts are whole."""
    folders = folders_between(job.source.path, job.path)
    if not (job.path.name.startswith("part-") and any(os.path.exists(f / "_SUCCESS") for f in folders)):
        raise job.error(_EMPTY)


def _text_format(job: Job, lines: list[str]) -> Format:
    if "".join(lines[:1]).lower().startswith("%%matrixmarket"):
        return "matrixmarket"
    for suffix in job.path.suffixes[-2:]:
        if suffix.lower() in _TEXT_SUFFIXES:
            return _TEXT_SUFFIXES[suffix.lower()]
    return "libsvm" if looks_like_libsvm(job, lines[job.source.skip_lines :]) else "csv"
