"""The indomethacin trial as its four sites would run it: processes, TLS, the default policy, commands."""

import json
import subprocess
from contextlib import ExitStack

import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fleet import UNPOOLED
from harness import free_port, started
from unpooled.security.certificates import trial

STUDY = """\
version = 1
title = "Indomethacin <script>alert(1)</script> \\u001b[31m"
purpose = "Primary analysis of the trial"

[tables]
cohort = '''
select *, outcome = '1_yes' as pancreatitis, age >= 65 as older
from trial where gender <> '</pre><img src=x>'
'''

[columns]
age = {range = [20, 95], unit = "years", label = "<b>Age</b>"}

[analyses.baseline]
kind = "table1"
table = "cohort"
by = "rx"
columns = ["age", "gender", "risk"]

[analyses.primary]
kind = "glm"
table = "cohort"
outcome = "pancreatitis"
predictors = ["rx", "older"]
family = "binomial"
waive = ["rounding"]
"""


def test_from_rehearsal_to_a_verified_report(shared, tmp_path):
    table = pd.read_csv(shared / "data" / "clinical" / "indo_rct.csv")
    sites = {name[2:]: rows for name, rows in table.groupby("site")}
    assert sorted(map(len, sites.values())) == [3, 22, 164, 413]
    members, common = trial(tmp_path / "certs", [*sites]), {"server_address": f"localhost:{free_port()}"}
    (tmp_path / "study.toml").write_text(STUDY)

    def command(*words, member="analyst", code=0):
        with started(
            [*UNPOOLED, *words], common | members[member], cwd=tmp_path, stdout=-1, stderr=-1
        ) as process:
            out, errors = process.communicate(timeout=120)
        assert process.returncode == code, errors
        assert "\x1b" not in out + errors
        return errors if code else out

    with ExitStack() as stack:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        stack.enter_context(
            started([*UNPOOLED, "tracker"], common | members["tracker"] | {"world_size": 4}, **quiet)
        )
        for name, rows in sites.items():
            rows.to_csv(path := tmp_path / f"{name}.csv", index=False)
            stack.enter_context(
                started([*UNPOOLED, "worker"], common | members[name] | {"data": f"trial={path}"}, **quiet)
            )
        assert "MADE UP" in command("study", "rehearse", "study.toml")
        id = command("study", "propose", "study.toml").strip()
        review = command("review", id, "--party", "UM", "--preview")
        assert review.index("primary waives rounding") < review.index("Datasets: trial")
        assert f"trial.age: {(sites['UM'].age < 20).sum()} of 164 cells are not" in review
        command("review", id, "--party", "UM", "--out", "review.html")
        for name in sites:
            if name == "Case":
                assert "not approved by Case (waiting)" in command("study", "run", "study.toml", code=1)
            command("approve", id, "--party", name, "--yes")
        found = json.loads(command("study", "run", "study.toml", "--out", "results", "--format", "json"))
    assert "which Case, IU, UK, UM signed" in command("verify", "results")

    fit = smf.logit("y ~ rx + I(age >= 65)", table.assign(y=(table.outcome == "1_yes") * 1)).fit(disp=False)
    terms = found["analyses"]["primary"]["coefficients"].values()
    assert found["id"] == id and [term["estimate"] for term in terms] == pytest.approx(
        [*fit.params], rel=1e-9
    )
    assert found["analyses"]["baseline"]["groups"] == {"0_placebo": 307, "1_indomethacin": 295}
    for page in "review.html", "results/report.html":
        html = (tmp_path / page).read_text()
        assert not any(tag in html for tag in ("<script", "<img", "<b>", "\x1b")) and "&lt;img" in html
