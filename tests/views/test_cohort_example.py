"""The example's four sites give what pandas and statsmodels give on the pooled rows."""

import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

from postgres import postgres

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "cohort.py"


def pooled_cohort(tables):
    stays = pd.concat(
        own["admissions"].merge(own["patients"]).assign(site=site) for site, own in tables.items()
    )
    stays = stays.sort_values("admitted", ignore_index=True)
    day = {name: stays[name].dt.month * 100 + stays[name].dt.day for name in ("admitted", "born")}
    stays["age"] = stays.admitted.dt.year - stays.born.dt.year - (day["admitted"] < day["born"])
    stays["stay"] = (stays.discharged - stays.admitted).dt.days
    gap = stays.groupby(["site", "id"]).admitted.shift(-1) - stays.discharged
    stays["readmitted"] = gap.dt.days.between(1, 30)
    steps = [stays, stays.query("kind == 'emergency'"), stays.query("kind == 'emergency' and age >= 18")]
    return [*steps, steps[-1].drop_duplicates(["site", "id"])]


def test_from_four_unlike_sites_to_a_model(tmp_path, monkeypatch):
    example = runpy.run_path(str(EXAMPLE))
    monkeypatch.setenv("FEDERATED_CACHE_DIR", str(tmp_path / "cache"))
    with postgres() as server:
        monkeypatch.setenv("PGPASSWORD", server.password)
        tables, sources = example["write"](tmp_path, server.url)
        flow, table, fit = example["study"](sources)
    *_, cohort = steps = pooled_cohort(tables)
    sizes = [(len(rows), len(rows.drop_duplicates(["site", "id"]))) for rows in steps]
    assert [(step["rows"], step["people"]) for step in flow.steps] == sizes

    groups = {str(label).lower(): rows for label, rows in cohort.groupby("readmitted")}
    for label, rows in groups.items():
        assert table["sex"]["groups"][label]["levels"] == rows.sex.value_counts().to_dict()
        for name in "age", "stay", "glucose":
            found = [
                table[name]["groups"][label][key] for key in ("count", "mean", "std", "q1", "median", "q3")
            ]
            assert found == pytest.approx(rows[name].describe().drop(["min", "max"]).tolist(), rel=1e-9)
    welch = stats.ttest_ind(*(rows.glucose.dropna() for rows in groups.values()), equal_var=False)
    assert table["glucose"]["p_value"] == pytest.approx(welch.pvalue, rel=1e-9)

    model = smf.logit("readmitted ~ age + sex + stay + glucose", cohort.astype({"readmitted": int}))
    expected = model.fit(tol=1e-13, disp=False)
    assert fit.rows == expected.nobs and len(fit.coefficients) == 5
    for term, found in fit.coefficients.items():
        name = {"intercept": "Intercept", "sex[m]": "sex[T.m]"}.get(term, term)
        assert found["estimate"] == pytest.approx(expected.params[name], rel=1e-9)
        assert found["std_error"] == pytest.approx(expected.bse[name], rel=1e-9)


def test_it_runs_without_a_server_and_its_files_serve_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDERATED_CACHE_DIR", str(tmp_path / "cache"))
    told = subprocess.check_output([sys.executable, EXAMPLE, tmp_path], text=True)
    assert "First such admission" in told and "odds ratio" in told
    files = {name: sorted(map(str, tmp_path.glob(f"*/{name}.toml"))) for name in ("patients", "admissions")}
    command = [sys.executable, "-m", "unpooled", "flow", *files["admissions"], "--format", "csv"]
    command += [
        "--table",
        f"patients={','.join(files['patients'])}",
        "--sql",
        "from data join patients using (id)",
    ]
    command += ["--derive", "age = date_sub('year', born, admitted)", "--filter", "kind = 'emergency'"]
    lines = subprocess.check_output([*command, "--filter", "age >= 18"], text=True).splitlines()
    adults = pooled_cohort(runpy.run_path(str(EXAMPLE))["write"](tmp_path)[0])
    assert lines[3].split(",")[1:4:2] == [str(len(adults[3])), str(len(adults[2]))]
