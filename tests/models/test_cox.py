"""Cox's model against R's and statsmodels', and under the rules."""

import numpy as np
import pandas as pd
import pytest
from model_helpers import by_site, cohort, figures, public, reference, unequal
from statsmodels.duration.hazard_regression import PHReg

from cluster import TRUSTING, cluster
from unpooled import CollinearityError, DataError, PolicyError, SeparationError, UsageError
from unpooled.exact.pool import MaskedPool

CHECKS = {"concordance": True, "proportional_hazards": True}


def agrees(fit, wanted):
    np.testing.assert_allclose(figures(fit.coefficients), figures(wanted["coefficients"]), rtol=1e-8)
    assert (fit.rows, fit.events) == (wanted["rows"], wanted["events"])
    assert fit.log_likelihood == pytest.approx(wanted["log_likelihood"], rel=1e-11)
    assert fit.concordance["estimate"] == pytest.approx(wanted["concordance"], abs=1e-9)


def followed(rows=900, seed=0):
    table, rng = cohort(rows, seed), np.random.default_rng(seed + 1)
    time = rng.exponential(20 * np.exp(-0.5 * table.x + 0.4 * (table.arm == "b")))
    table["start"] = rng.integers(0, 6, rows)
    return table.assign(stop=table.start + np.ceil(time), died=(rng.random(rows) < 0.7) * 1)


async def test_the_colon_trial_for_any_split(shared):
    table, found = public(shared, "colon").query("etype == 2"), []
    for seed in (0, 1):
        async with cluster(unequal(table, seed=seed), page_values=2000 + 5000 * seed) as running:
            for ties in ("efron", "breslow"):
                fit = await running.data.cox(
                    "Surv(time, status) ~ rx + age + sex + nodes", ties=ties, **CHECKS
                )
                agrees(fit, reference(shared, f"cox_{ties}"))
                found.append(
                    (fit.coefficients, fit.log_likelihood, fit.concordance, fit.proportional_hazards)
                )
    assert found[:2] == found[2:]
    wanted = reference(shared, "cox_efron")["proportional_hazards_p"]
    assert {name: test["p_value"] for name, test in found[0][3].items()} == pytest.approx(wanted, abs=1e-8)
    assert fit["age"]["hazard_ratio"] == np.exp(fit["age"]["estimate"]) and "Cox model" in repr(fit)


async def test_strata_by_site(shared):
    async with cluster(by_site(public(shared, "lung"), "inst")) as running:
        for strata in ("@party", "inst"):
            fit = await running.data.cox(
                f"Surv(time, status == 2) ~ age + sex + ph.ecog + strata({strata})", **CHECKS
            )
            agrees(fit, reference(shared, "cox_by_site"))


@pytest.mark.parametrize("person", [None, "id"])
async def test_recurrent_events(shared, person):
    async with cluster(unequal(public(shared, "cgd"), "center"), person=person) as running:
        fit = await running.data.cox("Surv(tstart, tstop, status) ~ treat + age", cluster="id", **CHECKS)
        agrees(fit, reference(shared, "recurrent"))


async def test_propensity_weights(shared):
    table = public(shared, "mgus2").dropna(subset="hgb")
    async with cluster(unequal(table.assign(male=(table.sex == "M") * 1))) as running:
        model = await running.data.glm("male ~ age + hgb", family="binomial")
        data = running.data.derive(w=model.expression("inverse"))
        agrees(
            await data.cox("Surv(futime, death) ~ male", weights="w", robust=True, **CHECKS),
            reference(shared, "weighted"),
        )


@pytest.mark.parametrize("seed", range(3))
async def test_heavy_ties_late_entry_an_offset_and_a_party_without_rows(seed):
    table = followed(400, seed)
    parts = [*unequal(table), table[:3].assign(x=np.nan)]
    terms, ties = np.c_[table.x, table.arm == "b"], ["efron", "breslow"][seed % 2]
    # statsmodels has a row at risk at its time of entry too.
    peer = {"status": table.died, "entry": table.start + 0.5, "strata": table.stage, "offset": table.age / 50}
    wanted, less = (PHReg(table.stop, own, ties=ties, **peer).fit() for own in (terms, terms[:, :1]))
    async with cluster(parts) as running:
        formula = "Surv(start, stop, died) ~ x + arm + strata(stage) + offset(age / 50)"
        fit = await running.data.cox(formula, ties=ties, test="lr")
    np.testing.assert_allclose(figures(fit.coefficients), np.c_[wanted.params, wanted.bse], rtol=1e-7)
    assert fit.tests["arm"]["statistic"] == pytest.approx(2 * (wanted.llf - less.llf), rel=1e-6)


async def test_subgroups_imputation_and_dates():
    table = followed()
    table["entered"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.days, "D")
    table["left"] = (table.entered + pd.to_timedelta(table.stop, "D")).dt.date
    table["entered"], table["gappy"] = table.entered.dt.date, table.x.mask(table.ward < 12)
    async with cluster(unequal(table)) as running:
        data = running.data
        whole = await data.cox("Surv(stop, died) ~ arm + x")
        assert (await data.cox("Surv(left - entered, died) ~ arm + x")).coefficients == whole.coefficients
        effects = await data.subgroups("Surv(stop, died) ~ arm + strata(stage)", by="stage")
        alone = await data.cox("Surv(stop, died) ~ arm", where={"stage": "ii"})
        assert effects.effects["stage"]["ii"]["hazard_ratio"] == pytest.approx(
            alone["arm[b]"]["hazard_ratio"]
        )
        imputed = await data.cox("Surv(stop, died) ~ arm + gappy", imputations=5)
        assert imputed.rows == 900 and abs(imputed["gappy"]["estimate"] - whole["x"]["estimate"]) < 0.07
        with pytest.raises(UsageError, match="'left' is a date"):
            await data.cox("Surv(left, died) ~ arm")


async def test_faults_are_named():
    table = followed().assign(two=lambda t: t.died + 1, none=0, safe=lambda t: (1 - t.died) * (t.ward < 20))
    async with cluster(unequal(table)) as running:
        for formula, error, words in [
            ("Surv(x, died) ~ arm", DataError, "'x' has a negative value"),
            ("Surv(stop, start, died) ~ arm", DataError, "stop 'start' is not after the start 'stop'"),
            ("Surv(stop, two) ~ arm", DataError, "status == 2"),
            ("Surv(stop, none) ~ arm", DataError, "no complete row has the event"),
            ("Surv(stop, died) ~ arm + safe", SeparationError, "'safe' grows without bound"),
            ("Surv(stop, died) ~ arm + @party + strata(@party)", CollinearityError, "party"),
            ("Surv(stop) ~ arm", UsageError, "expected Surv"),
            ("stop ~ arm", UsageError, "expected Surv"),
            ("Surv(stop, died) ~ arm * strata(stage)", UsageError, "no interaction"),
        ]:
            with pytest.raises(error, match=words):
                await running.data.cox(formula)


async def test_under_the_rules():
    table = followed()
    table["kind"] = np.where(table.index.isin(table.index[table.died == 0][:4]), "rare", table.stage)
    table["most"], table["few"] = (table.index >= 4) * 1, (table.index < 7) * 1
    formula = "Surv(stop, died) ~ arm + x"
    async with cluster(unequal(table)) as running:
        plain, by_party = [await running.data.cox(formula + more) for more in ("", " + strata(@party)")]
    async with cluster(unequal(table), policy=TRUSTING) as running:
        data = running.data
        with pytest.raises(PolicyError, match=r"strata\(@party\).*pooled_values"):
            await data.cox(formula)
        assert (await data.cox(formula, waive="pooled_values")).coefficients == plain.coefficients
        assert (await data.cox(formula + " + strata(@party)")).coefficients == by_party.coefficients
        fit = await data.cox(formula + " + kind + strata(@party)")
        assert "rare" not in str(fit.to_dict()) and "kind[withheld 1]" in fit.withheld and "x" in fit.rounded
        assert fit["x"]["estimate"] == pytest.approx(by_party["x"]["estimate"], abs=0.05)
        fit = await data.cox("Surv(stop, most) ~ arm + x + strata(@party)")
        assert "events" in fit.withheld and fit["x"]["p_value"] < 0.001
        fit = await data.cox("Surv(stop, few) ~ x + strata(@party)")
        assert {"events", "x"} <= fit.withheld.keys()


async def test_without_the_waiver_no_pooled_sum_is_by_time(monkeypatch):
    """The largest sum is no larger for ten times as many distinct times."""
    sizes, plain, largest = [], MaskedPool.sum, {}
    monkeypatch.setattr(MaskedPool, "sum", lambda pool, own: sizes.append(own.size) or plain(pool, own))
    for rows in (1000, 10_000):
        table = followed(rows)
        table["stop"] += table.index / rows
        async with cluster(unequal(table), policy=TRUSTING) as running:
            for strata, waive in ((" + strata(@party)", ()), ("", "pooled_values")):
                sizes.clear()
                await running.data.cox("Surv(stop, died) ~ arm + x" + strata, waive=waive)
                largest[rows, bool(waive)] = max(sizes)
    assert largest[1000, False] == largest[10_000, False]
    assert largest[10_000, True] > 5 * largest[1000, True]


def colon_with_entry(shared):
    table = public(shared, "colon").query("etype == 2").dropna(subset="nodes")
    entry = np.where(table.id % 2, 0, np.floor(table.time * table.age / 100))
    return table.assign(w=table.age / 50 + table.sex, entry=entry, family=table.id // 3)


async def test_checks_and_adjusted_curves_are_those_of_r(shared):
    """The figures are from concordance, cox.zph and the mean of survfit over the rows."""
    async with cluster(unequal(colon_with_entry(shared), "family")) as running:
        data, curves = running.data, {"standardise": "rx", "at": [365, 1825, 9999]}
        fit = await data.cox("Surv(entry, time, status) ~ rx + age", weights="w", cluster="family", **CHECKS)
        adjusted = await data.cox("Surv(time, status) ~ rx + age + nodes + strata(sex)", **curves)
        alone = await data.cox("Surv(time, status) ~ rx", **curves)
    assert figures({"": fit.concordance})[0] == pytest.approx([0.578080867532, 0.015901537091], abs=1e-10)
    assert fit.proportional_hazards["GLOBAL"]["statistic"] == pytest.approx(3.222106603877)
    found = [point["survival"] for point in adjusted.curves["Lev"]["points"]]
    assert found == pytest.approx([0.91276753324, 0.547284705745, None], abs=1e-8)
    assert alone.curves["Obs"]["points"][1]["ci_low"] == pytest.approx(0.469372052171, abs=1e-8)
    assert (
        "Adjusted survival" in adjusted.to_svg() and "survival of Lev at 365.0" in adjusted.to_pandas().index
    )


async def test_checks_and_adjusted_curves_under_the_rules():
    table = followed(1500).assign(stop=lambda t: t.stop + t.index / 1501 + 1e-4)
    asked = {"formula": "Surv(stop, died) ~ arm + x + strata(@party)", "standardise": "arm", **CHECKS}
    async with cluster(unequal(table)) as running:
        exact = await running.data.cox(**asked, at=20)
    async with cluster(unequal(table), policy=TRUSTING) as running:
        fit, listed = await running.data.cox(**asked), await running.data.cox(**asked, at=20)
    assert fit.concordance == exact.concordance and not fit.withheld
    assert {"curve of a", "proportional hazards of x"} <= {*fit.rounded}
    own, wanted = (its.proportional_hazards["GLOBAL"]["p_value"] for its in (fit, exact))
    assert own == pytest.approx(wanted, abs=0.03)
    own, wanted = (its.curves["b"]["points"][0]["survival"] for its in (listed, exact))
    assert own == pytest.approx(wanted, abs=0.01)
    times = [point["time"] for point in fit.curves["a"]["points"]]
    assert not np.isin(times, table.stop).any()
    assert np.diff([table.died[table.stop < time].sum() for time in times]).min() >= 11


async def test_very_many_times_give_the_same_fit_in_smaller_sums(monkeypatch):
    table = followed(2000).assign(stop=lambda t: t.stop + t.index % 1500 / 1500)
    asked = {
        "formula": "Surv(start, stop, died) ~ arm + x + age + strata(stage)",
        "weights": "w",
        "robust": True,
    }
    async with cluster(unequal(table)) as running:
        plain = await running.data.cox(**asked, **CHECKS)
        monkeypatch.setattr("unpooled_worker.models.follow_up._COARSE_SLOTS", 100)
        monkeypatch.setattr("unpooled_worker.models.hazards.SUMS_AT_ONCE", 1)
        fit = await running.data.cox(**asked, **CHECKS)
    np.testing.assert_allclose(figures(fit.coefficients), figures(plain.coefficients), rtol=1e-8)
    assert fit.iterations > plain.iterations and fit.log_likelihood == pytest.approx(plain.log_likelihood)
    assert fit.proportional_hazards["x"] == pytest.approx(plain.proportional_hazards["x"])
