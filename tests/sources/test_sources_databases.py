"""PostgreSQL, SQLite and DuckDB, and when each is read again."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import duckdb
import pytest
from reading_helpers import Loaded, refusal

import unpooled
from cluster import cluster
from postgres import postgres
from unpooled_worker.pages import COLUMNS
from unpooled_worker.sources import Source
from unpooled_worker.storage.cache import CachedSource
from unpooled_worker.storage.engine import Engine

VISITS = (
    "create table visits (n integer, ward text); insert into visits values (1, 'A'), (2, 'B'), (null, 'A')"
)


@pytest.fixture(scope="module")
def running():
    with postgres() as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", running.password)
    running.run("drop schema public cascade; create schema public")
    return running


def toml(folder, url, query, **settings):
    settings |= {"url": url, "query": query}
    path = folder / "source.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return path


class Database:
    def __init__(self, kind, folder, server=None):
        self.kind, self.folder, self.server = kind, folder, server
        self.file = folder / "it's data" / "ward #1.db"
        self.file.parent.mkdir()
        self.url = server.url if server else f"{kind}:///{self.file.relative_to(folder)}"
        self.run(VISITS)

    def run(self, script):
        if self.server:
            return self.server.run(script)
        with closing((sqlite3 if self.kind == "sqlite" else duckdb).connect(self.file)) as connection:
            return (connection.executescript if self.kind == "sqlite" else connection.execute)(script)

    def source(self, query="select * from visits", **settings):
        return toml(self.folder, self.url, query, **settings)

    def files(self):
        return {path.name: path.read_bytes() for path in self.file.parent.iterdir()}


@pytest.fixture(params=["postgresql", "sqlite", "duckdb"])
def database(request, tmp_path):
    server = request.getfixturevalue("server") if request.param == "postgresql" else None
    return Database(request.param, tmp_path, server)


@contextmanager
def cached(path):
    with (
        closing(Engine(1)) as engine,
        closing(CachedSource(Source.at(path), path.parent / "cache", 100, engine)) as source,
    ):
        yield source


def unwatched(text, fraction):
    pass


def columns(loaded):
    return {column.name: column for column in loaded.table.columns}


@pytest.mark.parametrize("ending", ["", ";", " -- all of them", "; -- all of them\n\n"])
def test_a_query_gives_its_rows(database, ending):
    loaded = Loaded(
        database.source(f'select n, ward as "Ward; 100%" from visits order by n desc nulls last{ending}')
    )
    assert loaded.cells == {"n": [2, 1, None], "Ward; 100%": ["B", "A", "A"]}


def test_no_rows_and_columns_left_out(database):
    assert Loaded(database.source("select * from visits where n > 9")).cells == {"n": [], "ward": []}
    assert Loaded(database.source(leave_out=["n", "ward"])).table.rows == 3


def test_many_batches(database):
    query = "with recursive t(n) as (select 1 union all select n + 1 from t where n < 600) "
    query += "select 600 * a.n + b.n - 600 as n, 'x' as x from t a, t b order by 1"
    assert Loaded(database.source(query), block_values=10**5).cells["n"] == list(range(1, 360_001))


def test_nothing_is_written(database):
    before, copy = database.files(), database.file.with_name("copy")
    name = str(copy).replace("'", "''")
    if database.server:
        database.run("create sequence counter")
    for query in [
        "delete from visits returning n",
        "with gone as (delete from visits returning n) select * from gone",
        "select 1; delete from visits",
        "select nextval('counter')",
        f"attach '{name}' as other",
        f"vacuum into '{name}'",
        f"copy visits to '{name}'",
    ]:
        assert "the query" in str(refusal(database.source(query)))
    assert Loaded(database.source()).table.rows == 3 and database.files() == before


def test_what_the_database_says_stays_private(database):
    error = refusal(database.source("select hidden_word from visits"))
    assert str(error) == "source.toml: the query failed" and "hidden_word" in error.private


def test_a_column_that_cannot_be_read_fails_alone(database):
    odd = "x'00ff'" if database.kind == "sqlite" else "'infinity'::date, '-infinity'::timestamp as b"
    found = Loaded(database.source(f"select n, {odd} from visits")).table.columns
    assert not found[0].fault and all(column.fault for column in found[1:])


def test_a_stopping_worker_ends_its_query(database):
    endless = "with recursive t(n) as (select 1 union all select n from t) select count(*) from t"
    with cached(database.source(endless)) as source:
        calls = iter(range(5))
        with pytest.raises(unpooled.StorageError, match="stopping"):
            source.current(lambda *_: next(calls, None) is None and source.abandon())
    assert Loaded(database.source()).table.rows == 3
    if database.server:
        assert not database.server.rows(
            "select 1 from pg_stat_activity where query ~ 'recursiv[e]' and state = 'active'"
        )


def test_pandas_is_not_loaded(database):
    path = database.source("select *, 1.5 as x from visits")
    program = f"""
import sys
from unpooled_worker.sources import Source, read
read(Source.at({str(path)!r}), id, {{}}, block_values=100, threads=1)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_postgresql_types(server, tmp_path):
    server.run("create type mood as enum ('low'); create domain price as numeric(9, 3)")
    wanted = {
        "1.234::numeric(6, 3)": ("float", 1.234),
        "1.234::price": ("float", 1.234),
        "1e-30::numeric": ("float", 1e-30),
        "12.5::money": ("float", 12.5),
        "9007199254740993::numeric(20)": ("long", "9007199254740993"),
        "9007199254740993::bigint": ("long", "9007199254740993"),
        "7::smallint": ("integer", 7),
        "true": ("truth", "true"),
        "'low'::mood": ("text", "low"),
        "'007'::char(6)": ("text", "007"),
        "'250.0'::varchar": ("text", "250.0"),
        "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid": ("text", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        "date '2024-02-29'": ("date", "2024-02-29"),
        "timestamp '2024-02-29 12:00'": ("timestamp", "2024-02-29 12:00:00"),
        "timestamptz '2024-02-29 08:00+02'": ("timestamp", "2024-02-29 06:00:00"),
        "interval '3 days 1 second'": ("duration", 259_201),
        "time '10:30'": ("text", "10:30:00"),
    }
    query = "select " + ", ".join(f"{cell} as x{at}" for at, cell in enumerate(wanted))
    loaded = Loaded(
        toml(tmp_path, server.url, f"{query} union all select {', '.join(['null'] * len(wanted))}")
    )
    assert [(c.holds, loaded.cells[c.name][0]) for c in loaded.table.columns] == list(wanted.values())
    assert all(cells[1] is None for cells in loaded.cells.values())
    query = "select unnest(array['NaN', 'Infinity', 2.5]::numeric[]) as x, date '9999-12-31' as day"
    loaded = Loaded(toml(tmp_path, server.url, query))
    assert loaded.cells == {"x": [None, float("inf"), 2.5], "day": ["9999-12-31"] * 3}


def test_sqlite_cells_have_their_own_types(tmp_path):
    rows = "(1.125, '2024-02-29', 9007199254740993), ('2,5', null, 9007199254740992), (3, '', 1)"
    loaded = Loaded(Database("sqlite", tmp_path).source(f"values {rows}", names=["x", "day", "id"]))
    assert loaded.cells["x"] == [1.125, 2.5, 3] and loaded.cells["day"] == ["2024-02-29", None, None]
    assert loaded.cells["id"] == ["9007199254740993", "9007199254740992", "1"]


def test_stored_texts_are_not_merged(tmp_path):
    database, query = Database("sqlite", tmp_path), "values ('250.0'), ('250.00')"
    assert "row 2: two cells of text spell one number" in str(
        Loaded(database.source(query, names=["x"])).faults["x"]
    )


def test_duckdb_types(tmp_path):
    query = "select 1.234, sum(n), 'x'::enum('x'), timestamptz '2024-02-29 08:00+02', interval 3 day"
    loaded = Loaded(Database("duckdb", tmp_path).source(f"{query}, [1] f from visits"))
    assert [cells[0] for cells in loaded.cells.values()] == [1.234, 3, "x", "2024-02-29 06:00:00", 259_200]
    assert columns(loaded)["f"].fault


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_a_file_is_found_but_never_made(tmp_path, kind):
    database = Database(kind, tmp_path)
    assert Loaded(toml(tmp_path, f"{kind}:///{database.file}", "select * from visits")).table.rows == 3
    assert "no such file" in str(refusal(toml(tmp_path, f"{kind}:///absent.db", "select 1")))
    assert not (tmp_path / "absent.db").exists()
    database.file.write_text("no database\n" * 1000)
    assert "cannot connect" in str(refusal(database.source()))


def test_sqlite_with_a_write_ahead_log(tmp_path):
    database = Database("sqlite", tmp_path)
    database.run("pragma journal_mode = wal")
    before = database.files()
    with cached(database.source()) as source:
        assert source.current(unwatched).table.rows == 3 and database.files() == before
        with closing(sqlite3.connect(database.file)) as writer:
            writer.executescript("insert into visits values (4, 'C')")
            assert (shard := source.current(unwatched)).table.rows == 4
            assert source.current(unwatched) is shard
            (tmp_path / "backup").mkdir()
            copy = Database("sqlite", tmp_path / "backup")
            for ending in "", "-wal":
                shutil.copy(f"{database.file}{ending}", f"{copy.file}{ending}")
    before = copy.files()
    assert Loaded(copy.source()).table.rows == 4 and copy.files() == before


def test_duckdb_with_a_writer_and_the_log_that_it_leaves(tmp_path):
    database = Database("duckdb", tmp_path)
    program = f"""
import duckdb, os
connection = duckdb.connect({str(database.file)!r})
connection.execute("insert into visits values (4, 'C')")
print(flush=True), input(), os._exit(0)
"""
    with cached(database.source()) as source:
        assert source.current(unwatched).table.rows == 3
        with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1) as writer:
            writer.stdout.readline()
            with pytest.raises(unpooled.DataError, match="another program has it open"):
                source.current(unwatched)
            writer.communicate(b"\n")
        before = database.files()
        assert source.current(unwatched).table.rows == 4 and database.files() == before


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@localhost/db",
        "postgresql://me:hunter2/#@localhost/db",
        "postgresql://me@localhost/db?password=hunter2",
        "postgresql://me@localhost/db?sslmode=require&pass%77ord=hunter2",
        "host=localhost password=hunter2",
        "mysql://hunter2/db",
        "sqlite://hunter2",
    ],
)
def test_a_wrong_url_is_refused_and_not_quoted(tmp_path, url):
    with pytest.raises(unpooled.SettingsError, match=r"url: .*must") as caught:
        Source.at(toml(tmp_path, url, "select 1"))
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


def test_the_password(server, tmp_path, monkeypatch):
    server.run(VISITS)
    path = toml(tmp_path, server.url, "select * from visits", password_variable="WARD_PASSWORD")
    assert "is not set" in str(refusal(path))
    monkeypatch.setenv("WARD_PASSWORD", "hunter2")
    error = refusal(path)
    assert str(error) == "source.toml: the database refused the login" and error.passing
    for tail in "?x=%zz", "?nonsense", "[":
        error = refusal(
            toml(
                tmp_path,
                server.url.replace("127", "[127") + tail,
                "select 1",
                password_variable="WARD_PASSWORD",
            )
        )
        assert "hunter2" not in f"{error} {error.private} {error.__context__}"
    monkeypatch.setenv("WARD_PASSWORD", server.password)
    monkeypatch.setenv("PGPASSWORD", "wrong")
    with cached(
        toml(tmp_path, server.url, "select * from visits", password_variable="WARD_PASSWORD")
    ) as source:
        assert source.current(unwatched).table.rows == 3
    assert not any(b"s3cr" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_server_that_never_answers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=2"
        error = refusal(toml(tmp_path, url, "select 1"))
    assert str(error) == "source.toml: cannot connect to the database" and error.passing
    assert "timeout" in error.private


def test_a_query_that_waits_is_given_up(server, tmp_path, monkeypatch):
    server.run(VISITS)
    monkeypatch.setattr("unpooled_worker.sources.drivers.LOCK_SECONDS", 0.1)
    with server.connect() as other, other.cursor() as cursor:
        cursor.executescript("begin; lock table visits")
        assert "lock timeout" in refusal(toml(tmp_path, server.url, "select * from visits")).private
    monkeypatch.setattr("unpooled_worker.sources.drivers.BUSY_SECONDS", 0.5)
    assert "sent nothing" in str(refusal(toml(tmp_path, server.url, "select pg_sleep(100)")))


def test_a_connection_lost_halfway_gives_no_short_table(server, tmp_path):
    query = (
        "select n, n = 500000 and pg_terminate_backend(pg_backend_pid()) from generate_series(1, 600000) n"
    )
    assert "the query failed" in str(refusal(toml(tmp_path, server.url, query), block_values=10**5))


def test_a_server_is_read_at_the_start_and_after_refresh_minutes(server, tmp_path):
    database = Database("postgresql", tmp_path, server)

    def let_pass(minutes):
        (snapshot,) = tmp_path.glob("cache/pages/*/snapshot")
        os.utime(snapshot, (snapshot.stat().st_mtime - 60 * minutes,) * 2)

    with cached(path := database.source("select * from visits order by n")) as source:
        first = source.current(unwatched)
        (first.pages.folder / "boost-checkpoint-1").mkdir()
        let_pass(61)
        assert (again := source.current(unwatched)) is not first and again.version == first.version
        assert (again.pages.folder / "boost-checkpoint-1").exists()
        database.run("insert into visits values (4, 'C')")
        let_pass(59)
        assert source.current(unwatched) is again
        let_pass(2)
        assert (later := source.current(unwatched)).table.rows == 4 and later.version != first.version
        assert not (later.pages.folder / "boost-checkpoint-1").exists()
        database.run("insert into visits values (5, 'C')")
        with cached(path) as other:
            assert other.current(unwatched).table.rows == 5
            assert source.current(unwatched).pages.folder == other.current(unwatched).pages.folder
    with cached(database.source(refresh_minutes=0)) as source:
        assert source.current(unwatched).table.rows == 5
        database.run("delete from visits where n = 5")
        assert source.current(unwatched).table.rows == 4


def test_lost_pages_are_not_patched_with_other_rows(database):
    with cached(database.source()) as source:
        shard = source.current(unwatched)
        (shard.pages.folder / "columns.000000").unlink()
        with pytest.raises(unpooled.StorageError, match="ask again"):
            list(shard.pages.map(COLUMNS, id, watch=unwatched))
        assert list(
            source.current(unwatched).pages.map(COLUMNS, lambda page: page.rows, watch=unwatched)
        ) == [3]
        shutil.rmtree(database.folder / "cache")
        assert list(
            source.current(unwatched).pages.map(COLUMNS, lambda page: page.rows, watch=unwatched)
        ) == [3]


async def test_a_worker_serves_a_database_once_its_table_is_there(database):
    async with cluster([database.source("select n from later"), "n\n10\n"]) as federation:
        with pytest.raises(unpooled.DataError, match="the query failed"):
            await federation.data.sum()
        database.run("create table later as select * from visits")
        assert await federation.data.sum() == 13
