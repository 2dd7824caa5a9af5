"""`unpooled.sync`, in scripts and beside a running loop, as in a notebook."""

import asyncio
import copy
import gc
import inspect
import os
import subprocess
import sys
import traceback

import numpy as np
import pandas as pd
import psutil
import pyarrow
import pytest

import unpooled
from cluster import cluster

FRAME = pd.DataFrame({"x": np.arange(30.0), "arm": pd.Categorical([*"ab"] * 15)}, index=np.arange(30) * 7)


def children():
    return set(psutil.Process().children(recursive=True))


async def test_it_has_every_method_and_keeps_its_connection_beside_a_running_loop():
    async with cluster([FRAME]) as running:
        federation = await asyncio.to_thread(unpooled.sync.connect, server_address=running.address)
        data = await asyncio.to_thread(federation.dataset, "data")
        line = federation._target._line
        for name in (name for name in vars(unpooled.Dataset) if not name.startswith("_")):
            assert name in dir(data) and not inspect.iscoroutinefunction(getattr(data, name))
        assert "family" in inspect.signature(data.glm).parameters and "linear model" in data.glm.__doc__
        assert await asyncio.to_thread(data.sum) == await asyncio.to_thread(data.sum, columns="x") == 435
        assert federation._target._line is line and federation.stats["sum"].count == 2
        await asyncio.to_thread(federation.close)
        with pytest.raises(unpooled.UsageError, match="closed"):
            data.sum()


async def test_local_takes_frames_and_files_and_leaves_nothing(tmp_path):
    before = children()
    FRAME[20:].to_csv(path := tmp_path / "third.csv", index=False)
    shards = [FRAME[:10], pyarrow.table(FRAME[10:20].reset_index(drop=True)), path]
    with unpooled.sync.local({"visits": shards}, parties=[*"uvw"]) as federation:
        visits = federation.dataset("visits")
        assert dict(visits.mean(columns="x", by="arm")) == {"a": 14, "b": 15}
        assert visits.describe().parties == [*"uvw"] and [*visits.schema().columns] == ["x", "arm"]
        assert visits.boost("x", validation=visits, trees=2).history
        for mistake, words in [
            (lambda: visits.describe(colums="x"), "colums is not a parameter of describe"),
            (lambda: visits.glm(), "either a formula, or an outcome"),
            (lambda: visits.glm("x", family="beta"), "family: expected 'gaussian', 'binomial', "),
            (lambda: visits.describe("x"), "describe takes nothing by position"),
            (lambda: visits.table1(by=3), "by: expected a column's name"),
            (lambda: visits.boost("x", trees="many"), "trees: expected a whole number"),
            (lambda: visits.mean(columns="y"), "there is no column 'y'"),
        ]:
            with pytest.raises(unpooled.UsageError, match=words) as caught:
                mistake()
            assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 14
            assert caught.value._render_traceback_() == [f"UsageError: {caught.value}"]
    assert children() <= before


def test_a_federation_that_nothing_refers_to_ends():
    before = children()
    data = unpooled.sync.local({"one": FRAME}).dataset("one")
    gc.collect()
    assert data.count() == 30 and children() - before
    del data
    gc.collect()
    assert children() <= before
    for bad in ({"one": [3]}, {"one": [pd.DataFrame({"x": [1, "a"]})]}, [FRAME]):
        with pytest.raises(unpooled.UsageError, match="data frame"):
            unpooled.sync.local(bad)


def test_a_script_that_never_closes_it_ends_quietly_and_leaves_no_copy(tmp_path):
    program = "import pandas, unpooled; f = unpooled.sync.local({'d': [pandas.DataFrame({'x': [1, 2]})]})\n"
    environment = os.environ | {"TMPDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", program + "print(f.dataset('d').sum())"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.stdout, done.stderr, [*tmp_path.iterdir()]) == ("3.0\n", "", [])


def test_a_call_that_could_never_be_answered_is_refused_and_a_named_index_is_a_column():
    frames = [pd.DataFrame({"x": [1.0, 2.0]}, index=index).rename_axis("id") for index in (range(2), [7, 3])]
    with pytest.raises(unpooled.UsageError, match="expected a list"):
        unpooled.sync.local({"d": {"north": frames[0]}})
    with unpooled.sync.local({"d": frames}) as federation:
        data = copy.copy(federation.dataset("d"))
        assert data.sum(columns="id") == 11
        with pytest.raises(unpooled.UsageError, match="its own progress function"):
            data.boost("x", objective="reg:squarederror", trees=100_000, progress=lambda _: data.sum())
