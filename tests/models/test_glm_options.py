"""Formulas, families and what follows from a fit, against statsmodels and plain numpy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from model_helpers import cohort, figures, unequal
from scipy import optimize, special, stats
from statsmodels.stats.meta_analysis import combine_effects

import unpooled
from cluster import cluster
from unpooled import Bins, DataError, LimitError, UsageError
from unpooled.analyses.glm import Glm

TABLE, LINKS, TIGHT = cohort(), sm.families.links, {"tol": 1e-13, "tol_criterion": "params", "maxiter": 300}
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")


def agrees(terms, peer, rtol=1e-8):
    """In any order of the terms."""
    ours, theirs = figures(terms), np.array([peer.params, peer.bse]).T
    np.testing.assert_allclose(ours[ours[:, 0].argsort()], theirs[theirs[:, 0].argsort()], rtol=rtol)


async def test_formulas_mean_what_they_do_in_r():
    async with cluster(unequal(TABLE), page_values=2000) as running:
        for ours, theirs, last in [
            ("arm * stage + x:age", None, "x:age"),
            ("(arm + x + age)^2 - x:age", "arm * x + arm * age", "arm[b]:age"),
            ("0 + stage + arm", None, "arm[b]"),
            ("x + age - 1", None, "age"),
            ("stage / x", None, "stage[iii]:x"),
            (
                'C(stage, ref = "ii") + log(age + 1)',
                "C(stage, Treatment('ii')) + np.log(age + 1)",
                "log(age + 1)",
            ),
            (
                "I(x^2) + I(age >= 65 & arm == 'b')",
                "I(x**2) + I((age >= 65) & (arm == 'b'))",
                'I(age >= 65 & arm == "b")[true]',
            ),
            (
                "pmin(age, 60) + I((x > 0) * days %% 7)",
                "np.minimum(age, 60) + I((x > 0) * (days % 7))",
                "I((x > 0) * days %% 7)",
            ),
            (
                "ifelse(stage %in% c('i', 'ii'), -x, 2)",
                "np.where(stage != 'iii', -x, 2)",
                'ifelse(stage %in% c("i", "ii"), -x, 2)',
            ),
        ]:
            fit, peer = (
                await running.data.glm(f"score ~ {ours}"),
                smf.ols(f"score ~ {theirs or ours}", TABLE).fit(),
            )
            agrees(fit.coefficients, peer)
            assert [*fit.coefficients][-1] == last
            np.testing.assert_allclose(fit.predict(TABLE), peer.fittedvalues, rtol=1e-9, atol=1e-9)
        fit = await running.data.glm("score ~ ns(age, knots = c(40, 60), Boundary.knots = c(30, 80)) * arm")
        peer = smf.ols(
            "score ~ cr(age, knots=[40, 60], lower_bound=30, upper_bound=80, constraints='center') * arm",
            TABLE,
        ).fit()
        np.testing.assert_allclose(fit.predict(TABLE), peer.fittedvalues, rtol=1e-9)
        assert np.isnan(fit.predict(pd.DataFrame({"age": [50, None], "arm": ["new", "a"]}))).all()


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("y ~ __import__('os').system('true')", UsageError, "formula"),
        ("y ~ poly(x, 2)", UsageError, "not known here; there are C, ns"),
        ("y ~ x +", UsageError, "missing before its end"),
        ("y ~ .", UsageError, "name the predictors"),
        ("y ~ x^2", UsageError, r"write I\(x\^2\)"),
        ("y ~ a$b", UsageError, "backticks"),
        ("y ~ ns(x, 30)", UsageError, "df from 1 to 10"),
        ("y ~ x + (1 | g)", UsageError, "a mixed model, and no other"),
        ("y ~ " + "(" * 200 + "x" + ")" * 200, LimitError, "nested"),
        ("y ~ " + "*".join("abcdefghijklmnop"), LimitError, "limit of 128"),
    ],
)
def test_a_faulty_formula_is_refused_before_any_party_is_asked(formula, error, words):
    with pytest.raises(error, match=words):
        Glm.of(formula)


async def test_families_links_weights_and_offsets():
    offset, families = np.log(TABLE.days), sm.families
    async with cluster(unequal(TABLE), page_values=3000) as running:
        for outcome, family, link, peer in [
            ("score", "gaussian", None, families.Gaussian()),
            ("score", "gaussian", "log", families.Gaussian(LINKS.Log())),
            ("cost", "gamma", None, families.Gamma()),
            ("cost", "gamma", "log", families.Gamma(LINKS.Log())),
            ("cost", "gamma", "identity", families.Gamma(LINKS.Identity())),
            ("died", "binomial", None, families.Binomial()),
            ("died", "binomial", "identity", families.Binomial(LINKS.Identity())),
            ("visits", "poisson", "identity", families.Poisson(LINKS.Identity())),
            ("visits", "quasipoisson", None, families.Poisson()),
        ]:
            shifted = link != "identity" and family != "gamma"
            formula = f"{outcome} ~ arm + age"
            fit = await running.data.glm(
                formula + " + offset(log(days) / 9)" * shifted, family=family, link=link, weights="w"
            )
            model = smf.glm(formula, TABLE, family=peer, var_weights=TABLE.w, offset=offset / 9 * shifted)
            wanted = model.fit(scale="X2" if family == "quasipoisson" else None, **TIGHT)
            agrees(fit.coefficients, wanted)
            assert (fit.deviance, fit.null_deviance) == pytest.approx(
                (wanted.deviance, wanted.null_deviance), rel=1e-7
            )
        fit = await running.data.glm("cost ~ x", family="gamma", link="log")
        shape = fit.rows / fit.deviance
        assert fit.log_likelihood == pytest.approx(
            stats.gamma.logpdf(TABLE.cost, shape, scale=fit.predict(TABLE) / shape).sum()
        )

        fit = await running.data.glm("visits ~ arm + x + offset(log(days))", family="negative_binomial")
        joint = smf.negativebinomial("visits ~ arm + x", TABLE, offset=offset).fit(
            method="newton", tol=1e-12, start_params=[-4.5, 0.5, 0.4, 0.6], disp=False
        )
        assert (1 / fit.theta, fit.log_likelihood, fit.aic) == pytest.approx(
            (joint.params["alpha"], joint.llf, joint.aic), rel=1e-8
        )
        known = families.NegativeBinomial(alpha=1 / fit.theta)
        agrees(fit.coefficients, smf.glm("visits ~ arm + x", TABLE, family=known, offset=offset).fit(**TIGHT))
        with pytest.raises(unpooled.ConvergenceError, match="no more than Poisson"):
            await running.data.glm("died ~ x", family="negative_binomial")
        with pytest.raises(DataError, match="negative value"):
            await running.data.glm("died ~ age", weights="x")


@pytest.mark.parametrize("rows", [14, 300])
async def test_firths_fit_is_the_peak_of_the_penalised_likelihood(rows):
    table = TABLE[:rows].assign(y=lambda t: (t.x > 0) * 1 if rows < 100 else t.died * (t.arm == "b"))
    x = np.array([np.ones(rows), table.x, table.arm == "b"], float).T

    def information(beta):
        return x.T * (p := special.expit(x @ beta)) * (1 - p) @ x

    def score(beta):
        p = special.expit(x @ beta)
        return x.T @ (
            table.y - p + (x @ np.linalg.inv(information(beta)) * x).sum(axis=1) * p * (1 - p) * (0.5 - p)
        )

    def loss(beta):
        return (
            np.logaddexp(0, x @ beta).sum() - table.y @ x @ beta - np.linalg.slogdet(information(beta))[1] / 2
        )

    beta = optimize.root(score, optimize.minimize(loss, np.zeros(3)).x, tol=1e-14).x
    async with cluster(unequal(table)) as running:
        with pytest.raises(unpooled.SeparationError):
            await running.data.glm("y ~ x + arm", family="binomial")
        fit = await running.data.glm("y ~ x + arm", family="binomial", firth=True)
    np.testing.assert_allclose(
        figures(fit.coefficients).T, [beta, np.linalg.inv(information(beta)).diagonal() ** 0.5], rtol=1e-8
    )


async def test_tests_contrasts_margins_and_weights():
    formula, shards = "died ~ arm * x + stage", unequal(TABLE, "ward")
    peer = smf.logit(formula, TABLE).fit(disp=False, tol=1e-12)
    async with cluster(shards) as running:
        data = running.data
        fit = await data.glm(
            formula, family="binomial", test="wald", contrasts=["arm[b] + 2 * arm[b]:x"], standardise="arm"
        )
        assert [*fit.tests] == ["stage", "arm:x"]
        assert fit.tests["stage"]["p_value"] == pytest.approx(
            peer.wald_test_terms(scalar=True).table.pvalue["stage"]
        )
        wanted = peer.t_test("arm[T.b] + 2 * arm[T.b]:x")
        assert figures(fit.contrasts).ravel() == pytest.approx([wanted.effect.item(), wanted.sd.item()])
        risks = [peer.get_prediction(TABLE.assign(arm=arm), average=True) for arm in "ab"]
        assert figures(fit.adjusted["means"]).ravel() == pytest.approx(
            np.ravel([[r.predicted, r.se] for r in risks])
        )
        fit = await data.glm(formula, family="binomial", test="lr")
        assert fit.tests["stage"]["statistic"] == pytest.approx(
            2 * (peer.llf - smf.logit("died ~ arm * x", TABLE).fit(disp=False).llf)
        )
        fit, linear = (
            await data.glm("score ~ stage + x", test="lr"),
            smf.ols("score ~ stage + x", TABLE).fit(),
        )
        assert fit.tests["stage"]["p_value"] == pytest.approx(
            sm.stats.anova_lm(linear, typ=2)["PR(>F)"]["stage"]
        )

        chance = smf.logit("I((arm == 'b') * 1) ~ x", TABLE).fit(disp=False, tol=1e-12).predict()
        propensity, treated = await data.glm("arm == 'b' ~ x", family="binomial"), TABLE.arm == "b"
        for method, weights in {
            "inverse": 1 / np.where(treated, chance, 1 - chance),
            "overlap": np.where(treated, 1 - chance, chance),
        }.items():
            fit = await data.weigh(propensity, method=method).glm(
                "score ~ arm", weights="weight", robust=True
            )
            agrees(fit.coefficients, smf.wls("score ~ arm", TABLE, weights=weights).fit(cov_type="HC0"))

        fit = await data.glm("score ~ x", cluster="ward")
        wanted = smf.ols("score ~ x", TABLE).fit(
            cov_type="cluster", cov_kwds={"groups": TABLE.ward, "use_correction": False}
        )
        assert fit["x"]["std_error"] == pytest.approx(wanted.bse["x"] * (60 / 59) ** 0.5, rel=1e-10)
        with pytest.raises(DataError, match="'stage' is at several parties"):
            await data.glm("score ~ x", cluster="stage")
        shown, hidden = [
            await data.glm("score ~ x + @party", party_terms=terms) for terms in ("shown", "hidden")
        ]
        assert hidden.coefficients == {"x": shown["x"]}

        running.federation.stats.clear()
        for _ in range(2):
            before = running.federation.stats["glm"].rounds if running.federation.stats else 0
            fit = await data.glm("died ~ arm * stage + log(age)", family="binomial", robust=True)
        assert running.federation.stats["glm"].rounds - before <= fit.iterations + 6


async def test_subgroups_and_a_meta_analysis():
    first, *others = unequal(TABLE)
    shards = [first.assign(arm=first.arm.map({"a": "b", "b": "a"})), *others, TABLE[:5].assign(died=0)]
    table = pd.concat(shards).assign(old=lambda t: t.age >= 65)
    async with cluster(shards) as running:
        found = await running.data.subgroups(
            "died ~ arm + x", ["stage", Bins("age", [65]), "@party"], family="binomial"
        )
        meta = await running.data.meta("died ~ arm + x", family="binomial")
    peer = smf.logit("died ~ arm * stage + x", table).fit(disp=False, tol=1e-12)
    wanted = peer.t_test("arm[T.b] + arm[T.b]:stage[T.iii]")
    assert figures(found.effects["stage"])[2] == pytest.approx([wanted.effect.item(), wanted.sd.item()])
    assert found.interactions["stage"]["p_value"] == pytest.approx(
        peer.wald_test_terms(scalar=True).table.pvalue["arm:stage"]
    )
    assert [level["rows"] for level in found.effects["age"].values()] == [(~table.old).sum(), table.old.sum()]
    assert found.effects["@party"]["p3"]["estimate"] is None and found.interactions["@party"]["df"] == 2

    fits = [smf.logit("died ~ arm + x", shard).fit(disp=False, tol=1e-12) for shard in shards[:3]]
    effects, errors = np.array([[fit.params["arm[T.b]"], fit.bse["arm[T.b]"]] for fit in fits]).T
    wanted = combine_effects(effects, errors**2, method_re="dl")
    assert wanted.tau2 > 0 and meta.used == 3 and "no weight: 1" in repr(meta)
    assert [
        meta.tau2,
        meta.i2,
        meta.random["estimate"],
        meta.random["std_error"],
        meta.fixed["estimate"],
    ] == pytest.approx(
        [wanted.tau2, wanted.i2, wanted.mean_effect_re, wanted.sd_eff_w_re, wanted.mean_effect_fe]
    )


async def test_no_false_test_from_a_perfect_fit_or_huge_values():
    table = TABLE.assign(exact=0.1 + 0.3 * TABLE.age, huge=TABLE.score * 1e200)
    async with cluster(unequal(table)) as running:
        fit = await running.data.glm("exact ~ age + x", test="wald")
        assert [term["p_value"] for term in (*fit.coefficients.values(), *fit.tests.values())] == [None] * 5
        huge, plain = [await running.data.glm(f"{y} ~ x + age") for y in ("huge", "score")]
        assert huge["age"]["p_value"] == pytest.approx(plain["age"]["p_value"], rel=1e-9)


async def test_the_reference_level_is_blamed_where_it_is_the_cause(shared):
    paths = sorted((shared / "cases" / "results" / "separated-reference").glob("*.csv"))
    async with cluster(paths) as running:
        with pytest.raises(unpooled.SeparationError, match=r"@party\[p0\]"):
            await running.data.glm("y ~ @party", family="binomial")


async def test_rows_without_weight_and_a_treatment_inside_a_derived_column():
    table = TABLE.assign(w=TABLE.w * (TABLE.index < 60))
    async with cluster(unequal(table)) as running:
        fit = await running.data.glm("score ~ stage", weights="w", test="wald")
        with pytest.raises(unpooled.UsageError, match="is made from died"):
            await running.data.glm("score ~ died + I(died * age)", standardise="died")
    wanted = smf.wls("score ~ stage", table[:60], weights=table.w[:60]).fit()
    assert [fit.df_residual, fit.tests["stage"]["statistic"], fit.tests["stage"]["p_value"]] == pytest.approx(
        [57, wanted.fvalue, wanted.f_pvalue]
    )


async def test_subgroups_keep_the_adjustment_and_imputed_tests_agree_with_their_terms():
    table = TABLE.assign(gappy=TABLE.x.mask(TABLE.ward % 3 == 0), safe=(TABLE.ward < 9) & (TABLE.died == 0))
    async with cluster(unequal(table)) as running:
        data = running.data
        found = await data.subgroups("score ~ arm + x", unpooled.Bins("x", [-9, 0, 9]))
        alone = await data.subgroups("died ~ arm", "safe", family="binomial")
        fit = await data.glm("score ~ gappy + is.na(gappy)", imputations=5, test="wald")
    wanted = smf.ols("score ~ x + C(x >= 0) / arm", table).fit().params.filter(like="arm")
    assert [level["estimate"] for level in found.effects["x"].values()] == pytest.approx([*wanted])
    assert alone.interactions["safe"]["p_value"] is None
    assert fit.tests["gappy"]["p_value"] == pytest.approx(fit["gappy"]["p_value"], rel=1e-6, abs=0)
    assert max(term["std_error"] for term in fit.coefficients.values()) < 0.3
