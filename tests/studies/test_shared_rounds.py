"""A round costs a round trip between cities, so their number is part of the product."""

from study_helpers import patients, results_of, spread

from cluster import TRUSTING, cluster
from unpooled import Study

TABLE = patients()


def rounds(running):
    total = sum(cost.rounds for cost in running.federation.stats.values())
    running.federation.stats.clear()
    return total


async def test_the_rounds_of_a_table_1_and_a_cross_table():
    async with cluster(spread(TABLE), policy=TRUSTING) as running:
        await running.data.schema()
        rounds(running)
        await running.data.table1("arm", columns=["age", "income", "died"], median="age")
        assert 0 < rounds(running) <= 14
        await running.data.crosstab("arm", "died")
        assert 0 < rounds(running) <= 6


async def test_a_study_side_by_side_gives_what_it_gives_one_by_one(monkeypatch):
    study = Study("Together", "A test")
    study.analysis("baseline", "table1", "data", by="arm", columns=["age", "income"])
    study.analysis("near", "glm", "data", formula="income ~ gappy")  # all but three of the same people
    study.analysis("risk", "glm", "data", formula="died ~ arm + age", family="binomial")
    study.analysis("cross", "crosstab", "data", row="arm", column="died")
    shards, found = spread(TABLE.assign(gappy=TABLE.x.mask(TABLE.index < 3))), []
    for most in (32, 1):
        monkeypatch.setattr("unpooled.study.plan.MAX_BATCH", most)
        async with cluster(shards, policy="strict") as running:
            results = await results_of(running, study)
            events = [entry["event"] for entry in running.audit(0)]
        assert ("prepared" in events) == (most > 1) and results["near"].rounded
        found.append({name: results[name].to_dict() for name in ("baseline", "near", "risk", "cross")})
    assert found[0] == found[1]
