"""From four unlike hospitals' patients and admissions to a cohort, its Table 1 and a model. All is made up.

    python examples/cohort.py FOLDER [postgresql://user@host/database]

It needs unpooled[databases,pandas,sas]. It replaces two tables in that database, whose password it takes
from PGPASSWORD. With no address, SQLite stands in.
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat

import unpooled

SITES = {"north": 900, "south": 1400, "east": 500, "west": 700}
MG_PER_DL = 18  # of glucose, in one mmol/L

STAYS = """
    select id, sex, kind, glucose, admitted,
        date_sub('year', born, admitted) as age,
        discharged - admitted as stay,
        exists (
            select 1 from admissions later
            where later.id = a.id and later.admitted - a.discharged between 1 and 30
        ) as readmitted
    from admissions a join patients using (id)
"""


def hospital(people, seed):
    chance = np.random.default_rng(seed)

    def days(low, high, count):
        return pd.to_timedelta(chance.integers(low, high, count), "D")

    born = pd.Timestamp("1935-01-01") + days(0, 30_000, people)
    patients = pd.DataFrame(
        {"id": np.arange(people) + 1, "born": born, "sex": chance.choice(["f", "m"], people)}
    )
    rounds, who = [], pd.Series(pd.Timestamp("2021-01-01") + days(0, 700, people), patients.id)
    while len(who):
        glucose, stay = chance.gamma(9, 0.8, len(who)).round(1), days(1, 15, len(who))
        kind = chance.choice(["emergency", "planned"], len(who), p=[0.6, 0.4])
        columns = {"admitted": who, "discharged": who + stay, "kind": kind, "glucose": glucose}
        rounds.append(pd.DataFrame(columns).reset_index())
        who = (who + stay + days(1, 70, len(who)))[chance.random(len(who)) < 0.15 + glucose / 30]
    admissions = pd.concat(rounds, ignore_index=True)
    admissions.loc[chance.random(len(admissions)) < 0.05, "glucose"] = np.nan
    return {"patients": patients, "admissions": admissions}


def as_dates(table):
    return table.assign(**{name: table[name].dt.date for name in table.select_dtypes("datetime")})


def north(folder, name, table, _):
    """A spreadsheet's export: semicolons, decimal commas, the day first, and glucose in mg/dL."""
    source = f'path = "{name}.csv"\ndate_order = "dmy"\n'
    if "glucose" in table:
        table = table.assign(glucose=(table.glucose * MG_PER_DL).round(1))
        source += f'query = "select * replace (glucose / {MG_PER_DL} as glucose) from source"\n'
    table.to_csv(folder / f"{name}.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    return source


def south(folder, name, table, url):
    """A warehouse."""
    if url:
        import pyarrow
        from adbc_driver_postgresql import dbapi

        with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.adbc_ingest(f"example_{name}", pyarrow.table(as_dates(table)), mode="replace")
    else:
        with closing(sqlite3.connect(folder / "warehouse.db")) as connection:
            as_dates(table).to_sql(f"example_{name}", connection, if_exists="replace", index=False)
    return f'url = "{url or "sqlite:///warehouse.db"}"\nquery = "select * from example_{name}"\n'


def east(folder, name, table, _):
    """SAS, with names and codes of its own."""
    own = {"id": "PATNO", "born": "BRTHDT", "sex": "SEXN", "admitted": "ADMDT", "discharged": "DISDT"}
    columns = [f"{own.get(column, column)} as {column}" for column in table]
    if "sex" in table:
        table, columns[-1] = table.assign(sex=1 + (table.sex == "f")), "if(SEXN = 2, 'f', 'm') as sex"
    pyreadstat.write_xport(as_dates(table).rename(columns=own), folder / f"{name}.xpt")
    return f'path = "{name}.xpt"\nquery = "select {", ".join(columns)} from source"\n'


def west(folder, name, table, _):
    """Parquet, with a folder for each value of one column."""
    by = "kind" if "kind" in table else "sex"
    as_dates(table).to_parquet(folder / name, partition_cols=[by], existing_data_behavior="delete_matching")
    return f'path = "{name}"\n'


def write(folder, url=None):
    """Each site's tables, and each dataset's TOML files."""
    tables, sources = {}, {"patients": [], "admissions": []}
    for seed, save in enumerate([north, south, east, west]):
        (own := folder / save.__name__).mkdir(parents=True, exist_ok=True)
        tables[own.name] = hospital(SITES[own.name], seed)
        for name, table in tables[own.name].items():
            sources[name].append(path := own / f"{name}.toml")
            path.write_text('person = "id"\n' + save(own, name, table, url))
    return tables, sources


def study(sources):
    with unpooled.sync.local(sources, parties=list(SITES)) as federation:
        cohort = (
            federation.sql(STAYS)
            .filter("kind = 'emergency'", label="Emergency admissions")
            .filter("age >= 18", label="Adults")
            .derive(number="row_number() over (partition by id order by admitted)")
            .filter("number = 1", label="First such admission")
        )
        columns = ["age", "sex", "stay", "glucose"]
        fit = cohort.glm("readmitted", columns, family="binomial")
        return cohort.flow(), cohort.table1("readmitted", columns=columns), fit


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    print(*study(write(Path(sys.argv[1]), *sys.argv[2:])[1]), sep="\n\n")
