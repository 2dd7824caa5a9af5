"""Public data against pandas, scipy, statsmodels and NIST's certified values."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from clinical_helpers import DISEASE, bits, dealt, heart, trial
from scipy import stats

from cluster import cluster
from unpooled import Event
from unpooled.protocol.terms import written

STUDIES = {
    "trial": {
        "load": trial,
        "by": "Group",
        "arms": lambda table: table.Group,
        "table": {
            "columns": [
                "Age",
                "BMI",
                "BL.PD.avg",
                "Birthweight",
                "Black",
                "Education",
                "Hisp",
                "Hypertension",
            ]
        },
        "outcome": Event("Preg.ended...37.wk", "Yes"),
        "y": lambda table: table["Preg.ended...37.wk"].map({"Yes": 1, "No": 0}),
        "numeric": ["Age", "BMI"],
        "nominal": ["Group", "Black", "Education"],
    },
    "heart": {
        "load": heart,
        "by": DISEASE,
        "arms": lambda table: (table.num > 0).map({True: "yes", False: "no"}),
        "table": {"nominal": ["sex", "cp", "fbs", "restecg", "exang", "slope", "thal"]},
        "outcome": DISEASE,
        "y": lambda table: (table.num > 0) * 1,
        "numeric": ["age", "trestbps", "thalach", "oldpeak"],
        "nominal": ["sex", "cp", "exang"],
    },
}


def close(found, wanted):
    np.testing.assert_allclose(np.array(found, float), wanted, rtol=1e-8, atol=0)


def check_table1(table, pooled, arms):
    for name, found in table.variables.items():
        parts = {label: part.dropna() for label, part in pooled[name].groupby(arms)}
        assert [*found["groups"]] == [*parts]
        for label, part in {**parts, None: pooled[name].dropna()}.items():
            figures = found["groups"][label] if label else found["overall"]
            rows = (arms == label).sum() if label else len(pooled)
            assert (figures["count"], figures["missing"]) == (len(part), rows - len(part))
            if found["type"] == "scale":
                wanted = [part.mean(), part.std(), *part.quantile([0.25, 0.5, 0.75])]
                close([figures[key] for key in ("mean", "std", "q1", "median", "q3")], wanted)
            else:
                assert figures["levels"] == {written(key): n for key, n in part.value_counts().items()}
        if found["type"] == "scale":
            one, two = parts.values()
            test = stats.ttest_ind(one, two, equal_var=False)
            smd = abs(one.mean() - two.mean()) / np.sqrt((one.var() + two.var()) / 2)
        else:
            test = stats.chi2_contingency(pd.crosstab(arms, pooled[name]), correction=False)
            dummies = pd.get_dummies(pooled[name].dropna(), drop_first=True, dtype=float)
            one, two = (part for _, part in dummies.groupby(arms))
            gap = one.mean() - two.mean()
            smd = np.sqrt(gap @ np.linalg.inv((one.cov(ddof=0) + two.cov(ddof=0)) / 2) @ gap)
        close([found["statistic"], found["p_value"], found["smd"]], [test.statistic, test.pvalue, smd])


def check_logistic(fit, pooled, study):
    rows = pooled[study["numeric"] + study["nominal"]].assign(y=study["y"](pooled)).dropna()
    x = pd.get_dummies(rows.drop(columns="y"), columns=study["nominal"], drop_first=True, dtype=float)
    peer = sm.GLM(rows.y, sm.add_constant(x), sm.families.Binomial()).fit(tol=1e-13, tol_criterion="params")
    found = fit.to_pandas()
    wanted = [peer.params, peer.bse, peer.pvalues, *peer.conf_int().T.values, np.exp(peer.params)]
    close(found[["estimate", "std_error", "p_value", "ci_low", "ci_high", "odds_ratio"]].T, wanted)
    close(
        [fit.rows, fit.deviance, fit.null_deviance, fit.aic],
        [len(rows), peer.deviance, peer.null_deviance, peer.aic],
    )


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
async def test_a_study_agrees_with_the_pooled_rows_for_any_split(shared, study):
    shards, pooled = study["load"](shared)

    async def run(shards, **settings):
        async with cluster(shards, **settings) as running:
            predictors = study["numeric"] + study["nominal"]
            return (
                await running.data.table1(study["by"], **study["table"]),
                await running.data.glm(
                    study["outcome"], predictors, family="binomial", nominal=study["nominal"]
                ),
                await running.data.corr(columns=study["numeric"]),
            )

    table, fit, matrix = await run(shards)
    check_table1(table, pooled, study["arms"](pooled))
    check_logistic(fit, pooled, study)
    close(matrix.values, pooled[study["numeric"]].corr())

    for parties, settings in ((1, {"threads": 1}), (3, {"page_values": 100 * len(pooled.columns)})):
        again = await run(dealt(pooled, parties), **settings)
        assert [*map(bits, again)] == [*map(bits, (table, fit, matrix))]


@pytest.mark.parametrize(("name", "digits"), [("Norris", 9), ("Pontius", 9), ("Longley", 9), ("Filip", 7)])
async def test_nist_regressions_have_the_certified_digits(shared, name, digits):
    certified = json.loads((shared / "data/nist/certified.json").read_text())[name]
    lines = (shared / "data/nist" / certified["file"]).read_text().splitlines()
    table = np.loadtxt(io.StringIO("\n".join(lines[certified["data_start_line"] - 1 :])))
    if degree := certified.get("degree"):
        table = np.column_stack([table[:, 0], *(table[:, 1] ** power for power in range(1, degree + 1))])
    async with cluster(np.array_split(table, 3)) as running:
        fit = (await running.data.glm("c1", [f"c{j + 1}" for j in range(1, table.shape[1])])).to_pandas()
    errors = np.abs(fit.estimate / certified["coefficients"] - 1)
    print(f"{name}: {-np.log10(errors.max()):.1f} digits")
    assert errors.max() < 10.0**-digits
    np.testing.assert_allclose(fit.std_error, certified["standard_errors"], rtol=10.0**-digits)
