from collections import Counter

import numpy as np
import pandas as pd
import pytest

from cluster import cluster
from unpooled.exact.pool import Pool
from unpooled_worker.aggregates import tally as tallies


class Beside(Pool):
    """Adds the table of a second party, which is made in the same way."""

    def __init__(self, *other):
        self.other, self.rounds = other, 0

    def sum(self, integers):
        items, counts, most_items, bits = self.other
        table = tallies._Table(len(items), most_items, bits, self.rounds)
        table.add(*table.entries(items, counts.astype(np.uint64)))
        self.rounds += 1
        return integers + table.cells


@pytest.mark.parametrize(("size", "most_count"), [(1, 1), (64, 3), (4096, 2), (4096, 2**31), (2**16, 1000)])
def test_a_full_table_gives_back_every_item_in_one_round(size, most_count):
    chance, bits = np.random.default_rng(size), tallies.item_bits(2 * most_count)
    items = chance.integers(0, 1 << bits, (3, size), np.uint64)
    items[0] %= 7
    own, other = items[:, : 2 * size // 3], items[:, size // 3 :]
    own_counts, other_counts = (chance.integers(1, most_count + 1, part.shape[1]) for part in (own, other))
    expected = Counter(dict(zip(map(tuple, own.T.tolist()), own_counts.tolist(), strict=True)))
    expected.update(dict(zip(map(tuple, other.T.tolist()), other_counts.tolist(), strict=True)))

    pool = Beside(other, other_counts, max(size, 64), bits)
    found, counts, places = tallies.tally(pool, own, own_counts, size, bits)
    assert [*zip(map(tuple, found.T.tolist()), counts.tolist(), strict=True)] == sorted(expected.items())
    assert (found[:, places] == own).all() and pool.rounds == 1


def test_items_that_share_all_their_cells_are_parted_in_another_round():
    bits = tallies.item_bits(10)
    candidates = np.random.default_rng(0).integers(0, 1 << bits, (1, 100_000), np.uint64)
    table = tallies._Table(1, 64, bits, 0)
    hashes = table.entries(candidates, np.ones(candidates.size, np.uint64))[1]
    cells = np.array([table.places(hashes, part) for part in range(4)])
    _, twins, sizes = np.unique(cells, axis=1, return_inverse=True, return_counts=True)
    one, two = candidates[:, twins == sizes.argmax()].T[:2, None]

    pool = Beside(two, np.array([5]), 64, bits)
    found, counts, (place,) = tallies.tally(pool, one, np.array([3]), 2, bits)
    assert (found[0, place], counts[place], counts.sum(), pool.rounds) == (one.item(), 3, 8, 2)


async def test_many_long_labels_go_in_blocks(monkeypatch):
    monkeypatch.setattr("unpooled_worker.aggregates.tally._BLOCK_ITEMS", 256)
    monkeypatch.setattr("unpooled_worker.aggregates.texts._WORDS_AT_ONCE", 1000)
    monkeypatch.setattr("unpooled_worker.disclosure.release._BATCH_FIGURES", 1)
    rng = np.random.default_rng(0)
    names = [f"n{at}" + "é" * (at % 40) for at in range(900)]
    table = pd.DataFrame(
        {"a": rng.choice(names, 3000), "b": rng.choice(names[:3], 3000), "g": np.arange(3000) % 2}
    )
    async with cluster([table[:1500], table[1500:2990], table[2990:]]) as running:
        found = await running.data.describe(by="g", columns=["a", "b"])
    for group, rows in table.groupby("g"):
        for name in "ab":
            assert found[group].columns[name]["levels"] == rows[name].value_counts().to_dict()
