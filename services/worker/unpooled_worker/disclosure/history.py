"""The sets of people behind the exact figures of a party's studies, and which new sets come close to one."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from unpooled.exact.pool import MaskedPool, Pool
from unpooled.protocol.errors import StorageError
from unpooled_worker.arrays import Flags, Integers, owners, starts_of
from unpooled_worker.hashing import hashed

from .sketches import BUCKETS, Sketcher, Sketches
from .state import keeping, write_whole

FORMAT = 1


class Earlier(NamedTuple):
    sketches: Sketches
    sizes: Integers  # the people at all the parties of its study


@lru_cache(4096)
def _read(path: Path) -> Earlier:
    try:
        with np.load(path) as arrays:
            if arrays["format"] <= FORMAT:
                own = Sketches(arrays["channels"].tolist(), arrays["sums"], arrays["people"])
                return Earlier(own, arrays["sizes"])
    except ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error:
        pass
    raise StorageError("its history of released figures is damaged, or of a later release; restore it")


def _close(sizes: Integers, others: Integers, least: int) -> tuple[Integers, Integers]:
    """The pairs whose sizes differ by less than `least`."""
    order = np.argsort(others, kind="stable")
    begins, ends = (others[order].searchsorted(sizes + reach) for reach in (1 - least, least))
    starts = starts_of(ends - begins)
    own = owners(starts).astype(np.int64)
    return own, order[np.arange(starts[-1]) + (begins - starts[:-1])[own]]


class Compared(NamedTuple):
    """By set."""

    sketches: Sketches
    sizes: Integers
    near: Flags
    alike: Integers  # the first that has the same people
    known: Flags  # the history has it already, or it is too small for any figure


@dataclass
class History:
    """For one analysis. Every party names what it adds alike, so that later they can add up their parts."""

    folder: Path | None
    sketcher: Sketcher
    pool: Pool
    run: str
    rounded: bool = False  # something was near an earlier analysis's
    unsaved: dict[str, Earlier] = field(default_factory=dict)  # of earlier analyses that ran beside this one
    added: dict[str, Earlier] = field(default_factory=dict)
    _asked: list[tuple[Sketches, int]] = field(default_factory=list)

    def near(self, records: dict[str, Earlier]) -> list[list[bool]]:
        """Which of the sets that were compared come close to one of these."""
        if not records:
            return [[False] * len(sketches.people) for sketches, _ in self._asked]
        other = History(None, self.sketcher, self.pool, self.run, unsaved=records)
        found = self.pool.together(*(partial(other.compare, *own) for own in self._asked))
        return [each.near.tolist() for each in found]

    def _records(self) -> tuple[dict[str, Earlier], bool]:
        """This party's, and whether every party has the same ones, as is usual."""
        with keeping():
            records = {path.stem: _read(path) for path in (self.folder.glob("*.npz") if self.folder else ())}
        records |= self.unsaved | self.added
        own = np.array([1, xxhash.xxh3_64_intdigest(json.dumps(sorted(records)).encode()) >> 12])
        parties, total = self.pool.sum(own)
        return records, bool(total == parties * own[1])

    def _candidates(
        self, records: dict[str, Earlier], everyones: bool, sizes: Integers, least: int
    ) -> dict[str, tuple[Earlier | None, Integers, Integers]]:
        """The earlier sets of about these sizes that any party has: by record, their places and sizes."""
        every = np.concatenate([sizes[:0], *(record.sizes for record in records.values())])
        starts = starts_of(np.array([len(record.sizes) for record in records.values()], np.int64))
        close = np.unique(_close(every, np.unique(sizes), least)[0])
        own = {
            name: ((places - start).tolist(), every[places].tolist())
            for name, start, places in zip(
                records, starts, np.split(close, close.searchsorted(starts[1:])), strict=False
            )
            if len(places)
        }
        if not everyones and isinstance(self.pool, MaskedPool):
            shared = map(json.loads, self.pool.share(json.dumps(own).encode()))
            own = {name: found for theirs in shared for name, found in theirs.items()}
        return {name: (records.get(name), *map(np.array, own[name])) for name in sorted(own)}  # type: ignore[misc]

    def compare(self, sketches: Sketches, least: int, exact: Flags | bool = False) -> Compared:
        """Those that are otherwise `exact` also count as earlier than the ones after them."""
        self._asked.append((sketches, least))
        weights = (hashed(self.sketcher.salt, np.arange(BUCKETS)) >> 44).astype(np.int64)
        prints = hashed(*(sketches.sums[:4] @ weights)) >> 24
        pooled, (records, everyones) = self.pool.together(
            partial(self.pool.sum, np.array([sketches.people, prints.astype(np.int64)])), self._records
        )
        firsts, alike = np.unique(pooled, axis=1, return_index=True, return_inverse=True)[1:]
        sizes, alike = pooled[0], firsts[alike.ravel()]
        new = np.sort(firsts[sizes[firsts] >= least])
        sets, own, elsewhere = [new[:0]], [np.zeros((3, 0), np.int64)], [new[:0]]
        for record, places, their_sizes in self._candidates(records, everyones, sizes[new], least).values():
            here, there = _close(sizes[new], their_sizes, least)
            sets.append(here := new[here])
            # Those of a party that took part then, and does not now, all count as gone.
            elsewhere.append(their_sizes[there])
            if record:
                before = record.sketches
                own.append(sketches.differing(here, before, places[there]) - before.people[places[there]])
            else:
                own.append(np.tile(sketches.people[here], (3, 1)))
        shown = np.isin(np.arange(len(sizes)), alike[np.broadcast_to(exact, sizes.shape)])
        later, earlier = (new[side] for side in _close(sizes[new], sizes[new], least))
        later, earlier = (side[(earlier < later) & shown[earlier]] for side in (later, earlier))
        gaps = self.pool.sum(np.hstack([*own, sketches.differing(later, sketches, earlier)]))
        each = np.concatenate([*sets, later])
        gaps[:, : len(each) - len(later)] += np.concatenate(elsewhere)
        # In a small set, that all have other values could pass for a few.
        limits = np.array([np.full(len(each), least)] * 2 + [np.minimum(least, sizes[each] // 2)])
        close, within = np.split(((gaps > 0) & (gaps < limits)).any(axis=0), [old := len(each) - len(later)])
        near, known = np.zeros(len(sizes), np.bool_), sizes < least
        near[each[:old][close]] = known[each[:old][~gaps[:, :old].any(axis=0)]] = True
        self.rounded |= bool(near.any())
        for one, other in zip(later[within].tolist(), earlier[within].tolist(), strict=True):
            near[one] |= not near[other]
        return Compared(sketches, sizes, near[alike], alike, known[alike])

    def add(self, found: Compared, exact: Flags | bool) -> None:
        if len(sets := np.unique(found.alike[exact & ~found.known])):
            self.added[f"{self.run}-{len(self.added)}"] = Earlier(
                found.sketches.take(sets), found.sizes[sets]
            )

    def save(self) -> None:
        assert self.folder
        for name, (sketches, sizes) in self.added.items():
            file = io.BytesIO()
            arrays = {"format": FORMAT, "sizes": sizes, **sketches._asdict()}
            np.savez_compressed(file, allow_pickle=False, **arrays)
            with keeping():
                write_whole(self.folder / f"{name}.npz", file.getvalue())
