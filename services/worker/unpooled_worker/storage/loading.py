"""From a source to its column pages."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from unpooled_worker.pages import Page
from unpooled_worker.sources import Source, read

from .building import Fill, write_pages
from .by_person import by_person
lazy from .harmonising import harmonised


def build(
    source: Source,
    folder: Path,
    page_values: int,
    threads: int,
    progress: Callable[[float], None] = lambda _: None,
) -> Page:
    """Write the source's column pages, and return the manifest that would make them a shard."""
    fill: Fill = partial(
        read, source, block_values=page_values, threads=threads, progress=progress, scratch=folder
    )
    if source.query and not source.url:
        fill = partial(harmonised, source, folder, page_values, threads, progress)
    return write_pages(
        folder, threads, by_person(fill, folder, lambda: progress(1)) if source.person else fill
    )
