"""A party's own query over its files."""

import json
from contextlib import nullcontext

import pytest
from reading_helpers import describe, save

from cluster import cluster
from unpooled import DataError
from unpooled_worker.cli.inspection import inspect
from unpooled_worker.sources import Source
from unpooled_worker.tables.survey import survey

PATIENTS = "Nr;Geboren;Aufnahme;Geschlecht;CRP;Glukose\n"
PATIENTS += "1;31.01.1950;30.01.2020;w;<5;90,0\n2;01.06.1980;01.06.2020;m;12;180,0\n"


def shown(capsys, path):
    inspect(path, format="json")
    found = json.loads(capsys.readouterr().out)
    return {name: c.get("first_labels") or [c["min"], c["max"]] for name, c in found["columns"].items()}


def test_renaming_recoding_units_and_age(tmp_path, capsys):
    query = """select nr as id, date_sub('year', geboren, aufnahme) as age,
        if(geschlecht = 'w', 'f', 'm') as sex, glukose / 18 as glucose,
        replace(crp, '<5', '2.5')::double as crp from source"""
    path = describe(save(tmp_path, PATIENTS), query=query, person="id", types={"age": "ordinal"})
    found = shown(capsys, path)
    assert sorted(found.pop("sex")) == ["f", "m"]
    assert found == {"id": [1, 2], "age": [40, 69], "glucose": [5, 10], "crp": [2.5, 12]}


@pytest.mark.parametrize(
    "other", ["'labs.csv' labs", "'labs.toml'", "read_csv('labs.csv') labs", "'l*.csv' labs"]
)
async def test_it_joins_files_and_follows_each(tmp_path, other):
    save(tmp_path, 'path = "labs.csv"', "labs.toml")
    labs = save(tmp_path, "nr,value\n1,3\n1,4\n", "labs.csv")
    query = f"select geboren, labs.value from data join {other} on data.nr = labs.nr"
    async with cluster([describe(save(tmp_path, PATIENTS), query=query)]) as running:
        assert await running.data.sum() == 7
        labs.write_text("nr,value\n2,9\n")
        assert await running.data.sum() == 9


@pytest.mark.parametrize(
    ("query", "faulty"),
    [
        ("select id, adm, w from source", ["adm"]),
        ("select * rename (adm as admitted) from source", ["admitted"]),
        ("select id, columns('ad.*') as admitted from source", ["admitted"]),
        ("select a, b is null as c from source t(a, b)", ["c"]),
        ("select count(*) as n from source", []),
        ("select distinct * from source", None),
        ("select id from source join 'data.csv' using (id, adm)", None),
        ("select id, year(adm) from source", None),
    ],
)
def test_what_depends_on_a_faulty_column_has_its_fault(tmp_path, query, faulty):
    (tmp_path / "source").mkdir()  # a plain name is `path` all the same
    source = Source.at(describe(save(tmp_path, "id,adm,w\n1,01/02/2024,5\n1,03/04/2024,5\n"), query=query))
    with pytest.raises(DataError, match="date_order") if faulty is None else nullcontext():
        columns = survey(source, 1, lambda _: None)["columns"]
        assert [name for name, column in columns.items() if "date_order" in column.get("fault", "")] == faulty


@pytest.mark.parametrize(
    ("stated", "said"),
    [
        ({"query": "select crp::double from data"}, "its query failed"),
        ({"query": "selec '<5'"}, "one valid SELECT"),
        ({"query": "copy data to 'out.csv'"}, "one valid SELECT"),
        ({"query": "select * from data"}, "column 'CRP', line"),
        ({"query": "select * from data, labs"}, "the table 'labs' is not `path`"),
        ({"query": "select * from 'gone.csv'"}, "gone.csv: no such file"),
        ({"query": "select nr from data", "leave_out": ["nmae"]}, "have a column 'nmae'"),
        ({"query": "select nr id from data", "column_missing": {"id": [9]}}, "names the column 'id'"),
        ({"query": "select 'infinity'::date d"}, "a date is infinite"),
        ({"query": "select nr from data", "person": "id"}, "person names the column 'id'"),
        ({"query": "select nullif(nr, 2) nr from data", "person": "nr"}, "row 2: the person's id is missing"),
    ],
)
def test_faults(tmp_path, stated, said):
    with pytest.raises(DataError, match=said) as caught:
        inspect(describe(save(tmp_path, PATIENTS), **stated))
    assert "<5" not in str(caught.value) and len([*tmp_path.iterdir()]) == 2
