"""A study runs once, on frozen data, and its results can be checked."""

import asyncio
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from study_helpers import answer, approved, patients, results_of, simple, spread

import unpooled
from cluster import cluster, saved
from unpooled import AccessError, Bins, DataError, Event, PolicyError, Study, StudyError
from unpooled.study.plan import StudyPlan
from unpooled.study.results import verify
from unpooled_worker.cli.audit import audit
from unpooled_worker.disclosure.state import PartyState

TABLE = patients()
SHARDS = spread(TABLE)
WHOLE = """
title = "Every kind"
purpose = "A test"

[tables]
adults = "select *, age >= 65 as older from data where age >= 35"
scored = {from = "adults", steps = [{predict = "risk", column = "risk"}, {filter = "risk > 0.3"}]}
later = "select age, income from adults where older"
held_out = "select * from data where age < 35"

[analyses]
risk = {kind="glm", table="adults", outcome="died", predictors=["arm", "older", "x"], family="binomial"}
broken = {kind = "glm", table = "adults", outcome = "income", predictors = ["nothing"]}
scores = {kind = "mean", table = "scored", columns = ["risk"]}
incomes = {kind = "mean", table = "later", columns = ["income"], where = "age<80"}
arms = {kind = "table1", table = "adults", by = "arm", columns = ["age", "income"]}
cross = {kind = "crosstab", table = "adults", row = "arm", column = "died"}
spread = {kind = "histogram", table = "adults", columns = ["income"]}
pairs = {kind = "corr", table = "adults", columns = ["x", "income"]}
trees = {kind="boost", table="data", label="income", columns=["x"], trees=2, validation="held_out"}
"""


async def test_every_kind_and_its_folder(tmp_path, capsys):
    adults = TABLE[TABLE.age >= 35].assign(older=lambda t: t.age >= 65)
    async with cluster(SHARDS, policy="strict", tls=True, person="id") as running:
        results = await results_of(running, Study.parse(WHOLE))
        audit(running.settings[1].audit_path, study=results.id, show=True, out=tmp_path / "models")
        shown = capsys.readouterr().out
        assert all(repr(result) in shown for result in results.values())
        assert results["trees"].to_json() in [path.read_text() for path in (tmp_path / "models").iterdir()]
        audit(running.settings[1].audit_path, analyst="nobody", format="json")
        assert not capsys.readouterr().out
    assert [*results.failures] == ["broken"] and "no column 'nothing'" in results.failures["broken"]
    fit = smf.logit("died ~ arm + older + x", adults).fit(disp=False)
    assert [c["estimate"] for c in results["risk"].coefficients.values()] == pytest.approx(
        [*fit.params], rel=1e-9
    )
    risk = fit.predict(adults)
    assert float(results["scores"]) == pytest.approx(risk[risk > 0.3].mean(), rel=1e-9)
    assert float(results["incomes"]) == pytest.approx(
        adults.query("older and age < 80").income.mean(), rel=1e-14
    )
    assert [step["people"] for step in results.flows["scored"].steps] == [
        900,
        len(adults),
        (risk > 0.3).sum(),
    ]

    results.save(folder := tmp_path / "results")
    assert verify(folder, None)[0].to_dict() == results.to_dict()
    signed = json.loads((folder / "signed.json").read_text())
    swapped = signed | {"answers": signed["answers"] | {"scores": signed["answers"]["incomes"]}}
    for name, content, said in [
        ("tables/risk.csv", "term\n", "tables/risk.csv was changed"),
        ("report.html", "<p>", "report.html was changed"),
        ("signed.json", json.dumps(swapped), "another study, analysis"),
        ("signed.json", json.dumps(signed).replace("A test", "B test"), "another study"),
        ("signed.json", json.dumps(signed).replace("frozen 2", "frozen 1"), "false signature"),
    ]:
        before = (folder / name).read_bytes()
        (folder / name).write_text(content)
        with pytest.raises(AccessError, match=said):
            verify(folder, None)
        (folder / name).write_bytes(before)


async def test_asking_again_gives_the_stored_answers_and_an_amendment_the_same_data():
    async with cluster(SHARDS, policy="strict") as running:
        studies, study = running.federation.studies, simple()
        first = await results_of(running, study)
        saved(running.folder, "data-p0", SHARDS[0][:200])
        await running.stop(0)
        await running.start(0)
        await running.federation.status(wait=True)
        rounds = running.federation.stats["glm"].rounds
        assert (await studies.run(study)).to_dict() == first.to_dict()
        assert running.federation.stats["glm"].rounds == rounds + 1 and running.audit(0)[-1]["again"]

        amended = await results_of(running, simple().analysis("ages", "count", "data", columns=["age"]))
        assert int(amended["ages"]) == 900 and amended.data == first.data
        for id in first.id, amended.id:
            await studies.close(id)
        with pytest.raises(DataError, match="its data is gone"):
            await studies.propose(simple().analysis("xs", "count", "data"))
        assert (await results_of(running, simple().with_sections(amends=False)))["fit"].rows == 800


async def test_an_interrupted_run_goes_on_and_two_studies_take_turns():
    async with cluster(SHARDS, policy="strict") as running:
        federation, study = running.federation, simple().analysis("ages", "mean", "data", columns=["age"])
        await approved(running, study)

        def interrupt(progress):
            if progress.text == "ages":
                raise ConnectionError

        federation.progress = interrupt
        with pytest.raises(ConnectionError):
            await federation.studies.run(study)
        federation.progress = lambda _: None
        await approved(running, other := simple("Another"))
        one, two = await asyncio.gather(*map(federation.studies.run, (study, other)))
        assert one["fit"].coefficients == two["fit"].coefficients
        assert float(one["ages"]) == pytest.approx(TABLE.age.mean(), rel=1e-14)
        own = [e for e in running.audit(0) if e["event"] == "released" and e["study"] == one.id]
        assert [(e["analysis"], "again" in e) for e in own] == [
            ("fit", False),
            ("fit", True),
            ("ages", False),
        ]


async def test_a_study_from_what_a_script_asked():
    async with cluster(SHARDS, policy="open") as running:
        data = running.data.filter("age > 25", label="adult").derive(older="age >= 65")
        fit = await data.glm(
            Event("died", 1), ["arm", Bins("age", [40, 60]), Event("x", unpooled.Range(0))], family="binomial"
        )
        scored = await data.predict(fit, "p").describe(columns=["p"], by="older", where={"arm": "drug"})
        pairs = await data.corr(columns=["x", "income"])
        results = await results_of(running, running.federation.studies.from_asked("From a script", "A test"))
    assert [r.to_dict() | {"study": 0} for r in results.values()] == [
        r.to_dict() | {"study": 0} for r in (fit, scored, pairs)
    ]
    table = TABLE[TABLE.age > 25].assign(band=lambda t: pd.cut(t.age, [0, 40, 60, 99], right=False))
    table["p"] = smf.logit("died ~ arm + band + I(x >= 0)", table).fit(disp=False).predict(table)
    assert scored["true"]["p"]["mean"] == pytest.approx(
        table.query("age >= 65 and arm == 'drug'").p.mean(), rel=1e-9
    )


async def test_a_rehearsal_sees_only_the_overview_and_lists_every_fault(tmp_path):
    visits = pd.DataFrame({"id": np.repeat(TABLE.id, 2), "cost": np.random.default_rng(1).gamma(9, 50, 1800)})
    async with cluster({"data": SHARDS, "visits": spread(visits)}, policy="strict", person="id") as running:
        studies = running.federation.studies
        study = simple().table("both", "select * from visits join data using (id)")
        study.analysis(
            "cost", "glm", "both", outcome="cost", predictors=["arm"], reference={"arm": "placebo"}
        )
        results = await studies.rehearse(study)
        assert (results["cost"].rows, results["cost"].people) == pytest.approx((1800, 900), rel=0.01)
        assert results["cost"]["intercept"]["estimate"] == pytest.approx(450, rel=0.1)
        assert abs(results["fit"]["x"]["estimate"]) < 2  # and 5 in the real rows
        results.save(tmp_path / "out")
        for path in (tmp_path / "out").rglob("*.*"):
            assert path.name == "study.toml" or "made up" in path.read_text().lower().replace("_", " "), path
        with pytest.raises(AccessError, match="made-up"):
            verify(tmp_path / "out", None)

        study.table("bad", "selec 1").analysis("a", "glim", "data").analysis("b", "describe", "elsewhere")
        study.analysis("c", "glm", "both", outcome="cots").analysis(
            "d", "glm", "data", outcome="x", famly="x"
        )
        with pytest.raises(StudyError) as caught:
            await studies.rehearse(study.expect("arm", type="number"))
        assert caught.value.faults.keys() == {
            "tables.bad",
            "analyses.a",
            "dataset elsewhere",
            "analyses.c",
            "analyses.d",
            "columns.arm",
        }
        asked = {entry["request"]["kind"] for entry in running.audit(0) if "request" in entry}
        assert asked == {"outline"}


async def test_parties_too_few_for_an_overview_rehearse_on_types_and_expectations():
    async with cluster(SHARDS[:2], policy="strict") as running:
        study = (
            Study("t", "p").analysis("a", "describe", "data", columns=["age"]).expect("age", range=[200, 300])
        )
        found = (await running.federation.studies.rehearse(study))["a"]
    assert found.rows == 1000 and found["age"]["mean"] == pytest.approx(250, abs=5)


async def test_a_policy_still_holds_and_two_parties_are_enough():
    policies = [
        {"version": 2, "closed_columns": ["age"], "requests": ["glm", "describe", "schema"]},
        "strict",
    ]
    async with cluster(SHARDS[:2], policy=policies) as running:
        with pytest.raises(PolicyError, match="p0: its policy does not allow boost"):
            await running.federation.studies.propose(simple().analysis("b", "boost", "data", label="died"))
        study = simple().analysis("old", "glm", "data", outcome="age")
        id = (await running.federation.studies.propose(study)).id
        answer(running, id)
        results = await running.federation.studies.run(id)
        assert results["fit"].rows == 600 and "closes this column" in results.failures["old"]


async def test_what_rests_on_a_rounded_model_says_so():
    study = Study("t", "p").analysis("all", "mean", "data", columns=["income"])
    study.table("most", "from data where id > 1002").analysis("fit", "glm", "most", formula="income ~ x")
    study = Study.parse(
        study.text + '[tables.scored]\nfrom = "most"\nsteps = [{predict = "fit", column = "p"}]'
    )
    async with cluster(SHARDS, policy="strict") as running:
        results = await results_of(
            running, study.analysis("p", "mean", "scored", columns=["p"], waive=["rounding"])
        )
    assert results["fit"].rounded and "nearly those of an earlier analysis" in " ".join(
        repr(results["fit"]).split()
    )
    assert results["p"].to_dict()["from_rounded"] == ["p"] and "NOT EXACT since p" in results.html()


async def test_an_overview_of_some_members_needs_consent_to_just_those():
    async with cluster(spread(TABLE, 4), policy="strict") as running:
        some = await running.federation.dataset("data", ["p0", "p1", "p2"])
        states = [PartyState(settings.audit_path, settings.party) for settings in running.settings]
        for state in states:
            state.consent("data")
        with pytest.raises(PolicyError, match="renew data --parties p0,p1,p2"):
            await some.describe()
        assert (await running.data.describe()).rows == 900
        for state in states:
            state.consent("data", some.parties)
        assert (await some.describe()).rows == 675


def test_a_table_cannot_change_what_an_earlier_one_reads():
    study = simple().table("adults", "from data where age > 30").table("data", "from data where age > 80")
    assert "reads the dataset of this name" in StudyPlan.leniently(study).faults["tables.data"]
