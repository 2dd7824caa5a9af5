"""The pooled count of each item, in one round, with no party learning who holds which.

An item is a column of integers that look random. Each party adds its count times the item to four cells
of a table (an invertible Bloom lookup table). In the pooled table, a cell with one item gives it back by
division. Taking that item out of its other cells leaves more such cells, until none is left.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import Pool
from unpooled.protocol.errors import MismatchError
from unpooled_worker.arrays import Integers
from unpooled_worker.hashing import hashed

Words = NDArray[np.uint64]
_PARTS = 4  # of the table; an item has a cell in each
_ATTEMPTS = 4  # about one in 100,000 leaves items that share all their cells
_BLOCK_ITEMS = 1 << 17  # more take several rounds, to bound the table's memory
_CROWD_BITS = 5  # under three items share a cell on average, and never 32


def item_bits(most_count: int) -> int:
    """How wide an item's integers can be, if no cell is to overflow."""
    return 64 - _CROWD_BITS - most_count.bit_length()


class _Table:
    """A cell sums the count, and the count times a checksum and times each integer of the item."""

    def __init__(self, integers: int, most_items: int, bits: int, salt: int) -> None:
        self._width = 3 * most_items // 8 + 10 * math.isqrt(most_items) + 16
        self._bits, self._salt = bits, salt
        self.cells = np.zeros((2 + integers, _PARTS * self._width), np.uint64)

    def entries(self, items: Words, counts: Words) -> tuple[Words, Words]:
        """What the items add to a cell, and a hash of each."""
        hashes = hashed(self._salt, *items)
        return np.vstack([np.ones_like(counts), hashes >> 64 - self._bits, items]) * counts, hashes

    def places(self, hashes: Words, part: int) -> Integers:
        return (hashed(hashes + part) % self._width).view(np.int64) + part * self._width

    def add(self, entries: Words, hashes: Words) -> None:
        for part in range(_PARTS):
            places = self.places(hashes, part)
            for row, terms in zip(self.cells, entries, strict=True):
                np.add.at(row, places, terms)

    def take_lone(self, part: int) -> Words:
        """The counts and items that are alone in a cell of this part."""
        cells = self.cells[:, part * self._width :][:, : self._width]
        cells = cells.compress(cells[0] > 0, axis=1)
        items = cells[2:] // cells[0]
        entries, hashes = self.entries(items, cells[0])
        lone = (entries == cells).all(axis=0)
        self.add(-entries[:, lone], hashes[lone])
        return np.vstack([cells[0], items])[:, lone]

    def take_all(self) -> Words | None:
        found = [np.zeros((len(self.cells) - 1, 0), np.uint64)]
        while self.cells.any():
            if len(found) > _PARTS and not any(part.size for part in found[-_PARTS:]):
                return None
            found.append(self.take_lone(len(found) % _PARTS))
        return np.hstack(found)


def unordered_tally(pool: Pool, items: Words, counts: Integers, most_items: int, bits: int) -> Words:
    """A row of counts, above the pooled items."""
    # In coarse steps, since the tracker and the analyst see the size of a round.
    most_items = max(64, 1 << (most_items - 1).bit_length())
    if most_items <= _BLOCK_ITEMS:
        return _block(pool, items, counts, [most_items] * _ATTEMPTS, bits)
    blocks, likely, found = hashed(_ATTEMPTS + 1, *items) % (most_items // _BLOCK_ITEMS), _BLOCK_ITEMS, []
    for block in range(most_items // _BLOCK_ITEMS):
        own = blocks == block
        found.append(_block(pool, items[:, own], counts[own], [likely, *[_BLOCK_ITEMS] * _ATTEMPTS], bits))
        # The bound counts an item once for each party that has it. One block shows how many there are.
        likely = min(1 << found[-1].shape[1].bit_length(), _BLOCK_ITEMS)
    return np.hstack(found)


def _block(pool: Pool, items: Words, counts: Integers, sizes: list[int], bits: int) -> Words:
    for attempt, size in enumerate(sizes):
        table = _Table(len(items), size, bits, attempt)
        table.add(*table.entries(items, counts.astype(np.uint64)))
        table.cells = pool.sum(table.cells)
        if (found := table.take_all()) is not None:
            return found
    raise MismatchError("the parties' levels do not add up")


def tally(pool: Pool, items: Words, counts: Integers, most_items: int, bits: int) -> tuple[Integers, ...]:
    """The pooled items, in order; their counts; and where each own item is among them."""
    found = unordered_tally(pool, items, counts, most_items, bits)
    both = np.hstack([found[1:], items])
    order = np.lexsort(both[::-1])  # it is stable, so each pooled item comes just before its own twin
    is_pooled = order < found.shape[1]
    places = np.empty_like(order)
    places[order] = np.cumsum(is_pooled) - 1
    pooled = found[:, order[is_pooled]].astype(np.int64)
    return pooled[1:], pooled[0], places[found.shape[1] :]
