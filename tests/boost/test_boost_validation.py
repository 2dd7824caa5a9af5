"""Weights, constraints, folds and labels, against pooled XGBoost; and the models in its other releases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from boost_helpers import FEATURES, LABELS, dealt, matrix, peer, pooled, score, skewed, table, trees_of

from cluster import TRUSTING, cluster
from conftest import unavailable
from unpooled import DataError, Event, UsageError, load_model

_PREDICT = """
import json, sys, pandas, xgboost
found = {}
for path in sys.argv[2:]:
    booster, frame = xgboost.Booster(model_file=path), pandas.read_csv(sys.argv[1])
    for name, labels in json.loads(booster.attr("unpooled_categories")).items():
        frame[name] = pandas.Categorical(frame[name], labels)
    data = xgboost.DMatrix(frame[booster.feature_names], enable_categorical=True)
    found[path] = booster.predict(data).tolist()
print(json.dumps([xgboost.__version__, found]))
"""


async def test_every_release_of_xgboost_predicts_alike(tmp_path):
    if len(others := sorted(Path(sys.prefix, "xgboost").glob("*"))) < 3:
        unavailable("`python run.py install` brings the other releases of XGBoost")
    frame, wanted = table(600), {}
    frame["ward"] = ("ward " + frame.ward).replace({"ward e": "Évry", "ward q": "Nîmes", "ward t": "日本"})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    async with cluster(dealt(frame)) as running:
        for objective, label in LABELS.items():
            model = await running.data.boost(label, columns=FEATURES, objective=objective, trees=3)
            model.save(path := tmp_path / f"{label}.json")
            wanted[str(path)] = model.predict(frame)
    command = [sys.executable, "-c", _PREDICT, tmp_path / "rows.csv", *wanted]
    for folder in [*others, None]:
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(folder or "")})
        version, found = json.loads(output)
        assert version == (folder.name if folder else "3.2.0")
        for path, own in wanted.items():
            np.testing.assert_allclose(found[path], own, 1e-5, err_msg=version)


async def test_one_accented_label_leaves_the_others_matched(shared):
    folder = shared / "cases" / "results" / "boost-accent"
    async with cluster([folder / f"{name}.csv" for name in "abc"]) as running:
        model = await running.data.boost("y", trees=5, max_depth=2)
    new = pd.read_csv(folder / "new.csv")
    data = peer().DMatrix(new[model.features].astype("category"), new.y, enable_categorical=True)
    assert score(model.to_xgboost(), data, "logloss") == pytest.approx(0.502, abs=1e-3)


@pytest.mark.parametrize(
    ("objective", "parameters"),
    [
        ("reg:squarederror", {"monotone_constraints": {"a": 1, "c": -1}}),
        (
            "binary:logistic",
            {"monotone_constraints": {"b": -1}, "interaction_constraints": [["a", "b"], ["b", "c", "ward"]]},
        ),
        ("multi:softprob", {}),
        ("count:poisson", {"base_margin": "margin"}),
    ],
)
async def test_with_weights_and_constraints_the_trees_are_xgboosts(objective, parameters):
    label, train = LABELS[objective], table(3000, decimals=1)
    train = train.assign(w=np.arange(3000) % 7 / 2, margin=train.b / 3)
    asked = {"objective": objective, "max_depth": 4, "min_child_weight": 10, **parameters}
    async with cluster({"data": skewed(train, label), "held": dealt(train[:900])}) as running:
        metrics = ["auc", "aucpr", "logloss"] * (label == "flag")
        own = {"columns": FEATURES, "trees": 5, "weights": "w", "validation": "held", "eval_metric": metrics}
        model = await running.data.boost(label, **own, **asked)
    data = matrix(train, model, train[label])
    data.set_weight(train.w)
    if asked.pop("base_margin", None):
        data.set_base_margin(train.margin)
    np.testing.assert_allclose(model.predict(train), pooled(data, 5, **asked).predict(data), 1e-4)
    for metric, values in model.history.items():
        assert values[-1] == pytest.approx(score(model.to_xgboost(), data.slice(range(900)), metric), 1e-6)


async def test_a_model_is_monotone_and_the_same_for_any_split_by_person():
    train, held, found = table(6000).assign(id=np.arange(6000) // 2), table(4000, seed=1), []
    train["w"] = 1 + train.id % 4
    asked = {"columns": FEATURES, "trees": 25, "max_depth": 4, "monotone_constraints": {"a": 1, "c": -1}}
    for parts in ([train[:1000], train[1000:]], [train[train.id % 3 == rank] for rank in range(3)]):
        async with cluster(parts, person="id") as running:
            found.append(await running.data.boost("flag", weights="w", subsample=0.7, folds=3, **asked))
            whole = await running.data.boost("flag", weights="w", **asked)
    assert found[0].to_json() == found[1].to_json() and found[0].trials == found[1].trials
    assert trees_of(found[0])[0]["sum_hessian"][0] / trees_of(whole)[0]["sum_hessian"][0] == pytest.approx(
        0.7, abs=0.03
    )
    grid = held[:40].merge(pd.Series(np.linspace(-4, 4, 400), name="x"), how="cross")
    for name, sign in asked["monotone_constraints"].items():
        steps = np.diff(found[0].predict(grid.assign(**{name: grid.x})).reshape(40, -1)) * sign
        assert steps.min() >= 0 and steps.max() > 0


async def test_with_weights_and_constraints_the_held_out_loss_is_that_of_xgboost(shared):
    loans = pd.read_csv(shared / "data" / "credit" / "lending_club.csv")
    loans = loans.assign(Class=(loans.Class == "bad") * 1, w=loans.funded_amnt / 15_000)
    train, held = loans[:7000], loans[7000:]
    asked = {"max_depth": 3, "learning_rate": 0.1, "monotone_constraints": {"int_rate": 1, "annual_inc": -1}}
    async with cluster(skewed(train, "Class")) as running:
        model = await running.data.boost("Class", trees=40, weights="w", **asked)
    data, test = matrix(train, model, train.Class), matrix(held, model, held.Class)
    data.set_weight(train.w)
    wanted = score(pooled(data, 40, objective="binary:logistic", **asked), test, "logloss")
    assert score(model.to_xgboost(), test, "logloss") == pytest.approx(wanted, rel=0.005)


async def test_a_search_picks_by_held_out_folds_and_shares_its_rounds():
    train, held = table(3000), table(3000, seed=1)
    asked = {"columns": FEATURES, "trees": 12, "eval_metric": ["logloss"], "folds": 5}
    async with cluster(dealt(train), policy=TRUSTING) as running:
        data, stats = running.data, running.federation.stats
        await data.schema()
        alone = await data.boost("flag", columns=FEATURES, trees=12, max_depth=4)
        rounds = stats.pop("boost").rounds
        checked = await data.boost("flag", max_depth=4, **asked)
        assert stats.pop("boost").rounds < 1.3 * rounds and checked.to_json() == alone.to_json()
        searched = await data.boost(
            "flag", search={"max_depth": [1, 4], "eta": [0.3, 2]}, early_stopping_rounds=2, **asked
        )
    assert (
        searched.chosen == {"max_depth": 4, "learning_rate": 0.3, "trees": 12}
        and searched.to_json() == alone.to_json()
    )
    assert searched.trials[2]["logloss"] == checked.trials[0]["logloss"] and searched.trials[3]["trees"] < 12
    on_new, on_own = (
        score(alone.to_xgboost(), matrix(its, alone, its.flag), "logloss") for its in (held, train)
    )
    assert abs(checked.trials[0]["logloss"] - on_new) < 0.02 < checked.trials[0]["logloss"] - on_own
    assert "Chosen: max_depth 4" in repr(searched)


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob"])
async def test_going_on_from_a_model_is_as_training_at_once(objective, tmp_path):
    train, asked = table(1000), {"columns": FEATURES, "objective": objective, "max_depth": 3}
    async with cluster(dealt(train)) as running:
        first, whole = [await running.data.boost(LABELS[objective], trees=n, **asked) for n in (2, 5)]
        first.save(tmp_path / "first.json")
        longer = await running.data.boost(
            LABELS[objective], trees=3, max_depth=3, start=tmp_path / "first.json"
        )
    assert longer.trees == 5
    np.testing.assert_allclose(longer.predict(train), whole.predict(train), 1e-5)


async def test_a_label_of_two_values_is_no_regression_unasked():
    frame = table(400).assign(kind=lambda t: np.where(t.flag, "bad", "good"), two=lambda t: t.flag + 1, w=-1)
    async with cluster(dealt(frame)) as running:
        data, asked = running.data, {"columns": ["a", "b"], "trees": 2}
        plain, event = await data.boost("flag", **asked), await data.boost(Event("kind", "bad"), **asked)
        by_order = await data.boost("kind", objective="binary:logistic", **asked)
        for label in ("kind", "two"):
            with pytest.raises(UsageError, match="has two values: say which is the event"):
                await data.boost(label, **asked)
        with pytest.raises(DataError, match="the weight 'w' has a negative value"):
            await data.boost("flag", weights="w", **asked)
        with pytest.raises(UsageError, match="'c' is not one of the features"):
            await data.boost("flag", monotone_constraints={"c": 1}, **asked)
    assert plain.objective == "binary:logistic" and (plain.predict(frame) == event.predict(frame)).all()
    assert (event.positive, by_order.positive) == ("kind = bad", "kind = good") and "of kind = good" in repr(
        by_order
    )


def test_a_model_of_the_first_release_opens_and_predicts():
    folder = Path(__file__).parents[1] / "stored" / "version_1"
    frame = pd.read_csv(folder / "p0.csv")
    for path in folder.glob("model-*.json"):
        booster = peer().Booster(model_file=path)
        wanted = booster.inplace_predict(frame[booster.feature_names])
        np.testing.assert_allclose(load_model(path).predict(frame), wanted, 1e-6)
    assert path
