"""Rows that were erased from a source leave the cache, and a cache can be deleted under a running worker."""

import asyncio
import gc
import shutil
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from cluster import TRUSTING, cluster, saved
from unpooled import UnpooledError
from unpooled_worker.storage import page_files

ASKS = {
    "groups": lambda data: data.describe(by="g"),
    "table1": lambda data: data.table1("g"),
    "glm": lambda data: data.glm("y ~ x + g", family="binomial"),
    "boost": lambda data: data.boost("y", num_boost_round=2),
    "refused": lambda data: data.glm("x ~ g", family="poisson"),
}


def table(seed, rows=300):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {"x": rng.normal(size=rows), "y": rng.integers(0, 2, rows), "g": rng.choice([*"ab"], rows)}
    )


def versions(running):
    return [*running.settings[0].cache_dir.glob("pages/*/*/")]


@pytest.mark.parametrize("policy", ["open", TRUSTING], ids=["open", "strict"])
async def test_an_old_version_goes_though_no_collection_is_due(policy, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    async with cluster([table(seed) for seed in range(3)], policy=policy) as running:
        for seed, (name, ask) in enumerate(ASKS.items(), 3):
            with suppress(*[UnpooledError] * (name == "refused")):
                await ask(running.data)
            before = versions(running)
            saved(running.folder, "data-p0", table(seed))
            await running.data.schema()
            assert len({*before} - {*versions(running)}) == 1, name


async def test_a_deleted_cache_is_made_anew():
    async with cluster([table(seed) for seed in range(3)]) as running:
        for ask in list(ASKS.values())[:3]:
            before = (await ask(running.data)).to_dict()
            for folder in {settings.cache_dir for settings in running.settings}:
                await asyncio.to_thread(shutil.rmtree, folder)
            assert (await ask(running.data)).to_dict() == before


async def test_a_view_outlives_its_cache_and_deleted_pages_give_their_space_back():
    async with cluster([table(0)]) as running:
        cache = running.settings[0].cache_dir
        await running.data.describe()
        await asyncio.to_thread(shutil.rmtree, cache)
        await running.data.schema()
        assert all(path.exists() for path in list(page_files._mapped) if path.is_relative_to(cache))
        next(cache.rglob("column*.000000")).unlink()
        assert (await running.data.filter("x > 0").schema()).rows == (table(0).x > 0).sum()
