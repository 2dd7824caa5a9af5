"""What cannot fit FEDERATED_MEMORY_LIMIT is refused before the work, and wide files are read within it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster import cluster
from unpooled.protocol.errors import LimitError
from unpooled_worker.analyses.boost.cuts import CutFinder
from unpooled_worker.sources.job import Job
from unpooled_worker.sources.parquet import parquet_batches
from unpooled_worker.sources.source import Source


def decoded(path, kept):
    """The batches, and the most that Arrow held while it made them."""
    job, before, batches, most = (
        Job(Source.at(path, "rows"), path, 1000, 1, print, {}),
        pa.total_allocated_bytes(),
        [],
        0,
    )
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**16) as file:
        for batch in parquet_batches(file, kept, 5000, job):
            most = max(most, pa.total_allocated_bytes() - before)
            batches.append(batch.to_pandas().copy())
    return pd.concat(batches, ignore_index=True), most


def test_a_wide_file_is_decoded_in_bands_with_the_same_rows(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(45_000, 60))).add_prefix("x")
    frame.insert(20, "ward", pd.Categorical(rng.choice(["a", "b", None], len(frame))))
    frame.insert(50, "day", pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index % 7, "D"))
    frame.to_parquet(path := tmp_path / "wide.parquet", row_group_size=40_000)
    found, most = decoded(path, [*range(1, 62)])
    pd.testing.assert_frame_equal(found, frame.iloc[:, 1:])
    assert most < 15e6  # the columns' dictionaries alone take 19 MB


@pytest.mark.parametrize(
    "notes",
    [
        ["a" * 5000, "b" * 5000] * 2500,
        [None] * 1000 + ["a" * 5000, "b" * 5000] * 2000,
        ["short"] * 200 + [f"{at:5000}" for at in range(4800)],
        [None] * 128 + ["none"] * 872 + ["a" * 5000, "b" * 5000] * 2000,
    ],
    ids=["repeated", "after empty rows", "after short ones", "repeated after both"],
)
def test_long_texts_come_in_small_batches(tmp_path, notes):
    pq.write_table(pa.table({"note": notes}), path := tmp_path / "long.parquet")
    with pq.ParquetFile(path) as file:
        batches = [*parquet_batches(file, [0], 5000, Job(Source.at(path, "rows"), path, 1000, 1, print, {}))]
    assert sum(map(len, batches)) == 5000 and max(batch.nbytes for batch in batches) < 5e6


def test_a_large_dictionary_does_not_make_the_batches_small(tmp_path):
    ids = pd.Categorical([f"patient-{at:012d}" for at in range(50_000)])
    pd.DataFrame({"id": ids}).to_parquet(path := tmp_path / "ids.parquet")
    with pq.ParquetFile(path) as file:
        job = Job(Source.at(path, "rows"), path, 1000, 1, print, {})
        assert [*map(len, parquet_batches(file, [0], 25_000, job))] == [25_000] * 2


async def test_what_cannot_fit_is_refused_and_less_of_it_is_served(monkeypatch):
    monkeypatch.delattr(CutFinder, "cut")
    rng, names = np.random.default_rng(0), [f"x{at}" for at in range(150)]
    frame = pd.DataFrame(rng.random((9000, 150)), columns=names)
    frame = frame.assign(g=frame.index % 1000, arm=frame.index % 60, y=frame.index % 7 > 0)
    frame = frame.assign(**{f"id{at}": frame.index.map("n{}".format) for at in range(10)})
    async with cluster([frame], memory_limit="16MB") as running:
        data = running.data
        refused = {
            "the answer": lambda: data.quantile([*np.linspace(0, 1, 101)], columns=names[:50], by="g"),
            "counting the levels": lambda: data.describe(columns=[*frame][-10:]),
            "the matrix": lambda: data.corr(columns=names),
            "the curves": lambda: data.survival("Surv(x0, y) ~ arm"),
            "histograms of up to": lambda: data.boost("y", columns=names),
        }
        for what, ask in refused.items():
            with pytest.raises(LimitError, match=f"{what} .*FEDERATED_MEMORY_LIMIT"):
                await ask()
        found = (await data.corr(columns=names[:20])).to_pandas()
        np.testing.assert_allclose(found, frame[names[:20]].corr(), atol=1e-12)


@pytest.mark.parametrize("sparse", [False, True])
async def test_a_table_too_wide_to_boost_is_refused_though_a_page_has_few_rows(monkeypatch, tmp_path, sparse):
    monkeypatch.delattr(CutFinder, "cut")
    values, path = (
        np.random.default_rng(0).random((60, 2000)),
        tmp_path / f"wide.{'svm' if sparse else 'npy'}",
    )
    if sparse:
        pairs = (" ".join(f"{at}:{value:.4f}" for at, value in enumerate(row, 1)) for row in values)
        path.write_text("".join(f"{at} {line}\n" for at, line in enumerate(pairs)))
    else:
        np.save(path, values)
    async with cluster([path], memory_limit="16MB", page_values=8000) as running:
        with pytest.raises(LimitError, match="histograms of up to"):
            await running.data.boost("label" if sparse else "c1")


async def test_a_table_that_fits_is_boosted_though_one_partys_rows_would_not():
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame(values).add_prefix("x")
        for values in (rng.normal(size=(300, 200)), np.zeros((5000, 200)))
    ]
    async with cluster(frames, memory_limit="16MB") as running:
        model = await running.data.boost("x0", trees=1)
    assert len(model.features) == 199
