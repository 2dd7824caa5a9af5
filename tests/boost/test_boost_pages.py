"""Cut points and gradient index pages, against numpy on the pooled rows."""

import numpy as np
import pytest
from boost_helpers import dealt, margins, peer, table, trees_of

from cluster import cluster
from unpooled_worker.analyses.boost import cuts, sample
from unpooled_worker.arrays import owners
from unpooled_worker.pages import ROWS
from unpooled_worker.storage.page_files import load

__all__ = ["margins"]


def awkward(rows=4000):
    """Ties, gaps, a heavy extreme, doubles that are one float32, and values past its range. Then a label."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 7))
    x[:, 1] = np.where(random.random(rows) < 0.8, 0, np.abs(x[:, 1]))
    x[:, 2] = np.where(random.random(rows) < 0.3, np.nan, x[:, 2].round(1))
    x[:, 3] = 1 + random.integers(1000, size=rows) * 2.0**-27
    x[:, 4] *= 10.0 ** random.integers(-60, 60, size=rows)
    x[:, 5] = np.where(random.random(rows) < 0.1, np.nan, x[:, 5])
    x[:, 6] += np.nan_to_num(x[:, :3]).sum(axis=1)
    return x


def as_libsvm(folder, shards):
    paths = [folder / f"{rank}.svm" for rank in range(len(shards))]
    for path, shard in zip(paths, shards, strict=True):
        rows = shard.tolist()
        path.write_text(
            "".join(f"{r[-1]} {' '.join(f'{i}:{v}' for i, v in enumerate(r[:-1], 1) if v)}\n" for r in rows)
        )
    return paths


def rounded(values):
    largest = np.finfo(np.float32).max
    return values.clip(-largest, largest).astype(np.float32)


def expected_cuts(column, weights, bins):
    present = ~np.isnan(column)
    values, inverse = np.unique(rounded(column[present]), return_inverse=True)
    if len(values) > bins + 1:
        ends = np.cumsum(np.bincount(inverse, weights[present])).astype(np.int64)
        ranks = ends[0] + (ends[-2] - ends[0]) * np.arange(1, bins) // bins
        values = np.unique([values[0], *values[ends.searchsorted(ranks, "right")], values[-1]])
    return values[1:bins]


@pytest.fixture
def samples(monkeypatch):
    """Each party's sample, with the bins of each round."""
    seen, rebin = [], sample.Sample.rebin
    monkeypatch.setattr(
        sample.Sample, "rebin", lambda self, bins: (seen.append((self, bins)), rebin(self, bins))
    )
    return seen


@pytest.mark.parametrize(("sparse", "bins"), [(False, 256), (False, 20), (True, 50)])
async def test_the_index_is_the_row_pages_binned_at_the_pooled_quantiles(sparse, bins, samples, tmp_path):
    x = np.nan_to_num(awkward()) if sparse else awkward()
    shards = np.split(x, [5, 1000])
    async with cluster(as_libsvm(tmp_path, shards) if sparse else shards, page_values=4000) as running:
        await running.data.boost("label" if sparse else "c7", max_bin=bins, trees=1)
        wanted = [expected_cuts(column, np.ones(len(x)), bins) for column in x.T[:-1]]
        assert len(samples) == 3
        for own, found in samples:
            np.testing.assert_array_equal(found.cuts, np.concatenate(wanted))
            pages = own.rows.pages
            for number, index in enumerate(pages.map(own._kind, lambda page: page, watch=lambda *_: None)):
                page = load(ROWS, pages.folder, number)
                values, binned = np.zeros((page.rows, 10)), np.tile(own.index.zeros, (page.rows, 1))
                if sparse:
                    values[owners(page.starts), page.arrays["indices"]] = page.values
                    cells = index.arrays["indices"]
                    features = owners(found.starts)[cells]
                    binned[owners(index.starts), features] = cells - found.starts[features]
                else:
                    values, binned = page.arrays["values"], index.arrays["bins"].T
                for edges, column, got in zip(wanted, values.T[own.features.slots], binned.T, strict=True):
                    direct = np.where(
                        np.isnan(column), len(edges) + 1, edges.searchsorted(rounded(column), "right")
                    )
                    np.testing.assert_array_equal(got, direct)


async def test_approx_cuts_at_the_quantiles_weighted_by_each_rounds_hessians(samples, monkeypatch):
    x, weights, cut = awkward(), [], cuts.CutFinder.cut
    x[:, -1] = x[:, -1] > 0

    def watched(self, slots, hessians):
        weights.append(np.concatenate(list(self.rows.map(hessians.of, kind=ROWS))))
        return cut(self, slots, hessians)

    monkeypatch.setattr(cuts.CutFinder, "cut", watched)
    async with cluster([x], page_values=4000) as running:
        model = await running.data.boost(
            "c7", objective="binary:logistic", tree_method="approx", trees=3, max_bin=32
        )
        assert len({path.stem for path in running.folder.rglob("gradient-index-*")}) == 1
    p = model.to_xgboost().predict(peer().DMatrix(rounded(x[:, :-1])), iteration_range=(0, 2))
    np.testing.assert_allclose(weights[2] / weights[2].mean(), p * (1 - p) / np.mean(p * (1 - p)), 1e-5)
    for (_, found), own in zip(samples, weights, strict=True):
        np.testing.assert_array_equal(
            found.cuts, np.concatenate([expected_cuts(c, own, 32) for c in x.T[:-1]])
        )
    assert not np.array_equal(samples[0][1].cuts, samples[2][1].cuts)


async def test_the_index_is_built_once_scanned_alone_and_replaced_when_the_bins_change():
    async with cluster(dealt(table(900), 1), page_values=2000) as running:
        pages = running.workers[0].sources["data"].start

        async def train(**parameters):
            before = pages().result().pages.fetches.copy()
            await running.data.boost("amount", **parameters)
            fetched = pages().result().pages.fetches - before
            (index,) = (kind for kind in fetched if kind.startswith("gradient-index"))
            files = {path.name: path.stat().st_ino for path in running.folder.rglob("gradient-index-*")}
            return fetched.pop(index), fetched, files

        await running.data.schema()
        (few, others, files), (many, same_others, same_files) = await train(trees=1), await train(trees=5)
        assert many > 3 * few
        assert others == same_others
        assert "rows" not in others
        assert files == same_files
        new_files = (await train(trees=1, max_bin=16))[2]
        assert len(new_files) == len(files) > 1
        assert not new_files.keys() & files.keys()
        assert not [*running.folder.rglob("scratch-*"), *running.folder.rglob("boost-*")]


async def test_a_sparse_source_sends_missing_values_where_zero_goes(tmp_path, margins):
    from scipy.sparse import csr_array

    x = np.random.default_rng(0).normal(size=(900, 5))
    x[np.abs(x) < 0.8] = 0
    x[:, -1] = x[:, :4] @ [1, -2, 3, -1]
    files = set()
    for shards in ([x], np.split(x, [10, 200])):
        async with cluster(as_libsvm(tmp_path, shards)) as running:
            files.add((model := await running.data.boost("label")).to_json())
    assert len(files) == 1
    indexed = np.column_stack([np.zeros(len(x)), x[:, :-1]])
    for data in (indexed, csr_array(indexed)):
        np.testing.assert_allclose(model.to_xgboost().predict(peer().DMatrix(data)), margins(0), 0, 1e-6)
    assert {side for tree in trees_of(model) for side in tree["default_left"][:3]} == {0, 1}
