"""Shards that are made from others, such as views. Each is built once, in the first one's folder."""

import hashlib
import os
import re
import shutil
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
lazy import pyarrow as pa

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import ValueType
from unpooled_worker.disk import storing
from unpooled_worker.pages import Page, Watch
from unpooled_worker.sources import Block, Column, Contents, Source
from unpooled_worker.sources.job import Job
from unpooled_worker.sources.model import Known
lazy from unpooled_worker.sources.arrays import batch_of, strings
lazy from unpooled_worker.sources.blocks import ARROW_TYPES, Decoder, with_slots
lazy from unpooled_worker.sources.dense import DenseTable

from .page_files import Damaged, fetch, forget, write
from .shard import MANIFEST, Pages, Shard
lazy from .arrow_pages import batches_of, block_of
lazy from .building import Emit, write_pages

FORMAT = 1
MAX_KEPT = 32  # for each dataset
Make = Callable[[Path, Watch], Page]  # writes the pages, and returns their manifest


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


class DerivedShards:
    def __init__(self) -> None:
        # By its manifest, so that each goes when that file changes or is forgotten.
        self._opened: weakref.WeakKeyDictionary[Page, Shard] = weakref.WeakKeyDictionary()
        self._in_use: weakref.WeakSet[Pages] = weakref.WeakSet()

    def shard(self, bases: Sequence[Shard], recipe: object, make: Make, watch: Watch) -> Shard:
        """`recipe` has all that the result depends on, beside the bases."""
        versions = [str(base.pages.folder) for base in bases]
        folder = bases[0].pages.folder / f"derived-{_digest(FORMAT, recipe)}-{_digest(versions)}"
        with storing():
            if not (shard := self._opened.get(manifest) if (manifest := _manifest(folder)) else None):
                _build(folder, make, watch, again=False)
                shard = Shard.open(bases[0].source, folder, bases[0].pages.engine)
                if manifest := _manifest(folder):
                    self._opened[manifest] = shard
                self._tidy(folder)
            os.utime(folder)
        # Only the request holds the way to mend it, which keeps the bases' pages from being removed.
        shard = replace(shard, pages=replace(shard.pages, repair=partial(_build, folder, make)))
        self._in_use.add(shard.pages)
        return shard

    def _tidy(self, newest: Path) -> None:
        """Removes the least recently used, and those that were made from older data."""
        used = {pages.folder for pages in list(self._in_use)} | {newest}
        with suppress(FileNotFoundError):  # another request is tidying too
            folders = sorted(newest.parent.glob("derived-*/"), key=os.path.getmtime, reverse=True)
            for newer, folder in enumerate(folders):
                outdated = folder.name.split("-")[1] == newest.name.split("-")[1]
                if folder not in used and (newer >= MAX_KEPT or outdated) and (folder / MANIFEST).exists():
                    _remove(folder)


def _manifest(folder: Path) -> Page | None:
    with suppress(Damaged):
        return fetch(folder / MANIFEST)
    return None


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    forget(folder)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def _build(folder: Path, make: Make, watch: Watch, again: bool = True) -> None:
    lock = filelock.FileLock(folder.with_suffix(".lock"), mode=0o600)
    with storing():
        while not lock.is_locked:
            watch("waiting for a view", None)
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.2)
        try:
            if not again and _manifest(folder):
                return
            folder.mkdir(0o700, exist_ok=True)
            write(folder / MANIFEST, make(folder, watch))
        except BaseException:
            _remove(folder)
            raise
        finally:
            lock.release()


def typed_table(
    source: Source, names: list[str], page_values: int, folder: Path, emit: Emit, known: Known
) -> DenseTable:
    """For batches whose values are to be taken as they are."""
    table = DenseTable(source, emit, known, verbatim=True)
    table.begin(
        Job(source, source.path, page_values, 1, lambda _: None, {}, "row", folder), names, len(names)
    )
    return table


class Change(NamedTuple):
    holds: ValueType
    whole: bool  # 1.0 becomes 1
    folded: bool  # into lower case

    def respelled(self, label: str) -> str:
        label = re.sub(r"^(-?\d+)\.0$", r"\1", label) if self.whole else label
        return label.lower() if self.folded else label


def _changed(column: Column, change: Change, page: Page) -> pa.Array:
    wanted = ARROW_TYPES["text" if change.holds == "long" else change.holds]
    respelled = column.labelled and (change.whole or change.folded)
    ((cells,),) = batches_of(page, [Decoder(column, pa.string() if respelled else wanted)])
    if not respelled:
        return cells
    encoded = cells.dictionary_encode()
    return (
        strings([*map(change.respelled, encoded.dictionary.to_pylist())]).cast(wanted).take(encoded.indices)
    )


def recoded(shard: Shard, changes: dict[int, Change], folder: Path, watch: Watch) -> Page:
    """With a new type, and perhaps new labels, for the columns at these places. Every page keeps its rows."""
    columns, source = [*shard.table.columns], Source(path=shard.source.path)
    if shard.table.sparse:
        name = columns[min(changes)].name
        raise DataError(f"the column {name!r} of a sparse file is not written as the other parties write it")

    def fill(emit: Emit, known: Known) -> Contents:
        made: list[Block] = []
        table = typed_table(source, [columns[at].name for at in changes], 2**62, folder, made.append, known)
        for page in shard.pages.each(watch):
            cells = [_changed(columns[at], change, page) for at, change in changes.items()]
            table.add(batch_of(cells, page.rows), np.arange(page.rows))
            table.flush()
            if made:  # or the rows must be read again
                emit(with_slots(block_of(page), [columns[at].slot for at in changes], made.pop()))
        for at, new in zip(changes, table.finish({}).columns, strict=True):
            columns[at] = replace(columns[at], holds=changes[at].holds, labels=new.labels, many=new.many)
        return replace(shard.table, columns=columns)

    return write_pages(folder, shard.pages.engine.threads, fill)
