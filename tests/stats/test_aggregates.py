import copy
import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from pooled import exact_moments, exact_sum, shards

import unpooled
from cluster import cluster

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NUMPY = {
    "sum": np.nansum,
    "sumsq": lambda x, axis: np.nansum(x * x, axis),
    "count": lambda x, axis: (~np.isnan(x)).sum(axis),
    "min": np.nanmin,
    "max": np.nanmax,
    "mean": np.nanmean,
    "var": lambda x, axis: np.nanvar(x, axis, ddof=1),
    "std": lambda x, axis: np.nanstd(x, axis, ddof=1),
}


def table():
    chance = np.random.default_rng(1)
    values = chance.normal(3, 2, (60, 7)) * 10.0 ** chance.integers(-2, 3, 7)
    values[chance.random(values.shape) < 0.15] = np.nan
    values[chance.random(values.shape) < 0.2] = 0
    values[5], values[6, 1:], values[:20, 2], values[:, 4] = np.nan, np.nan, np.nan, np.nan
    return values


def blocks(folder, values, ranges):
    paths = []
    for number, (rows, columns) in enumerate(ranges):
        np.save(folder / f"{number}.npy", values[slice(*rows), slice(*columns)])
        paths.append(folder / f"{number}.toml")
        paths[-1].write_text(f'path = "{number}.npy"\nsplit = "blocks"\nrows = {rows}\ncolumns = {columns}')
    return paths


def sparse(folder, values, parties):
    """MatrixMarket files. They have no missing values."""
    paths = [folder / f"{rank}.mtx" for rank in range(len(parties))]
    for path, part in zip(paths, parties, strict=True):
        entries = [f"{i + 1} {j + 1} {float(part[i, j])!r}" for i, j in zip(*part.nonzero(), strict=True)]
        banner = "%%MatrixMarket matrix coordinate real general"
        path.write_text("\n".join([banner, f"{len(part)} {part.shape[1]} {len(entries)}", *entries]))
    return paths


async def check_all(data, values):
    for name, reference in NUMPY.items():
        for axis in (None, 0, 1):
            with warnings.catch_warnings(action="ignore"):
                expected = reference(values, axis)
            got = await getattr(data, name)(axis)
            np.testing.assert_allclose(got, expected, rtol=1e-12, err_msg=f"{name}, axis {axis}")
    assert await data.sum() == math.fsum(values[~np.isnan(values)])
    assert (await data.sum(0)).tolist() == [exact_sum(column) for column in values.T]
    shares = [0, 0.1, 1 / 3, 0.5, 0.999, 1]
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(await data.quantile(shares), np.nanquantile(values, shares, axis=0))


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_every_aggregate_matches_numpy(split):
    async with cluster(shards(table(), split, 3), split=split, page_values=40) as running:
        await check_all(running.data, table())


async def test_blocks_are_placed_by_their_ranges_not_by_rank(tmp_path):
    ranges = [([25, 60], [0, 3]), ([10, 60], [3, 7]), ([0, 25], [0, 3]), ([0, 10], [3, 7])]
    async with cluster(blocks(tmp_path, table(), ranges), page_values=40) as running:
        await check_all(running.data, table())


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_absent_entries_of_sparse_files_count_as_zero(tmp_path, split):
    values = np.nan_to_num(table())
    async with cluster(
        sparse(tmp_path, values, shards(values, split, 3)), split=split, page_values=40
    ) as running:
        await check_all(running.data, values)


async def test_libsvm_parties_of_different_widths(tmp_path):
    for name, text in {"a": "1 1:2 2:-3\n0 2:5\n", "b": "1 1:1 4:7\n"}.items():
        (tmp_path / f"{name}.svm").write_text(text)
    async with cluster([tmp_path / "a.svm", tmp_path / "b.svm"]) as running:
        assert list((await running.data.schema()).columns) == ["label", "c1", "c2", "c3", "c4"]
        await check_all(running.data, np.array([[1, 2, -3, 0, 0], [0, 0, 5, 0, 0], [1, 1, 0, 0, 7.0]]))


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_cancellation_across_parties_costs_nothing(split):
    values = np.array([[1e17, 1, -1e17, 0.25], [3, 1e-9, 2, 1e300], [-1e17, 0.5, 1e17, -1e300]])
    async with cluster(shards(values, split, 2), split=split) as running:
        assert await running.data.sum() == math.fsum(values.ravel())
        assert (await running.data.sum(0)).tolist() == [math.fsum(column) for column in values.T]
        assert (await running.data.sum(1))[0] == 1.25
        assert (await running.data.var(0)).tolist() == [exact_moments(column)[1] for column in values.T]


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_infinities(split):
    values = np.array([[np.inf, 1, np.inf], [2, -np.inf, -np.inf], [3, 4, 5]])
    async with cluster(shards(values, split, 2), split=split) as running:
        for name in ("sum", "sumsq", "mean", "min", "max", "var"):
            for axis in (None, 0, 1):
                expected = (
                    getattr(np, name)(values, axis) if name in ("sum", "mean") else NUMPY[name](values, axis)
                )
                np.testing.assert_allclose(await running.data.aggregate(name, axis), expected, err_msg=name)
        np.testing.assert_array_equal(await running.data.quantile(0.75), [np.inf, 2.5, np.inf])


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_chosen_columns_come_in_the_order_asked(split):
    async with cluster(shards(table(), split, 3), split=split) as running:
        sums = await running.data.sum(0, columns=["C7", "c1"])
        assert sums.columns == ["c7", "c1"]
        assert sums.tolist() == [exact_sum(table()[:, 6]), exact_sum(table()[:, 0])]
        assert list((await running.data.describe(columns="c2")).columns) == ["c2"]
        np.testing.assert_allclose(
            await running.data.sum(1, columns=["c2", "c3"]), np.nansum(table()[:, 1:3], 1)
        )
        assert await running.data.max(columns="c1") == np.nanmax(table()[:, 0])
        with pytest.raises(unpooled.UsageError, match="no column 'c8'"):
            await running.data.sum(columns=["c8"])


async def test_text_is_counted_but_not_summed():
    async with cluster(["n,ward\n1,x\n2,y\n", "ward,N\nz,4\n,8\n"]) as running:
        sums = await running.data.sum(0)
        assert sums[0] == 15 and np.isnan(sums[1]) and "text" in sums.withheld["ward"]["sum"]
        assert (await running.data.count(0)).tolist() == [4, 3]
        assert await running.data.mean() == 15 / 4
        assert (await running.data.sum(1)).tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([([0, 40], [0, 7]), ([30, 60], [0, 7])], r"p0 and p1 overlap in rows \[30, 40\]"),
        ([([0, 20], [0, 7]), ([30, 60], [0, 7])], r"gap.*rows \[20, 30\].*p0, p1"),
        ([([0, 60], [0, 3]), ([0, 60], [4, 7])], r"gap.*columns \[3, 4\].*p0, p1"),
        ([([0, 60], [0, 3]), ([0, 50], [3, 7])], r"gap.*rows \[50, 60\].*p1"),
        ([([0, 30], [0, 7]), ([30, 70], [0, 7])], r"p1 states rows = \[30, 70\] but has 30"),
    ],
)
async def test_blocks_that_do_not_tile(tmp_path, ranges, message):
    async with cluster(blocks(tmp_path, table(), ranges)) as running:
        with pytest.raises(unpooled.DataError, match=message):
            await running.data.sum()


@pytest.mark.parametrize(
    ("parts", "split", "message"),
    [
        (["a\n1\n", "a\n2\n", "a\n3\n"], ["rows", "columns", "rows"], "rows at p0, p2; columns at p1"),
        (["a\n1\n2\n", "b\n2\n"], "columns", "2 rows at p0; 1 rows at p1"),
        (["a\n1\n", "A\n2\n"], "columns", "p0 and p1 both have a column 'A'"),
        (["a,b\n1,2\n", "a\n2\n"], "rows", "p1 lacks the column 'b'"),
        (
            ["a,b\n1,2\n", "a,b\n2,\n3,x\n"],
            "rows",
            r"'b' holds numbers at p0 \(line 2\) but text at p1 \(line 3\)",
        ),
        (["a,b\n1,2\n", "a,b\n1,2\n3,4\n5,secret\n"], "rows", "p1: data-p1.csv, column 'b', line 4"),
    ],
)
async def test_shards_that_do_not_fit_name_their_parties(parts, split, message):
    async with cluster(parts, split=split) as running:
        for _ in range(2):
            with pytest.raises(unpooled.DataError, match=message) as caught:
                await running.data.describe()
            assert "secret" not in str(caught.value)


async def test_a_party_that_lacks_the_dataset_is_named():
    async with cluster({"data": ["a\n1\n"] * 3, "other": ["a\n1\n", None, None]}) as running:
        with pytest.raises(unpooled.DataError, match="'other' is not served by p1, p2"):
            await running.federation.dataset("other")
        with pytest.raises(unpooled.DataError, match="p1, p2: the dataset 'other' is not served"):
            await unpooled.Dataset(running.federation, "other").sum()


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_per_row_variance_far_from_zero(split):
    values = np.array([[0.1, 0.1, 0.1], [1e16, 1e16 + 2, 1e16 + 2]])
    async with cluster(shards(values, split, 2), split=split) as running:
        assert (await running.data.var(1)).tolist() == pytest.approx([0, 4 / 3], rel=1e-15, abs=0)


async def test_text_that_is_named_is_not_taken_for_zero():
    async with cluster(["n,ward\n1,x\n2,x\n"]) as running:
        for axis in (None, 1):
            with pytest.raises(unpooled.UsageError, match="'ward' holds text"):
                await running.data.sum(axis, columns="ward")
        sums = await running.data.sum(0)
    assert not np.sort(sums).columns and not np.partition(sums, 0).columns
    for same in (sums.copy(), copy.deepcopy(sums), pickle.loads(pickle.dumps(sums))):
        assert same.to_dict() == sums.to_dict()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["a\n1\n", ""], "p1: data-p1.csv: the file is empty"),
        (["a,b\n1,2\n", "5,6\n7,8\n"], "p1 has no header"),
        (["who,what\nx,y\nx,y\n", "Secret,Illness\nx,y\nx,y\n"], "no column name in common"),
        (["name,age\r\r\nSecret,unknown\r\r\nx,3\r\r\ny,4\r\r\nz,5\r\r\n"], "a word among numbers"),
        (["name,age\n\nSecret,unknown\nx,3\ny,4\n"], "a word among numbers"),
        (["Secret,unknown,?\nx,3,4\ny,4,5\n"], "a word among numbers"),
    ],
)
async def test_a_record_is_not_quoted_as_a_header(parts, message):
    async with cluster(parts) as running:
        with pytest.raises(unpooled.DataError, match=message) as caught:
            await running.data.describe()
        assert "Secret" not in str(caught.value)


async def test_codes_saved_as_text_do_not_become_numbers(tmp_path):
    pd.DataFrame({"postcode": ["90210", "01234"]}).to_parquet(tmp_path / "a.parquet")
    async with cluster([tmp_path / "a.parquet"]) as running:
        assert (await running.data.describe())["postcode"]["levels"] == {"01234": 1, "90210": 1}
