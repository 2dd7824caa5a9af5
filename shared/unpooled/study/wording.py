"""A study's tables and analyses in plain words. The SQL and the keys beside them are what runs."""

import dataclasses
import re
import tomllib
from collections.abc import Iterator
from typing import Any

import tomli_w

from unpooled.protocol import syntax
from unpooled.protocol.requests import Request
from unpooled.protocol.syntax import Node
from unpooled.protocol.terms import PARTY, Term, written
from unpooled.protocol.views import SplitSide
from unpooled.render.document import Beside, Block
from unpooled.render.grid import Grid

from .file import Expectation, TableEntry
from .plan import StudyPlan, trees_of

_SIGNS = {
    "COMPARE_EQUAL": "is",
    "COMPARE_NOTEQUAL": "is not",
    "COMPARE_LESSTHAN": "is below",
    "COMPARE_GREATERTHAN": "is above",
    "COMPARE_LESSTHANOREQUALTO": "is at most",
    "COMPARE_GREATERTHANOREQUALTO": "is at least",
}
_NAMING = (
    "columns",
    "nominal",
    "base_margin",
    "score",
    "median",
    "weights",
)  # parameters that hold columns' names


def _sql(node: Node) -> str:
    query = syntax.parsed("select 1") | {
        "select_list": [{key: value for key, value in node.items() if key != "alias"}]
    }
    return re.sub(r'"(\w+)"\(', r"\1(", syntax.as_sql(query).removeprefix("SELECT "))


def _condition(node: Node, nested: bool = False) -> str:
    kind, children = node["type"], node.get("children", [])
    if kind in _SIGNS:
        return f"{_sql(node['left'])} {_SIGNS[kind]} {_sql(node['right'])}"
    if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
        joined = f" {kind.removeprefix('CONJUNCTION_').lower()} ".join(_condition(c, True) for c in children)
        return f"({joined})" if nested else joined
    if kind in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL"):
        return f"{_sql(children[0])} {'is missing' if kind == 'OPERATOR_IS_NULL' else 'has a value'}"
    if kind in ("COMPARE_IN", "COMPARE_NOT_IN"):
        column, *values = map(_sql, children)
        return f"{column} is {'one' if kind == 'COMPARE_IN' else 'none'} of {', '.join(values)}"
    if kind == "COMPARE_BETWEEN":
        return f"{_sql(node['input'])} is from {_sql(node['lower'])} to {_sql(node['upper'])}"
    return _sql(node)


def _made(name: str, node: Node) -> str:
    is_condition = node["class"] in ("COMPARISON", "CONJUNCTION", "BETWEEN")
    return f"Makes the column {name}: {f'whether {_condition(node)}' if is_condition else _sql(node)}."


def _renames(tree: Node) -> bool:
    """Whether it gives columns other names, or picks them, without naming them as usual."""
    return any(
        {"rename_list", "column_name_alias", "aliases", "pivots"}
        & {key for key, value in node.items() if value}
        or node.get("type") == "SET_OPERATION_NODE"
        or (node.get("class") == "STAR" and {"expr", "columns"} & node.keys())
        or (
            node.get("class") in ("FUNCTION", "OPERATOR")
            and any(part.get("expression", part).get("class") == "STAR" for part in syntax.parts(node))
        )
        for node in syntax.every(tree)
    )


def _query_words(node: Node) -> Iterator[str]:
    names = [*dict.fromkeys(table["table_name"] for table in syntax.tables(node))]
    yield f"Takes the rows of {', together with those of '.join(names)}."
    for join in (each for each in syntax.every(node.get("from_table", {})) if each.get("type") == "JOIN"):
        on = (
            _condition(join["condition"])
            if "condition" in join
            else f"they have the same {', '.join(join.get('using_columns', ['columns']))}"
        )
        yield f"Pairs rows where {on} ({join['join_type'].lower()} join)."
    inner = any(each.get("type") == "SELECT_NODE" and each is not node for each in syntax.every(node))
    if inner or _renames(node) or node.get("modifiers"):
        yield "It does more than these words say, so read the SQL."
    if condition := node.get("where_clause"):
        yield f"Keeps those where {_condition(condition)}."
    if groups := node.get("group_expressions"):
        yield f"Makes one row for each {', '.join(map(_sql, groups))}."
    for key in ("having", "qualify"):
        yield from [f"Then keeps those where {_condition(node[key])}."] if key in node else []
    for item in node.get("select_list", ()):
        for entry in item.get("replace_list", ()):
            yield _made(entry["key"], entry["value"])
        if "alias" in item or item["class"] not in ("STAR", "COLUMN_REF"):
            yield _made(item.get("alias", "with no name"), item)


def _step_node(sql: str) -> Node:
    node: Node = syntax.expression(sql, "a step")["select_list"][0]
    return node


def _table_words(entry: TableEntry) -> Iterator[tuple[list[str], str]]:
    yield (
        ([*_query_words(syntax.parsed(entry.sql))], entry.sql)
        if entry.sql
        else ([f"Takes the rows of {entry.source}."], f"from {entry.source}")
    )
    for step in entry.steps:
        if step.filter:
            yield [f"Keeps those where {_condition(_step_node(step.filter))}."], f"filter {step.filter}"
        elif step.split:
            side = SplitSide(held_out=step.split == "test", share=step.test, seed=step.seed)
            yield [f"Keeps {side}."], f"split {step.split}"
        elif step.derive:
            yield [_made(str(step.column), _step_node(step.derive))], f"derive {step.column} = {step.derive}"
        else:
            what = f"a weight ({step.weight}) from what" if step.weight else "what"
            yield (
                [f"Makes the column {step.column}: {what} the model {step.predict} predicts."],
                f"predict {step.column} with {step.predict}",
            )


def table_blocks(plan: StudyPlan, name: str) -> list[Block]:
    parts = [*_table_words(plan.entries[name])]
    words = [sentence for sentences, _ in parts for sentence in sentences]
    return [Beside(f"Table {name}", words, "\n".join(code.strip("\n") for _, code in parts))]


def _term_words(term: Term) -> str:
    name = "the party" if term.column == PARTY else term.column
    return f"{name} cut at {', '.join(map(written, term.edges))}" if term.edges else term.title(name)


def _parameters(request: Request[Any, Any], defaults: bool = False) -> dict[str, tuple[Any, ...]]:
    found = {
        field.name: (getattr(request, field.name), field.default) for field in dataclasses.fields(request)
    }
    stated = {
        name: value
        for name, (value, usual) in found.items()
        if value not in (None if defaults else usual, None, (), {})
    }
    return {name: value if isinstance(value, tuple) else (value,) for name, value in stated.items()}


def parameter_words(request: Request[Any, Any], defaults: bool = False) -> dict[str, str]:
    def words(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} = {words(item)}" for key, item in value.items())
        if isinstance(value, tuple):
            return f"({', '.join(map(words, value))})"
        return _term_words(value) if isinstance(value, Term) else written(value)

    return {key: "; ".join(map(words, values)) for key, values in _parameters(request, defaults).items()}


def analysis_words(plan: StudyPlan, name: str) -> str:
    analysis = plan.analyses[name]
    request = analysis.request
    stated = sorted(parameter_words(request).items(), key=lambda pair: pair[0] == "where")
    terms = [f"{key.replace('_', ' ').capitalize()}: {words}." for key, words in stated if key != "waive"]
    summary = (request.__doc__ or "").partition("\n")[0]
    return " ".join([f"{summary} Table: {analysis.table}.", *terms])


def keys_of(text: str, name: str) -> str:
    """An analysis as its file has it."""
    return tomli_w.dumps(tomllib.loads(text)["analyses"][name])


def terms_of(request: Request[Any, Any]) -> list[Term]:
    return [value for values in _parameters(request).values() for value in values if isinstance(value, Term)]


def named_columns(plan: StudyPlan) -> list[str]:
    """Those that its SQL and its analyses name. Some may be columns that it makes."""
    names: list[str] = []
    for entry in plan.entries.values():
        for node in (node for tree in trees_of(entry) for node in syntax.every(tree)):
            names += [*node.get("column_names", ())[-1:], *node.get("using_columns", ())]
    for analysis in plan.analyses.values():
        stated = _parameters(analysis.request)
        names += [name for key in _NAMING for name in stated.get(key, ())]
        names += [name for name in analysis.request.named_columns if name != PARTY]
        names += [term.column for term in terms_of(analysis.request) if term.column != PARTY]
    return [*{name.casefold(): name for name in names}.values()]


def uses_every_column(plan: StudyPlan) -> list[str]:
    """The analyses that name no columns, and the tables that rename theirs or pick them by a pattern."""
    found = [
        name
        for name, each in plan.analyses.items()
        if getattr(each.request, "columns", ()) is None and not each.request.uses_model
    ]
    return found + [name for name, entry in plan.entries.items() if any(map(_renames, trees_of(entry)))]


def expected_words(expected: Expectation) -> str:
    parts = [expected.type, expected.unit and f"in {expected.unit}"]
    parts.append(expected.range and "from {} to {}".format(*map(written, expected.range)))
    parts.append(f"one of {', '.join(map(written, expected.levels))}" if expected.levels else None)
    return ", ".join(filter(None, parts))


def expectations(plan: StudyPlan) -> list[Block]:
    rows = [[name, each.label or "", expected_words(each)] for name, each in plan.expected.items()]
    return (
        [Grid(["column", "label", "expected"], rows, "What the study expects of the columns")] if rows else []
    )
