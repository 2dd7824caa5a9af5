import numpy as np
import pytest
import statsmodels.formula.api as smf
from model_helpers import cohort, figures, unequal
from scipy import integrate, optimize, special, stats

from cluster import cluster
from unpooled import DataError

TABLE = cohort()


@pytest.mark.parametrize("method", ["reml", "ml"])
async def test_a_linear_mixed_model_is_at_least_as_likely_as_statsmodels(method):
    table = TABLE.assign(y=TABLE.score + TABLE.x * np.random.default_rng(1).normal(size=60)[TABLE.ward])
    async with cluster(unequal(table, "ward"), person="ward", page_values=2000) as running:
        for effects, keys in (
            ("1 |", {}),
            ("x |", {"re_formula": "~x"}),
            ("x ||", {"vc_formula": {"x": "0 + x"}, "re_formula": "1"}),
        ):
            fit = await running.data.mixed(f"y ~ arm + x + ({effects} ward)", method=method)
            peer = smf.mixedlm("y ~ arm + x", table, groups="ward", **keys).fit(
                reml=method == "reml", gtol=1e-8
            )
            assert -1e-8 < fit.log_likelihood - peer.llf < 1e-4
            assert [*figures(fit.coefficients)[:, 0]] == pytest.approx([*peer.fe_params], rel=1e-4)
            assert (fit.variances["intercept"], fit.variances["residual"]) == pytest.approx(
                (peer.cov_re.iloc[0, 0], peer.scale), rel=1e-3
            )


async def test_a_variance_of_0_and_groups_that_cannot_be():
    table = TABLE.assign(y=TABLE.x - TABLE.groupby("ward").x.transform("mean"), row=TABLE.index)
    async with cluster(unequal(table, "ward")) as running:
        fit = await running.data.mixed("y ~ age + (1 | ward)")
        assert fit.variances["intercept"] < 1e-10
        assert fit["age"]["estimate"] == pytest.approx(smf.ols("y ~ age", table).fit().params["age"])
        assert (await running.data.mixed("score ~ x + (1 | @party)")).groups == 3
        for group, words in ("stage", "several parties"), ("row", "no more rows than"):
            with pytest.raises(DataError, match=words):
                await running.data.mixed(f"y ~ age + (1 | {group})")


async def test_a_poisson_model_by_laplace_and_by_quadrature():
    table = TABLE[TABLE.ward < 12]
    groups = [(g.visits.values, g.x.values, np.log(g.days.values)) for _, g in table.groupby("ward")]

    def likelihood(point, laplace):
        total = 0
        for y, x, offset in groups:
            eta = point[0] + point[1] * x + offset

            def joint(u, y=y, eta=eta):
                return (
                    y @ (eta + u)
                    - np.exp(eta + u).sum()
                    - special.gammaln(y + 1).sum()
                    - u * u / 2 / point[2]
                )

            mode = optimize.brentq(
                lambda u, y=y, eta=eta: y.sum() - np.exp(eta + u).sum() - u / point[2], -9, 9, xtol=1e-14
            )
            width = (np.exp(eta + mode).sum() + 1 / point[2]) ** -0.5
            area = (
                width
                if laplace
                else integrate.quad(
                    lambda u, mode=mode: np.exp(joint(u) - joint(mode)), -4, 4, points=[mode]
                )[0]
                / (2 * np.pi) ** 0.5
            )
            total += joint(mode) + np.log(area / point[2] ** 0.5)
        return total

    async with cluster(unequal(table, "ward")) as running:
        for points in 1, 21:
            fit = await running.data.mixed(
                "visits ~ x + offset(log(days)) + (1 | ward)", family="poisson", points=points
            )
            point = np.array([*figures(fit.coefficients)[:, 0], fit.variances["intercept"]])
            assert fit.log_likelihood == pytest.approx(likelihood(point, points == 1), abs=1e-7)
            slopes = [
                likelihood(point + h, points == 1) - likelihood(point - h, points == 1)
                for h in 1e-5 * np.eye(3)
            ]
            assert np.abs(slopes).max() / 2e-5 < 1e-3


def with_gaps(table):
    """At random, given the outcome."""
    rng, chance = np.random.default_rng(2), special.expit(2 * (table.score - table.score.mean()) - 0.5)
    return table.assign(
        x=table.x.mask(rng.random(len(table)) < chance),
        arm=table.arm.mask(rng.random(len(table)) < chance / 2),
        stage=table.stage.mask(rng.random(len(table)) < 0.1),
    )


async def test_imputation_mends_the_bias_of_complete_cases_and_is_the_same_for_any_split():
    whole = cohort(3000)
    table, formula, fits = with_gaps(whole), "score ~ x + arm + stage", []
    for seed in range(2):
        async with cluster(unequal(table, seed=seed), page_values=20_000 >> seed) as running:
            fits.append(await running.data.glm(formula, imputations=5, seed=7, auxiliary=["cost"]))
            if seed:
                other = await running.data.glm(formula, imputations=5, seed=8)
    assert fits[0].to_dict() == fits[1].to_dict() and other["x"] != fits[0]["x"] and fits[0].rows == 3000
    full, complete = (smf.ols(formula, rows).fit() for rows in (whole, table))
    for ours, theirs in ("intercept", "Intercept"), ("x", "x"):
        assert abs(complete.params[theirs] - full.params[theirs]) > 4 * fits[0][ours]["std_error"]
        assert fits[0][ours]["ci_low"] < full.params[theirs] < fits[0][ours]["ci_high"]
        assert fits[0][ours]["std_error"] > full.bse[theirs]
    reach = (fits[0]["x"]["ci_high"] - fits[0]["x"]["estimate"]) / fits[0]["x"]["std_error"]
    assert stats.t.isf(0.025, 300) < reach < stats.t.isf(0.025, 3)


async def test_any_model_can_be_imputed():
    async with cluster(unequal(with_gaps(TABLE), "ward")) as running:
        data, more = running.data, {"imputations": 3, "auxiliary": "cost"}
        for fit in (
            await data.mixed("score ~ x + arm + (1 | ward)", **more),
            await data.glm(
                "died ~ arm * ns(x, 2)", family="binomial", standardise="arm", cluster="ward", **more
            ),
        ):
            assert fit.rows == 900 and np.isfinite(figures(fit.coefficients)).all()
        assert (await data.subgroups("score ~ arm", "stage", **more)).interactions["stage"]["p_value"] > 0.01
        plain = await data.glm("score ~ age")
        assert (await data.glm("score ~ age", imputations=3)).coefficients == plain.coefficients
