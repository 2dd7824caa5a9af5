import itertools

import numpy as np
import pandas as pd
import pytest

import unpooled
from cluster import cluster
from unpooled_worker.disclosure.dominance import hidden_cells
from unpooled_worker.disclosure.policy import Policy, Rules

MOMENTS = ("mean", "variance", "std", "sem", "cv", "skewness", "kurtosis")
ROWS = 300


def cells(*counts, labels=None):
    """The first level has the rows that the others leave."""
    labels = labels or range(len(counts) + 1)
    return np.repeat(list(labels), [ROWS - sum(counts), *counts])


def study():
    chance = np.random.default_rng(3)
    smooth = chance.normal(50, 10, ROWS)
    table = {
        "smooth": smooth,
        "flag": cells(4),
        "fair": cells(120),
        "grade": cells(60, 3, 100),
        "score": cells(*range(5, 20)),
        "ward": cells(90, 30, 2, labels=["north", "south", "east", "isolation"]),
        "name": [f"patient {n}" for n in range(ROWS)],
        "outlier": np.append(smooth[1:], 900),
        "giant": np.append(smooth[1:], 1e9),
        "pair": np.append(smooth[2:], [700, -600]),
        "capped": smooth.clip(max=62),
        "scarce": np.where(np.arange(ROWS) < 7, smooth, np.nan),
    }
    return pd.DataFrame(table).sample(frac=1, random_state=0)


def by_rows(table, parties=3):
    return [table[rank::parties] for rank in range(parties)]


def lacking(column):
    return {key for key, value in column.items() if value is None}


@pytest.fixture(params=["rows", "columns"])
async def strict(request):
    table = study()
    parts = by_rows(table) if request.param == "rows" else [table.iloc[:, :5], table.iloc[:, 5:]]
    async with cluster(parts, split=request.param, policy="strict") as running:
        yield running.data


async def test_strict_withholds_only_what_it_must_and_says_why(strict):
    described = await strict.describe()
    async with cluster([study()]) as running:
        everything = await running.data.describe()
    for name, column in described.columns.items():
        assert lacking(column) <= column["withheld"].keys()
        for key in column.keys() - column["withheld"].keys() - {"withheld"}:
            assert column[key] == everything[name][key]
    ends, spread = {"min", "max", "range"}, set(MOMENTS[1:])
    assert lacking(described["fair"]) == set()
    assert lacking(described["smooth"]) == ends
    assert lacking(described["capped"]) == {"min", "range"}
    assert lacking(described["outlier"]) == lacking(described["pair"]) == ends | spread
    assert lacking(described["giant"]) == ends | set(MOMENTS)
    assert lacking(described["flag"]) == {*MOMENTS, "iq_mean", "max", "range"}
    assert lacking(described["grade"]) == {*MOMENTS, "iq_mean"}
    assert lacking(described["score"]) == {"skewness", "kurtosis"}
    assert lacking(described["scarce"]) == ends | {*MOMENTS, "q1", "median", "q3", "iq_mean"}
    assert (described["scarce"]["count"], described["scarce"]["missing"]) == (7, ROWS - 7)
    assert lacking(described["name"]) == {"categories", "mode", "modes", "levels"}
    assert described["ward"]["levels"] == {"north": 178, "south": 90}
    assert "isolation" not in str(described.to_dict()) and "patient" not in str(described.to_dict())


async def test_the_declared_type_changes_nothing_that_is_hidden(strict):
    described = await strict.describe(nominal=["flag", "grade", "score", "smooth"])
    assert described["flag"]["levels"] is None and described["flag"]["mode"] == 0
    assert described["grade"]["levels"] == {"0": 137, "3": 100}
    assert described["score"]["levels"] is None  # its mean and variance are released instead
    assert described["smooth"]["levels"] is None
    for code in (1, 2):
        matrix = await strict.univar([code], columns="flag")
        assert np.isnan(matrix[[1, 3, 4] if code == 1 else [14, 16], 0]).all()


@pytest.mark.parametrize("statistic", ["sum", "sumsq", "mean", "var", "std", "max"])
async def test_aggregates_follow_the_same_rules(strict, statistic):
    values = await strict.aggregate(statistic, 0, columns=["fair", "flag", "giant"])
    assert np.isnan(values).tolist() == [False, True, True] and values.withheld.keys() == {"flag", "giant"}
    assert await strict.aggregate(statistic, columns="fair") == values[0]
    with pytest.raises(unpooled.PolicyError, match="of 'flag' is withheld"):
        await strict.aggregate(statistic, columns=["fair", "flag"])
    with pytest.raises(unpooled.PolicyError, match="nothing per row"):
        await strict.aggregate(statistic, 1)


async def test_quantiles_need_whole_steps_and_rows_on_each_side(strict):
    shares = [0, 0.05, 0.33, 0.35, 0.95, 1]
    values = await strict.quantile(shares, columns="smooth")
    expected = np.where([0, 1, 0, 1, 1, 0], np.quantile(study()["smooth"], shares), np.nan)
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-14)
    assert "5%" in values.withheld["smooth"]["0.33"]


async def test_the_tail_rule_at_its_edge():
    sizes = range(33, 46)
    table = pd.DataFrame({f"n{n}": pd.Series(np.arange(n) ** 1.1) for n in sizes}).assign(id=range(45))
    shares = np.arange(21) / 20
    async with cluster(by_rows(table), policy="strict") as running:
        found = (await running.data.quantile(shares)).to_pandas()
    for name, column in table.items():
        for share, value in zip(shares, found[name], strict=True):
            true = column.quantile(share)
            safe = min((column <= true + 1e-9).sum(), (column >= true - 1e-9).sum()) >= 11
            assert value == pytest.approx(true) if safe else np.isnan(value)


def test_no_rare_count_follows_from_what_is_shown():
    """Even with the number of levels and the total, tables with different rare counts look alike."""
    rarest = {}
    for counts in itertools.combinations_with_replacement(range(1, 70), 3):
        hidden = hidden_cells(counts, 11)
        assert min(counts[hidden:], default=11) >= 11 and (hidden == 0) == (counts[0] >= 11)
        if hidden and 33 <= sum(counts) <= 70:
            rarest.setdefault((sum(counts), counts[hidden:]), set()).add(counts[0])
    assert min(map(len, rarest.values())) >= 3


@pytest.mark.parametrize(
    ("parts", "policy", "message"),
    [
        (by_rows(study(), 2), "strict", "needs 3 parties"),
        (
            [study()[:200], study()[200:290], study()[290:]],
            "strict",
            "p2 has fewer than the policy's 11 rows",
        ),
        ([study()[:295], study()[295:]], [{"min_parties": 2}, "open"], "p1 has fewer"),
        (by_rows(study()), ["open", "open", {"requests": ["describe"]}], "p2: .* not allow aggregate"),
        (by_rows(study()), ["open", {"datasets": ["other"]}, "open"], "p1: .* dataset 'data'"),
        (by_rows(study()), ["open", {"analysts": ["analyst"]}, "open"], "p1: .* without a certificate"),
    ],
)
async def test_refusals_name_the_rule(parts, policy, message):
    async with cluster(parts, policy=policy) as running:
        for _ in range(2):
            with pytest.raises(unpooled.PolicyError, match=message):
                await running.data.count(0)


async def test_analysts_are_known_by_certificate():
    async with cluster(["a\n1\n"], policy={"base": "open", "analysts": ["analyst"]}, tls=True) as running:
        assert await running.data.sum() == 1
    async with cluster(["a\n1\n"], policy={"base": "open", "analysts": ["another"]}, tls=True) as running:
        with pytest.raises(unpooled.PolicyError, match="does not serve the analyst 'analyst'"):
            await running.data.sum()


async def test_one_strict_party_makes_all_strict_even_after_they_agreed():
    async with cluster(by_rows(study())) as running:
        assert await running.data.max(columns="giant") == 1e9
        await running.stop(2)
        await running.start(2, policy="strict")
        with pytest.raises(unpooled.PolicyError):
            await running.data.max(columns="giant")


async def test_a_file_loosens_and_tightens_each_rule():
    policy = {
        "min_count": 3,
        "tail_rows": 0,
        "dominance": 1,
        "quantile_step": 0,
        "per_row": True,
        "max_levels": 3,
    }
    async with cluster(by_rows(study()), policy=policy) as running:
        described = await running.data.describe()
        assert lacking(described["flag"]) == lacking(described["giant"]) == set()
        assert "over 3 levels" in described["ward"]["withheld"]["levels"]
        assert await running.data.quantile(0.33, columns="smooth") == np.quantile(study()["smooth"], 0.33)
        assert len(await running.data.sum(1)) == ROWS
    merged = Rules.strictest([Rules(quantile_step=10, min_rows=50), Rules(quantile_step=25, dominance=0.5)])
    assert (merged.quantile_step, merged.min_rows, merged.dominance) == (50, 50, 0.5)


@pytest.mark.parametrize("rule", [{"closed_columns": ["B"]}, {"columns": ["a"]}])
@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_a_closed_column_gives_nothing(rule, split):
    parts = ["a,b\n1,2\n", "a,b\n3,4\n"] if split == "rows" else ["a\n1\n3\n", "b\n2\n4\n"]
    async with cluster(parts, split=split, policy=["open", {"base": "open", **rule}]) as running:
        for nominal in ((), "b"):
            column = (await running.data.describe(nominal=nominal))["b"]
            assert lacking(column) == column.keys() - {"type", "withheld"}
            assert "p1 closes" in column["withheld"]["count"]
        assert np.isnan((await running.data.count(0))[1])
        for axis in (None, 1):
            with pytest.raises(unpooled.PolicyError, match="p1 closes"):
                await running.data.sum(axis)
        assert await running.data.sum(columns="a") == 4


async def test_the_roster_is_fixed_while_a_worker_runs():
    async with cluster(by_rows(study()), policy="strict") as running:
        await running.data.count(0)
        await running.stop(2)
        await running.start(2, party="newcomer")
        with pytest.raises(unpooled.PolicyError, match="fixes the parties as p0, p1, p2"):
            await running.data.count(0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_row = 5", "min_row: there is no such rule"),
        ('per_row = "no"', "per_row"),
        ("min_count = -1", "min_count"),
        ('requests = ["describes"]', "'describes' is not one of"),
        ("version = 2", "version"),
        ("min_rows = ", "not valid TOML"),
    ],
)
def test_a_bad_policy_file_is_refused(tmp_path, text, message):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(unpooled.SettingsError, match=f"FEDERATED_POLICY.*{message}"):
        Policy.load(str(tmp_path / "policy.toml"))


async def test_the_heart_data_still_gives_a_useful_table(shared):
    paths = sorted((shared / "data/heart").glob("*.data"))
    pooled = np.vstack([np.genfromtxt(path, delimiter=",") for path in paths])
    async with cluster(paths, policy="strict") as running:
        described = await running.data.describe()
    for column, values in zip(described.columns.values(), pooled.T, strict=True):
        assert lacking(column) <= {"min", "max", "range"}
        assert column["median"] == np.nanmedian(values)
        assert column["std"] == pytest.approx(np.nanstd(values, ddof=1), rel=1e-12)


async def test_quantiles_and_their_reasons_do_not_follow_a_rare_count():
    rare = range(1, 11)
    for rows in (34, 100):
        table = pd.DataFrame({f"top{k}": np.repeat([0, 1], [rows - k, k]) for k in rare})
        table = table.assign(
            **{f"low{k}": np.repeat([1, 2, 3], [k, rows - 15, 15 - k]) for k in range(5, 11)}
        )
        async with cluster(by_rows(table), policy="strict") as running:
            found = (await running.data.quantile(np.arange(21) / 20)).to_dict()["columns"]
        for kind in ("top", "low"):
            assert len({str(answer) for name, answer in found.items() if name.startswith(kind)}) == 1


async def test_a_party_chooses_between_the_levels_and_the_moments(tmp_path):
    table = pd.DataFrame({"score": study()["score"], "record": 7000 + np.arange(ROWS)})
    for rank, part in enumerate(by_rows(table)):
        part.to_csv(tmp_path / f"{rank}.csv", index=False)
        (tmp_path / f"{rank}.toml").write_text(
            f'path = "{rank}.csv"\ntypes = {{score = "ordinal", record = "nominal"}}'
        )
    async with cluster(sorted(tmp_path.glob("*.toml")), policy="strict") as running:
        assert min((await running.data.describe())["score"]["levels"].values()) == 11
        assert np.isnan(await running.data.mean(0)).all()
        assert np.isnan(await running.data.quantile(np.arange(21) / 20, columns="record")).all()


async def test_like_outliers_and_a_single_partys_column():
    table = pd.DataFrame({"plain": np.random.default_rng(0).normal(130, 17, 900)})
    for name, rows, value in [("three", 3, 9999), ("ten", 10, 1234.5), ("one", 1, 290)]:
        table[name] = table["plain"].mask(table.index < rows, value)
    table["own"] = table["plain"].where(table.index % 3 == 1)
    async with cluster(by_rows(table), policy="strict", page_values=500) as running:
        described = await running.data.describe()
    assert [name for name in described if described[name]["kurtosis"] is not None] == ["plain"]
    assert [name for name in described if described[name]["std"] is None] == ["own"]
    assert "one party" in described["own"]["withheld"]["median"]


async def test_a_misspelt_closed_column_and_a_short_roster_are_refused():
    async with cluster(
        ["postcode\n1\n"], policy={"base": "open", "closed_columns": ["post_code"]}
    ) as running:
        with pytest.raises(unpooled.SettingsError, match="p0: its policy closes 'post_code'"):
            await running.data.describe()
    async with cluster(["a\n1\n"] * 2, policy={"base": "open", "parties": ["p0", "p1", "p2"]}) as running:
        with pytest.raises(unpooled.PolicyError, match="names other parties"):
            await running.data.describe()
