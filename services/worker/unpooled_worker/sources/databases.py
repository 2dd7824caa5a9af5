"""A query's result in PostgreSQL, SQLite or DuckDB."""

from pathlib import Path
from typing import TYPE_CHECKING

from .job import Job
from .source import Source

if TYPE_CHECKING:
    from .dense import DenseTable


def database_files(source: Source) -> list[Path]:
    return [source.path]


def read_database(job: Job, table: "DenseTable") -> None:
    raise job.error("databases are not read")
