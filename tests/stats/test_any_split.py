"""Whole and per-column results have the same bits however the table is cut."""

import asyncio

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pooled import exact_moments, exact_sum

from cluster import cluster
from unpooled.exact.fixed import Fixed, limb_range

STATISTICS = ("sum", "sumsq", "count", "min", "max", "mean", "var", "std")
CELLS = st.one_of(st.floats(), st.floats(-9, 9), st.sampled_from([0.0, -0.0, 1, 1e17, -1e17, 5e-324, np.nan]))
AWKWARD = np.array(
    [[np.nan, 1e300, np.inf, 1e16], [np.nan, 1e-300, 1, 1], [2, -1e300, -np.inf, -1e16], [3, 3, 0, 1]]
)


async def results(parts, split, page_values):
    async with cluster(parts, split=split, page_values=page_values) as running:
        data = running.data
        found = {(s, axis): await data.aggregate(s, axis) for s in STATISTICS for axis in (None, 0)}
        found["quantile"] = await data.quantile([0, 0.3, 0.5, 1])
        described = (await data.describe()).columns, (await data.describe(nominal="c1")).columns
    return {key: repr(np.asarray(value).tolist()) for key, value in found.items()} | {
        "describe": repr(described)
    }


@settings(max_examples=12)
@given(
    table=arrays(float, st.tuples(st.integers(4, 30), st.integers(2, 4)), elements=CELLS, fill=st.nothing()),
    cuts=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    seed=st.integers(0, 99),
    page_values=st.integers(1, 50),
)
@example(table=AWKWARD, cuts=[2, 2], seed=None, page_values=4)  # an empty shard; c1 wholly missing at p0
def test_any_split_row_order_and_page_size(table, cuts, seed, page_values):
    shuffled = table if seed is None else np.random.default_rng(seed).permutation(table)
    alone = asyncio.run(results([table], "rows", 1 << 20))
    assert asyncio.run(results(np.split(shuffled, sorted(cuts)), "rows", page_values)) == alone
    assert asyncio.run(results(np.split(shuffled, [1], axis=1), "columns", page_values)) == alone

    assert alone["sum", None] == repr(exact_sum(table))
    assert alone["sum", 0] == repr([exact_sum(column) for column in table.T])
    if not np.isinf(table).any():
        for name, exact in zip(
            ("mean", "var", "sumsq"), zip(*map(exact_moments, table.T), strict=True), strict=True
        ):
            assert alone[name, 0] == repr(list(exact))


@settings(max_examples=200)
@given(arrays(float, (3, 4), elements=st.floats(allow_nan=False, allow_infinity=False)))
def test_fixed_point_sums_round_once(parts):
    span = limb_range(parts)
    total = sum((Fixed.of(part, *span).blurred() for part in parts), Fixed.zeros(4))
    assert total.rounded().tolist() == [exact_sum(column) for column in parts.T]
