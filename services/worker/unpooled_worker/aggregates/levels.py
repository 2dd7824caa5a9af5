"""The pooled count of each distinct value or label, with no party learning who holds which.

Levels are counted under a keyed hash. Labels follow only for those that are chosen.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool, Pool
from unpooled.protocol.replies import Label
from unpooled_worker.storage.kinds import owners, starts_of

from .sorted_scan import Integers, distinct
from .tally import item_bits, tally
from .values import ColumnValues

_MERGE_AT = 1 << 20


@dataclass(frozen=True)
class Levels:
    """Column j's levels are `starts[j]` up to `starts[j + 1]`, in no meaningful order."""

    too_many: NDArray[np.bool_]
    starts: Integers
    counts: Integers
    bags: ColumnValues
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


def _spellings(bags: ColumnValues, own: Integers) -> Iterator[bytes]:
    for column, value in zip(own[0].tolist(), own[1].view(np.float64).tolist(), strict=True):
        labels = bags.labels[column]
        yield labels[int(value)].encode() if labels else struct.pack("<d", value)


def _label(spelling: bytes, is_text: bool) -> Label:
    if is_text:
        return spelling.decode()
    value: float = struct.unpack("<d", spelling)[0]
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def count_levels(bags: ColumnValues, pool: Pool, own_zeros: Integers, limits: Integers) -> Levels:
    """A column with a limit of 0 is passed over, and counts as having too many."""
    own, too_many = _own_levels(bags, own_zeros, limits)
    own_levels, columns, counts = np.arange(own.shape[1]), own[0], own[2]
    if isinstance(pool, MaskedPool) and limits.any():
        flags, sizes = pool.sum(np.array([too_many, np.bincount(own[0], minlength=len(bags))], np.int64))
        too_many = flags > 0
        own = np.ascontiguousarray(own[:, ~too_many[own[0]]])
        own_levels, columns, counts = _pool_levels(bags, pool, own, int(sizes[~too_many].sum()))
    sizes = np.bincount(columns, minlength=len(bags))
    return Levels(too_many | (sizes > limits), starts_of(sizes), counts, bags, pool, own, own_levels)


def _own_levels(bags: ColumnValues, zeros: Integers, limits: Integers) -> tuple[Integers, NDArray[np.bool_]]:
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


def _pool_levels(bags: ColumnValues, pool: MaskedPool, own: Integers, most: int) -> tuple[Integers, ...]:
    """Which pooled level each own one is, and each pooled level's column and count."""
    if not most:
        return own[0], own[0], own[2]
    bits = item_bits(bags.pooled_rows)
    tags = pool.tags(
        column.to_bytes(8) + text for column, text in zip(own[0].tolist(), _spellings(bags, own), strict=True)
    )
    items = np.vstack([own[0].astype(np.uint64), tags.T >> 64 - bits])
    items, counts, own_levels = tally(pool, items, own[2], most, bits)
    return own_levels, items[0], counts
