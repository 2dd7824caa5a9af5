"""The pooled count of each distinct value or label, with no party learning who holds which.

Levels go by keyed hash into the cells of a table, which is summed. A cell that got two different
levels is split in the next round. Labels follow only for the cells that are chosen.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count as counting

import numpy as np
from numpy.typing import NDArray

from unpooled.pool import MaskedPool, Pool
from unpooled.replies import Label
from unpooled_worker.pages.kinds import owners, starts_of

from .bags import Bags
from .sorted_scan import Integers, distinct

# All are used even if no cell is left to split, so that the number of rounds does not depend on luck.
_SPLITS = (16, 256, 4096)
_MERGE_AT = 1 << 20


@dataclass(frozen=True)
class Levels:
    """Column j's levels are `starts[j]` up to `starts[j + 1]`, in no meaningful order."""

    too_many: NDArray[np.bool_]
    starts: Integers
    counts: Integers
    bags: Bags
    pool: Pool
    own: Integers  # this party's, as rows of: column, bits and count
    own_levels: Integers  # which level each of those is

    def reveal(self, chosen: NDArray[np.bool_]) -> dict[int, Label]:
        """The chosen levels' labels. Each holder adds its count times the label, which names no holder."""
        levels = np.flatnonzero(chosen)
        if not len(levels):
            return {}
        mine = chosen[self.own_levels]
        places, weights = levels.searchsorted(self.own_levels[mine]), self.own[2, mine]
        spellings = list(_spellings(self.bags, self.own[:, mine]))
        sizes = np.zeros(len(levels), np.int64)
        sizes[places] = weights * np.array([len(spelling) for spelling in spellings], np.int64)
        sizes = self.pool.sum(sizes) // self.counts[levels]
        starts = starts_of((sizes + 1) // 2)
        words = np.zeros(starts[-1], np.int64)
        for place, weight, spelling in zip(places, weights, spellings, strict=True):
            words[starts[place] : starts[place + 1]] = (
                np.frombuffer(spelling + bytes(len(spelling) % 2), "<u2") * weight
            )
        raw = (self.pool.sum(words) // self.counts[levels][owners(starts)]).astype("<u2").tobytes()
        text = self.bags.text[owners(self.starts)[levels]]
        return {
            level: _label(raw[2 * start : 2 * start + size], is_text)
            for level, start, size, is_text in zip(levels.tolist(), starts, sizes, text, strict=False)
        }


def _spellings(bags: Bags, own: Integers) -> Iterator[bytes]:
    for column, value in zip(own[0].tolist(), own[1].view(np.float64).tolist(), strict=True):
        labels = bags.labels[column]
        yield labels[int(value)].encode() if labels else struct.pack("<d", value)


def _label(spelling: bytes, is_text: bool) -> Label:
    if is_text:
        return spelling.decode()
    value: float = struct.unpack("<d", spelling)[0]
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def count_levels(bags: Bags, pool: Pool, own_zeros: Integers, limits: Integers) -> Levels:
    """A column with a limit of 0 is passed over, and counts as having too many."""
    own, too_many = _own_levels(bags, own_zeros, limits)
    own_levels, columns, counts = np.arange(own.shape[1]), own[0], own[2]
    if isinstance(pool, MaskedPool) and limits.any():
        flags, sizes = pool.sum(np.array([too_many, np.bincount(own[0], minlength=len(bags))], np.int64))
        too_many = flags > 0
        own = np.ascontiguousarray(own[:, ~too_many[own[0]]])
        # In coarse steps, since the tracker and the analyst see the size of a round.
        cells = (sizes > 0) * ~too_many << np.frexp(np.maximum(sizes, 16) - 1)[1].astype(np.int64) + 2
        own_levels, columns, counts = _pool_levels(bags, pool, own, cells)
    sizes = np.bincount(columns, minlength=len(bags))
    return Levels(too_many | (sizes > limits), starts_of(sizes), counts, bags, pool, own, own_levels)


def _own_levels(bags: Bags, zeros: Integers, limits: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    too_many = (limits == 0) | np.array([labels is None for labels in bags.labels], np.bool_)
    wanted, with_zero = np.flatnonzero(~too_many), np.flatnonzero(zeros)
    parts = [np.array([with_zero, np.zeros_like(with_zero), zeros[with_zero]])]

    def merge() -> Integers:
        runs = np.concatenate(parts, axis=1)
        runs = runs[:, ~too_many[runs[0]]]
        runs = runs[:, np.lexsort(runs[1::-1])]
        firsts = np.flatnonzero(np.diff(runs[:2], prepend=-1).any(axis=0))
        runs = np.array([*runs[:2, firsts], np.add.reduceat(runs[2], firsts)])
        too_many[np.bincount(runs[0], minlength=len(bags)) > limits] = True
        return np.ascontiguousarray(runs[:, ~too_many[runs[0]]])

    for runs in bags.scan(distinct, bags.slots[wanted], limits[wanted] + 1) if len(wanted) else ():
        parts.append(np.array([wanted[runs[0]], *runs[1:]]))
        too_many[np.bincount(parts[-1][0], minlength=len(bags)) > limits] = True
        if sum(part.shape[1] for part in parts[1:]) > max(_MERGE_AT, parts[0].shape[1]):
            parts = [merge()]
    return merge(), too_many


def _pool_levels(bags: Bags, pool: MaskedPool, own: Integers, cells: Integers) -> tuple[Integers, ...]:
    """Which pooled level each own one is, and each pooled level's column and count."""
    if not cells.any():
        return own[0], own[0], own[2]
    tags = pool.tags(
        column.to_bytes(8) + text for column, text in zip(own[0].tolist(), _spellings(bags, own), strict=True)
    )
    weight = np.frombuffer(os.urandom(8 * len(tags)), np.uint64)
    one, two = tags[:, 0], tags[:, 1]
    # With one level in a cell, sum 0 times sum 3 equals sum 1 times sum 2; with more, almost never.
    terms = np.array([weight, weight * one, weight * two, weight * one * two, own[2].astype(np.uint64)])

    own_levels, waiting, parents = np.zeros(len(tags), np.int64), np.arange(len(tags)), own[0]
    parent_columns, columns, counts = np.arange(len(bags)), np.zeros(0, np.int64), np.zeros(0, np.int64)
    for turn in counting():
        starts = starts_of(cells)
        places = starts[parents] + (tags[waiting, 2 + turn % 6] >> 1).astype(np.int64) % cells[parents]
        table = np.zeros((5, starts[-1]), np.uint64)
        for row, term in zip(table, terms, strict=True):
            np.add.at(row, places, term[waiting])
        table = pool.sum_wrapping(table)
        is_mixed = table[0] * table[3] != table[1] * table[2]
        mixed, single = np.flatnonzero(is_mixed), np.flatnonzero(~is_mixed & (table[4] > 0))
        settled = ~is_mixed[places]
        own_levels[waiting[settled]] = len(counts) + single.searchsorted(places[settled])
        cell_columns = parent_columns[owners(starts)]
        columns, counts = (
            np.append(columns, cell_columns[single]),
            np.append(counts, table[4, single].astype(np.int64)),
        )
        if turn >= len(_SPLITS) and not len(mixed):
            break
        waiting, parents, parent_columns = (
            waiting[~settled],
            mixed.searchsorted(places[~settled]),
            cell_columns[mixed],
        )
        cells = np.full(len(mixed), _SPLITS[min(turn, len(_SPLITS) - 1)])
    order = np.argsort(columns, kind="stable")
    return np.argsort(order)[own_levels], columns[order], counts[order]
