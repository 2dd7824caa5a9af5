"""The process that plans and runs views. It reads an order a line, and answers each with a line.

Tables come and go as Arrow files that this program opens. DuckDB itself can reach no file and no network.
"""

import json
import os
import re
import sys
from contextlib import suppress
from typing import Any, cast

sys.modules.update(dict.fromkeys(["numpy", "pandas"]))  # type: ignore[arg-type]  # they would triple the start

import duckdb  # noqa: E402
import pyarrow as pa  # noqa: E402

from unpooled.protocol.errors import DataError, LimitError, UnpooledError, UsageError, name_of  # noqa: E402
from unpooled.protocol.syntax import as_sql, parsed, quoted  # noqa: E402

from .lineage import Traced  # noqa: E402
from .locality import Locality  # noqa: E402
from .nodes import PERSON, outside_subqueries  # noqa: E402

_BATCH_ROWS = 2**16
_PROGRAM_BYTES = 1 << 30  # of address space that is set aside, and mostly never touched
_GUARDS = """
set threads = 1; set TimeZone = 'UTC'; set temp_directory = ''; set python_enable_replacements = false;
set autoinstall_known_extensions = false; set autoload_known_extensions = false;
set memory_limit = '{memory}B'; set enable_external_access = false; set lock_configuration = true
"""
_CAUSES = {
    duckdb.ConversionException: "a value cannot be converted to another type; try_cast gives NULL for those",
    duckdb.OutOfRangeException: "a number is out of range, as in an overflow or the logarithm of 0",
}


class Stream:
    """DuckDB scans this without the parts of pyarrow that load pandas."""

    def __init__(self, path: str) -> None:
        self._table = pa.ipc.open_stream(pa.memory_map(path)).read_all()
        self.names: list[str] = self._table.column_names[:-1]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__()

    def __arrow_c_schema__(self) -> object:
        return self._table.schema.__arrow_c_schema__()


def _relation(sql: str) -> duckdb.DuckDBPyRelation:
    return cast(duckdb.DuckDBPyRelation, duckdb.sql(sql))


def _composed(order: dict[str, Any]) -> str:
    """The query, its steps and the tables that it names as one SELECT."""
    named: list[str] = []
    for table in [*order["named"], order]:
        opening = f"with {', '.join(named)} " * bool(named)
        sql = _with_steps(table, opening)
        named.append(f"{quoted(table.get('name', ''))} as ({sql})")
    return f"{opening}select {'true as kept' if order['counting'] else '*'} from ({sql})"


def _with_steps(order: dict[str, Any], opening: str) -> str:
    alias = quoted(order["dataset"])
    sql = as_sql(parsed(order["sql"])) if order["sql"] else f"select * from {alias}"
    for step in order["steps"]:
        source, value = f"from ({sql}) as {alias}", f"({step['sql']}\n)"
        if step["column"] is None:
            sql = f"select * {source} where {value}"
        elif any(n.get("function_name") == "unnest" for n in outside_subqueries(parsed(f"select {value}"))):
            raise UsageError("a derived column has one value a row; put `unnest` in the view's query")
        elif step["column"].lower() in map(str.lower, _relation(f"{opening}select * {source}").columns):
            sql = f"select * replace ({value} as {quoted(step['column'])}) {source}"
        else:
            sql = f"select *, {value} as {quoted(step['column'])} {source}"
    return sql


def plan(order: dict[str, Any], tables: dict[str, Stream]) -> dict[str, Any]:
    """The tables have no rows, so no error here can quote a cell."""
    datasets = {dataset: table.names for dataset, table in tables.items()}
    locality = Locality(datasets, *({*map(tuple, order[key])} for key in ("ids", "keyable", "secret")))
    try:
        if PERSON in (sql := _composed(order)).lower():
            raise UsageError(f"no name in a view may hold {PERSON}")
        result = locality.trace(tree := parsed(sql)).renamed([])
        *names, _ = _relation(sql := as_sql(tree)).columns
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.Error as error:
        message = re.split(r"\n+LINE \d+:", str(error))[0].partition("Error: ")[2]
        loose = PERSON + r"\d*" if re.search(r"(?i)group\s+by", json.dumps(order)) else ".+?"
        if re.match(rf'column "?{loose}"? must appear in the GROUP BY', message):
            raise locality.mixing("an aggregate with no GROUP BY") from None
        message = re.sub(rf'(, )?"(\w+\.)?{PERSON}\d*"', "", message.partition("Candidate functions")[0])
        raise UsageError(f"the view is not sound: {' '.join(message.split())[:600]}") from None
    traced = result.columns
    if result.unlisted or len(traced) != len(names):
        nameless = [result.unlisted, *(column for column in traced if not column.name)]
        other = Traced("", secret=any(column and column.secret for column in nameless))
        traced = [result.find(name) or other for name in names]
    return {
        "sql": sql,
        "columns": [(name, sorted(c.copies), c.secret) for name, c in zip(names, traced, strict=True)],
        "needs": [(why, [(sorted(k.columns), k.nulls) for k in keys]) for why, keys in locality.needs],
        **{
            name: sorted(getattr(locality, name))
            for name in ("read", "used", "compared", "spelled", "capitalised")
        },
    }


def run(order: dict[str, Any]) -> dict[str, Any]:
    try:
        result = _relation(order["sql"]).to_arrow_reader(_BATCH_ROWS)
        with pa.OSFile(order["out"], "w") as file, pa.ipc.new_stream(file, result.schema) as out:
            for batch in result:
                out.write_batch(batch)
                if file.tell() > order["most_bytes"]:
                    raise MemoryError
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        # While a result streams, Arrow passes DuckDB's errors on as text.
        kind = str(error).partition(" Error: ")[0].replace(" ", "").lower()
        if kind == "outofmemory" or isinstance(error, MemoryError):
            raise MemoryError from None
        causes = (cause for known, cause in _CAUSES.items() if known.__name__.lower() == f"{kind}exception")
        cause = next(causes, "a function was given a value that it cannot take")
        raise DataError(f"the view failed on this party's rows: {cause}", str(error)[:500]) from None
    return {}


def _answer(order: dict[str, Any]) -> dict[str, Any]:
    tables = {name: Stream(path) for name, path in order["tables"].items()}
    try:
        for name, table in tables.items():
            duckdb.register(name, table)
        return run(order) if "out" in order else plan(order, tables)
    except RecursionError:
        raise LimitError("the view is nested too deeply") from None
    finally:
        for name in tables:
            duckdb.unregister(name)


def main(memory: int) -> None:
    duckdb.execute(_GUARDS.format(memory=memory))
    with suppress(ImportError, ValueError):  # DuckDB does not count all that it takes
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2 * memory + _PROGRAM_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(10_000)
    for line in sys.stdin:
        try:
            answer = _answer(json.loads(line))
        except UnpooledError as error:
            answer = {"error": [name_of(error), str(error), getattr(error, "private", "")]}
        except MemoryError:
            answer = {"too_large": True}
        except OSError as error:
            answer = {"errno": error.errno}
        print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
