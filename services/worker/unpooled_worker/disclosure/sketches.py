"""Sets of people as keyed hashes, from which it follows by how many people two sets differ.

Each person falls into one of a few buckets. A bucket has the number of a set's people in it, the sum of their
hashes, and for each dataset the sum of the hashes of their rows there. Where those differ, somebody does.
Two more sums tell how many rows each person has in the set, and with which values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.hashing import hashed
from unpooled_worker.pages import Page, Watch
from unpooled_worker.storage.shard import Pages, Shard
from unpooled_worker.tables.coding import Coder, Partition
from unpooled_worker.tables.row_keys import Words, keyed_pages

BUCKETS = 256
_MAX_VALUED = 200  # columns; with more, comparing each pair's values would take too long
Sums = NDArray[np.uint16]  # by channel, set and bucket. They wrap.


class Sketches(NamedTuple):
    channels: list[str]
    sums: Sums
    people: Integers  # this party's, in each set

    def take(self, sets: Integers) -> Sketches:
        return Sketches(self.channels, self.sums[:, sets], self.people[sets])

    def differing(self, own: Integers, other: Sketches, theirs: Integers) -> Integers:
        """For pairs of sets, the fewest people who differ: in being there, in their rows, in their values."""
        common = [name for name in self.channels if name in other.channels]
        one, two = (each.sums[[*map(each.channels.index, common)]] for each in (self, other))
        found = np.zeros((3, len(own)), np.int64)
        for part in (slice(start, start + 4096) for start in range(0, len(own), 4096)):
            gaps = one[:, own[part]] - two[:, theirs[part]]
            people = np.maximum(np.abs(gaps[2].view(np.int16).astype(int)), gaps[3:].any(axis=0))
            found[:, part] = [np.maximum(people, more != 0).sum(axis=-1) for more in (0, *gaps[:2])]
        return found


def joined(parts: Sequence[Sketches]) -> Sketches:
    sums = np.concatenate([part.sums for part in parts], axis=1)
    return Sketches(parts[0].channels, sums, np.concatenate([part.people for part in parts]))


def _contents(page: Page) -> tuple[Integers, Words]:
    return page.persons[page.first_rows], np.add.reduceat(page.arrays["keys"], page.first_rows)


@dataclass
class Sketcher:
    datasets: Mapping[str, Shard]  # that the rows come from
    salt: int
    watch: Watch

    @cached_property
    def _known(self) -> list[tuple[Integers, Words]]:
        """For each dataset its people in order, each with a hash of their rows. The last is nobody."""
        nobody, found = (np.array([np.iinfo(np.int64).max]), np.zeros(1, np.uint64)), []
        for shard in self.datasets.values():
            pages = shard.pages.map(keyed_pages(shard.table), _contents, watch=self.watch)
            persons, contents = zip(*pages, nobody, strict=True)
            found.append((np.concatenate(persons), np.concatenate(contents)))
        return found

    def _hashes(self, persons: Integers) -> list[Words]:
        contents = []
        for known, content in self._known:
            places = known.searchsorted(persons)
            contents.append(content[places] * (known[places] == persons))
        # A row's number changes with the rows above it, so a row without an id goes by its cells.
        who = persons if next(iter(self.datasets.values())).person else contents[0]
        return [hashed(self.salt, who), *(hashed(self.salt, who, content) for content in contents)]

    def of(self, pages: Pages, partition: Partition, columns: Sequence[tuple[int, Coder]]) -> Sketches:
        """All the rows; then for each column those with a value and, if it has several, those with each code.

        Each of these comes for the whole, and then for each part.
        """
        parts = 1 + partition.size * bool(partition.coders)
        count = parts * (1 + sum(coder.size if coder.size > 2 else 1 for _, coder in columns))
        channels = ["rows", "values", "count", "people", *(f"in {name}" for name in self.datasets)]
        sums, people = np.zeros((len(channels), count, BUCKETS), np.uint16), np.zeros(count, np.int64)
        for page in pages.each(self.watch):
            rows, at = _PageRows(page, self._hashes(page.persons), partition, parts), 0
            found = [whole := rows.sketch(np.zeros(page.rows, np.int64), 1)]
            for slot, coder in columns:
                gaps = (codes := coder.of(values := page.column(slot))) == coder.size - 1
                valued = values if len(columns) <= _MAX_VALUED else None
                found.append(
                    rows.sketch(gaps.astype(np.int64), 1, valued)
                    if gaps.any() or valued is not None
                    else whole
                )
                found += [rows.sketch(codes, coder.size - 1)] if coder.size > 2 else []
            for more, counts in found:
                sums[:, at : at + len(counts)] += more
                people[at : (at := at + len(counts))] += counts
        return Sketches(channels, sums, people)


class _PageRows:
    """Each row once in the whole, and once more in its part."""

    def __init__(self, page: Page, hashes: list[Words], partition: Partition, parts: int) -> None:
        own = partition.of(page)
        again = np.flatnonzero(own >= 0)[: None if parts > 1 else 0]
        self._rows, self._size = np.append(np.arange(page.rows), again), parts
        self._parts = np.append(np.zeros(page.rows, np.int64), own[again] + 1)
        self._buckets = (hashes[0] % BUCKETS).astype(np.int64)[self._rows]
        self._weights = [(each >> 48).astype(float)[self._rows] for each in hashes]
        self._who, firsts = hashes[0], page.first_rows
        self._persons = firsts.searchsorted(self._rows, "right") if len(firsts) < page.rows else None

    def sketch(self, codes: Integers, size: int, values: Floats | None = None) -> tuple[Sums, Integers]:
        """For each code below `size`."""
        count = size * self._size
        sets = np.minimum(codes[self._rows] * self._size + self._parts, count)
        places, length, once = sets * BUCKETS + self._buckets, (count + 1) * BUCKETS, np.s_[:]
        if self._persons is not None:
            once = np.unique(self._persons * (count + 1) + sets, return_index=True)[1]  # type: ignore[assignment]
        found: list[NDArray[Any]] = [np.bincount(places, self._weights[0], length)] * 2
        if values is not None:
            hashes = hashed(self._who ^ (values + 0.0).view(np.uint64)) >> 48
            found[1] = np.bincount(places, hashes.astype(float)[self._rows], length)
        found.append(np.bincount(places := places[once], minlength=length))
        found += [np.bincount(places, weights[once], length) for weights in self._weights]
        sums = np.array(found).astype(np.int64).reshape(len(found), -1, BUCKETS)[:, :-1]
        return sums.astype(np.uint16), sums[2].sum(axis=-1)
