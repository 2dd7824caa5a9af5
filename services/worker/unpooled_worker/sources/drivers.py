"""A query's result in PostgreSQL, SQLite or DuckDB, streamed over a connection that cannot write."""

import os
import re
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, Queue
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
lazy import duckdb

from unpooled.protocol.errors import DataError, UnpooledError
from unpooled.settings import BUSY_SECONDS

from .arrays import batch_of, matches, strings, to_numpy
from .cells import EXACT_INTEGERS, column_of, numbers_or_text, only
from .dense import DenseTable
from .job import Job
from .urls import split_url

CONNECT_SECONDS = 10
LOCK_SECONDS = 30
_BATCH_CELLS = 2**18
_LAST_SEMICOLON = re.compile(r";(\s|;|--[^\n']*(?=\n|$))*\Z")
_LOGIN = re.compile(
    r"authentication|password|pg_hba|role .* (does not exist|not permitted)|permission denied for"
)
_HELD = re.compile(r"Could not set lock|database is locked")


@dataclass
class _Reading:
    """What a driver shares with the thread that waits for it."""

    job: Job
    file: Path
    stack: ExitStack
    cancel: Callable[[], None] | None = None  # set once it is connected
    password: str = ""

    @property
    def query(self) -> str:
        return self.job.source.query or ""


# A driver yields the names, then for each batch its length and columns. None stands for a column of bytes.
Driver = Callable[[_Reading], Iterator[list[Any]]]


def read_query(job: Job, file: Path, table: DenseTable) -> None:
    kind = split_url(job.source.url or "")[0]
    job.note("format", kind)
    driver = {"postgresql": _postgresql, "sqlite": _sqlite, "duckdb": _duckdb}[kind]
    with ExitStack() as stack:
        results = _attended(_Reading(job, file, ExitStack()), driver, stack)
        if not (header := next(results)):
            raise job.error("the query gives no columns; it must be a SELECT")
        kept, first = table.begin(job, header, len(header)), 1
        for rows, *columns in results:
            usable = []
            for at, name in zip(kept, table.names, strict=True):
                if columns[at] is None:
                    table.refuse(name, job.error("it holds bytes; convert it in the query", column=name))
                usable.append(pa.nulls(rows) if columns[at] is None else columns[at])
            table.add(batch_of(usable, rows), np.arange(first, first + rows))
            first += rows


def _attended(session: _Reading, driver: Driver, outer: ExitStack) -> Iterator[list[Any]]:
    """Run the driver in a thread of its own, since a call that waits for a database cannot be left."""
    job, stopped = session.job, threading.Event()
    results: Queue[list[Any] | BaseException | None] = Queue(1)

    def run() -> None:
        last: BaseException | None = None
        try:
            with session.stack:
                for result in driver(session):
                    if not stopped.is_set():
                        results.put(result)
                    if stopped.is_set():
                        break
        except Exception as error:  # each driver has its own classes, and Arrow's too
            last = error if isinstance(error, UnpooledError | MemoryError) else _failure(session, error)
        if not stopped.is_set():
            results.put(last)

    def cancel() -> None:
        while reader.is_alive():  # one that comes between two statements is lost
            with suppress(Exception):
                (session.cancel or bool)()
            reader.join(0.5)

    def stop() -> None:
        stopped.set()
        with suppress(Empty):
            results.get_nowait()
        reader.join(0.1)
        if reader.is_alive():  # a server that does not answer blocks the cancelling too
            (canceller := threading.Thread(target=cancel, name="database", daemon=True)).start()
            canceller.join(1)

    (reader := threading.Thread(target=run, name="database", daemon=True)).start()
    outer.callback(stop)
    heard = time.monotonic()
    while True:
        job.progress(0.0)  # raises once the worker stops
        try:
            result = results.get(timeout=0.2)
        except Empty:
            if time.monotonic() - heard > BUSY_SECONDS:
                raise _passing(job.error(f"the database sent nothing for {BUSY_SECONDS:g} s")) from None
            continue
        if result is None:
            return
        if isinstance(result, BaseException):
            raise result
        yield result
        heard = time.monotonic()


def _passing(error: DataError) -> DataError:
    error.passing = True
    return error


def _failure(session: _Reading, error: Exception) -> DataError:
    """The database's own words may quote a cell or a host, so they stay at the party."""
    said = str(error)
    for secret in filter(None, (session.password, quote(session.password, safe=""))):
        said = said.replace(secret, "***")
    said = " ".join(said.rpartition("[libpq]")[2].split())
    if session.cancel:
        cause = "the query failed"
    elif _LOGIN.search(said):
        cause = "the database refused the login"
    else:
        cause = "cannot connect to the database" + "; another program has it open" * bool(_HELD.search(said))
    # Even a query may fail for a lock, a grant or a restart, which no file's time would show to be over.
    return _passing(session.job.error(cause, private=said))


def _batch_rows(width: int) -> int:
    return max(16, _BATCH_CELLS // max(width, 4))


_AS_THEY_ARE = {
    *("smallint", "integer", "bigint", "real", "double precision", "boolean"),
    *("time without time zone", "interval"),
}
_DATES = {"date", "timestamp without time zone", "timestamp with time zone"}
_NUMERIC = {"numeric", "money"}


def _postgresql(session: _Reading) -> Iterator[list[Any]]:
    # Not through its DB-API, which loads pandas.
    driver = session.job.library("adbc_driver_postgresql", "databases")
    adbc, enter = session.job.library("adbc_driver_manager", "databases"), session.stack.enter_context
    connection = enter(adbc.AdbcConnection(enter(driver.connect(_postgresql_url(session)))))
    statement = enter(adbc.AdbcStatement(connection))
    statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(8 * _BATCH_CELLS)})
    session.cancel = connection.cancel

    def run(sql: str) -> pa.RecordBatchReader:
        statement.set_sql_query(sql)
        return enter(pa.RecordBatchReader.from_stream(statement.execute_query()[0]))

    for setting in "begin read only", f"set local lock_timeout = '{LOCK_SECONDS}s'":
        statement.set_sql_query(setting)
        statement.execute_update()
    query = f"(\n{_LAST_SEMICOLON.sub('', session.query)}\n)"
    header = run(f"select * from {query} q limit 0").read_all().schema.names
    yield header
    # The driver gives money in cents, wraps infinite dates around, and leaves rarer types as bytes,
    # so the server converts them. With coalesce, a domain has its base type.
    names = [f"c{at}" for at in range(len(header))]
    query += f" q({', '.join(names)})"
    kinds = ", ".join(f"pg_typeof(coalesce({name}, null))::text as {name}" for name in names)
    found = run(f"select {kinds} from (select) one left join (select * from {query} limit 0) q on true")
    types = [column[0].as_py() for column in found.read_all().columns]
    for batch in run(f"select {', '.join(map(_converted, names, types, strict=False))} from {query}"):
        columns = zip(batch.columns, types, strict=True)
        yield [len(batch), *(_numeric(column) if kind in _NUMERIC else column for column, kind in columns)]


def _postgresql_url(session: _Reading) -> str:
    """With our settings first, so that the party's own win."""
    job = session.job
    settings = {
        "connect_timeout": str(CONNECT_SECONDS),
        "keepalives_idle": "30",  # with the next two, a lost host is noticed in a minute
        "keepalives_interval": "10",
        "keepalives_count": "3",
        "client_encoding": "UTF8",
        "fallback_application_name": "unpooled",
    }
    variable = job.source.password_variable
    if variable and variable not in os.environ:  # not quoted, as it may be the password by mistake
        raise _passing(job.error("the environment variable that password_variable names is not set"))
    if password := os.environ.get(variable or "PGPASSWORD"):
        settings["password"] = session.password = password
    place, _, stated = split_url(job.source.url or "")[1].partition("?")
    ours = [f"{key}={quote(value, safe='')}" for key, value in settings.items()]
    return f"postgresql://{place}?{'&'.join(filter(None, [*ours, stated]))}"


def _converted(name: str, kind: str) -> str:
    if kind in _DATES:  # one that the driver can carry, and that is then refused
        far = "'20000-01-01'"
        return f"case when not isfinite({name}) or {name} > {far} then {far} else {name} end"
    return name if kind in _AS_THEY_ARE else f"{name}::numeric::text" if kind in _NUMERIC else f"{name}::text"


def _numeric(digits: pa.Array) -> pa.Array:
    """The nearest doubles, but for whole numbers that would collide as doubles, as long ids do."""
    numbers = digits.cast(pa.float64())
    digits = digits.fill_null(strings(["0"])[0])
    long = matches(digits, r"-?\d{16,}")
    if long.any():
        long = long & (np.abs(to_numpy(digits.cast(pa.float64()))) >= EXACT_INTEGERS)
    return numbers_or_text(only(numbers, ~long), only(digits, long)) if long.any() else numbers


# Closing any handle of a file drops all of this process's locks on it, and so another reading's.
_SQLITE = threading.Lock()


def _sqlite(session: _Reading) -> Iterator[list[Any]]:
    session.stack.enter_context(_SQLITE)
    file = session.file
    before, options = file.stat(), _sqlite_options(file)
    connection = sqlite3.connect(f"{file.as_uri()}?mode=ro{options}", timeout=LOCK_SECONDS, uri=True)
    session.stack.enter_context(closing(connection))
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH and VACUUM INTO make files
    if "unix-none" in options:
        connection.execute("pragma locking_mode = exclusive")
    connection.execute("pragma schema_version")  # the first to open the file
    session.cancel = connection.interrupt
    cursor = connection.execute(session.query)
    yield [column[0] for column in cursor.description or ()]
    while rows := cursor.fetchmany(_batch_rows(len(cursor.description))):
        columns = zip(*rows, strict=True)
        yield [len(rows), *(None if bytes in map(type, cells) else column_of(cells) for cells in columns)]
    if options and file.stat().st_mtime_ns != before.st_mtime_ns:
        raise _passing(session.job.error("the database changed while it was being read; ask again"))


def _sqlite_options(file: Path) -> str:
    """Even to read, SQLite makes a log and its index beside a file in WAL mode, unless it takes no locks."""
    if os.path.exists(f"{file}-wal"):
        return "" if os.path.exists(f"{file}-shm") or os.name != "posix" else "&vfs=unix-none"
    with file.open("rb") as start:
        return "&immutable=1" if start.read(20)[18:] == b"\2\2" else ""


def _duckdb(session: _Reading) -> Iterator[list[Any]]:
    job = session.job
    settings: dict[str, Any] = {
        "threads": job.threads,
        "memory_limit": f"{max(2**28, 256 * job.block_values)}B",
        "temp_directory": session.stack.enter_context(tempfile.TemporaryDirectory(dir=job.scratch)),
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
    }
    # Attached, since two connections to a file by its name would have to share their settings.
    connection = session.stack.enter_context(duckdb.connect(config=settings))
    file = str(session.file).replace("'", "''")
    connection.execute(f"attach '{file}' (type duckdb, read_only)")
    ((name,),) = connection.execute("select database_name from duckdb_databases() where readonly").fetchall()
    connection.execute('use "{}"'.format(name.replace('"', '""')))
    # Other files could change unseen.
    connection.execute(
        "set TimeZone = 'UTC'; set enable_external_access = false; set enable_progress_bar = false"
    )
    session.cancel = connection.interrupt
    if [part.type for part in connection.extract_statements(session.query)] != [duckdb.StatementType.SELECT]:
        raise job.error("the query must be one SELECT")
    result = connection.sql(session.query)
    yield result.columns
    for batch in session.stack.enter_context(result.to_arrow_reader(_batch_rows(len(result.columns)))):
        columns = (c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns)
        yield [len(batch), *columns]
