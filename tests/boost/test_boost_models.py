"""The models against real XGBoost: as their reader, and as a trainer on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from boost_helpers import FEATURES, LABELS, dealt, margins, matrix, peer, pooled, score, skewed, table

from cluster import cluster
from unpooled import LimitError, load_model
from unpooled_worker.analyses.boost.cuts import CutFinder

__all__ = ["margins"]
METRICS = {
    "reg:squarederror": ["rmse"],
    "binary:logistic": ["auc", "aucpr", "rmse", "logloss"],
    "multi:softprob": ["mlogloss"],
    "count:poisson": ["rmse", "poisson-nloglik"],
}


@pytest.mark.parametrize("method", ["hist", "approx"])
@pytest.mark.parametrize("objective", LABELS)
async def test_xgboost_predicts_explains_and_measures_as_the_trainer_does(
    objective, method, margins, tmp_path
):
    label, train, held = LABELS[objective], table(1500), table(500, seed=1)
    held.loc[:20, "ward"] = "unseen"
    shards = {"data": skewed(train, label), "held": skewed(held, label, (0.5, 0.6))}
    asked = {"objective": objective, "tree_method": method, "eval_metric": METRICS[objective]}
    async with cluster(shards, page_values=5000) as running:
        model = await running.data.boost(label, columns=FEATURES, trees=4, validation="held", **asked)
    model.save(tmp_path / "model.json")
    booster = peer().Booster(model_file=tmp_path / "model.json")

    for dataset, frame in enumerate(map(pd.concat, shards.values())):
        data = matrix(frame, model, frame[label])
        np.testing.assert_allclose(booster.predict(data, output_margin=True), margins(dataset), 0, 1e-6)
    predicted = booster.predict(data)
    for own in (model, load_model(tmp_path / "model.json")):
        np.testing.assert_allclose(own.predict(frame), predicted, 1e-6)
        assert own.scorer.id == model.scorer.id
    shap = booster.predict(data, pred_contribs=True)
    np.testing.assert_allclose(shap.sum(axis=-1), margins(1), 1e-5, 1e-5)
    for metric, values in model.history.items():
        assert values[-1] == pytest.approx(score(model.to_xgboost(), data, metric), 1e-6)
    for kind in ("weight", "gain", "cover", "total_gain", "total_cover"):
        assert model.importance(kind) == pytest.approx(booster.get_score(importance_type=kind), 1e-5)
    assert model.to_pandas()["splits"].to_dict() == booster.get_score(importance_type="weight")


@pytest.mark.parametrize(
    ("objective", "parameters"),
    [
        *((objective, {}) for objective in LABELS),
        ("reg:squarederror", {"reg_alpha": 20, "reg_lambda": 7, "gamma": 30, "max_cat_threshold": 3}),
        ("reg:squarederror", {"max_delta_step": 1.5, "max_cat_to_onehot": 20, "learning_rate": 0.8}),
        ("binary:logistic", {"scale_pos_weight": 4}),
    ],
)
async def test_with_a_bin_for_each_value_the_trees_are_xgboosts(objective, parameters):
    label, train = LABELS[objective], table(3000, decimals=1)
    parameters = {"objective": objective, "max_depth": 4, "min_child_weight": 10, **parameters}
    async with cluster(skewed(train, label)) as running:
        model = await running.data.boost(label, columns=FEATURES, trees=5, **parameters)
    data = matrix(train, model, train[label])
    np.testing.assert_allclose(
        model.to_xgboost().predict(data), pooled(data, 5, **parameters).predict(data), 1e-4
    )


@pytest.mark.parametrize(
    ("objective", "parameters"),
    [
        ("reg:squarederror", {"max_bin": 1000}),
        ("multi:softprob", {"colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.8}),
        ("count:poisson", {"tree_method": "approx", "max_bin": 32}),
    ],
)
async def test_the_file_is_the_same_for_any_split_page_size_threads_and_memory(objective, parameters):
    label, train, files = LABELS[objective], table(3000), set()
    for shards, settings in [
        ([train], {"threads": 1}),
        (skewed(train, label), {"page_values": 3000}),
        ([train[::-1][:7], train[:0], train[::-1][7:]], {"memory_limit": "3MB", "threads": 1}),
    ]:
        async with cluster(shards, **settings) as running:
            model = await running.data.boost(
                label, columns=FEATURES, objective=objective, trees=3, **parameters
            )
        files.add(model.to_json())
    assert len(files) == 1


async def test_adult_is_as_good_as_pooled(shared):
    names = [*(f"x{at}" for at in range(14)), "income"]
    options = {"names": names, "skipinitialspace": True, "na_values": "?", "comment": "|"}
    train, held = (pd.read_csv(shared / f"data/adult/adult.{end}", **options) for end in ("data", "test"))
    held["income"] = held["income"].str.rstrip(".")
    models = []
    for shards in (skewed(train, "income", (0.01, 0.9)), dealt(train, 2)):
        async with cluster(shards) as running:
            models.append(await running.data.boost("income", objective="binary:logistic", trees=30))
    model = models[0]
    assert model.to_json() == models[1].to_json()
    assert model.classes == ["<=50K", ">50K"]
    train, held = (matrix(frame, model, frame["income"] == ">50K") for frame in (train, held))
    _assert_as_good(model, pooled(train, 30, objective="binary:logistic"), held, "logloss")


def _assert_as_good(model, booster, held, metric):
    ours, theirs = score(model.to_xgboost(), held, metric), score(booster, held, metric)
    print(f"{metric}: {ours:.6f}, pooled XGBoost {theirs:.6f}, {ours / theirs - 1:+.3%}")
    assert ours == pytest.approx(theirs, 0.005)


@pytest.mark.filterwarnings("ignore:.*Text file input")
async def test_agaricus_is_as_good_as_pooled_and_xgboost_reads_the_same_file(shared, tmp_path, margins):
    train, held = (shared / f"data/libsvm/agaricus.txt.{end}" for end in ("train", "test"))
    lines, models = sorted(train.read_text().splitlines(keepends=True)), []
    for turn, parts in enumerate([[lines], [lines[:40], lines[40:5500], lines[5500:]]]):
        paths = [tmp_path / f"{turn}-{rank}.svm" for rank in range(len(parts))]
        for path, part in zip(paths, parts, strict=True):
            path.write_text("".join(part))
        async with cluster(paths, page_values=40000) as running:
            models.append(await running.data.boost("label", objective="binary:logistic"))
    assert models[0].to_json() == models[1].to_json()
    train, held, ordered = (peer().DMatrix(f"{p}?format=libsvm") for p in (train, held, tmp_path / "0-0.svm"))
    np.testing.assert_allclose(
        models[1].to_xgboost().predict(ordered, output_margin=True), margins(0), 0, 1e-6
    )
    _assert_as_good(models[1], pooled(train, 10, objective="binary:logistic"), held, "logloss")


@pytest.mark.parametrize("objective", ["reg:squarederror", "multi:softprob"])
async def test_a_table_that_xgboost_need_not_sketch_is_as_good_as_pooled(objective):
    label, train, held = LABELS[objective], table(2000), table(10000, seed=1)
    async with cluster(skewed(train, label)) as running:
        model = await running.data.boost(label, columns=FEATURES, objective=objective, trees=20)
    train, held = (matrix(frame, model, frame[label]) for frame in (train, held))
    _assert_as_good(model, pooled(train, 20, objective=objective), held, METRICS[objective][-1])


@pytest.mark.parametrize(
    ("objective", "method"),
    [("reg:squarederror", "hist"), ("multi:softprob", "hist"), ("binary:logistic", "approx")],
)
async def test_a_large_table_is_as_good_as_pooled(objective, method):
    """Large enough for coarse gradients. With no interaction, XGBoost's sketch moves its metric little."""
    random = np.random.default_rng(0)
    x = random.normal(size=(140_000, 9))
    y = np.sin(2 * x[:, 0]) + np.abs(x[:, 1]) + x[:, 2:6].sum(axis=1) / 3 + random.normal(size=len(x))
    y = {"reg": y, "multi": np.digitize(y, [0, 1.5]), "binary": y > 1}[objective.partition(":")[0]]
    frame = pd.DataFrame(np.column_stack([x, y])[:70_000])
    parameters, models = {"objective": objective, "tree_method": method, "max_depth": 5}, []
    for shards in (skewed(frame, 9), [frame])[: 2 if objective.startswith("reg") else 1]:
        async with cluster([shard.to_numpy() for shard in shards]) as running:
            models.append(await running.data.boost("c10", **parameters))
    assert len({model.to_json() for model in models}) == 1
    train, held = map(peer().DMatrix, np.split(x, 2), np.split(y, 2), strict=False)
    _assert_as_good(models[0], pooled(train, 10, **parameters), held, METRICS[objective][-1])


@pytest.mark.parametrize(("name", "given"), [("größe", "größe"), ("dose [mg]", "dose"), ("age<65", "young")])
async def test_xgboost_can_use_a_model_whatever_the_columns_are_called(name, given, margins):
    frame = table(300)[["a", "ward", "amount"]]
    async with cluster([frame.rename(columns={"a": name})]) as running:
        model = await running.data.boost("amount", trees=2)
    data = frame[["a", "ward"]].astype({"ward": "category"}).rename(columns={"a": given})
    predicted = model.to_xgboost().predict(peer().DMatrix(data, enable_categorical=True))
    np.testing.assert_allclose(predicted, margins(0), 0, 1e-6)


async def test_a_model_of_some_libsvm_columns_reads_the_whole_file(tmp_path, margins):
    values, path = np.random.default_rng(0).normal(size=(50, 4)), tmp_path / "rows.libsvm"
    path.write_text("".join(f"{b} 0:{a} 1:{b} 2:{c} 3:{d}\n" for a, b, c, d in values))
    async with cluster([path]) as running:
        model = await running.data.boost("label", columns=["c1"], trees=2)
    np.testing.assert_allclose(model.to_xgboost().predict(peer().DMatrix(values)), margins(0), 0, 1e-6)


async def test_too_many_columns_for_the_memory_are_refused_before_the_search_for_cuts(tmp_path, monkeypatch):
    monkeypatch.delattr(CutFinder, "cut")
    (path := tmp_path / "wide.libsvm").write_text("1 1:1\n0 5000:1\n")
    async with cluster([path], memory_limit="4MB") as running:
        with pytest.raises(LimitError, match="MEMORY_LIMIT"):
            await running.data.boost("label")
