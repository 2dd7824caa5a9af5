"""Reads a source's files, one after another, as one table."""

from collections.abc import Callable
from pathlib import Path

from unpooled.protocol.errors import DataError

from .databases import database_files
from .job import Job
from .listing import data_files, watched_files
from .model import Block, Contents, Known, Misread
from .source import Source
lazy from .formats import Assembly
lazy from .party_query import party_query


def watched(source: Source) -> list[Path]:
    """Every file that the source's rows depend on, as of now."""
    if source.query and not source.url:
        query = party_query(source)
        files = [*map(watched, query.tables.values()), *map(watched_files, query.others)]
        return [path for paths in files for path in paths] or [source.path]
    return database_files(source) if source.url else watched_files(source.path)


def until_sure[T](attempt: Callable[[Known], T]) -> T:
    """A second attempt knows all that the cells show, unless they have changed."""
    known: Known = {}
    for _ in range(3):
        try:
            return attempt(known)
        except Misread as misread:
            known = misread.known
    raise DataError("the source gives other values each time that it is read")


def read(
    source: Source,
    emit: Callable[[Block], None],
    known: Known,
    *,
    block_values: int,
    threads: int,
    progress: Callable[[float], None] = lambda share: None,
    scratch: Path | None = None,
) -> Contents:
    """Stream the source to `emit` in row order, in blocks of about `block_values` cells or entries.

    The result does not depend on `threads`. Both callbacks run on the caller's thread.
    """
    paths = [source.path] if source.url else data_files(source.path)
    shard = Assembly(source, emit, known)
    notes = {"files": str(len(paths))} if len(paths) > 1 else {}
    for done, path in enumerate(paths):

        def report(share: float, done: int = done) -> None:
            progress((done + min(share, 1.0)) / len(paths))

        shard.add(Job(source, path, block_values, threads, report, notes, scratch=scratch))
        report(1.0)
    return shard.finish(notes)
