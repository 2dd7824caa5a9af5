"""A view gives what DuckDB gives on the pooled tables."""

import asyncio

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from view_helpers import check_description, hospital, pooled, serving

from unpooled import UsageError

SOUND = [
    "select * from visits",
    "from Visits select cost, ward where urgent; -- a remark",
    "select * from visits qualify row_number() over (partition by id order by seen) = 1",
    "select * from visits join patients using (id)",
    "select * from visits natural join patients",
    "select * from visits v join patients p on v.id = p.id and p.sex = 'f'",
    "select v.cost, p.* from visits v, patients p where p.id = v.id",
    "select p.id, count(v.id) n, sum(cost) total, max(seen) as last from patients p left join visits v on p.id = v.id group by p.id",
    "select id, sum(ward) wards, bool_or(urgent) ever from visits group by all having count(*) > 1",
    "select id as who, code, avg(cost) a from visits group by 1, 2",
    "select count(*) n from visits group by id",
    "select kg, cost from patients full join visits using (id)",
    "select * from patients anti join visits using (id)",
    "select * from patients p semi join visits v on v.id = p.id and v.urgent",
    "select * from patients where id in (select id from visits where cost > 1500)",
    "select * from patients where id not in (select id from visits group by id having count(*) > 2)",
    "select * from visits where (id, seen) in (select id, min(seen) from visits group by id)",
    "select sex, exists (select 1 from visits v where v.id = p.id and urgent) e from patients p",
    "select (select cost from visits v where v.id = patients.id order by seen limit 1) c from patients",
    "select sex, n from patients p, lateral (select count(*) n from visits v where v.id = p.id)",
    "select seen - lag(seen) over w gap, sum(cost) over w so_far from visits window w as (partition by id order by seen)",
    "select a.cost, b.cost before from visits a asof left join visits b on a.id = b.id and a.seen > b.seen",
    "select distinct id, ward from visits",
    "select distinct on (id) cost from visits order by id, seen desc",
    "select id, cost x from visits union all select id, kg from patients",
    "select id, ward from visits union all by name select kg, id from patients",
    "select id, ward from visits where urgent except select id, ward from visits where not urgent",
    "select id, ward from visits union select id, 1 from patients",
    "select cost, name from visits left join (values ('250', 'a'), ('I21', 'b')) k(code, name) using (code)",
    "with k(code) as (values ('0420')) select * from visits where code in (select code from k)",
    "with visits as (select * from visits where urgent) select ward from visits",
    "select cost * k x from visits, range(3) r(k)",
    "select unnest([cost, ward]) x from visits",
    "select * exclude (seen) replace (cost / 2 as cost) rename (ward as w) from visits",
    "select columns('^(c|w)') from visits",
    "select columns('o') from visits",
    "select a, b from (select id, cost, ward from visits) t(id, a, b)",
    "pivot (select id, ward, cost from visits) on ward in (1, 2) using sum(cost)",
    "pivot visits on ward in (1, 2) using count(*) group by id",
    "unpivot (select id, cost, cost * 2 twice from visits) on cost, twice into name what value x",
    "select a.cost, b.ward from visits a join visits b using (visit)",
    "select max(cost) m from visits group by visit",
    "select date_sub('year', born, seen::date) age, seen::date - born as days, cost::decimal(9, 2) c from visits join patients using (id)",
    "select cost, '' as nothing, null as void, ward * 9007199254740993 % 7 as big from visits",
    "select cost.round(1).abs() c, visits.code.lower() k from visits where code.upper() <> 'I21'",
    "select count(*) n from patients p full join visits v on v.id = p.id group by coalesce(p.id, v.id)",
    "select ward, count(*) filter (where id > 0) n from visits group by grouping sets ((id, ward), (id))",
    "select cost from visits v join patients p on v.id is not distinct from p.id",
    "select kg from visits v join patients p on (v.id, v.ward) = (p.id, 1)",
    "with recursive r as (select id, 1 n from patients union all select id, n + 1 from r where n < 3) select * from r",
]
MIXING = [
    "select cost - avg(cost) over () from visits",
    "select rank() over (partition by ward order by cost) from visits",
    "select * from visits limit 5",
    "select * from (select * from visits order by cost limit 5) where urgent",
    "select avg(cost) from visits",
    "select geomean(cost) from visits having count(*) > 0",
    "select ward, avg(cost) from visits group by ward",
    "select id, count(*) from visits group by rollup (id)",
    "select id // 2, count(*) from visits group by all",
    "select v.id, count(*) from patients p left join visits v on p.id = v.id group by v.id",
    "select count(*) from patients p left join visits v on p.id = v.id group by coalesce(v.id, v.id)",
    "select count(*) from (select id from visits group by grouping sets ((id), (visit))) group by id",
    "select count(*) from (select visit from visits group by grouping sets ((id, visit), (id))) group by visit",
    "select count(*) from visits group by try_cast(id as integer)",
    "select distinct on (id) ward as id from visits",
    "select distinct ward from visits",
    "select ward from visits union select ward from visits",
    "select * from visits a join visits b on a.seen::date = b.seen::date",
    "select * from visits a join visits b using (ward)",
    "select * from visits a join patients b on a.id = b.id + 1",
    "select * from visits a join patients b on a.id = b.id or a.urgent",
    "select * from visits a left join patients b on true where a.id = a.id",
    "select * from visits, patients",
    "select * from visits positional join patients",
    "select * from visits where cost > (select avg(cost) from visits)",
    "select * from visits where ward in (select ward from visits where urgent)",
    "select * from visits where id in (select max(id) from visits)",
    "select * from visits v where exists (select 1 from patients where id = id)",
    "select * from visits v where exists (select 1 from patients p, visits w where p.id = v.id)",
    "select * from (values (1), (9)) k(ward) left join visits using (ward)",
    "select max(cost) from (select id % 7 as id, cost from visits) group by id",
    "select max(cost) from (select * replace (ward as id) from visits) group by id",
    "select max(cost) from (select ward, cost from visits) t(id, cost) group by id",
    "pivot (select urgent, ward, cost from visits) on ward in (1, 2) using sum(cost)",
]


async def test_sound_queries():
    tables = hospital()
    async with serving(tables, page_values=500) as running:
        for sql in SOUND:
            try:
                check_description(await running.federation.sql(sql).describe(), pooled(sql, tables))
            except Exception as error:
                raise AssertionError(sql) from error


async def test_queries_that_mix_people_are_refused():
    async with serving(hospital()) as running:
        for sql in MIXING:
            with pytest.raises(UsageError, match="would mix different people's rows"):
                await running.federation.sql(sql).describe()
                pytest.fail(sql)


CONDITIONS = [
    "cost > 700",
    "kg is null or ward < 3",
    "code like '250%'",
    "seen < date '2020-07-01'",
    "not urgent",
]
VALUES = [
    "cost / ward",
    "year(seen) - year(born)",
    "rank() over (partition by id order by seen)",
    "upper(sex) || code",
]
BASES = [f"select * from visits {kind} join patients using (id)" for kind in ("", "left", "right")]


JOINED = {name: f"(select {name} from patients p where p.id = visits.id)" for name in ("born", "sex", "kg")}


@example(1, 3, 40, None, [CONDITIONS[0], VALUES[2], CONDITIONS[1]], [])
@settings(max_examples=6)
@given(
    st.integers(0, 1000),
    st.integers(1, 4),
    st.sampled_from([3, 40]),
    st.sampled_from([*BASES, None]),
    st.lists(st.sampled_from(CONDITIONS + VALUES), min_size=1, max_size=4),
    st.lists(st.sampled_from(SOUND), min_size=3, max_size=3),
)
def test_any_split_by_person(seed, parties, people, base, steps, others):
    async def check():
        tables = hospital(seed, people)
        async with serving(tables, parties, seed, page_values=200) as running:
            visits = await running.federation.dataset("visits")
            view = running.federation.sql(base) if base else visits.derive(**JOINED)
            sql = base or f"select *, {', '.join(f'{v} as {k}' for k, v in JOINED.items())} from visits"
            for at, step in enumerate(steps):
                view = view.filter(step) if step in CONDITIONS else view.derive(**{f"x{at}": step})
                sql = f"from ({sql}) " + (
                    f"where {step}" if step in CONDITIONS else f"select *, {step} x{at}"
                )
            check_description(found := await view.describe(), expected := pooled(sql, tables))
            assert found.people == len(expected["id"].unique())
            for sql in others:
                check_description(await running.federation.sql(sql).describe(), pooled(sql, tables))

    asyncio.run(check())
