"""The three families against statsmodels, and the fits that must fail by name."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from clinical_helpers import bits, dealt
from scipy import special
from scipy.special import expit

import unpooled
from cluster import cluster
from unpooled import PARTY, Bins, DataError, Event, LimitError, Range, UsageError
from unpooled_worker.models.kernels import exps, gamma_logs, logistic_terms, logs

KEYS = ["estimate", "std_error", "p_value", "ci_low", "ci_high"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(4)
    x, n = rng.normal(size=600).round(5), 600
    table = pd.DataFrame({"x": x, "year": rng.integers(1990, 2020, n), "ward": rng.choice([*"abc"], n)})
    return table.assign(
        gaussian=(x + rng.normal(size=n)).round(5),
        binomial=(rng.logistic(size=n) < x) * 1,
        poisson=rng.poisson(np.exp(1 + x)),
        large=rng.poisson(1000 * np.exp(3 * x)),
        sparse=rng.poisson(2, n) * (table.ward != "b"),
        steep=(rng.logistic(size=n) < 25 * x) * 1,
        gaps=np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n).round(3)),
        sum=x + table.year / 10,
        far=x + 1e6,
        sentinel=np.append(9999999, x[1:]),
        seven=7,
        sign=(x > 0) * 1,
        infinite=np.where(x > 2, np.inf, 1),
    )


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
async def test_each_family_agrees_with_statsmodels_whatever_the_split(table, family):
    shards, predictors = dealt(table), ["x", "gaps", Bins("year", [2000]), "ward"]
    async with cluster(shards, page_values=1500) as running:
        fit = await running.data.glm(
            family, [*predictors, PARTY], family=family, reference={"ward": "b"}, confidence=0.9
        )
        without_party = await running.data.glm(family, predictors, family=family)
    async with cluster(dealt(table, 1, seed=9)) as running:
        assert bits(await running.data.glm(family, predictors, family=family)) == bits(without_party)

    rows = pd.concat(shard.assign(party=rank) for rank, shard in enumerate(shards)).dropna()
    terms = [
        rows.x,
        rows.gaps,
        rows.year >= 2000,
        rows.ward == "a",
        rows.ward == "c",
        rows.party == 1,
        rows.party == 2,
    ]
    x = sm.add_constant(np.array(terms, float).T)
    if family == "gaussian":
        peer = sm.OLS(rows[family].values, x).fit()
        deviances = [peer.ssr, peer.centered_tss]
    else:
        peer = sm.GLM(rows[family].values, x, getattr(sm.families, family.title())()).fit(
            tol=1e-13, tol_criterion="params"
        )
        deviances = [peer.deviance, peer.null_deviance]
    assert [*fit.coefficients][3:] == ["year[>= 2000]", "ward[a]", "ward[c]", "@party[p1]", "@party[p2]"]
    np.testing.assert_allclose(
        fit.to_pandas()[KEYS].T, [peer.params, peer.bse, peer.pvalues, *peer.conf_int(0.1).T], rtol=1e-9
    )
    np.testing.assert_allclose([fit.deviance, fit.null_deviance, fit.aic], [*deviances, peer.aic], rtol=1e-10)
    assert (fit.rows, fit.incomplete) == (len(rows), len(table) - len(rows))


async def test_hard_fits_converge_in_one_round_an_iteration(table):
    async with cluster(dealt(table)) as running:
        data, stats, others = running.data, running.federation.stats, set()
        await data.schema()
        for outcome, family in (("binomial", "binomial"), ("steep", "binomial"), ("large", "poisson")):
            stats.clear()
            fit = await data.glm(outcome, "x", family=family)
            others.add(stats["glm"].rounds - fit.iterations)
            model = sm.GLM(table[outcome], sm.add_constant(table.x), getattr(sm.families, family.title())())
            peer = model.fit(tol=1e-12, tol_criterion="params")
            np.testing.assert_allclose(fit.to_pandas()[KEYS[:2]].T, [peer.params, peer.bse], rtol=1e-8)
            shifted = await data.glm(outcome, "far", family=family)
            assert shifted["far"]["estimate"] == pytest.approx(fit["x"]["estimate"], rel=1e-8)
        assert len(others) == 1 and others.pop() <= 5
        sentinel = await data.glm(Event("sparse", 0), "sentinel", family="binomial")
        residuals = (table["sparse"] == 0) - expit(
            sentinel["intercept"]["estimate"] + sentinel["sentinel"]["estimate"] * table.sentinel
        )
        assert abs(residuals.sum()) < 1e-8 and abs(residuals @ table.sentinel) < 1e-6
        alone = await data.glm("binomial", family="binomial")
        assert alone["intercept"]["odds_ratio"] == pytest.approx(
            1 / (1 / table.binomial.mean() - 1), rel=1e-12
        )
        perfect = await data.glm("seven", "x")
        assert (perfect["intercept"]["estimate"], perfect.deviance) == (7, 0)


async def test_models_that_cannot_be_fitted_fail_by_name(table):
    async with cluster(dealt(table, 2)) as running:
        for outcome, predictors, more, error, words in [
            ("sign", ["year", "x"], {"family": "binomial"}, unpooled.SeparationError, "'x'"),
            (
                Event("sparse", Range(1)),
                ["x", "ward"],
                {"family": "binomial"},
                unpooled.SeparationError,
                r"ward\[b\]",
            ),
            ("sparse", ["x", "ward"], {"family": "poisson"}, unpooled.SeparationError, r"ward\[b\]"),
            (
                "sparse",
                ["x", "ward"],
                {"family": "poisson", "reference": {"ward": "b"}},
                unpooled.SeparationError,
                r"ward\[b\]",
            ),
            ("gaussian", ["x", "year", "sum"], {}, unpooled.CollinearityError, "'sum'"),
            (
                "binomial",
                ["seven"],
                {"family": "binomial"},
                unpooled.CollinearityError,
                "'seven' is constant",
            ),
            (
                "steep",
                "x",
                {"family": "binomial", "max_iterations": 3},
                unpooled.ConvergenceError,
                "3 iterations",
            ),
            ("poisson", "x", {"family": "binomial"}, DataError, "not 0 or 1"),
            ("x", "year", {"family": "poisson"}, DataError, "not a count"),
            ("x", "infinite", {}, DataError, "'infinite' has an infinite value"),
            ("ward", "x", {"family": "binomial"}, UsageError, "which of its levels"),
            (Event("ward", "a"), "x", {}, UsageError, "needs the binomial family"),
            ("x", ["year", "X"], {}, UsageError, "'x' is in the model twice"),
            ("x", "ward", {"reference": {"ward": "z"}}, UsageError, "reference for 'ward'"),
            ("x", "ward", {"nominal": "year"}, UsageError, "not in the model"),
            ("x", "ward", {"family": "tweedie"}, UsageError, "family"),
            ("x", "ward", {"confidence": 95}, UsageError, "confidence"),
            ("x", "gaussian", {"nominal": "gaussian"}, LimitError, "past the limit of 128"),
        ]:
            with pytest.raises(error, match=words):
                await running.data.glm(outcome, predictors, **more)


def test_the_links_own_exp_and_log_are_as_good_as_the_systems():
    eta = np.linspace(-300, 300, 5001)
    logistic_terms(np.ones_like(eta), eta, terms := np.empty((3, len(eta))))
    np.testing.assert_allclose(terms[1:], [1 / (1 + np.exp(eta)), 2 * np.logaddexp(0, -eta)], rtol=2e-15)
    np.testing.assert_allclose([exps(eta), logs(x := np.exp(eta))], [x, np.log(x)], rtol=2e-15)
    x = np.geomspace(1e-3, 1e6, 500)
    wanted = special.gammaln(x), special.digamma(x), special.polygamma(1, x)
    np.testing.assert_allclose(gamma_logs(x), wanted, rtol=1e-13, atol=2e-14)
