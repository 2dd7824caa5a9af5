"""Reads and makes parts of DuckDB's syntax tree."""

from unpooled.protocol.syntax import Node, parts

PERSON = "__person"  # the last column of every dataset, and of the result
_SCHEMAS = ("main", "pg_catalog")


def outside_subqueries(node: Node) -> list[Node]:
    found = [node]
    for each in found:
        found += parts({key: value for key, value in each.items() if key != "subquery"})
    return found


def person_of(number: int) -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": [f"{PERSON}{number}"]}


def call(name: str, *arguments: Node) -> Node:
    if name == "coalesce":
        return {"class": "OPERATOR", "type": "OPERATOR_COALESCE", "children": [*arguments]}
    return {
        "class": "FUNCTION",
        "type": "FUNCTION",
        "function_name": name,
        "qualified_name": {"path": [name]},
        "order_bys": {"type": "ORDER_MODIFIER"},
        "arguments": [{"expression": argument} for argument in arguments],
    }


def subquery_of(item: Node, table: Node) -> Node:
    select = {"type": "SELECT_NODE", "cte_map": {}, "aggregate_handling": "STANDARD_HANDLING"}
    return {"type": "SUBQUERY", "subquery": {"node": select | {"select_list": [item], "from_table": table}}}


def fields(node: Node) -> list[Node]:
    """Of a row such as (a, b), or the one value."""
    return [a["expression"] for a in node["arguments"]] if node.get("function_name") == "row" else [node]


def undot(node: Node) -> None:
    """Makes abs(x) of x.abs(), which the parser takes for a function of the schema x."""
    *column, name = node.get("qualified_name", {}).get("path", [""])
    if node.get("class") in ("FUNCTION", "WINDOW") and column and column[-1].lower() not in _SCHEMAS:
        first = {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": column}
        node |= {
            "arguments": [{"expression": first}, *node.get("arguments", ())],
            "schema": "",
            "catalog": "",
        }
        node["qualified_name"] = {"path": [name]}


def operands(node: Node) -> list[Node]:
    """Of a comparison, an IN or a LIKE."""
    if node.get("class") == "COMPARISON":
        return [node["left"], node["right"]]
    if node.get("type") in ("COMPARE_IN", "COMPARE_NOT_IN"):
        return [*node["children"]]
    return [a["expression"] for a in node["arguments"]] if node.get("function_name") in ("~~", "!~~") else []


def compared_texts(node: Node) -> list[str]:
    literals = (operand.get("literal", {}) for operand in operands(node))
    return [literal.get("text", "") for literal in literals if literal.get("kind") == "STRING"]
