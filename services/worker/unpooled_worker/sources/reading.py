"""Reads a source's files, one after another, as one table."""

from collections.abc import Callable
from pathlib import Path

from .databases import database_files
from .job import Job
from .listing import data_files, watched_files
from .model import Block, Contents
from .source import Source


def watched(source: Source) -> list[Path]:
    """Every file that the source's rows depend on, as of now."""
    return database_files(source) if source.url else watched_files(source.path)


def read(
    source: Source,
    emit: Callable[[Block], None],
    *,
    block_values: int,
    threads: int,
    progress: Callable[[float], None] = lambda share: None,
) -> Contents:
    """Stream the source to `emit` in row order, in blocks of about `block_values` cells or entries.

    The result does not depend on `threads`. Both callbacks run on the caller's thread.
    """
    # Late, so that a worker whose cache is current never loads Arrow.
    from .formats import Assembly

    paths = [source.path] if source.url else data_files(source.path)
    shard = Assembly(source, emit)
    notes = {"files": str(len(paths))} if len(paths) > 1 else {}
    for done, path in enumerate(paths):

        def report(share: float, done: int = done) -> None:
            progress((done + min(share, 1.0)) / len(paths))

        shard.add(Job(source, path, block_values, threads, report, notes))
        report(1.0)
    return shard.finish(notes)
