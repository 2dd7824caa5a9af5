"""Parties may spell one value differently. What is surely the same is merged; letter case is found out."""

from functools import partial

import numpy as np

from unpooled.exact.pool import MaskedPool
from unpooled.protocol.types import LABELLED
from unpooled_worker.aggregates.tally import item_bits, tally
from unpooled_worker.arrays import Integers
from unpooled_worker.pages import Watch
from unpooled_worker.sources import Column, Contents
from unpooled_worker.storage.derived import Change, DerivedShards, recoded
from unpooled_worker.storage.shard import Shard

from .schema import ABSENT, Columns

_MAX_COMPARED = 2000  # labels of one column at one party


def case_clashes(pool: MaskedPool, columns: Columns, table: Contents, slots: Integers, most: int) -> set[int]:
    """The columns with a word that no spelling is common to, among the parties that have it.

    Genotypes such as AA and Aa are no clash, since the same parties have both.
    """
    if "text" not in columns.holds or pool.group.world_size == 1:
        return set()
    places, words, spellings = [], [], []
    for place, column in zip(columns.places[pool.group.rank].tolist(), table.columns, strict=True):
        if (
            column.holds == "text"
            and slots[place] != ABSENT
            and len(column.labels or ()) <= min(most, _MAX_COMPARED)
        ):
            cased = [label for label in column.labels or () if label.lower() != label.upper()]
            # The empty spelling counts the parties that have the word at all.
            pairs = [(label.lower(), label) for label in cased] + [(w, "") for w in {*map(str.lower, cased)}]
            places += [place] * len(pairs)
            words += [f"{place} {word}".encode() for word, _ in pairs]
            spellings += [f"{place} {label}".encode() for _, label in pairs]
    if not (total := int(pool.sum(np.array([len(places)]))[0])):
        return set()
    bits = item_bits(pool.group.world_size)
    tags = [pool.tags(texts)[:, 0] >> 64 - bits for texts in (words, spellings)]
    items = np.array([np.array(places, np.uint64), *tags])
    (place, word, _), holders, _ = tally(pool, items, np.ones(len(places), np.int64), total, bits)
    firsts = np.flatnonzero(np.append(True, word[1:] != word[:-1]))
    everyone = np.repeat(np.maximum.reduceat(holders, firsts), np.diff([*firsts, len(word)]))
    return set(place[firsts[np.add.reduceat(holders == everyone, firsts) < 2]].tolist())


def case_clash(name: str) -> str:
    return (
        f"the parties write labels of the column {name!r} in different letter case. A party can state "
        f'letter_case = "merge" or "keep" in its source\'s TOML file, or a view can derive lower({name})'
    )


def _respells(change: Change, column: Column) -> bool:
    if not change.whole and not change.folded:
        return False
    return column.many or any(change.respelled(label) != label for label in column.labels or ())


def conformed(
    shard: Shard, columns: Columns, rank: int, folded: set[int], derived: DerivedShards, watch: Watch
) -> Shard:
    """The shard itself or, where its doubles mean something else than the other parties', a copy."""
    changes: dict[int, Change] = {}
    for at, (place, column) in enumerate(
        zip(columns.places[rank].tolist(), shard.table.columns, strict=True)
    ):
        holds = columns.holds[place]
        if column.holds in (holds, "nothing") and place not in folded and place not in columns.whole:
            continue
        retyped = column.holds not in (holds, "nothing") and (
            column.labelled or holds in LABELLED or column.holds == "single"
        )
        change = Change(holds, place in columns.whole, place in folded)
        if place not in columns.faults and (retyped or _respells(change, column)):
            changes[at] = change
    if not changes:
        return shard
    return derived.shard([shard], changes, partial(recoded, shard, changes), watch)
