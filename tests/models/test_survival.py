"""Survival curves against R's and statsmodels', and under the rules."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from model_helpers import public, reference, unequal
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight
from study_helpers import results_of
from test_cox import colon_with_entry, followed

from cluster import TRUSTING, cluster
from unpooled import DataError, Study, UnpooledError, UsageError
from unpooled.exact.pool import MaskedPool


def column(found, group, key):
    return np.array([point[key] for point in found.groups[group]["points"]], float)


def has_points(found, wanted):
    for point in wanted["points"]:
        (own,) = (
            p for p in found.groups[point.pop("group").split("=")[1]]["points"] if p["time"] == point["time"]
        )
        assert {key: own[key] for key in point} == pytest.approx(point, rel=1e-12)


async def test_the_colon_trial_for_any_split(shared):
    table, found = public(shared, "colon").query("etype == 2"), []
    for seed in (0, 1):
        async with cluster(unequal(table, seed=seed)) as running:
            curves = await running.data.survival(
                "Surv(time, status) ~ rx", at=[365, 1095, 1825], restricted=1825
            )
            found.append((curves.groups, curves.log_rank))
    has_points(curves, wanted := reference(shared, "kaplan_meier"))
    for key, theirs in (("median", "medians"), ("restricted_mean", "restricted_means_to_1825")):
        assert {f"rx={name}": its[key] for name, its in curves.groups.items()} == pytest.approx(
            wanted[theirs]
        )
    assert curves.log_rank["p_value"] == pytest.approx(wanted["log_rank_p"], rel=1e-10)
    assert found[0] == found[1] and not curves.rounded and not curves.withheld


async def test_competing_risks(shared):
    table = public(shared, "mgus2")
    table["time"] = np.where(table.pstat, table.ptime, table.futime)
    async with cluster(unequal(table.assign(cause=np.where(table.pstat, 1, 2 * table.death)))) as running:
        curves = await running.data.survival("Surv(time, factor(cause)) ~ sex", at=[60, 120, 240])
    has_points(curves, reference(shared, "competing_risks"))
    assert len(curves.drawings()) == 2


@pytest.mark.parametrize("seed", range(2))
async def test_heavy_ties_late_entry_strata_and_a_party_without_rows(seed):
    table = followed(500, seed)
    parts = [*unequal(table), table[:3].assign(stop=np.nan)]
    async with cluster(parts) as running:
        curves = await running.data.survival("Surv(start, stop, died) ~ stage + strata(arm)")
        whole = await running.data.survival("Surv(stop, died == 1) ~ 1")
    rows, times = table[table.stage == "ii"], column(curves, "ii", "time")
    at_risk = [((rows.start < t) & (rows.stop >= t)).sum() for t in times]
    events = np.array([rows.died[rows.stop == t].sum() for t in times])
    assert column(curves, "ii", "at_risk").tolist() == at_risk
    assert column(curves, "ii", "survival") == pytest.approx(np.cumprod(1 - events / at_risk))
    less, spread = np.zeros(3), np.zeros((3, 3))
    for (arm, time), ended in table[table.died == 1].groupby(["arm", "stop"]):
        pool = table[(table.arm == arm) & (table.start < time) & (table.stop >= time)]
        sizes, seen = ([(its.stage == stage).sum() for stage in ("i", "ii", "iii")] for its in (pool, ended))
        draw = stats.multivariate_hypergeom(sizes, len(ended))
        less, spread = less + seen - draw.mean(), spread + draw.cov()
    assert curves.log_rank["statistic"] == pytest.approx(less @ np.linalg.pinv(spread, 1e-9) @ less)
    assert whole.groups["all"]["median"] == SurvfuncRight(table.stop, table.died).quantile(0.5)


async def test_weights_rates_and_follow_up_are_those_of_r(shared):
    """The figures are from survfit with robust errors, coxph's robust score test and poisson.test."""
    table, found = colon_with_entry(shared), []
    for policy in ("open", TRUSTING):
        async with cluster(unequal(table), policy=policy) as running:
            formula = "Surv(entry, time, status) ~ rx + strata(sex)"
            weighted = await running.data.survival(formula, weights="w", at=1825)
            plain = await running.data.survival("Surv(time, status) ~ rx", per=365.25)
            few = await running.data.derive(w="(age > 81)::int").survival(formula, weights="w", at=1825)
        found.append([column(weighted, "Lev", key)[0] for key in ("survival", "ci_low")])
        found[-1] += [
            weighted.log_rank["statistic"],
            plain.median_follow_up,
            plain.groups["Lev"]["rate_ci_high"],
        ]
    wanted = [0.351367297422989, 0.283494571664828, 18.1460511201992, 2352, 0.1350063775119203]
    assert found == [pytest.approx(wanted, rel=1e-11), pytest.approx(wanted, rel=0.05)]
    assert {"median_follow_up", "events of Lev", "rate of Lev"} <= {*plain.rounded}
    assert np.isnan(column(few, "Lev", "survival")).all() and "log_rank" in few.withheld


async def test_without_the_waiver_no_pooled_sum_is_by_time(monkeypatch):
    """No sum has as many counts above 0 as there are events, which one by time would."""
    table, filled, plain = followed(3000).assign(stop=lambda t: t.stop + t.index / 3000), [], MaskedPool.sum

    def watched(pool, own):
        filled.append(np.count_nonzero(total := plain(pool, own)))
        return total

    monkeypatch.setattr(MaskedPool, "sum", watched)
    async with cluster(unequal(table), policy=TRUSTING) as running:
        for waive in ((), "pooled_values"):
            filled.clear()
            await running.data.survival("Surv(stop, died) ~ arm", waive=waive)
            assert (max(filled) > table.died.sum()) == bool(waive)


async def test_faults_are_named():
    async with cluster(unequal(followed().assign(two=lambda t: t.died + 1, none=0))) as running:
        for formula, error, words in [
            ("Surv(x, died) ~ arm", DataError, "'x' has a negative"),
            ("Surv(stop, start, died) ~ arm", DataError, "stop 'start' is not after"),
            ("Surv(stop, two) ~ arm", DataError, "status == 2"),
            ("Surv(stop, none) ~ arm", DataError, "no complete row has the event"),
            ("Surv(stop, died) ~ arm + stage", UsageError, "expected Surv"),
        ]:
            with pytest.raises(error, match=words):
                await running.data.survival(formula)


@pytest.mark.parametrize("waive", [(), "pooled_values"])
async def test_under_the_rules_a_curve_steps_after_enough_events(waive):
    table = followed(1500)
    table["stop"] += np.random.default_rng(0).random(1500)
    table["arm"] = table.arm.mask(table.index < 4, "<rare>").replace("b", "<b>")
    formula = "Surv(stop, died) ~ arm"
    async with cluster(unequal(table)) as running:
        by_party = await running.data.survival(formula + " + strata(@party)", where={"arm": ["a", "<b>"]})
    async with cluster(unequal(table), policy=TRUSTING) as running:
        curves = await running.data.survival(formula, waive=waive)
        test = await running.data.survival(
            formula + " + strata(@party)", where={"arm": ["a", "<b>"]}, waive="rounding"
        )
        few = await running.data.derive(few="(died = 1 and days < 32)").survival(
            "Surv(stop, few) ~ stage", at=20
        )
    assert test.log_rank == by_party.log_rank
    assert np.isnan(column(few, "i", "survival")).all() and "log_rank" in few.withheld
    assert "rare" not in str(curves.to_dict()) and "curve of withheld 1" in curves.withheld
    for arm in ("a", "<b>"):
        rows, times = table[table.arm == arm], column(curves, arm, "time")
        assert len(times) > 15 and not np.isin(times, table.stop).any()
        assert np.diff([rows.died[rows.stop < time].sum() for time in times]).min() >= 11
        exact = SurvfuncRight(rows.stop, rows.died)
        wanted = np.append(1, exact.surv_prob)[exact.surv_times.searchsorted(times)]
        assert column(curves, arm, "survival") == pytest.approx(wanted, abs=0.02)
        assert curves.groups[arm]["median"] == pytest.approx(exact.quantile(0.5), rel=0.05)
        assert f"curve of {arm}" in curves.rounded and not (column(curves, arm, "at_risk") % 5).any()
    assert "<b>" in [node.text for node in ElementTree.fromstring(curves.to_svg()).iter()]


async def test_under_the_rules_tied_times_late_entry_and_a_rare_cause():
    table, rng = followed(1200), np.random.default_rng(3)
    table["year"] = np.ceil((table.stop - table.start) / 8).clip(upper=5)
    table["event"], table["time"] = (table.year < 5) * 1, table.stop + rng.random(1200)
    table["cause"] = np.where(table.index == 7, 3, table.died * rng.integers(1, 3, 1200))
    table["gap"] = (table.age + table.year / 10) - table.age
    asked = {"formula": "Surv(year, event) ~ arm", "at": [1, 2, 2.5, 4, 5], "restricted": 5}
    async with cluster(unequal(table)) as running:
        exact = await running.data.survival(**asked)
        late = await running.data.survival(aged := "Surv(40 + start, 40 + time, died) ~ 1", at=[30, 60])
        tenths = await running.data.survival("Surv(gap, event) ~ 1")
    assert column(tenths, "all", "time").tolist() == [0.1, 0.2, 0.3, 0.4, 0.5]
    async with cluster(unequal(table), policy=TRUSTING) as running:
        found = await running.data.survival(**asked, waive="rounding")
        entered = await running.data.survival(aged, at=[30, 60])
        causes = await running.data.survival("Surv(time, factor(cause)) ~ 1", at=[40])
    assert found.log_rank["statistic"] == pytest.approx(exact.log_rank["statistic"])
    assert column(found, "a", "survival") == pytest.approx(column(exact, "a", "survival"))
    for key in ("median", "restricted_mean"):
        assert found.groups["a"][key] == pytest.approx(exact.groups["a"][key])
    early, later = entered.groups["all"]["points"]
    assert "survival" in early["withheld"]
    assert later["survival"] == pytest.approx(column(late, "all", "survival")[1], abs=0.03)
    assert entered.groups["all"]["median"] == pytest.approx(late.groups["all"]["median"], abs=1)
    (point,) = causes.groups["all"]["points"]
    assert [*point["withheld"]] == ["cause_3"] and point["cause_1"] > 0.2


STUDY = """
title = "Adjuvant therapy for colon cancer"
purpose = "The trial's paper"

[tables]
deaths = {from = "data", steps = [{filter = "etype = 2"}]}

[analyses]
adjusted = {kind = "cox", table = "deaths", formula = "Surv(time, status) ~ rx + nodes + strata(@party)"}
baseline = {kind = "table1", table = "deaths", by = "rx", columns = ["age", "sex", "nodes"]}
curves = {kind = "survival", table = "deaths", formula = "Surv(time, status) ~ rx", at = [365, 1095, 1825]}
"""


async def test_the_colon_trial_as_a_study(shared):
    parts, study = unequal(public(shared, "colon"), "id"), Study.parse(STUDY)
    async with cluster(parts, policy="strict", person="id") as running:
        assert len(await running.federation.studies.rehearse(study)) >= 3
        results = await results_of(running, study)
        study.analysis("pooled", "cox", "deaths", formula="Surv(time, status) ~ rx")
        with pytest.raises(UnpooledError, match=r"strata\(@party\).*pooled_values"):
            await running.federation.studies.rehearse(study)
    curves, adjusted, wanted = results["curves"], results["adjusted"], reference(shared, "kaplan_meier")
    found = [column(curves, arm, "survival") for arm in ("Lev", "Lev+5FU", "Obs")]
    assert np.ravel(found) == pytest.approx([point["survival"] for point in wanted["points"]], abs=0.02)
    assert curves.log_rank["p_value"] == pytest.approx(wanted["log_rank_p"], rel=0.5)
    assert not results.failures and not adjusted.withheld
    assert adjusted["rx[Lev+5FU]"]["hazard_ratio"] == pytest.approx(np.exp(-0.322), abs=0.03)
    report = results.html()
    assert all(words in report for words in ("Number at risk", "Hazard ratio with its", "people: "))


async def test_under_the_rules_a_rare_group_is_not_tested_and_people_are_counted(shared):
    table = public(shared, "colon").query("etype == 2")
    years = pd.concat(table[table.time > day].assign(start=day) for day in range(0, 3400, 365))
    years = years.assign(stop=np.minimum(years.time, years.start + 365))
    years = years.assign(
        status=years.status * (years.stop == years.time),
        odd=years.rx.mask(years.id == 1, "x"),
        lone=(years.id == 1) * 1,
    )
    async with cluster(unequal(years, "id"), policy=TRUSTING, person="id") as running:
        curves = await running.data.survival("Surv(start, stop, status) ~ odd", at=1825)
        alone = await running.data.survival("Surv(start, stop, status) ~ lone", waive="rounding")
        fit = await running.data.cox("Surv(start, stop, status) ~ lone + strata(@party)", concordance=True)
    assert curves.log_rank["df"] == 2 and curves.log_rank["p_value"] == pytest.approx(0.003, abs=0.002)
    assert column(curves, "Lev+5FU", "survival") == pytest.approx(0.634, abs=0.02)
    assert "log_rank" in alone.withheld and "concordance" in fit.withheld


async def test_the_numbers_at_risk_at_listed_times_are_counted_and_not_read_off_a_line(shared):
    table, at = public(shared, "colon").query("etype == 2"), [0, 365, 1825]
    true = {arm: [(rows.time >= time).sum() for time in at] for arm, rows in table.groupby("rx")}
    async with cluster(unequal(table), policy=TRUSTING) as running:
        rounded = await running.data.survival("Surv(time, status) ~ rx", at=at)
        waived = await running.data.survival("Surv(time, status) ~ rx", at=at, waive="rounding")
        daily = await running.data.survival("Surv(time, status) ~ rx", at=range(301, 400))
    assert np.isnan(column(daily, "Obs", "at_risk")).all() and column(daily, "Obs", "survival").min() > 0.8
    for arm, counts in true.items():
        assert column(waived, arm, "at_risk").tolist() == counts
        found = column(rounded, arm, "at_risk")
        assert (abs(found - counts) <= 3).all() and not (found % 5).any()
