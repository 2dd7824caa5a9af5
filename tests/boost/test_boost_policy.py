"""What boosting may and may not let out under a policy."""

import numpy as np
import pandas as pd
import pytest
from boost_helpers import FEATURES, LABELS, dealt, matrix, pooled, score, table, trees_of

from cluster import TRUSTING, cluster
from unpooled import PolicyError, StorageError
from unpooled_worker.analyses.boost.bins import FeatureBins
from unpooled_worker.analyses.boost.splits import Terms, best_splits
from unpooled_worker.service import audit, streams


async def test_one_strict_party_refuses_and_says_how_to_allow_it():
    async with cluster(dealt(table(300)), policy=["open", "strict", TRUSTING]) as running:
        with pytest.raises(PolicyError, match=r"^p1: .*only the overview.*trusted"):
            await running.data.boost("amount")


@pytest.mark.parametrize(
    ("objective", "method", "least"),
    [("reg:squarederror", "hist", 11), ("binary:logistic", "approx", 11), ("multi:softprob", "hist", 25)],
)
async def test_every_bin_and_leaf_has_the_minimum_and_no_threshold_is_a_rows_value(objective, method, least):
    label, frame, random = LABELS[objective], table(1500), np.random.default_rng(1)
    frame["age"] = (50 + 12 * frame["a"] * frame["b"]).round()
    frame["tiny"] = np.where(np.arange(len(frame)) < 4, 1, 0)
    frame["dense"] = (
        2.0**23 + (200 * frame["b"] + random.normal(size=len(frame))).round()
    )  # neighbours in float32
    frame.loc[:2, ["ward", "amount"]] = "secret", 40.0
    numeric = ["a", "b", "c", "age", "tiny", "dense"]
    asked = {"objective": objective, "tree_method": method, "max_depth": 12, "min_child_weight": 0}
    async with cluster(dealt(frame), policy=TRUSTING | {"min_count": least}) as running:
        columns = [*numeric, "ward", "shift"]
        model = await running.data.boost(label, columns=columns, trees=3, reg_lambda=0, **asked)
    assert "secret" not in model.to_json()
    assert "ward" in model.withheld
    leaves = model.to_xgboost().predict(matrix(frame, model), pred_leaf=True).astype(int)
    thresholds = {}
    for number, (tree, reached) in enumerate(zip(trees_of(model), leaves.T, strict=True)):
        is_leaf = np.array(tree["left_children"]) < 0
        assert least <= np.bincount(reached, minlength=len(is_leaf))[is_leaf].min() < 2 * least
        for node in np.flatnonzero(~is_leaf & ~np.array(tree["split_type"], bool)):
            key = tree["split_indices"][node], number * (method == "approx")  # each round has its own bins
            thresholds.setdefault(key, set()).add(np.float32(tree["split_conditions"][node]))
    assert {numeric[feature] for feature, _ in thresholds} == set(numeric) - {"tiny"}
    for (feature, _), cuts in thresholds.items():
        values = frame[numeric[feature]].dropna().to_numpy(np.float32)
        cuts = np.array(sorted(cut for cut in cuts if cut > -3e38))
        assert not np.isin(values, cuts).any()
        assert np.bincount(cuts.searchsorted(values, "right"), minlength=len(cuts) + 1).min() >= least


async def test_the_model_is_still_good_and_the_same_for_any_split():
    train, held, files = table(6000), table(6000, seed=1), set()
    for shards in (dealt(train), [train[:11], train[11:100], train[100:]]):
        async with cluster(shards, policy=TRUSTING) as running:
            files.add((model := await running.data.boost("amount", columns=FEATURES, trees=30)).to_json())
    assert len(files) == 1
    train, held = (matrix(frame, model, frame["amount"]) for frame in (train, held))
    theirs = pooled(train, 30, objective="reg:squarederror", min_child_weight=11)
    assert score(model.to_xgboost(), held, "rmse") < 1.05 * score(theirs, held, "rmse")


async def test_a_label_that_the_model_or_a_metric_would_give_away_is_refused():
    frame = table(600).assign(rare=np.arange(600) < 3, secret=1.0)
    frame = frame.assign(rare=frame["rare"].astype(int), huge=frame["amount"] + 1e9 * (frame.index == 5))
    outlier = frame.assign(amount=frame["amount"] + 2000 * (frame.index == 5))
    shards = {"data": dealt(frame), "few": dealt(frame[:9]), "outlier": dealt(outlier)}
    async with cluster(shards, policy=TRUSTING | {"closed_columns": ["secret"]}) as running:
        for label, asked, reason in [
            ("rare", {"objective": "binary:logistic"}, "count below 11"),
            ("rare", {"objective": "multi:softprob", "num_class": 2}, "count below 11"),
            ("rare", {"objective": "reg:squarederror"}, "mean.*count below 11"),
            ("huge", {}, "mean.*dominate"),
            ("amount", {"validation": "outlier"}, "variance.*dominate"),
            ("amount", {"validation": "few"}, "count below 11"),
            ("secret", {}, "closes this column"),
            ("amount", {"columns": None}, "closes this column"),
        ]:
            with pytest.raises(PolicyError, match=reason):
                await running.data.boost(label, **{"columns": FEATURES} | asked)


async def test_a_column_of_names_lets_no_name_out():
    frame = table(600).assign(name=pd.Series(range(600)).mod(150).map("person{}".format))
    async with cluster(dealt(frame), policy=TRUSTING) as running:
        model = await running.data.boost("amount", columns=["a", "name", "ward"], trees=2)
        with pytest.raises(PolicyError, match=r"no column is left.*'name'"):
            await running.data.boost("amount", columns=["name"])
    assert model.features == ["a", "ward"]
    assert "name: left out" in repr(model)
    booster, by_label = model.to_xgboost(), frame[model.features].astype({"ward": "category"})
    by_label["ward"] = by_label["ward"].cat.reorder_categories(model.categories["ward"][::-1])
    assert (booster.inplace_predict(by_label) == booster.predict(matrix(frame, model))).all()
    assert "person" not in model.to_json() + repr(model)
    assert "over 100 levels" in model.withheld["name"]


@pytest.mark.parametrize(("onehot", "threshold"), [(1, 64), (1, 3), (10, 64)])
@pytest.mark.parametrize(
    "means",  # of each category's 40 gradients, then of the missing values'; None is one row, and 0 is none
    [[-5, 5, None], [-5, 5, None, 0], [-5, 5, None, 4], [-5, -4, 5, 9, None], [-5, None, 5, 6, 0]],
)
def test_one_row_does_not_decide_its_own_side(means, onehot, threshold):
    bins = FeatureBins(np.array([True]), np.array([len(means)]), np.zeros(0, np.float32), np.array([False]))
    terms, sides = Terms(1, 1, 1, 0, np.inf, 1, 0, 11, onehot, threshold), []
    for own in (-5, 5):
        cells = [
            [own, 1, 1] if mean is None else [40 * mean, 40 * bool(mean), 40 * bool(mean)] for mean in means
        ]
        free = np.array([[True]]), np.array([[-np.inf, np.inf]]), np.zeros(1, int)
        splits = best_splits(np.array([[*cells, np.sum(cells, 0)]]), bins, *free, terms)
        assert splits.features[0] == 0
        sides.append(splits.sides.tolist())
    assert sides[0] == sides[1]


async def test_progress_shows_only_metrics_that_every_party_has_logged(monkeypatch):
    monkeypatch.setattr(streams, "_PROGRESS_SECONDS", -1)
    logged, told, write = {}, set(), audit.AuditLog.write

    def failing(self, event, **facts):
        if event == "progress":
            if facts["party"] == "p1" and facts["tree"] == 3:
                raise StorageError("the audit log cannot be written")
            logged.setdefault(facts["party"], []).append(f"{facts['metrics']['rmse']:.5g}")
        write(self, event, **facts)

    monkeypatch.setattr(audit.AuditLog, "write", failing)
    async with cluster({"data": dealt(table(600)), "held": dealt(table(300, 1))}) as running:
        with pytest.raises(StorageError, match="p1"):
            await running.data.boost("amount", validation="held", progress=lambda p: told.add(p.text))
        assert [entry["tree"] for entry in running.audit(1) if entry["event"] == "progress"] == [1, 2]
    assert {text.partition("rmse ")[2] for text in told} == {"", *logged["p1"]}


async def test_under_rules_progress_shows_no_metric_and_a_rare_level_of_the_label_rounds_its_mean(
    monkeypatch,
):
    monkeypatch.setattr(streams, "_PROGRESS_SECONDS", -1)
    frame, told = table(600), set()
    frame.loc[:2, "kind"] = 7
    async with cluster({"data": dealt(frame), "held": dealt(table(300, 1))}, policy=TRUSTING) as running:
        asked = {"columns": FEATURES, "validation": "held", "progress": lambda p: told.add(p.text)}
        model = await running.data.boost("kind", **asked)
    assert any("tree 5" in text for text in told) and not any("rmse" in text for text in told)
    assert model.rounded == ["base_score"] and len(model.history["rmse"]) == 10
