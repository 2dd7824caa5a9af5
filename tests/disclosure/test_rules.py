"""The release step, as a trusted analyst meets it."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from marks import LEAST, cells, compare, dealt, moment_steps

from cluster import TRUSTING, cluster
from unpooled import PARTY, Bins, DataError, Event, PolicyError, Range
from unpooled.protocol.figures import Rounded, Withheld

ROWS = 600
SHARES = np.arange(21) / 20


def study():
    rng, at = np.random.default_rng(3), np.arange(ROWS)
    smooth = rng.normal(50, 10, ROWS)
    table = {
        "arm": np.where(at % 2, "treated", "control"),
        "y": rng.normal(size=ROWS),
        "smooth": smooth,
        "fair": (rng.random(ROWS) < 0.4) * 1,
        "flag": (at < 4) * 1,
        "grade": np.where(at < 3, 3, at // 2 % 3),
        "ward": np.select([at < 2, at < 40, at < 300], ["secret", "few", "many"], "most"),
        "name": [f"patient {n}" for n in at % 150],
        "outlier": np.append(smooth[1:], 2000),
        "capped": smooth.clip(max=62),
        "scarce": np.where(at < 7, smooth, np.nan),
        "nearly": np.where(at < 1, np.nan, rng.normal(size=ROWS)),
    }
    return pd.DataFrame(table)


def marks(column):
    return set(column["withheld"]), set(column["rounded"])


@pytest.fixture(params=["rows", "columns"])
async def trusted(request):
    table = study()
    parts = dealt(table) if request.param == "rows" else [table.iloc[:, :5], table.iloc[:, 5:]]
    async with cluster(parts, split=request.param, policy=TRUSTING) as running:
        yield running.data


async def test_only_what_must_be_is_touched(trusted):
    described = await trusted.describe()
    async with cluster([study()]) as running:
        exact = await running.data.describe()
    for name, column in described.columns.items():
        untouched = column.keys() - {"withheld", "rounded"} - set.union(*marks(column))
        assert {key: column[key] for key in untouched} == {key: exact[name][key] for key in untouched}
    ends, quartiles = {"min", "max", "range"}, {"q1", "median", "q3"}
    spread = {"variance", "std", "sem", "cv", "skewness", "kurtosis"}
    assert marks(described["fair"]) == marks(described["arm"]) == (set(), set())
    assert marks(described["smooth"]) == (ends, quartiles)
    assert marks(described["capped"]) == (ends - {"max"}, quartiles)
    assert marks(described["outlier"]) == (ends | spread, quartiles | {"mean"})
    assert marks(described["flag"])[0] == spread | {"mean", "iq_mean", "max", "range"}
    assert marks(described["grade"]) == ({"max", "range"}, spread | quartiles | {"mean", "iq_mean"})
    assert marks(described["nearly"])[0] == ends | {"missing"} and "count" in described["nearly"]["rounded"]
    assert {key for key, value in described["scarce"].items() if value is not None} == {
        "type",
        "missing",
        "withheld",
        "rounded",
    }
    assert described["name"]["levels"] is None and [*described["ward"]["levels"]] == ["few", "many", "most"]
    assert "secret" not in json.dumps(described.to_dict()) and "patient" not in json.dumps(
        described.to_dict()
    )
    for name, few_levels in (("grade", True), ("nearly", False)):
        for key, step in zip(("mean", "std"), moment_steps(study()[name].dropna(), few_levels), strict=True):
            assert abs(described[name][key] - exact[name][key]) <= 0.8 * step
            assert described[name][key] / step == pytest.approx(round(described[name][key] / step))


async def test_every_route_gives_the_same_figure(trusted):
    names = [*study().select_dtypes("number")]
    described = await trusted.describe(columns=names)
    for statistic in ("count", "mean", "var", "std", "min", "max"):
        values, key = (
            await trusted.aggregate(statistic, 0, columns=names[::-1]),
            {"var": "variance"}.get(statistic, statistic),
        )
        np.testing.assert_array_equal(values, np.array([described[name][key] for name in names[::-1]], float))
        assert {*values.rounded} == {name for name in names if key in described[name]["rounded"]}
    medians, matrix = (
        await trusted.quantile(0.5, columns=names),
        await trusted.univar([1] * len(names), columns=names),
    )
    for found in (medians, matrix[12]):
        np.testing.assert_array_equal(found, np.array([described[name]["median"] for name in names], float))
    assert await trusted.sum(columns="grade") == pytest.approx(described["grade"]["mean"] * ROWS)


async def test_a_figure_over_several_columns_follows_theirs(trusted):
    table = study()
    exact, rounded = await trusted.mean(columns=["y", "fair"]), await trusted.std(columns=["grade", "nearly"])
    assert exact == pytest.approx(table[["y", "fair"]].to_numpy().mean(), rel=1e-14) and not exact.rounded
    assert rounded.rounded == ["std"] and repr(rounded).startswith("~")
    true = np.nanstd(table[["grade", "nearly"]].to_numpy(), ddof=1)
    assert rounded == pytest.approx(true, rel=0.05) and rounded != pytest.approx(true, rel=1e-6)
    with pytest.raises(PolicyError, match=r"sum of 'flag' is withheld.*unless you leave it out"):
        await trusted.sum(columns=["fair", "flag"])
    with pytest.raises(PolicyError, match="nothing per row"):
        await trusted.sum(1)


async def test_the_same_people_are_rounded_the_same_way_and_others_need_not_be():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{n}": rng.permutation(np.repeat([*"abc"], [2, 23, 275])) for n in range(40)})
    table["g"] = rng.choice([*"uv"], 300)
    async with cluster(dealt(table), policy=TRUSTING) as running:
        data = running.data
        described = await data.describe()
        assert {described[f"x{n}"]["levels"]["b"] for n in range(40)} == {20, 25}
        for n in range(8):
            one, other = await data.crosstab("g", f"x{n}"), await data.crosstab(f"x{n}", "g")
            assert one.counts["u"]["c"] == other.counts["c"]["u"] and "u" in one.rounded
            assert (await data.describe(by=f"x{n}")).rows["b"] == described[f"x{n}"]["levels"]["b"]
        await running.stop_all()
        for rank in range(3):
            await running.start(rank)
        assert (await data.describe()).to_dict() == described.to_dict()


async def test_no_quantile_is_one_persons_value_and_no_tail_is_shown():
    rng, sizes = np.random.default_rng(1), [*range(19, 46), 100, 250, 3000]
    table = pd.DataFrame({f"n{n}": pd.Series(rng.lognormal(size=n)) for n in sizes})
    async with cluster(dealt(table), policy=TRUSTING) as running:
        found = await running.data.quantile(shares := np.arange(101) / 100)
    for name, shown in zip(table, np.asarray(found).T, strict=True):
        values = np.sort(table[name].dropna())
        assert not np.isin(shown, values).any()
        for share, value in zip(shares, shown, strict=True):
            rank = share * (len(values) - 1)
            assert np.isnan(value) == (np.floor(rank) < LEAST - 1 or np.ceil(rank) > len(values) - LEAST)
            if not np.isnan(value):
                assert repr(float(share)) in found.rounded[name]
                assert abs(values.searchsorted(value) - rank) < 9 + np.sqrt(len(values)) / 2


async def test_quantiles_do_not_count_a_rare_level():
    """The share at which they pass from one level to the next must fit several counts."""
    table = pd.DataFrame({f"k{k}": np.repeat([0, 1, 2], [100, k, 200 - k]) for k in range(1, 11)})
    async with cluster(dealt(table), policy=TRUSTING) as running:
        found = np.asarray(await running.data.quantile(np.arange(300) / 299))
    assert set(((found > 0) & (found < 2) | np.isnan(found)).sum(axis=0)) <= {0, 5, 10}


async def test_a_small_group_costs_only_itself_and_people_outside_a_filter_never_count():
    table = study()
    async with cluster(dealt(table), policy=TRUSTING) as running:
        groups = await running.data.describe(columns="y", by="ward")
        assert [*groups] == ["few", "many", "most"] and "groups" in groups.withheld
        assert all({"count", "mean"} <= set(group["y"]["rounded"]) for group in groups.values())
        inside = await running.data.describe(
            columns=["y", "grade"], by="ward", where={"ward": ["many", "most"]}
        )
        assert (
            not inside.withheld
            and inside["many"]["grade"]["mean"] == table.grade[table.ward == "many"].mean()
        )
        few = {"ward": "secret"}
        assert (await running.data.describe(where=few)).rows is None and (
            await running.data.schema(where=few)
        ).withheld
        assert not await running.data.mean(0, where=few, by=Event("y", Range(0)))
        for result in (await running.data.glm("y", "arm", where=few), await running.data.corr(where=few)):
            assert all(isinstance(cell, Withheld) for cell in cells(result).values())
        assert "control" not in json.dumps((await running.data.glm("y", "arm", where=few)).to_dict())


async def test_a_model_withholds_the_terms_of_a_few_people_and_rounds_the_others():
    table = study().assign(event=lambda t: ((t.y > 0.3) & (t.ward != "secret")) * 1)
    table["rarely"] = np.where(table.ward == "few", (table.index < 14) * 1, table.event)
    async with cluster(dealt(table), policy=TRUSTING) as running:
        data, logistic = running.data, {"family": "binomial"}
        clean = await data.glm("event", ["arm", "smooth"], **logistic)
        assert not clean.withheld and not clean.rounded
        # The rare ward has no event, so its term has no finite estimate.
        fit = await data.glm("event", ["arm", "ward"], **logistic)
        exact = await data.glm("event", ["arm", "ward"], **logistic, waive="rounding")
        without = await data.glm(
            "event", ["arm", "ward"], **logistic, where={"ward": ["few", "many", "most"]}
        )
        assert [*fit.withheld] == [*exact.withheld] == ["ward[withheld 1]"] and not exact.rounded
        for term, figures in without.coefficients.items():
            assert exact[term] == pytest.approx(figures, rel=1e-9) and term in fit.rounded
            assert 0 < abs(fit[term]["estimate"] - figures["estimate"]) < 0.7 * figures["std_error"]
        few_events = await data.glm(
            "rarely", "ward", **logistic, reference={"ward": "most"}, where={"flag": 0}
        )
        assert few_events["ward[few]"]["estimate"] % 1 == 0 and "ward[few]" in few_events.rounded
        assert {"flag"} == {*(await data.glm("event", ["flag", "smooth"], **logistic)).withheld}
        assert {"outlier"} == {*(await data.glm("y", ["outlier", "arm"])).withheld}
        moved = await data.glm("y", ["ward", "smooth"], reference={"ward": "secret"})
        assert [term for term in moved.coefficients if term not in moved.withheld] == ["smooth"]
        gap = await data.glm("y", "nearly")
        assert (
            gap.incomplete is None
            and gap.rows in (595, 600)
            and {"rows", "nearly", "deviance"} <= {*gap.rounded}
        )
        assert not any(cell for cell in (await data.glm("flag", "y", **logistic))["y"].values())


async def test_a_covariance_gives_back_no_small_cell():
    table = study().assign(other=lambda t: np.where(t.fair == 1, t.index < 8, t.index % 2) * 1)
    assert 0 < (table.fair * table.other).sum() < LEAST
    async with cluster(dealt(table), policy=TRUSTING) as running:
        found = await running.data.cov(columns=["y", "smooth", "fair", "other", "nearly", "outlier", "flag"])
    true = table[found.columns].cov()
    for pair in (("y", "smooth"), ("y", "fair"), ("other", "smooth")):
        assert found[pair] == pytest.approx(true.loc[pair]) and [*pair] not in found.rounded
    assert ["fair", "other"] in found.rounded and found["fair", "other"] * 200 % 1 == 0
    assert ["nearly", "y"] in found.rounded and found.rows[0, 4] in (595, 600)
    assert {*found.withheld["y"]} == {"outlier", "flag"}


async def test_a_histogram_has_full_bins_or_withholds_the_small_ones():
    table = study()
    async with cluster(dealt(table), policy=TRUSTING) as running:
        for name, bars in (
            await running.data.histogram(columns=["outlier", "smooth", "fair"])
        ).columns.items():
            assert bars.counts == np.histogram(table[name], bars.edges)[0].tolist() and not bars.rounded
            assert min(bars.counts) >= LEAST and (bars.edges[0], bars.edges[-1]) == (-np.inf, np.inf)
        stated = (await running.data.histogram(columns="smooth", bins=[0, 25, 50, 100]))["smooth"]
        assert stated.counts[0] is None and stated.rounded and all(n % 5 == 0 for n in stated.counts[1:])
        assert len((await running.data.histogram(columns="smooth", bins=7))["smooth"].counts) == 7
        assert (await running.data.histogram(columns="scarce"))["scarce"].withheld


async def test_narrow_bins_do_not_show_where_a_few_peoples_values_lie():
    table, edges = study(), [0, 50, 100, 1000, 1999, 2001, 3000]
    async with cluster(dealt(table), policy=TRUSTING) as running:
        bars = (await running.data.histogram(columns="outlier", bins=edges))["outlier"]
        groups = await running.data.mean(columns="y", by=Bins("outlier", edges))
        fit = await running.data.glm("y", Bins("outlier", edges))
        whole = await running.data.mean(columns="y", by=Bins("outlier", [50, 100]))
    assert [count is None for count in bars.counts] == [False] * 2 + [True] * 4
    assert len(groups) == 2 and "groups" in groups.withheld and groups.to_pandas().index[-1] == "(others)"
    assert "1999" not in repr(groups) + repr(fit)
    assert len(whole) == 3


async def test_a_mean_beside_the_median_does_not_tell_an_outlier():
    table = study()
    async with cluster(dealt(table), policy=TRUSTING) as running:
        groups = await running.data.describe(columns="outlier", by="arm")
    for group in groups.values():  # the outlier moves its arm's mean by 6.5
        assert "mean" in group["outlier"]["rounded"] and group["outlier"]["mean"] % 10 == 0


@pytest.mark.parametrize(
    ("rule", "rest", "few"),
    [
        ({"min_count": 11}, 0, [6123.0]),
        ({"min_count": 11}, 1, [2.0] * 3),
        ({"dominance": 0.85}, 0, [6123.0]),
        ({"dominance": 0.85}, 1, [3777.0]),
    ],
)
async def test_a_model_and_a_covariance_do_not_give_the_sum_of_a_group_that_rests_on_a_few(rule, rest, few):
    rng = np.random.default_rng(0)
    others = rng.integers(1, 4, 500) if few[0] < 5 else rng.normal(5000, 2000, 500)
    table = pd.DataFrame({"y": [*others, *few, *[rest] * (500 - len(few))], "flag": [0] * 500 + [1] * 500})
    table = table.assign(arm=np.where(table.flag, "b", "a"), reverse=1 - table.flag)
    async with cluster(dealt(table), policy={"base": "open", **rule}) as running:
        data, mean = running.data, table.y[500:].mean()
        assert (await data.mean(columns="y", by="arm"))["b"].withheld
        for fit in (await data.glm("y", "arm", reference={"arm": "b"}), await data.glm("y", "reverse")):
            assert "intercept" in fit.rounded and fit["intercept"]["estimate"] != pytest.approx(
                mean, rel=1e-4
            )
        fit = await data.glm("y", "arm")
        assert {"intercept", "arm[b]"} <= {*fit.rounded, *fit.withheld}
        assert all(
            term["estimate"] is not None or not any(term.values()) for term in fit.coefficients.values()
        )
        for flag in ("flag", "reverse"):
            assert ["y", flag] in (await data.cov(columns=["y", flag])).rounded


async def test_a_test_that_rounding_could_sway_is_withheld():
    table = study().assign(event=lambda t: ((t.index % 2 == 0) & (t.index < 200) | (t.index < 20)) * 1)
    table["score"] = np.where(table.index < 3, 4, table.index // 2 % 3)
    async with cluster(dealt(table), policy=TRUSTING) as running:
        fit = await running.data.glm("event", ["arm", "y"], family="binomial")
        waived = await running.data.glm("event", ["arm", "y"], family="binomial", waive="rounding")
        compared = await running.data.table1("arm", columns=["score", "nearly"])
    term = fit["arm[treated]"]
    assert term["estimate"] < -2 and term["p_value"] is term["odds_ratio_ci_low"] is None
    assert "too coarsely" in fit.withheld["arm[treated] test"] and not waived.withheld
    assert fit["y"]["statistic"] == pytest.approx(waived["y"]["statistic"], abs=0.4)
    assert "too coarsely" in compared["score"]["withheld"]["p_value"] and compared["nearly"]["p_value"]


def routes(data, column):
    """Every analysis that could show something of a numeric column, as coroutines."""
    asked, both = {"columns": column}, {"columns": [column, "y"]}
    yield from (
        data.aggregate(name, 0, **asked)
        for name in ("sum", "sumsq", "count", "min", "max", "mean", "var", "std")
    )
    yield from (
        data.describe(**asked),
        data.describe(**asked, nominal=column),
        data.describe(**asked, by="arm"),
    )
    yield from (data.quantile(SHARES, **asked), data.univar([1], **asked), data.univar([2], **asked))
    yield from (data.table1("arm", **asked), data.crosstab("arm", column), data.crosstab(column, "arm"))
    yield from (data.histogram(**asked), data.histogram(**asked, bins=3), data.cov(**both), data.corr(**both))
    yield from (data.glm("y", column), data.glm(column, "y"), data.sum(1, **asked), data.sum(**asked))
    yield data.mean(0, **asked, where={column: Range(1000)})
    yield data.max(0, **asked, by=Bins(column, [1000]))
    yield data.boost(column, columns="y", trees=1)


async def answers(data, column):
    """Under the policy, by route. None where it is refused."""
    found = {}
    for number, question in enumerate(routes(data, column)):
        found[number] = None
        with suppress(PolicyError, DataError):  # a label with gaps is a DataError
            found[number] = await question
    return found


def shown(result):
    """Every number in it that has no mark."""
    grids = [result.as_grid()] if result is not None else []
    return {cell for grid in grids for row in grid.rows for cell in row if isinstance(cell, int | float)}


@pytest.mark.parametrize(
    ("rule", "column", "secrets"),
    [
        ({"min_count": 11}, "flag", lambda x: [x.sum(), x.mean(), x.var(), x.std(), ROWS - x.sum()]),
        (
            {"min_count": 11},
            "scarce",
            lambda x: [x.count(), x.mean(), x.sum(), x.max(), x.median(), ROWS - x.count()],
        ),
        ({"tail_rows": 11}, "outlier", lambda x: [x.max(), x.min(), x.max() - x.min()]),
        ({"dominance": 0.85}, "outlier", lambda x: [x.var(), x.std(), (x * x).sum(), x.var() * (ROWS - 1)]),
    ],
)
async def test_what_one_rule_withholds_on_one_route_it_does_on_all(rule, column, secrets):
    table = study()
    secret = np.array(secrets(table[column]), float)

    async def leaks(policy):
        async with cluster(dealt(table), policy=policy) as running:
            found = await answers(running.data, column)
        return {
            n for n, result in found.items() if np.isclose([[*shown(result)]], secret[:, None], 1e-9, 0).any()
        }, found

    leaking, _ = await leaks("open")
    assert len(leaking) >= 6
    leaking, found = await leaks({"base": "open", **rule})
    assert not leaking
    assert sum(result is not None for result in found.values()) >= len(found) - 5
    if "dominance" in rule:
        assert (
            all(found[n]["y" if n == 22 else column]["estimate"] is None for n in (21, 22))
            and found[27] is None
        )
        assert np.isnan([found[n][column, "y"] for n in (19, 20)]).all()


async def test_max_levels_alone_keeps_the_labels_from_every_route():
    async with cluster(dealt(study()), policy={"base": "open", "max_levels": 40}) as running:
        data = running.data
        results = [await data.describe(), await data.table1("arm"), await data.crosstab("arm", "name")]
        results += [
            await data.univar([2], columns="name"),
            await data.boost("y", columns=["name", "fair"], trees=1),
        ]
        for result in results:
            assert "patient" not in json.dumps(result.to_dict()) and "over 40 levels" in repr(
                result.as_grid().text(200)
            ) + repr(result)
        for question in (
            data.mean(0, by="name"),
            data.glm("y", "name"),
            data.crosstab("name", "arm"),
            data.sum(1),
        ):
            with pytest.raises(PolicyError):
                await question
        assert (await data.describe())["ward"]["levels"]["secret"] == 2


async def test_rows_per_parameter_alone_withholds_a_model_that_would_list_the_rows():
    async with cluster(dealt(study()[:45]), policy={"base": "open", "rows_per_parameter": 10}) as running:
        assert not (await running.data.glm("y", ["arm", "smooth", "fair"])).withheld
        fit = await running.data.glm("y", ["arm", "smooth", "fair", "capped"])
        assert {
            *fit.coefficients,
            "deviance",
        } <= fit.withheld.keys() and "rows_per_parameter" in fit.withheld["fair"]


async def test_the_waiver_gives_exact_figures_but_none_of_a_few_people():
    table = study()
    async with cluster(dealt(table), policy=TRUSTING) as running, cluster([table]) as pooled:
        for asked in ({"by": "arm", "nominal": "grade"}, {"by": "ward"}, {"by": PARTY, "columns": "flag"}):
            found = await running.data.table1(**asked, waive="rounding")
            assert not any(isinstance(cell, Rounded) for cell in cells(found).values())
            assert found.to_dict()["waived"] == ["rounding"] and "secret" not in repr(found)
            counts = [n for key, n in cells(found).items() if key[1] in ("n", "rows", "count", "missing")]
            assert not any(0 < n < LEAST for n in counts if isinstance(n, int))
            if asked["by"] != PARTY:
                assert compare(found, await pooled.data.table1(**asked))["exact"] > 50
