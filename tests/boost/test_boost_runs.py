"""Early stopping, lost parties, extreme numbers, bad input, and the command."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from boost_helpers import FEATURES, dealt, matrix, peer, pooled, score, table, trees_of

from cluster import cluster
from unpooled import DataError, LimitError, PeerError, UsageError
from unpooled_worker.analyses.boost import training
from unpooled_worker.storage import checkpoints


@pytest.mark.parametrize("metric", ["logloss", "auc"])
async def test_early_stopping_ends_at_the_tree_that_xgboost_finds_best(metric):
    train, held = table(400), table(400, seed=1)
    parameters = {"objective": "binary:logistic", "max_depth": 3, "learning_rate": 0.8, "eval_metric": metric}
    async with cluster({"data": dealt(train, 2), "held": dealt(held, 2)}) as running:
        stopping = {"trees": 200, "early_stopping_rounds": 3, "validation": "held"}
        model = await running.data.boost("flag", columns=["a", "b", "shift"], **stopping, **parameters)
    train, held, history = matrix(train, model, train["flag"]), matrix(held, model, held["flag"]), {}
    options = {"evals_result": history, "early_stopping_rounds": 3, "verbose_eval": False}
    booster = peer().train(parameters, train, 200, evals=[(held, "held")], **options)
    assert model.trees == len(trees_of(model)) == booster.best_iteration + 1 < 100
    np.testing.assert_allclose(model.history[metric], history["held"][metric], 1e-4)


@pytest.mark.parametrize("method", ["hist", "approx"])
async def test_a_run_that_loses_a_party_goes_on_from_its_last_tree(method, monkeypatch):
    loop, lost, back = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    save, grown = checkpoints.Checkpoints.save, []

    def dying(self, number, arrays):
        if self._pool.group.rank == 1:
            grown.append(number)
            if number == 3 and not lost.is_set():
                loop.call_soon_threadsafe(lost.set)
                back.wait(60)
                raise PeerError("this worker is gone")
        save(self, number, arrays)

    monkeypatch.setattr(checkpoints.Checkpoints, "save", dying)
    asked = {"objective": "multi:softprob", "tree_method": method, "colsample_bynode": 0.7, "trees": 5}
    asked |= {"columns": FEATURES, "validation": "held", "max_depth": 3}
    async with cluster({"data": dealt(table(900)), "held": dealt(table(300, 1))}) as running:
        asking = asyncio.create_task(running.data.boost("kind", **asked))
        await lost.wait()
        # The connection breaks, and the worker that comes back has only what is on its disk.
        running.workers[1]._draining = True
        connection = running.workers[1]._presence.pipe.connection
        connection.abort("cut")
        await connection.lost
        back.set()
        await running.stop(1)
        await running.start(1)
        resumed, again = await asking, await running.data.boost("kind", **asked)
        assert not [*running.folder.rglob("boost-checkpoint*"), *running.folder.rglob("scratch-*")]
    assert (resumed.resumed, again.resumed) == (3, 0)
    assert grown == [0, 1, 2, 3, 3, 4, 0, 1, 2, 3, 4]
    assert (resumed.to_json(), resumed.history) == (again.to_json(), again.history)


async def test_a_checkpoint_serves_only_the_same_request_on_the_same_data(monkeypatch):
    frame, grow = table(300), training.Training._round

    def failing(self):
        if len(self.trees) == 2:
            raise LimitError("stop here")
        return grow(self)

    async with cluster(dealt(frame, 2)) as running:
        with monkeypatch.context() as patch:
            patch.setattr(training.Training, "_round", failing)
            for seed in (1, 2):
                with pytest.raises(LimitError):
                    await running.data.boost("amount", trees=3, seed=seed)
        assert (await running.data.boost("amount", trees=3, seed=3)).resumed == 0
        assert (await running.data.boost("amount", trees=3, seed=2)).resumed >= 1
        frame[::4].to_csv(running.settings[1].data["data"], index=False)
        assert (await running.data.boost("amount", trees=3, seed=1)).resumed == 0


async def test_runs_at_the_same_time_leave_each_other_alone():
    async with cluster(dealt(table(600), 2)) as running:
        asked = [{"max_bin": 8}, {"max_bin": 8}, {"max_bin": 64}, {"tree_method": "approx"}]
        together = await asyncio.gather(*(running.data.boost("amount", trees=4, **own) for own in asked))
        for model, own in zip(together, asked, strict=True):
            assert model.to_json() == (await running.data.boost("amount", trees=4, **own)).to_json()


@pytest.mark.parametrize(("size", "outlier"), [(1e-2, 1e-2), (1e12, 1e12), (1, 1e6)])
async def test_no_size_of_label_is_clipped_or_rounded_away(size, outlier):
    frame = table(1000, decimals=1)
    frame["amount"] *= np.where(frame.index == 0, outlier, size)
    parameters = {"objective": "reg:squarederror", "max_depth": 3, "learning_rate": 1, "reg_lambda": 0}
    async with cluster(dealt(frame, 2)) as running:
        model = await running.data.boost("amount", columns=FEATURES, trees=8, **parameters)
    data = matrix(frame, model, frame["amount"])
    theirs = score(pooled(data, 8, **parameters), data, "rmse")
    assert score(model.to_xgboost(), data, "rmse") == pytest.approx(theirs, 1e-3)


async def test_the_model_file_maps_labels_to_codes():
    frame = table(600).assign(word=lambda f: np.array(["low", "mid", "high", "top"])[f["kind"]])
    frame = frame.assign(code=10 * frame["kind"] - 7, town=frame["shift"].replace({"late": "Zürich"}))
    async with cluster(dealt(frame)) as running:
        by_label = await running.data.boost(
            "word", columns=["ward", "code"], nominal="code", objective="multi:softmax"
        )
        by_code = await running.data.boost("amount", columns="town", trees=30)
    booster = by_label.to_xgboost()
    classes = json.loads(booster.attr("unpooled_classes"))
    # XGBoost matches these to the model's by label, in whatever order they come.
    new = pd.DataFrame(
        {name: pd.Categorical(frame[name], frame[name].dropna().unique()) for name in ("ward", "code")}
    )
    predicted = booster.predict(peer().DMatrix(new, enable_categorical=True))
    assert [classes[int(code)] for code in predicted] == frame["word"].tolist()

    assert json.loads(by_code.to_xgboost().attr("unpooled_categories")) == {
        "town": ["Zürich", "early", "night"]
    }
    means = frame.groupby("town")["amount"].transform("mean")
    np.testing.assert_allclose(by_code.to_xgboost().predict(matrix(frame, by_code)), means, 1e-3)


async def test_bad_input_is_refused_before_any_training(monkeypatch):
    monkeypatch.delattr(training.Training, "run")
    frame = table(300).assign(signed=lambda f: 2 * f["flag"] - 1, one=1, zero=0)
    frame = frame.assign(
        gap=frame["amount"].mask(frame.index == 1), vast=frame["a"].mask(frame.index == 0, np.inf)
    )
    others = {
        "narrow": frame.drop(columns="a"),
        "worded": frame.assign(a="x"),
        "spelt": frame.assign(shift=frame["shift"] + "."),
    }
    binary, multi, poisson = (
        {"objective": name} for name in ("binary:logistic", "multi:softprob", "count:poisson")
    )
    async with cluster({name: dealt(own, 2) for name, own in ({"data": frame} | others).items()}) as running:
        for label, asked, fault, message in [
            ("amonut", {}, UsageError, "no column 'amonut'.*'amount'"),
            ("gap", {}, DataError, "p1: the label 'gap' is missing"),
            ("vast", {}, DataError, "p0: the label 'vast' has a value that is infinite"),
            ("shift", {}, DataError, "'shift' holds text"),
            ("signed", binary, DataError, "'signed' must hold text or 0 and 1"),
            ("shift", binary, DataError, "'shift' has 3 classes"),
            ("one", binary, DataError, "'one' has only one class"),
            ("amount", multi, DataError, "'amount' must hold text or whole numbers"),
            ("kind", multi | {"num_class": 3}, DataError, "from 0 to 2"),
            ("signed", poisson, DataError, "'signed' has a negative value"),
            ("zero", poisson, DataError, "'zero' is 0 in every row"),
            ("amount", {"columns": "amount"}, UsageError, "no column to learn from"),
            ("amount", {"validation": "narrow"}, DataError, "'narrow' lacks the column 'a'"),
            ("amount", {"validation": "worded"}, DataError, "whether 'a' holds text"),
            ("shift", multi | {"validation": "spelt"}, DataError, "a class that the training data lacks"),
            ("amount", {"validation": "absent"}, DataError, "'absent' is not served"),
            ("amount", {"max_depth": 0}, UsageError, "max_depth"),
            ("amount", {"eta": float("nan")}, UsageError, "learning_rate"),
            ("amount", {"objective": "rank:ndcg"}, UsageError, "objective.*count:poisson"),
            ("amount", {"booster": "dart"}, UsageError, "booster is not a parameter"),
            ("amount", {"early_stopping_rounds": 2}, UsageError, "need a validation dataset"),
            ("amount", {"validation": "data", "eval_metric": "auc"}, UsageError, "measured by rmse"),
            ("amount", {"scale_pos_weight": 2}, UsageError, "scale_pos_weight"),
        ]:
            with pytest.raises(fault, match=message):
                await running.data.boost(label, **asked)
    async with cluster([frame[["a"]], frame[["amount"]]], split="columns") as running:
        with pytest.raises(UsageError, match="boosting needs data split by rows"):
            await running.data.boost("amount")


async def test_what_is_past_a_limit_is_refused():
    frame = table(5000).assign(name=lambda f: f.index.map("n{}".format))
    async with cluster([frame], memory_limit="1MB") as running:
        with pytest.raises(LimitError, match=r"'name'.*over 4,096 levels"):
            await running.data.boost("amount")
        with pytest.raises(LimitError, match=r"FEDERATED_MEMORY_LIMIT of \d+MB"):
            await running.data.boost("amount", columns=FEATURES, max_bin=4096)
        with pytest.raises(DataError, match="lower learning_rate"):
            await running.data.boost("amount", columns="shift", learning_rate=10, trees=100)


async def test_a_dask_cluster_gives_the_same_model():
    distributed = pytest.importorskip("distributed")
    shards, files = {"data": dealt(table(400), 1), "held": dealt(table(200, 1), 1)}, set()
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    async with distributed.LocalCluster(n_workers=2, asynchronous=True, **options) as dask:
        for settings in ({}, {"dask_scheduler": dask.scheduler_address}):
            async with cluster(shards, page_values=2000, **settings) as running:
                asked = {"trees": 2, "max_depth": 3, "tree_method": "approx", "validation": "held"}
                model = await running.data.boost("amount", **asked)
                files.add((model.to_json(), *model.history["rmse"]))
    assert len(files) == 1


def test_the_command_writes_a_model_without_xgboost(tmp_path):
    (tmp_path / "xgboost.py").write_text("raise ImportError")
    frame = table(600)[[*FEATURES, "flag"]]
    for name, part in zip("abcd", dealt(frame, 4), strict=True):
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    flags = "--label flag --objective binary:logistic --trees 3 --max-depth 2 --out m.json --format json"
    command = [Path(sys.executable).with_name("unpooled"), "boost", "a.csv", "b.csv", *flags.split()]
    done = subprocess.run(
        [*command, "--validation", "c.csv,d.csv", "--eval-metric", "auc,logloss"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
        stdout=subprocess.PIPE,
    )
    summary, booster = json.loads(done.stdout), peer().Booster(model_file=tmp_path / "m.json")
    held = pd.concat(dealt(frame, 4)[2:]).astype({"ward": "category", "shift": "category"})
    data = peer().DMatrix(held[FEATURES], held["flag"], enable_categorical=True)
    assert (summary["rows"], summary["trees"]) == (300, booster.num_boosted_rounds())
    assert summary["history"]["auc"][-1] == pytest.approx(score(booster, data, "auc"), 1e-6)
