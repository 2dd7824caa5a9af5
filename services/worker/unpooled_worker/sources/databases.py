"""Which files a database is, and the way in to its reader."""

import os
from contextlib import suppress
from pathlib import Path

from unpooled.protocol.errors import DataError

from .job import Job
from .source import Source
from .urls import split_url
lazy from .dense import DenseTable
lazy from .drivers import read_query


def is_server(source: Source) -> bool:
    """Whether no file tells when its rows change."""
    return source.url is not None and split_url(source.url)[0] == "postgresql"


def database_files(source: Source) -> list[Path]:
    """The database, then its write-ahead log if that holds anything. For a server, the TOML file."""
    kind, place = split_url(source.url or "")
    if kind == "postgresql":
        return [source.path]
    file = (source.folder or source.path.parent) / os.path.expanduser(place)
    if not os.path.isfile(file):
        raise DataError(f"{source.path.name}: the url names no such file", f"looked at {file}")
    file = file.resolve()  # the log lies beside a link's target
    log = Path(f"{file}-wal" if kind == "sqlite" else f"{file}.wal")
    with suppress(OSError):
        if log.stat().st_size:
            return [file, log]
    return [file]


def read_database(job: Job, table: DenseTable) -> None:
    read_query(job, database_files(job.source)[0], table)
