"""R's results on public tables, over their real sites where they have any."""

import numpy as np
import pytest
from model_helpers import by_site, figures, public, reference, unequal
from scipy import stats

from cluster import cluster


def agrees(fit, wanted, rtol=1e-8):
    np.testing.assert_allclose(figures(fit.coefficients), figures(wanted["coefficients"]), rtol=rtol)
    assert "deviance" not in wanted or (fit.rows, fit.deviance) == pytest.approx(
        (wanted["rows"], wanted["deviance"]), rel=1e-10
    )


async def test_the_trials_models(shared):
    table = public(shared, "indo_rct")
    async with cluster(by_site(table, "site")) as running:
        data = running.data.derive(y="(outcome = '1_yes')::int")
        fit = await data.glm("y ~ rx * sod + risk", family="binomial")
        agrees(fit, reference(shared, "interaction"))
        assert [*fit.coefficients][-1] == "rx[1_indomethacin]:sod[1_yes]"
        fit = await data.glm("y ~ rx + ns(age, 3)", family="binomial")
        # R takes its errors from the weights before its last step, which here is still 1e-7 long.
        agrees(fit, wanted := reference(shared, "spline"), rtol=2e-7)
        assert figures(fit.coefficients)[:, 0] == pytest.approx(
            figures(wanted["coefficients"])[:, 0], rel=1e-10
        )
        assert fit.knots == {"ns(age, 3)": pytest.approx([*np.quantile(table.age, [0, 1 / 3, 2 / 3, 1])])}
        fit = await running.data.glm('outcome == "1_yes" ~ rx + gender', family="binomial", link="log")
        agrees(fit, reference(shared, "risk_ratio"))
        agrees(
            await data.glm("y ~ rx + risk", family="poisson", robust=True),
            reference(shared, "robust_poisson"),
        )

        effect = await data.effect("y", "rx")
        assert [(arm["events"], arm["rows"]) for arm in effect.arms.values()] == [(52, 307), (27, 295)]
        assert effect.risk_ratio["estimate"] == pytest.approx(27 / 295 / (52 / 307), rel=1e-14)
        assert effect.number_needed_to_treat["estimate"] == pytest.approx(1 / (52 / 307 - 27 / 295))
        assert effect.p_value == pytest.approx(stats.chi2_contingency([[52, 255], [27, 268]], False).pvalue)
        # Standardising a model of the arm alone gives the same intervals by another way.
        fit = await data.glm("y ~ rx", family="binomial", standardise="rx")
        ((_, difference),), ((_, ratio),) = (fit.adjusted[key].items() for key in ("differences", "ratios"))
        assert [difference[key] for key in effect.risk_difference] == pytest.approx(
            [*effect.risk_difference.values()]
        )
        assert [ratio["ratio_ci_low"], fit["rx[1_indomethacin]"]["odds_ratio_ci_high"]] == pytest.approx(
            [effect.risk_ratio["ci_low"], effect.odds_ratio["ci_high"]]
        )


@pytest.mark.parametrize("person", [None, "id"])
async def test_rates_with_errors_by_person(shared, person):
    async with cluster(unequal(public(shared, "cgd"), "center"), person=person) as running:
        formula = "status ~ treat + age + offset(log(tstop - tstart))"
        fit = await running.data.glm(formula, family="poisson", cluster="id")
    agrees(fit, reference(shared, "rate_by_person"))
    assert fit.groups == 128


async def test_mixed_models(shared):
    tables = {
        "sleep": unequal(public(shared, "sleepstudy"), "Subject"),
        "women": unequal(public(shared, "contraception"), "district"),
    }
    async with cluster(tables) as running:
        women = await running.federation.dataset("women")
        linear = await running.data.mixed("Reaction ~ Days + (Days | Subject)")
        assert running.federation.stats["mixed"].rounds <= 30
        logistic = await women.mixed(
            'use == "Y" ~ age + urban + livch + (1 | district)', family="binomial", points=15
        )
    for fit, case in (linear, "linear_mixed"), (logistic, "logistic_mixed"):
        agrees(fit, wanted := reference(shared, case), rtol=1e-4)
        assert fit.log_likelihood >= wanted["log_likelihood"] - 1e-9
        assert sorted(fit.variances.values()) == pytest.approx(
            sorted(each["vcov"] for each in wanted["variances"]), rel=1e-4
        )
