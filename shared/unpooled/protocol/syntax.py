"""SQL as DuckDB's syntax trees. Nothing here runs a query."""

import json
from collections.abc import Iterator
from typing import Any

lazy import duckdb

from unpooled.protocol.errors import LimitError, UsageError

Node = dict[str, Any]
_SERIALISE = "select json_serialize_sql(?, skip_null := true, skip_empty := true, skip_default := true)"


def parsed(sql: str, what: str = "the query") -> Node:
    """Of one SELECT."""
    with duckdb.cursor() as cursor:
        ((text,),) = cursor.execute(_SERIALISE, [sql]).fetchall()
    try:
        found = json.loads(text)
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply") from None
    if found.get("error_type") == "parser":
        raise UsageError(f"{what} is not valid SQL: {found['error_message']}")
    if found["error"] or len(found.get("statements", ())) != 1:
        raise UsageError(f"{what} must be one SELECT, and a PIVOT must list its values with IN")
    node: Node = found["statements"][0]["node"]
    return node


def expression(text: str, what: str) -> Node:
    try:
        duckdb.SQLExpression(text)
    except duckdb.Error as error:
        raise UsageError(f"{what} is not one SQL expression: {str(error).partition('Error: ')[2]}") from None
    return parsed(f"select ({text}\n)", what)


def as_sql(node: Node) -> str:
    with duckdb.cursor() as cursor:
        tree = json.dumps({"error": False, "statements": [{"node": node}]})
        try:
            return str(cursor.execute("select json_deserialize_sql(?)", [tree]).fetchall()[0][0])
        except duckdb.SerializationException:
            raise LimitError("the SQL is nested too deeply; put brackets round parts of a long sum") from None


def literal(value: object) -> str:
    """Of text or a finite number."""
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def parts(node: Any) -> Iterator[Node]:
    """The nodes directly below."""
    for value in node.values() if isinstance(node, dict) else node:
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            yield from parts(value)


def every(node: Node) -> Iterator[Node]:
    found = [node]
    for each in found:
        found += parts(each)
        yield each


def tables(node: Node, defined: frozenset[str] = frozenset()) -> Iterator[Node]:
    """The references to tables that the query does not itself define."""
    for entry in node.get("cte_map", {}).get("map", ()):
        yield from tables(entry["value"], defined)
        defined |= {entry["key"].lower()}
    if node.get("type") == "RECURSIVE_CTE_NODE":
        defined |= {node["cte_name"].lower()}
    if node.get("type") == "BASE_TABLE" and node["table_name"].lower() not in defined:
        yield node
    for part in parts({key: value for key, value in node.items() if key != "cte_map"}):
        yield from tables(part, defined)
