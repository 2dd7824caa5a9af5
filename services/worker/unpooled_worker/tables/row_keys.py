"""A row's key is a hash of its cells, so it is the same at any party and in any order of rows or columns.

The keys of a set of rows add up to a number that stands for that set.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from unpooled_worker import sources
from unpooled_worker.arrays import Arrays, Integers, owners
from unpooled_worker.hashing import hashed
from unpooled_worker.pages import Kind, Page
from unpooled_worker.sources.source import name_key

Words = NDArray[np.uint64]
KEY_BITS = 20  # so that sums of keys are exact in doubles


def _hashes(texts: Iterable[str]) -> Words:
    return np.array([xxhash.xxh3_64_intdigest(text.encode(errors="replace")) for text in texts], np.uint64)


def _derive(table: sources.Contents, page: Page) -> Arrays:
    names = np.zeros(len(page.starts) - 1, np.uint64)
    columns = [column for column in table.columns if column.slot < len(names)]
    names[[column.slot for column in columns]] = _hashes(name_key(column.name) for column in columns)
    cells = np.where(np.isnan(page.values), np.nan, page.values + 0.0).view(np.uint64)
    for column in columns:
        if column.labels and not column.many:  # a code depends on where the label first stood
            run = slice(*page.starts[column.slot : column.slot + 2])
            codes = np.nan_to_num(page.values[run], nan=-1).astype(np.int64)
            hashes = np.ones(len(column.labels) + 1, np.uint64)
            here = np.flatnonzero(np.bincount(codes + 1)[1:])
            hashes[here] = _hashes(map(column.labels.__getitem__, here.tolist()))
            cells[run] = hashes[codes]
        elif column.many:
            names[column.slot] = 0
    slots = owners(page.starts)
    # A 0 adds nothing, whether a page stores it or not. Nor does a slot that is no column.
    terms = hashed(names[slots] ^ cells) * ((cells != 0) & (names != 0)[slots])
    if page.sparse:
        sums = np.zeros(page.rows, np.uint64)
        np.add.at(sums, page.arrays["indices"], terms)
    else:
        sums = terms.reshape(-1, page.rows).sum(axis=0, dtype=np.uint64)
    return {"keys": hashed(sums)}


def keyed_pages(table: sources.Contents) -> Kind:
    return Kind("keys", partial(_derive, table), with_columns=True)


def short_keys(page: Page) -> Integers:
    return np.asarray(page.arrays["keys"] >> 64 - KEY_BITS).view(np.int64)


def key_sum(page: Page) -> int:
    return int(short_keys(page).sum())
