"""The models under `strict`: a real trial as a study, and what new terms must not give away."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from model_helpers import by_site, cohort, public, unequal
from study_helpers import results_of

import unpooled
from cluster import TRUSTING, cluster
from unpooled import Study

STUDY = """
title = "Indomethacin after ERCP"
purpose = "The trial's paper"

[tables]
cohort = "select *, outcome = '1_yes' as pancreatitis from data"

[analyses]
primary = {kind = "effect", table = "cohort", outcome = "pancreatitis", arm = "rx"}
baseline = {kind = "table1", table = "cohort", by = "rx", columns = ["age", "gender", "sod"]}

[analyses.adjusted]
kind = "glm"
table = "cohort"
formula = "pancreatitis ~ rx + ns(age, 2) + @party"
family = "binomial"
party_terms = "hidden"
"""


async def test_the_trials_paper(shared):
    table, study = public(shared, "indo_rct"), Study.parse(STUDY)
    for name, waive in ("forest", []), ("waived", ["rounding"]):
        keys = {"formula": "pancreatitis ~ rx", "by": ["gender", "sod"], "family": "binomial", "link": "log"}
        study.analysis(name, "subgroups", "cohort", waive=waive, **keys)
    async with cluster(by_site(table, "site"), policy="strict") as running:
        assert (await running.federation.studies.rehearse(study)).keys() == study.document()[
            "analyses"
        ].keys()
        results = await results_of(running, study)
    primary, adjusted = results["primary"], results["adjusted"]
    assert [(arm["events"], arm["rows"]) for arm in primary.arms.values()] == [(52, 307), (27, 295)]
    assert not (primary.rounded or primary.withheld or adjusted.withheld or results.failures)
    assert adjusted.knots["ns(age, 2)"] == pytest.approx(table.age.quantile([0.05, 0.5, 0.95]), abs=1)
    assert [*adjusted.coefficients] == ["rx[1_indomethacin]", "ns(age, 2)[1]", "ns(age, 2)[2]"]

    assert "gender: 2_male" in results["forest"].rounded  # 7 men had the event under treatment
    assert not results["waived"].rounded and not results["waived"].withheld
    for name, levels in results["waived"].effects.items():
        for level, found in levels.items():
            risks = (table.outcome == "1_yes")[table[name] == level].groupby(table.rx).mean()
            assert found["risk_ratio"] == pytest.approx(risks.iloc[1] / risks.iloc[0], rel=1e-9)
    report = results.html()
    assert all(f"<h2>{name}</h2>" in report for name in results) and report.count("Risk ratio with its") == 2


async def test_terms_that_together_single_out_a_person_are_withheld():
    table = cohort()
    table.loc[5, "age"], table["ever"] = 92, (table.arm == "b") ^ (table.index == 9)
    async with cluster(unequal(table), policy=TRUSTING) as running:
        for terms, family, outcome in [
            ("age + pmin(age, 90)", "gaussian", "score"),
            ("arm + ever", "binomial", "died"),
        ]:
            fit = await running.data.glm(f"{outcome} ~ x + {terms}", family=family)
            assert [term["estimate"] is None for term in fit.coefficients.values()] == [
                False,
                False,
                True,
                True,
            ]


async def test_so_are_those_that_single_out_a_few_but_not_those_of_a_skewed_column():
    rng = np.random.default_rng(1)
    for rows in (200, 3000):
        table = cohort(rows).assign(lab=rng.lognormal(0, 1.2, rows))
        for size in (2, 5, 10, 14):
            few = table.index < size
            table[f"age{size}"] = table.age.mask(few, 90 + rng.integers(2, 9, rows))
            table[f"ever{size}"] = (table.arm == "b") ^ few
        async with cluster(unequal(table), policy=TRUSTING) as running:
            for size in (2, 5, 10, 14):
                for terms in (f"age{size} + pmin(age{size}, 90)", f"arm + ever{size}"):
                    fit = await running.data.glm(f"score ~ x + lab + stage + {terms}")
                    gone = [term["estimate"] is None for term in fit.coefficients.values()]
                    assert gone[1:] == [False] * 4 + [size < 11] * 2, (rows, terms)


async def test_so_are_those_that_single_out_a_person_with_several_rows():
    table = cohort().assign(id=lambda t: t.index // 4, age=lambda t: t.age.mask(t.index < 4, 92))
    async with cluster(unequal(table, "id"), policy=TRUSTING, person="id") as running:
        assert "age" in (await running.data.glm("score ~ x + age + pmin(age, 90)")).withheld


async def test_a_rare_level_takes_only_what_rests_on_it():
    table = cohort().assign(
        year=lambda t: 2020 + (t.index < 3), stage=lambda t: t.stage.mask(t.index < 4, "iv")
    )
    async with cluster(unequal(table), policy=TRUSTING) as running:
        assert {"intercept", "year"} <= (await running.data.glm("score ~ year + x")).withheld.keys()
        means = (await running.data.glm("score ~ stage", standardise="stage")).adjusted["means"]
    assert [mean["estimate"] is None for mean in means.values()] == [False, False, False, True]


async def test_a_few_people_where_levels_meet_or_behind_the_weights_are_not_shown():
    table = cohort()
    few = table.index[(table.arm == "b") & (table.stage == "iii")]
    table = table.drop(few[3:]).assign(heavy=lambda t: np.where(t.index == 5, 1e6, 1 + t.w))
    table = table.assign(flag=(table.stage == "iii") * 1, lone=table.x.where(table.index < 4))
    async with cluster(unequal(table), policy=TRUSTING) as running:
        data = running.data
        for formula, term in [
            ("score ~ arm * stage", "arm[b]:stage[iii]"),
            ("score ~ 0 + arm:stage", "arm[b]:stage[iii]"),
            ("score ~ arm * flag", "arm[b]:flag"),
            ("died ~ arm * stage + x", "arm[b]:stage[iii]"),
        ]:
            family = "binomial" if "died" in formula else "gaussian"
            fit = await data.glm(formula, family=family, contrasts=[f"2 * {term}"], test="wald")
            assert {term, f"contrast 2 * {term}"} <= fit.withheld.keys()
            assert {*fit.coefficients} <= {*fit.withheld, *fit.rounded}
            assert all(test["p_value"] is None for name, test in fit.tests.items() if ":" in name)
        found = await data.subgroups("score ~ arm", "stage", waive="rounding")
        assert [*found.withheld] == ["stage: iii"] and found.interactions["stage"]["df"] == 1
        assert (await data.glm("score ~ 1", weights="heavy", waive="rounding"))["intercept"][
            "estimate"
        ] is None
        plain = await data.glm("cost ~ x", family="gamma", link="log", weights="w", robust=True)
        peer = smf.glm(
            "cost ~ x", table, family=sm.families.Gamma(sm.families.links.Log()), var_weights=table.w
        )
        assert plain["x"]["estimate"] == pytest.approx(peer.fit(tol=1e-12).params["x"], rel=1e-6)
        assert not plain.rounded
        with pytest.raises(unpooled.DataError, match="too few rows have a value of 'lone'"):
            await data.glm("score ~ lone", imputations=2)
        some = data.filter("age > 89.6")
        for fit in await some.mixed("score ~ x + (1 | @party)"), await some.subgroups("score ~ arm", "stage"):
            assert "withheld" in repr(fit) and fit.withheld
