"""Writes blocks as a shard's column pages."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import MISSING, fields
from pathlib import Path

import pyarrow as pa

from unpooled_worker.aggregates.summary import Summary
from unpooled_worker.disk import storing
from unpooled_worker.pages import Page
from unpooled_worker.sources import Block, Column, Contents, until_sure
from unpooled_worker.sources.model import Known

from .arrow_pages import page_of
from .shard import MANIFEST_VERSION, label_arrays, store_columns

Emit = Callable[[Block], None]
Fill = Callable[[Emit, Known], Contents]
_DEFAULTS = {field.name: field.default for field in fields(Column) if field.default is not MISSING}


def write_pages(folder: Path, threads: int, fill: Fill) -> Page:
    """Returns the manifest that would make them a shard."""
    return until_sure(lambda known: _write(folder, threads, fill, known))


def _write(folder: Path, threads: int, fill: Fill, known: Known) -> Page:
    writing: deque[Future[tuple[bytes, Summary]]] = deque()
    summary, content, rows, people = Summary.empty(), hashlib.sha256(), 0, 0
    bounds: list[list[int]] = []

    def settle(most: int) -> None:
        nonlocal summary
        while len(writing) > most:
            with storing():
                checksum, part = writing.popleft().result()
            content.update(checksum)
            summary += part

    def emit(block: Block) -> None:
        nonlocal rows, people
        page = page_of(block, rows)
        writing.append(writers.submit(store_columns, page, folder, len(bounds)))
        bounds.append(
            [rows, rows + block.rows - 1] if block.persons is None else block.persons[[0, -1]].tolist()
        )
        rows, people = (
            rows + block.rows,
            people + (block.rows if block.persons is None else len(page.first_rows)),
        )
        settle(threads)

    with ThreadPoolExecutor(threads) as writers:
        table = fill(emit, known)
        settle(0)
    pa.default_memory_pool().release_unused()
    for piece in _identity(table.columns):
        content.update(piece.encode())
    columns = [
        {k: v for k, v in vars(column).items() if k != "labels" and v != _DEFAULTS.get(k, MISSING)}
        for column in table.columns
    ]
    facts = {"pages": len(bounds), "version": content.hexdigest()[:16], "people": people, "bounds": bounds}
    arrays = summary.arrays() | label_arrays(table.columns)
    return Page(
        0,
        table.rows,
        arrays,
        facts | {"format": MANIFEST_VERSION, "table": vars(table) | {"columns": columns}},
    )


def _identity(columns: list[Column]) -> Iterator[str]:
    """A list of dicts as `repr` writes it, piece by piece.

    For plain numbers and text, this is part of format 1 of boosting's checkpoints.
    """
    names = {
        "integer": "numbers",
        "float": "numbers",
        "single": "numbers",
        "decimal": "numbers",
        "truth": "text",
    }
    yield "["
    for at, column in enumerate(columns):
        facts = {
            key: getattr(column, key) for key in ("name", "slot", "holds", "declared", "numbered", "line")
        }
        yield ", " * bool(at) + repr(facts | {"holds": names.get(column.holds, column.holds)})[:-1]
        yield ", 'labels': " + ("None" if column.labels is None else "[")
        for code, label in enumerate(column.labels or ()):
            yield f", {label!r}" if code else repr(label)
        yield "]" * (column.labels is not None) + f", 'fault': {column.fault!r}" * bool(column.fault) + "}"
    yield "]"
