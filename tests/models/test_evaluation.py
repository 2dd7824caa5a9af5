"""Splits, metrics, penalised fits and scorecards, against scikit-learn; and under the rules."""

import json
import sqlite3
import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from model_helpers import cohort, unequal
from sklearn import linear_model, metrics
from study_helpers import results_of

from cluster import TRUSTING, cluster
from unpooled import Event, PolicyError, Study, UsageError

COLUMNS = ["x", "age", "arm", "stage"]


def agrees(found, y, predicted):
    false, true, _ = metrics.roc_curve(y, predicted)
    wanted = {
        "auc": metrics.roc_auc_score(y, predicted),
        "pr_auc": metrics.average_precision_score(y, predicted),
    }
    wanted |= {"brier": metrics.brier_score_loss(y, predicted), "log_loss": metrics.log_loss(y, predicted)}
    assert {key: found[key] for key in [*wanted, "ks"]} == pytest.approx(
        wanted | {"ks": abs(true - false).max()}, abs=1e-12
    )
    wins = (np.sign(predicted[y == 1, None] - predicted[y == 0]) + 1) / 2
    spread = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    assert found["auc_std_error"] == pytest.approx(spread**0.5)
    for cells in found["confusion"]:
        assert [*cells.values()][1:5] == metrics.confusion_matrix(
            y, predicted >= cells["threshold"]
        ).ravel().tolist()
    for band in found["calibration"]:
        own = (predicted >= (band["low"] or 0)) & (predicted < (band["high"] or 2))
        assert [band["rows"], band["predicted"], band["observed"]] == pytest.approx(
            [own.sum(), predicted[own].mean(), y[own].mean()]
        )
    top = predicted >= found["lift"][0]["from"]
    assert found["lift"][0]["lift"] == pytest.approx(y[top].mean() / y.mean())


async def test_close_and_tiny_scores_are_ranked_alike_for_any_split():
    rng, late = np.random.default_rng(1), np.arange(600) >= 300
    table = pd.DataFrame({"close": 1712345678.0 + late, "tiny": 1.3e-290 * (1 + late)})
    table["y"] = (rng.random(600) < 0.3 + 0.4 * late) * 1
    splits = {"data": [table[::2], table[1::2]], "apart": [table[:300], table[300:]]}
    async with cluster(splits, policy=TRUSTING) as running:
        for name, score in product(splits, ("close", "tiny")):
            found = await (await running.federation.dataset(name)).evaluate(score=score, outcome="y")
            assert found.auc == pytest.approx(metrics.roc_auc_score(table.y, late))


async def test_metrics_are_those_of_scikit_learn():
    table = cohort(1500).assign(x=lambda t: t.x.mask(t.ward == 3), kind=lambda t: t.ward % 3)
    async with cluster(unequal(table)) as running:
        data = running.data
        for model in (
            await data.glm("died ~ x + arm + log(age)", family="binomial"),
            await data.boost("died", columns=COLUMNS, max_depth=2, trees=4),
            await data.scorecard("died", columns=COLUMNS),
        ):
            found = await data.evaluate(model, by="stage", thresholds=[0.2, 0.3], where={"arm": "b"})
            rows = table.assign(p=model.predict(table)).query("arm == 'b'").dropna(subset="p")
            agrees(found.to_dict(), rows.died.to_numpy(), rows.p.to_numpy())
            agrees(found.groups["ii"], *rows[rows.stage == "ii"][["died", "p"]].to_numpy().T)
            assert len(found.drawings()) == 3 and "Calibration" in repr(found)
        amounts = await data.evaluate(model := await data.boost("score", columns=COLUMNS))
        wanted = {
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        }
        assert amounts.metrics == pytest.approx(
            {key: f(table.score, model.predict(table)) for key, f in wanted.items()}
        )
        kinds = await data.evaluate(
            model := await data.boost("kind", columns=COLUMNS, objective="multi:softprob")
        )
        assert kinds.log_loss == pytest.approx(metrics.log_loss(table.kind, model.predict(table)))
        by_age = await data.evaluate(score="age", outcome=Event("arm", "b"))
        assert (by_age.auc, by_age.brier) == (
            pytest.approx(metrics.roc_auc_score(table.arm == "b", table.age)),
            None,
        )
        assert repr(amounts) and repr(kinds) and repr(by_age)


@pytest.mark.parametrize("person", [None, "id"])
async def test_a_split_keeps_people_whole_and_is_the_same_for_any_spread(person):
    table, found = cohort(2000).assign(id=lambda t: t.index // 4, copy=lambda t: t.index // 4), []
    for seed in (0, 1):
        async with cluster(unequal(table, "id", seed), person=person) as running:
            train, test = running.data.filter("age > 30").split(0.25, seed=3)
            found.append(
                [await part.sum(columns=["score"]) for part in (train, test, test.split(0.5, seed=3)[1])]
            )
            sizes = [
                (await part.describe(columns=["copy"], nominal=["copy"])).to_dict() for part in (train, test)
            ]
    assert found[0] == found[1] and sum(found[0][:2]) == pytest.approx(table.score[table.age > 30].sum())
    assert (
        found[0][1] / sum(found[0][:2]) == pytest.approx(0.25, abs=0.05)
        and 0.3 < found[0][2] / found[0][1] < 0.7
    )
    one, other = (size["columns"]["copy"]["levels"].keys() for size in sizes)
    assert one.isdisjoint(other) == bool(person)


async def test_equal_rows_are_split_apart():
    async with cluster(unequal(pd.DataFrame({"x": [0, 1] * 1000}))) as running:
        assert await running.data.split(0.2)[1].count() == pytest.approx(400, abs=60)


@pytest.mark.parametrize("ratio", [0, 0.4, 1])
async def test_penalised_fits_are_those_of_scikit_learn(ratio):
    table = cohort(600).assign(age=lambda t: t.age / 30 - 2, twin=lambda t: t.x + t.w / 9)
    x, asked = table[["x", "twin", "age", "w"]], {"penalty": 0.01, "l1_ratio": ratio}
    async with cluster(unequal(table)) as running:
        linear = await running.data.glm("score ~ x + twin + age + w", **asked)
        logistic = await running.data.glm("died ~ x + twin + age + w", family="binomial", **asked)
    exact = {"l1_ratio": ratio, "tol": 1e-13, "max_iter": 10**6}
    for fit, peer in (
        (linear, linear_model.ElasticNet(0.01, **exact).fit(x, table.score)),
        (logistic, linear_model.LogisticRegression(alpha=6, solver="saga", **exact).fit(x, table.died)),
    ):
        found = [term["estimate"] for term in fit.coefficients.values()]
        assert found == pytest.approx(np.append(peer.intercept_, peer.coef_), abs=1e-7)
        assert fit["x"]["p_value"] is None and (0 in found) == (0 in peer.coef_)


async def test_a_scorecard_is_a_logistic_model_of_its_evidence_and_exports_its_points():
    table = cohort(4000).assign(
        x=lambda t: t.x.mask(t.ward < 8), stage=lambda t: t.stage.mask(t.index < 3, "it's")
    )
    async with cluster(unequal(table)) as running:
        card = await running.data.scorecard("died", columns=COLUMNS, monotone=True)
    table.to_sql("rows", database := sqlite3.connect(":memory:"))
    points = pd.read_sql(f"select {card.to_sql()} as points from rows", database).points
    risk = card.predict(table)
    assert np.abs(points - (600 + 20 * np.log2((1 - risk) / risk / 50))).max() <= 2.5
    evidence = {}
    for name, bins in card._reply.bins.items():
        places = pd.read_sql(
            f"select {bins.sql(name, [*map(str, range(20))], True)} as at from rows", database
        )["at"]
        counts = pd.crosstab(places, table.died)
        woe = np.log(counts[0] / counts[0].sum() / (counts[1] / counts[1].sum()))
        assert [[row["events"], row["woe"]] for row in card.bins[name]] == pytest.approx(
            np.c_[counts[1], woe]
        )
        assert card.information_values[name] == pytest.approx((counts / counts.sum()).diff(axis=1)[1] @ -woe)
        evidence[name] = -places.map(woe)
    database.close()
    used = {name: slope for name, slope in card.coefficients.items() if slope}
    wanted = sm.Logit(table.died, sm.add_constant(pd.DataFrame(evidence)[[*used]])).fit(disp=0).params
    assert min(used.values()) > 0 and [card.intercept, *used.values()] == pytest.approx(wanted, abs=1e-7)
    *numbers, missing = card.bins["x"]
    assert (
        missing["bin"] == "missing"
        and len(numbers) > 3
        and (np.diff([row["rate"] for row in numbers]) > 0).all()
    )
    assert np.isfinite(card.predict(table.assign(stage="new"))).all()


async def test_shap_values_dependence_and_stability():
    xgboost = pytest.importorskip("xgboost")
    table = cohort(1200).assign(x=lambda t: t.x.mask(t.ward < 5))
    async with cluster(unequal(table)) as running:
        data = running.data
        model = await data.boost("died", columns=COLUMNS, max_depth=5, trees=6)
        found = await data.explain(model, dependence=["age", "stage"])
        shift = await data.filter("age > 50").stability(data, model=model, columns=["age", "stage"], by="arm")
    frame = table[COLUMNS].astype({"arm": "category", "stage": "category"})
    shap = model.to_xgboost().predict(xgboost.DMatrix(frame, enable_categorical=True), pred_contribs=True)
    assert found.shap == pytest.approx(dict(zip(COLUMNS, np.abs(shap).mean(axis=0), strict=False)), rel=1e-5)
    for name, points in found.dependence.items():
        wanted = [model.predict(table.assign(**{name: point["value"]})).mean() for point in points]
        assert [point["mean"] for point in points] == pytest.approx(wanted)
    before, after = (its.stage.value_counts(normalize=True) for its in (table, table[table.age > 50]))
    assert shift.psi["stage"] == pytest.approx(((after - before) * np.log(after / before)).sum())
    assert shift.psi["age"] > 1 and shift.groups["a"]["age"] > 1 and 0 < shift.psi["@prediction"] < 0.5
    assert found.to_svg() and repr(found) and repr(shift)


async def test_under_the_rules_bins_and_bands_have_enough_people_and_a_changed_model_is_refused(tmp_path):
    table = cohort(2500).assign(
        stage=lambda t: t.stage.mask(t.index < 4, "rare"), x=lambda t: t.x.mask(t.index > 2495)
    )
    async with cluster(unequal(table), policy=TRUSTING) as running:
        data = running.data
        card, model = (
            await data.scorecard("died", columns=COLUMNS, bins=100, min_share=0),
            await data.boost("died", columns=COLUMNS),
        )
        found, parts = (
            await data.evaluate(model, bands=100),
            await data.evaluate(card, by="stage", thresholds=0.6),
        )
        exact = await data.evaluate(model, waive="pooled_values")
        (document := json.loads(model.to_json()))["learner"]["gradient_booster"]["model"]["trees"][0][
            "split_conditions"
        ][0] += 1
        (tmp_path / "model.json").write_text(json.dumps(document))
        with pytest.raises(PolicyError, match="only models that it has helped to train"):
            await data.evaluate(tmp_path / "model.json")
        with pytest.raises(UsageError, match="expected a model"):
            await data.evaluate(3)
    for row in [*found.calibration, *(row for rows in card.bins.values() for row in rows)]:
        assert not {row["events"], row["rows"] - row["events"]} & {*range(1, 11)}
    wanted = metrics.roc_auc_score(table.died, predicted := model.predict(table))
    assert (exact.auc, found.auc) == (pytest.approx(wanted, abs=1e-12), pytest.approx(wanted, abs=1e-3))
    assert "auc" in found.rounded and "auc" not in exact.rounded and "brier" not in found.rounded
    assert not {band["low"] for band in found.calibration} & {*predicted}
    assert "rare" not in str([card.to_dict(), parts.to_dict()]) and "brier" in parts.groups["i"]["rounded"]
    assert {"false_positives", "true_negatives"} <= parts.confusion[0]["withheld"].keys()


async def test_under_the_rules_no_mean_gives_a_person_back_and_a_new_category_shows():
    table = cohort(3000).assign(one=lambda t: (t.index == 5) * 123456.78, three=lambda t: (t.index < 3) * 1)
    table = table.assign(
        id=table.index.where(table.index > 39, 0), new=(table.index % 2 == 0) & (table.index > 1490)
    )
    async with cluster(unequal(table, "id"), policy=TRUSTING, person="id") as running:
        data = running.data.derive(web="if(new, 'web', 'branch')")
        for score in ("one", "three"):
            found = await data.evaluate(score=score, outcome="died")
            assert [band["predicted"] for band in found.calibration] == [None] and found.brier is None
        model = await data.glm("died ~ x + arm", family="binomial")
        parts = await data.derive(g="if(days < 31, 'few', stage)").evaluate(model, by="g")
        shift = await data.filter("new").stability(data.filter("not new or days < 31"), columns=["web"])
    assert not parts.withheld.keys() - {"confusion"} and shift.psi["web"] > 2


async def test_each_party_alone_learns_its_gain():
    table = cohort(2000)
    parts = [table[:1800], table[1800:], table[:40].assign(died=0)]
    async with cluster(parts) as running:
        train, test = running.data.split(0.5)
        for ask in (
            lambda: train.boost("died", columns=COLUMNS, gain=test),
            lambda: train.scorecard("died", columns=COLUMNS, gain=test),
            lambda: train.glm("died ~ x * stage + log(age)", family="binomial", gain=test),
        ):
            model = await ask()
            large, small, tiny = (
                [e for e in running.audit(rank) if e["event"] == "gain"][-1] for rank in range(3)
            )
            own = await test.evaluate(model, where={"@party": "p1"})
            assert (
                small["pooled"]["auc"] == own.auc and small["pooled"]["log_loss"] < small["own"]["log_loss"]
            )
            assert large["own"]["rows"] > 800 and "own" not in model.to_dict()
            assert "rows alone" in tiny["reason"], tiny


STUDY = """
title = "A model of default"
purpose = "Its validation"

[tables]
train = {from = "data", steps = [{split = "train"}]}
test = {from = "data", steps = [{split = "test"}]}

[analyses.trees]
kind = "boost"
table = "train"
label = "Class=bad"
trees = 30
folds = 3
early_stopping_rounds = 3
search = {max_depth = [2, 3]}
monotone_constraints = {int_rate = 1, annual_inc = -1}
gain = "test"

[analyses]
card = {kind = "scorecard", table = "train", outcome = "Class=bad", monotone = true, penalty = 0.001}
trees_held_out = {kind = "evaluate", table = "test", model = "trees", thresholds = [0.1]}
card_held_out = {kind = "evaluate", table = "test", model = "card", by = "term"}
drivers = {kind = "explain", table = "test", model = "trees", dependence = ["int_rate"]}
drift = {kind = "stability", table = "test", baseline = "train", model = "card"}
"""


async def test_lending_club_as_one_study(shared):
    table = pd.read_csv(shared / "data" / "credit" / "lending_club.csv")
    owner = np.random.default_rng(0).choice(4, len(table), p=[0.6, 0.25, 0.12, 0.03])
    async with cluster([table[owner == rank] for rank in range(4)], policy="strict") as running:
        results = await results_of(running, Study.parse(STUDY))
    assert not results.failures and len(results["card"].bins) == 22
    assert 0.68 < results["trees_held_out"].auc < 0.8 and 0.68 < results["card_held_out"].auc < 0.8
    assert results["drift"].psi["@prediction"] < 0.05 and "int_rate" in [*results["drivers"].shap][:3]
    assert results.html().count("<h2>Model card: ") == 2 and {"models/trees.json", "models/card.json"} <= {
        *results.files()
    }


def test_from_the_command_line(tmp_path):
    def run(*words):
        return subprocess.check_output([sys.executable, "-m", "unpooled", *words], cwd=tmp_path, text=True)

    table, files = cohort(), ["a.csv", "b.csv", "c.csv"]
    for name, part in zip(files, unequal(table), strict=True):
        part.to_csv(tmp_path / name, index=False)
    table.assign(arm=table.arm.str.upper()).to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    run(
        "boost",
        *files,
        "--label",
        "died",
        "--columns",
        "x,arm",
        "--part",
        "train",
        "--validation",
        "test",
        "--monotone-constraints",
        "x=1",
    )
    found = json.loads(run("evaluate", *files, "--model", "model.json", "--format", "json"))
    predicted = np.array(run("predict", "model.json", "new.csv").split()[1:], float)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(table.died, predicted), abs=1e-12)
