"""Labels get codes in order of appearance, and take little memory however many there are."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import cluster
from unpooled.protocol.errors import StorageError
from unpooled_worker.disk import Spill
from unpooled_worker.sources import Source
from unpooled_worker.sources.arrays import labels_of, strings
from unpooled_worker.sources.codes import Codebook
from unpooled_worker.tables.survey import loaded


def coded(book, cells):
    """With the spellings as a slice of a longer array, as a reader may have them."""
    places, spellings = pd.factorize(np.array(cells[::-1], object))
    spellings = labels_of(strings(["before", *spellings])[1:])
    return book.encode(spellings, places[::-1].astype(np.int32), places[::-1] >= 0).tolist()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(
        st.lists(st.none() | st.text("aé😀 ", max_size=4) | st.just("x" * 300), max_size=400), max_size=4
    )
)
def test_codes_follow_the_order_of_appearance(batches):
    book, expected = Codebook(Spill(None)), {}
    for cells in batches:
        codes = [np.nan if cell is None else expected.setdefault(cell, len(expected)) for cell in cells]
        np.testing.assert_array_equal(coded(book, cells), codes)
    assert [*book.labels] == [*expected] and not book.full


@pytest.mark.parametrize(
    ("count", "spelling"), [(100_000, "n{}"), (16, "{:é>1048576}")], ids=["labels", "characters"]
)
def test_one_label_past_the_limit_fills_the_book(tmp_path, count, spelling):
    book, cells = Codebook(Spill(tmp_path)), [*map(spelling.format, range(count))]
    assert coded(book, cells) == coded(book, cells) == [*range(count)] and not book.full
    assert coded(book, [cells[2], "z", cells[3]]) == [2, 0, 0] and book.full
    assert [*book.labels] == cells and not [*tmp_path.iterdir()]


def test_a_disk_that_fails_is_named(tmp_path):
    with pytest.raises(StorageError, match="FEDERATED_CACHE_DIR"):
        coded(Codebook(Spill(tmp_path / "gone")), ["x" * 2**20])


def many_labels():
    return pd.DataFrame({name: [f"{name}{at:0>200}" for at in range(10_000)] for name in "abcdef"})


def test_a_shard_does_not_hold_its_labels_in_memory(tmp_path):
    (frame := many_labels()).to_parquet(path := tmp_path / "a.parquet")
    loaded(Source.at(path), tmp_path, 1, lambda _: None)  # and with it, the libraries
    tracemalloc.start()
    try:
        shard = loaded(Source.at(path), tmp_path, 1, lambda _: None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5e6  # the labels' text alone has 12 MB
    assert {column.name: [*column.labels] for column in shard.table.columns} == frame.to_dict("list")


async def test_labels_in_use_do_not_follow_their_file():
    async with cluster([frame := many_labels().assign(n=1)]) as running:
        await running.data.schema()
        manifest = next(running.folder.glob("cache/pages/*/*/manifest"))
        manifest.write_bytes(b"")
        assert await running.data.count(columns="n", where={"f": frame.f[9000]}) == 1


async def test_letter_case_is_merged_past_the_labels_that_have_codes(tmp_path):
    cells = [["Yes"], ["yes"], [*(f"N{at}" for at in range(100_001)), "YES"]]
    for rank, own in enumerate(cells):
        pd.DataFrame({"x": own, "n": 1}).to_csv(tmp_path / f"{rank}.csv", index=False)
        (tmp_path / f"{rank}.toml").write_text(f'path = "{rank}.csv"\nletter_case = "merge"')
    async with cluster(sorted(tmp_path.glob("*.toml"))) as running:
        assert await running.data.filter("x = 'yes'").count(columns="n") == 3
