"""A trusted analyst's ordinary requests are answered under `strict`, in few extra rounds."""

import io
from collections import Counter
from contextlib import asynccontextmanager

import numpy as np
import pandas as pd
import pytest
from clinical_helpers import DISEASE, heart, trial
from marks import cells, compare, dealt, moment_steps

from cluster import TRUSTING, cluster
from unpooled import PARTY, Bins, Event, Range
from unpooled.protocol.figures import Withheld


@asynccontextmanager
async def both(shards):
    """Asks under both policies, and checks the rounds."""
    async with cluster(shards, policy=TRUSTING) as strict, cluster(shards) as free:

        async def ask(method, *arguments, **keywords):
            results, rounds = [], []
            for running in (strict, free):
                await running.data.schema()
                running.federation.stats.clear()
                results.append(await getattr(running.data, method)(*arguments, **keywords))
                rounds.append(sum(cost.rounds for cost in running.federation.stats.values()))
            assert rounds[0] <= rounds[1] + 6, (method, arguments, keywords)
            return results

        yield ask, strict.data


def of_table1(pooled):
    def tolerance(key, true):
        name, statistic, _, group = key
        if group in ("smd", "p_value") or statistic == "percent":
            return None
        if statistic in ("rows", "count", "missing", "n"):
            return 3 if true[key] > 11 else 4
        values, n = pooled[name].dropna(), true[name, "count", "", group]
        if statistic in ("mean", "std") and group == "overall":
            return moment_steps(values, values.nunique() <= 10)[statistic == "std"]
        if statistic == "std":
            return 0.8 * true[key]
        return (values.max() - values.min()) * (25 / n if statistic == "mean" else 1 / 3)

    return tolerance


def of_model(key, true):
    """An ordinary step is under one standard error. That of a cell with few events may reach four."""
    term, figure = key
    errors = {"estimate": 3.2, "std_error": 0.8}.get(figure)
    return errors and errors * true[term, "std_error"]


def by_column(shared, path, site):
    table = pd.read_csv(shared / "data" / path)
    table = table.replace({"livch": {"0": "none", "1": "one", "2": "two", "3+": "more"}})
    return ([part for _, part in table.groupby(table[site].fillna(1))] if site else dealt(table, 4)), table


def adult(shared):
    names = "age,workclass,weight,education,years,marital,job,relationship,race,sex,gain,loss,hours"
    names += ",country,income"
    table = pd.read_csv(
        io.StringIO((shared / "data/adult/adult.data").read_text()),
        names=names.split(","),
        skipinitialspace=True,
        na_values="?",
    )
    return dealt(table), table


def logistic(outcome, predictors, **more):
    return {"outcome": outcome, "predictors": predictors.split(), "family": "binomial", **more}


STUDIES = {
    "heart": (
        heart,
        {"by": DISEASE, "nominal": ["sex", "cp", "fbs", "restecg", "exang", "slope", "thal"]},
        logistic(DISEASE, "age sex cp trestbps thalach exang oldpeak @party", nominal="cp"),
    ),
    "periodontal": (
        trial,
        {
            "by": "Group",
            "columns": [
                "Age",
                "BMI",
                "Black",
                "Education",
                "Hypertension",
                "Diabetes",
                "Birthweight",
                "N.prev.preg",
            ],
        },
        {"outcome": "Birthweight", "predictors": ["Group", "Age", "BMI", "Black", "Hypertension", "Clinic"]},
    ),
    "indomethacin": (
        lambda shared: by_column(shared, "clinical/indo_rct.csv", "site"),
        {"by": "rx"},
        logistic(Event("outcome", "1_yes"), "rx age gender risk sod pep"),
    ),
    "colon": (
        lambda shared: by_column(shared, "clinical/colon.csv", None),
        {
            "by": "rx",
            "where": {"etype": 2},
            "nominal": ["sex", "obstruct", "perfor", "adhere", "differ", "extent"],
        },
        logistic("status", "rx age sex nodes obstruct extent", reference={"extent": 3}, where={"etype": 2}),
    ),
    "lung": (
        lambda shared: by_column(shared, "clinical/lung.csv", "inst"),
        {"by": "sex", "nominal": ["status", "ph.ecog"]},
        logistic(Event("status", 2), "age sex ph.ecog wt.loss"),
    ),
    "cgd": (
        lambda shared: by_column(shared, "clinical/cgd.csv", "center"),
        {
            "by": "treat",
            "where": {"enum": 1},
            "columns": ["sex", "age", "height", "inherit", "steroids", "hos.cat"],
        },
        {"outcome": "status", "predictors": ["treat", "age", "sex", "inherit"], "family": "poisson"},
    ),
    "mgus": (
        lambda shared: by_column(shared, "clinical/mgus2.csv", None),
        {"by": "sex", "nominal": ["pstat", "death"]},
        logistic("death", "age sex hgb creat mspike"),
    ),
    "contraception": (
        lambda shared: by_column(shared, "clinical/contraception.csv", None),
        {"by": "use"},
        logistic(Event("use", "Y"), "age urban livch"),
    ),
    "lending": (
        lambda shared: by_column(shared, "credit/lending_club.csv", None),
        {"by": "Class"},
        logistic(
            Event("Class", "bad"),
            "int_rate term annual_inc emp_length verification_status inq_last_6mths delinq_2yrs",
        ),
    ),
    "adult": (
        adult,
        {"by": "income"},
        logistic(Event("income", ">50K"), "age years sex race hours marital gain"),
    ),
}


@pytest.mark.parametrize("name", STUDIES)
async def test_a_table_1_and_a_model_of_a_public_table(shared, name):
    """With -rP it prints how many figures are exact, rounded and withheld."""
    load, table1, model = STUDIES[name]
    shards, pooled = load(shared)
    for column, value in table1.get("where", {}).items():
        pooled = pooled[pooled[column] == value]
    async with both(shards) as (ask, _):
        tables, fits = await ask("table1", **table1), await ask("glm", **model)
    found = compare(*tables, of_table1(pooled)), compare(*fits, of_model)
    for term, figures in fits[0].coefficients.items():
        if (z := figures["statistic"]) is not None:  # rounding must not sway a test that is shown
            assert z == pytest.approx(fits[1][term]["statistic"], abs=0.8, rel=0.2)
    for column, figures in tables[0].variables.items():
        if figures["p_value"] is not None:
            ps = figures["p_value"], tables[1][column]["p_value"]
            assert min(ps) > 0.03 or max(ps) < 0.1, column
    print(name, *(dict(kinds) for kinds in found))
    assert found[0]["withheld"] < 0.4 * found[0].total() and found[1]["withheld"] < 0.2 * found[1].total()


async def test_a_trial_with_a_site_of_three_gives_its_result_and_adjusts_for_the_site(shared):
    async with both(STUDIES["indomethacin"][0](shared)[0]) as (ask, data):
        table, _ = await ask("crosstab", "rx", "outcome")
        assert [row["1_yes"] for row in table.counts.values()] == [52, 27] and not table.rounded
        for site in ("site", PARTY):
            fit = await data.glm(Event("outcome", "1_yes"), ["rx", site], family="binomial")
            assert fit["rx[1_indomethacin]"]["odds_ratio"] == pytest.approx(0.47, abs=0.04)
        older, exact = await ask("describe", columns="risk", where={"age": Range(65)})
        assert older.rows == exact.rows


async def test_a_scorecard_of_the_loans_meets_no_refusal(shared):
    shards, pooled = STUDIES["lending"][0](shared)
    predictors, bad, kinds = [*pooled.columns.drop("Class")], Event("Class", "bad"), Counter()
    async with both(shards) as (ask, data):
        for name in predictors:
            numeric = pd.api.types.is_numeric_dtype(pooled[name])
            deciles = (
                np.unique(np.asarray(await data.quantile([0.2, 0.4, 0.6, 0.8], columns=name)))
                if numeric
                else ()
            )
            kinds += compare(*await ask("crosstab", Bins(name, deciles) if numeric else name, "Class"))
        usable = [
            name
            for name in predictors
            if name not in ("addr_state", "sub_grade", "acc_now_delinq", "delinq_amnt")
        ]
        kinds += compare(*await ask("glm", bad, usable, family="binomial"), of_model)
        await ask("boost", "Class", objective="binary:logistic", trees=3)
    assert kinds["withheld"] < 0.2 * kinds.total()


async def test_a_few_odd_people_do_not_block_the_rest():
    rng, rows = np.random.default_rng(0), 100_000
    table = pd.DataFrame(
        {"sex": rng.choice([*"fm"], rows), "arm": rng.choice([*"ab"], rows), "bmi": rng.normal(27, 4, rows)}
    )
    table["score"], table["age"] = rng.integers(0, 5, rows), rng.integers(18, 90, rows)
    table.loc[0, "sex"], table.loc[1, "bmi"], table.loc[2:4, "score"], table.loc[5:14, "age"] = (
        "x",
        np.nan,
        9,
        3,
    )
    async with both(dealt(table)) as (ask, _):
        for method, arguments, keywords, figure in [
            ("mean", [0], {"columns": "age", "by": "sex"}, ("m", "age", "mean")),
            ("mean", [0], {"columns": "bmi", "by": "arm"}, ("a", "bmi", "mean")),
            ("glm", ["bmi", ["arm", "age"]], {}, ("age", "estimate")),
            ("mean", [0], {"columns": "score"}, ("score", "mean")),
            ("glm", ["age", ["score", "sex"]], {}, ("score", "estimate")),
            ("crosstab", ["arm", Event("age", Range(65))], {"where": {"age": Range(18)}}, ("a", "yes")),
        ]:
            guarded, exact = await ask(method, *arguments, **keywords)
            found = cells(guarded)[figure]
            assert not isinstance(found, Withheld)
            assert getattr(found, "value", found) == pytest.approx(cells(exact)[figure], abs=0.05)
            compare(guarded, exact)


async def test_rules_add_at_most_six_rounds_however_wide_the_request():
    rng = np.random.default_rng(1)
    table = pd.DataFrame((rng.random((1500, 80)) < rng.uniform(0.003, 0.5, 80)) * 1).add_prefix("x")
    table = table.assign(
        y=rng.normal(size=1500), g=np.minimum(rng.geometric(0.4, 1500), 11), few=rng.normal(size=1500)
    )
    table.loc[90:, "few"], table.loc[:3, "y"] = np.nan, np.nan
    flags = [f"x{n}" for n in range(60)]
    async with both(dealt(table)) as (ask, _):
        await ask("glm", "y", flags[:30])
        await ask("corr")
        await ask("table1", "g", nominal=flags, test="chi-square")
        await ask("table1", "x9", columns=["g", "x1"], nominal=["g", "x1"])
        await ask("crosstab", "g", "x3", where={"x1": 0})
        await ask("quantile", np.linspace(0, 1, 41))
        await ask("univar", [2] * 80 + [1] * 3)
        await ask("boost", "x7", trees=12, tree_method="approx", columns=["y", "g", "x2"], max_depth=1)
        for bins in (None, 5, [0, 1, 2]):
            await ask("histogram", bins=bins, columns="y")
        for statistic in ("sum", "count", "min", "max", "mean", "var"):
            for by in (None, "g"):
                await ask("aggregate", statistic, 0, columns="y", by=by)
                await ask("aggregate", statistic, 0, columns="few", by=by)
