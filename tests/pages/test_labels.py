"""Labels get codes in order of appearance, and take little memory however many there are."""

import gc
import shutil
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import cluster
from unpooled.protocol.errors import StorageError
from unpooled_worker.disk import Spill
from unpooled_worker.sources import Source, read
from unpooled_worker.sources.arrays import labels_of, strings
from unpooled_worker.sources.blocks import Decoder
from unpooled_worker.sources.codes import Codebook
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.page_files import fetch, write
from unpooled_worker.storage.shard import Shard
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


@pytest.mark.parametrize("harm", [b"", b"\1" * 100_000], ids=["emptied", "overwritten"])
async def test_labels_come_back_when_their_file_is_damaged(harm):
    async with cluster([pd.DataFrame({"x": ["a", "b", "b"], "n": [1, 2, 3]})]) as running:
        for _ in range(2):
            for data in running.data, running.data.filter("n > 0"):
                assert (await data.describe())["x"]["levels"] == {"a": 1, "b": 2}
            for manifest in running.folder.rglob("manifest"):
                manifest.write_bytes(harm)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's mappings from /proc")
async def test_no_view_keeps_the_space_of_a_deleted_cache():
    async with cluster([pd.DataFrame({"x": ["a", "b", "b"], "n": [1, 2, 3]})]) as running:
        for least in range(3):
            await running.data.filter(f"n > {least}").describe()
        shutil.rmtree(cache := running.folder / "cache")
        await running.data.describe()
        gc.collect()
        mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(cache) in line]
        assert mapped and not [line for line in mapped if "deleted" in line]


def test_each_version_of_a_studys_manifest_opens_and_a_later_one_is_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("n,x\n1,é\n2,b\n", "utf-8")
    source = Source.at(path)
    shard = loaded(source, tmp_path, 1, lambda _: None)
    manifest = fetch(tmp_path / "manifest")
    write(tmp_path / "manifest", replace(manifest, facts=manifest.facts | {"format": 3}))
    with pytest.raises(StorageError, match="later release"):
        Shard.open(source, tmp_path, Engine(1))
    del manifest.facts["format"]
    manifest.facts["table"]["columns"][1]["labels"] = ["é", "b"]
    write(tmp_path / "manifest", replace(manifest, arrays=shard.pages.summary.arrays()))
    assert Shard.open(source, tmp_path, Engine(1)).table == shard.table


async def test_letter_case_is_merged_past_the_labels_that_have_codes(tmp_path):
    cells = [["Yes"], ["yes"], [*(f"N{at}" for at in range(100_001)), "YES"]]
    for rank, own in enumerate(cells):
        pd.DataFrame({"x": own, "n": 1}).to_csv(tmp_path / f"{rank}.csv", index=False)
        (tmp_path / f"{rank}.toml").write_text(f'path = "{rank}.csv"\nletter_case = "merge"')
    async with cluster(sorted(tmp_path.glob("*.toml"))) as running:
        assert await running.data.filter("x = 'yes'").count(columns="n") == 3


def test_a_page_of_long_free_text_ends_early(tmp_path):
    notes = [f"{at:.>4000}" for at in range(8000)]
    pd.DataFrame({"note": notes}).to_parquet(path := tmp_path / "notes.parquet")
    blocks = []
    (column,) = read(Source.at(path), blocks.append, {}, block_values=50_000, threads=1).columns
    assert max(block.exact.nbytes for block in blocks if block.exact) < 6e6  # the late notes have 16 MB
    decode = Decoder(column, pa.string())
    assert [note for block in blocks for note in decode(block.values[0], block.exact).to_pylist()] == notes
