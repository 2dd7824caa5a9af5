import logging

import pytest

import unpooled
from cluster import TRUSTING, cluster, policy_setting
from unpooled_worker.disclosure.policy import Rules
from unpooled_worker.service.policy_file import PolicyFile

SHARDS = ["a,b\n" + "".join(f"{n % 7},{n}\n" for n in range(rank, 300, 3)) for rank in range(3)]
VERSION_1 = """
version = 1
min_count = 5
min_rows = 500
quantile_step = 10
per_party = true
per_row = true
boosting = true
min_incomplete = 11
fixed_roster = false
requests = ["schema", "describe", "per_row", "boost"]
closed_columns = ["b"]

[bins]
a = [2, 4]
"""


async def test_a_file_of_version_1_keeps_its_thresholds_and_lists_and_trusts_nobody(tmp_path, caplog):
    (path := tmp_path / "policy.toml").write_text(VERSION_1)
    with caplog.at_level(logging.WARNING):
        policy = PolicyFile(str(path)).policy
    assert (policy.min_count, policy.tail_rows, policy.max_levels, policy.trusted) == (5, 11, 40, ())
    assert {"bins", "boosting", "min_rows", "per_party"} < {*caplog.records[0].facts["keys"]}
    async with cluster(SHARDS, policy=str(path)) as running:
        assert (await running.data.table1())["a"]["overall"]["mean"] and "closes" in repr(
            await running.data.describe()
        )
        for question, words in [
            (running.data.sum(1), "nothing per row"),
            (running.data.boost("a"), "only the overview"),
            (running.data.describe(by="a"), "only the overview"),
            (running.data.mean(0), "does not allow aggregate"),
        ]:
            with pytest.raises(unpooled.PolicyError, match=words):
                await question


async def test_under_open_a_retired_key_still_forbids_what_it_forbade():
    async with cluster(SHARDS, policy={"base": "open", "boosting": False, "per_row": False}) as running:
        assert await running.data.max(columns="b") == 299
        for question in (running.data.boost("a"), running.data.sum(1)):
            with pytest.raises(unpooled.PolicyError):
                await question


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_row = 5", "min_row: there is no such rule"),
        ("min_count = -1", "min_count: must be at least 0"),
        ('requests = ["describes"]', "'describes' is not one of"),
        ("version = 3", "version: expected 1 or 2"),
        ('version = 1\ntrusted = ["*"]', "needs version = 2"),
        ('trusted = "everyone"', "trusted: expected a list"),
        ("min_count = ", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(unpooled.SettingsError, match=f"FEDERATED_POLICY.*{message}"):
        PolicyFile(str(tmp_path / "policy.toml"))


async def test_a_file_that_goes_bad_refuses_everything_until_it_is_fixed():
    async with cluster(SHARDS, policy=TRUSTING) as running:
        policy_setting(running.folder, "p2", {"min_cuont": 3})
        with pytest.raises(unpooled.SettingsError, match="p2: its policy file") as refusal:
            await running.data.schema()
        assert str(running.folder) not in str(refusal.value)
        policy_setting(running.folder, "p2", TRUSTING)
        assert (await running.data.schema()).rows == 300


def test_the_strictest_of_each_rule_holds():
    merged = Rules.strictest([Rules(base="open", min_count=50, max_levels=7), Rules(dominance=0.5)])
    assert (merged.base, merged.min_count, merged.max_levels, merged.dominance) == ("strict", 50, 7, 0.5)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (["open", "open", {"requests": ["describe"]}], "p2: .* not allow aggregate"),
        (["open", {"datasets": ["other"]}, "open"], "p1: .* dataset 'data'"),
        (["open", {"analysts": ["analyst"]}, "open"], "p1: .* without a certificate"),
        ([TRUSTING, {"trusted": ["analyst"]}, "open"], r'^p1: .* only the overview.*trusted = \["\*"\]'),
        ({"base": "open", "parties": ["p0", "p1"]}, "names other parties"),
    ],
)
async def test_a_refusal_names_the_party_and_the_key(policy, message):
    async with cluster(SHARDS, policy=policy) as running:
        for _ in range(2):
            with pytest.raises(unpooled.PolicyError, match=message):
                await running.data.count()


async def test_analysts_are_served_and_trusted_by_the_names_in_their_certificates():
    async with cluster(SHARDS, policy={"trusted": ["analyst"], "analysts": ["analyst"]}, tls=True) as running:
        assert await running.data.count() == 600
        policy_setting(running.folder, "p0", {"trusted": ["another"]})
        with pytest.raises(unpooled.PolicyError, match=r'p0: .*trusted = \["analyst"\]'):
            await running.data.count()
        policy_setting(running.folder, "p0", {"analysts": ["another"]})
        with pytest.raises(unpooled.PolicyError, match="does not serve the analyst 'analyst'"):
            await running.data.schema()


@pytest.mark.parametrize("rule", [{"closed_columns": ["B"]}, {"columns": ["a"]}])
@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_a_closed_column_gives_nothing(rule, split):
    parts = ["a,b\n1,2\n", "a,b\n3,4\n"] if split == "rows" else ["a\n1\n3\n", "b\n2\n4\n"]
    async with cluster(parts, split=split, policy=["open", {"base": "open", **rule}]) as running:
        data = running.data
        for nominal in ((), "b"):
            column = (await data.describe(nominal=nominal))["b"]
            assert {key for key, value in column.items() if value is not None} == {
                "type",
                "withheld",
                "rounded",
            }
            assert "p1 closes" in column["withheld"]["count"]
        questions = [data.sum(), data.sum(1)]
        if split == "rows":
            questions += [
                data.sum(columns="a", by="b"),
                data.sum(columns="a", where={"b": 2}),
                data.glm("a", "b"),
            ]
            assert "b" in (await data.cov()).withheld["a"] and (await data.histogram())["b"].withheld
        for question in questions:
            with pytest.raises(unpooled.PolicyError, match="p1 closes"):
                await question
        assert await data.sum(columns="a") == 4


async def test_a_misspelt_closed_column_is_refused():
    async with cluster(
        ["postcode\n1\n"], policy={"base": "open", "closed_columns": ["post_code"]}
    ) as running:
        with pytest.raises(unpooled.SettingsError, match="p0: its policy closes 'post_code'"):
            await running.data.describe()


async def test_a_list_of_the_trusted_holds_under_open_too_and_lists_take_a_star_and_any_kind():
    shards = ["x\n" + "".join(f"{row + rank / 3}\n" for row in range(99)) for rank in range(3)]
    policy = {"base": "open", "trusted": ["someone"], "analysts": ["*"], "requests": ["table1", "glm"]}
    async with cluster(shards, policy=policy) as running:
        found = await running.data.table1()
        assert found.provenance.overview_made and found.rows in (295, 300)
        with pytest.raises(unpooled.PolicyError, match="only the overview"):
            await running.data.table1(where={"x": 1})
