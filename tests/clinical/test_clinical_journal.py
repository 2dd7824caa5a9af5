"""Table 1 as it is printed and weighted, and the files and plots of results."""

import io
import re
from xml.etree import ElementTree

import docx
import numpy as np
import pandas as pd
import pytest
from clinical_helpers import bits, dealt

from cluster import TRUSTING, cluster
from unpooled import Study, UsageError
from unpooled.study.results import verify
from unpooled_worker.disclosure.state import PartyState
from unpooled_worker.service.decisions import decide
from unpooled_worker.studies.store import StudyStore

ODD = r"[Âge] <b>&amp; 5% \input{x} $_^~#"
COLUMNS = ["age", "marker", "smoker", "stage"]


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(5), 900
    table = pd.DataFrame({"age": rng.normal(60, 11, n), "smoker": rng.choice(["no", "yes"], n)})
    table["marker"] = np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(-2, 0.5, n))
    table["stage"] = rng.choice(["I", "II", "III", None], n)
    table["p"] = 1 / (1 + np.exp((60 - table.age) / 20 - (table.smoker == "yes") / 2))
    table["arm"] = np.where(rng.random(n) < table.p, "drug", "none")
    table["w"] = 1 / np.where(table.arm == "drug", table.p, 1 - table.p)
    table["rare"] = np.where(table.index < 6, "yes", "no")
    return table


def texts(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def moments(rows, name):
    rows = rows.dropna(subset=name)
    return np.average(rows[name], weights=rows.w), float(np.cov(rows[name], aweights=rows.w)) ** 0.5


async def test_a_table_prints_as_in_a_journal_and_keeps_text_as_text(table, tmp_path):
    async with cluster(dealt(table.assign(huge=table.age * 1e200, tiny=table.age * 1e-200))) as running:
        options = {"labels": {"AGE": ODD}, "units": {"age": "years"}, "median": "marker"}
        found = await running.data.table1("arm", columns=COLUMNS, **options)
        far = await running.data.table1("arm", columns=["huge", "tiny"])
    found.save(tmp_path / "t.docx")
    rows = [[cell.text for cell in row.cells] for row in docx.Document(tmp_path / "t.docx").tables[0].rows]
    yes, quartiles = (table.smoker == "yes").sum(), table.marker.quantile([0.5, 0.25, 0.75])
    assert [row[:3] for row in rows[2:6]] == [
        [f"{ODD}, years", "mean (SD)", f"{table.age.mean():.1f} ({table.age.std():.1f})"],
        ["marker", "median [IQR]", "{:.3f} [{:.3f}, {:.3f}]".format(*quartiles)],
        ["", "(missing)", str(table.marker.isna().sum())],
        ["smoker", "yes", f"{yes} ({yes / 9:.1f}%)"],
    ]
    assert found["marker"]["test"] == "Mann-Whitney" and found["marker"]["groups"]["drug"]["mean"]
    escaped = (
        r"{[}Âge{]} \textless{}b\textgreater{}\&amp; 5\% \textbackslash{}input\{x\} \$\_\textasciicircum{}"
    )
    assert escaped in found.to_latex()
    for name in far.variables:
        assert (far[name]["p_value"], far[name]["smd"]) == pytest.approx(
            (found["age"]["p_value"], found["age"]["smd"]), abs=0, rel=1e-9
        )
    with pytest.raises(UsageError, match="must end in"):
        found.save(tmp_path / "t.svg")


async def test_weighted_figures_agree_with_numpy_for_any_split(table):
    table = table.assign(w=table.w.where(table.index > 30), huge=table.age * 1e200)
    asked = {"columns": [*COLUMNS, "huge"], "weights": "w"}
    async with cluster([table[:40], table[40:300], table[300:]], page_values=1000) as running:
        found, balance = await running.data.table1("arm", **asked), await running.data.balance("arm", **asked)
        before = await running.data.filter("w is not null").table1("arm", columns=COLUMNS)
        with pytest.raises(UsageError, match="negative"):
            await running.data.derive(v="w - 2").table1("arm", weights="v")
    async with cluster(dealt(table, 1)) as running:
        assert bits(await running.data.table1("arm", **asked)) == bits(found)
    arms = dict([*table.dropna(subset="w").groupby("arm")])
    for arm, rows in arms.items():
        for name in ("age", "marker"):
            own = found[name]["groups"][arm]
            assert (own["mean"], own["std"]) == pytest.approx(moments(rows, name), rel=1e-12)
        assert found["stage"]["groups"][arm]["levels"] == pytest.approx(dict(rows.groupby("stage").w.sum()))
        assert found.effective_sizes[arm] == pytest.approx(rows.w.sum() ** 2 / (rows.w**2).sum())
    (one, two), spreads = np.transpose([moments(rows, "age") for rows in arms.values()])
    smd = abs(one - two) / np.sqrt(np.mean(spreads**2))
    assert (balance["age"]["after"], balance["huge"]["after"]) == pytest.approx((smd, smd))
    assert [balance[name]["before"] for name in COLUMNS] == [before[name]["smd"] for name in COLUMNS]
    assert smd < 0.1 < balance["age"]["before"] and f"{smd:.3f}" in texts(balance._repr_svg_())


async def test_weights_give_no_few_people_away(table):
    async with cluster(dealt(table.assign(n=table.index)), policy=TRUSTING) as running:

        async def weighted(sql, **options):
            return await running.data.derive(v=sql).table1(
                "arm", columns=[*COLUMNS, "rare"], weights="v", **options
            )

        usual, nudged = await weighted("w"), await weighted("1 + (n = 7)::int / 1000")
        heavy = await weighted("case when n = 7 then 1e6 else w end", waive="rounding")
        balance = await running.data.balance("arm", columns=["age", "rare"], weights="w")
        bars = await running.data.histogram(columns=["age"], bins=[0, 33, 60, 120])
    arm = table.arm[7]
    rows = table[table.arm == arm]
    assert usual["age"]["groups"][arm]["mean"] == pytest.approx(moments(rows, "age")[0], rel=1e-12)
    assert not any(usual[name]["rounded"] or usual[name]["withheld"] for name in COLUMNS)
    assert [*usual["rare"]["overall"]["levels"]] == ["no"] and "levels" in usual["rare"]["overall"]["rounded"]
    own = nudged["age"]["groups"][arm]
    assert "mean" in own["rounded"] and own["mean"] == round(own["mean"], 1)
    assert "levels" in nudged["smoker"]["overall"]["rounded"]
    for part in (heavy["age"]["overall"], heavy["age"]["groups"][arm]):
        assert (
            part["mean"] is part["std"] is part["weight"] is None and "effective" in part["withheld"]["mean"]
        )
    assert not any(heavy["smoker"]["groups"][arm]["levels"].values())
    assert "[1] withheld" in texts(balance.to_svg()) and "Policy: strict" in texts(balance.to_svg())
    assert re.search("dashed bar is withheld.*rounded", texts(bars._repr_svg_()))
    notes = " ".join(paragraph.text for paragraph in docx.Document(io.BytesIO(usual.to_docx())).paragraphs)
    assert all(
        "] withheld" in form.replace("{]}", "]") and "rounded" in form for form in (notes, usual.to_latex())
    )


async def test_a_study_labels_its_tables_and_rounds_those_of_nearly_the_same_people(table, tmp_path):
    study = Study("A cohort", "A test").table(
        "nearly", f"select * from data where age > {table.age.min() + 0.01}"
    )
    study.expect("data.age", label="Age", unit="years").expect("smoker", label="Smokes")
    for name in ("data", "nearly"):
        asked = {"by": "arm", "columns": ["age", "smoker"], "where": "age<200"}
        study.analysis(f"{name} ranks", "table1", name, **asked, median=["age"], waive=["pooled_values"])
        study.analysis(f"{name} balance", "balance", name, **asked, weights="w", labels={"smoker": "Tobacco"})
    async with cluster(dealt(table), policy="strict") as running:
        id = (await running.federation.studies.propose(study)).id
        for its in running.settings:
            kept = StudyStore(PartyState(its.audit_path, its.party)).get(id)
            decide(its.audit_path, its.party, kept, "approved")
        results = await running.federation.studies.run(study)
    assert not results["data ranks"]["age"]["rounded"] and not results["data balance"]["age"]["rounded"]
    assert "p_value" in results["nearly ranks"]["age"]["rounded"]
    assert "after" in results["nearly balance"]["age"]["rounded"]
    results.save(folder := tmp_path / "results")
    verify(folder, None)
    assert "Age, years" in (folder / "tables/data ranks.tex").read_text()
    assert docx.Document(folder / "tables/data ranks.docx").tables[0].cell(3, 0).text == "Smokes"
    assert "Tobacco" in texts((folder / "figures/data balance.1.svg").read_text())
