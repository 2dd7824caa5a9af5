"""Proves that each row of a query's result comes from one person's rows, and carries that person along.

Such a query gives the pooled result however the people are spread over parties and partitions. Each join,
group and window must go by a key: the person's id, or a column such as an admission's number, of which
the party must then check that each value belongs to one person.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import count, product

from unpooled.protocol.errors import UsageError
from unpooled.protocol.syntax import Node, every, parts

from .lineage import OUTSIDE, Base, Relation, Scope, Traced, either, padded
from .nodes import (
    PERSON,
    call,
    compared_texts,
    fields,
    operands,
    outside_subqueries,
    person_of,
    subquery_of,
    undot,
)

_TABLE_FUNCTIONS = ("unnest", "range", "generate_series")
UNSTEADY = re.compile(
    r"random|setseed|(gen_random_)?uuid(v4|v7)?|(next|curr|set)val|now|today|ago|error|stats|sleep.*|write_log"
    r"|vector_type|getvariable|(get_|txid_)?current(_.*)?|transaction_timestamp|pg_.*|version|reservoir_quantile"
)
_CLOCKS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_PICKS = ("any_value", "arbitrary", "first", "last", "min", "max")
_CASELESS = ("lower", "upper", "lcase", "ucase", "~~*", "!~~*")
_KEEPING_CASTS = ("VARCHAR", "BIGINT", "INTEGER", "HUGEINT")


@dataclass(frozen=True)
class Key:
    """It holds if each value of these columns, taken together, belongs to one person."""

    columns: frozenset[Base]
    nulls: bool  # NULL is a value too


@dataclass
class _From:
    """One FROM clause."""

    scope: Scope
    ctes: dict[str, Relation]
    personal: list[int] = field(default_factory=list)
    equal: list[tuple[Traced, Traced]] = field(default_factory=list)
    unpadded: set[tuple[int | None, str]] = field(default_factory=set)  # until this clause's joins


class Locality:
    """`trace` rewrites the tree that it is given."""

    def __init__(
        self, datasets: dict[str, list[str]], ids: set[Base], keyable: set[Base], secret: set[Base]
    ) -> None:
        self._datasets, self._ids, self._keyable, self._secret = datasets, ids, keyable, secret
        self._numbers = count()
        self.needs: list[tuple[str, list[Key]]] = []  # one of the keys must hold, or this is why not
        self.read: set[Base] = set()  # the columns that must be there
        self.used: set[Base] = set()  # those whose values it looks at
        self.compared: set[Base] = set()  # and minds the letter case of
        self.spelled: set[Base] = set()  # and how a number in them is written
        self.capitalised: set[Base] = set()  # those that it compares with text that has capitals

    def trace(self, node: Node) -> Relation:
        for each in every(node):
            if "sample" in each:
                raise UsageError("a sample changes from run to run; filter by a condition")
            undot(each)
        if not (result := self._query(node, None, {}, carry=True)).personal:
            raise UsageError("the query reads no dataset")
        return result

    def mixing(self, what: str) -> UsageError:
        fix = "go by the person's id"
        if lacking := sorted(self._datasets.keys() - {dataset for dataset, _ in self._ids}):
            fix = f"each row of {lacking[0]!r} is a person here, since its source states no `person`"
        return UsageError(f"{what} would mix different people's rows; {fix}")

    def _require_key(self, what: str, keys: list[Key]) -> None:
        if any(key.columns <= self._ids for key in keys):
            return
        possible = [key for key in keys if key.columns <= self._keyable]
        if not possible:
            raise self.mixing(what)
        self.needs.append((str(self.mixing(what)), possible))

    def _require_among(self, what: str, columns: list[Traced]) -> None:
        own = [c for c in columns if c.copies and not c.padded and c.table != OUTSIDE]
        self._require_key(what, [Key(column.copies, True) for column in own])

    def _query(self, node: Node, outer: Scope | None, ctes: dict[str, Relation], carry: bool) -> Relation:
        """With `carry`, a personal result gets the person as its last column."""
        for entry in node.get("cte_map", {}).get("map", ()):
            found = self._query(entry["value"]["query_node"], outer, ctes, carry=True)
            ctes = ctes | {entry["key"].lower(): found.renamed(entry["value"].get("aliases", []))}
        if node["type"] == "SELECT_NODE":
            result = self._select(node, outer, ctes, carry)
        elif node["type"] in ("SET_OPERATION_NODE", "RECURSIVE_CTE_NODE"):
            result = self._combined(node, outer, ctes, carry)
        else:
            raise UsageError("a view is made of SELECTs alone")
        if result.personal and any("LIMIT" in modifier["type"] for modifier in node.get("modifiers", ())):
            raise self.mixing("LIMIT")
        return result

    def _combined(self, node: Node, outer: Scope | None, ctes: dict[str, Relation], carry: bool) -> Relation:
        first, *others = node.get("children") or [node["left"], node["right"]]
        sides = [self._query(first, outer, ctes, carry)]
        if name := node.get("cte_name"):
            ctes = ctes | {name.lower(): sides[0].renamed(node.get("aliases", []))}
        sides += [self._query(other, outer, ctes, carry) for other in others]
        if len({side.personal for side in sides}) > 1:
            raise UsageError("a UNION, EXCEPT or INTERSECT with constant rows would give rows of no person")
        self._expression({"modifiers": node.get("modifiers", [])}, _From(Scope(outer, sides[0]), ctes))
        if any(side.unlisted for side in sides):
            secret = any(c.secret for side in sides for c in [*side.columns, side.unlisted] if c)
            result = Relation([], sides[0].personal, Traced("", secret=secret))
        elif node.get("setop_type") == "UNION_BY_NAME":
            names = {column.name.lower(): column.name for side in sides for column in side.columns}
            found = ([side.find(name) or Traced(name) for side in sides] for name in names.values())
            result = Relation([*map(either, found)], sides[0].personal)
        else:
            alike = zip(*(side.columns for side in sides), strict=False)
            result = Relation([either([*columns]) for columns in alike], sides[0].personal)
        # A recursive part was traced with what the first part alone holds.
        if name and any(
            new.copies != old.copies != frozenset()
            for new, old in zip(result.columns, sides[0].columns, strict=False)
            if old.secret
        ):
            raise self.mixing("a recursive query that changes the id")
        keeps_all = node.get("union_all", node.get("setop_all", True)) and "UNION" in node.get(
            "setop_type", "UNION"
        )
        if result.personal and not keeps_all:
            self._use(result.columns)
            self._require_among(node.get("setop_type", "UNION").partition("_")[0], result.columns)
        return result

    def _select(self, node: Node, outer: Scope | None, ctes: dict[str, Relation], carry: bool) -> Relation:
        source = _From(scope := Scope(outer), ctes)
        node["from_table"], scope.every = self._from(node["from_table"], source)
        hidden = [number for _, number, table in scope.tables if table.personal]
        source.equal += self._equalities(node.get("where_clause"), source)
        personal = self._link(source)
        grouped = "group_expressions" in node or node.get("aggregate_handling") == "FORCE_AGGREGATES"
        if len(sets := node.get("group_sets", ())) > 1:
            # A key that one of the sets lacks is NULL in that set's rows.
            common = set(sets[0]).intersection(*sets)
            scope.pad_all_but([self._copy(node["group_expressions"][at], source) for at in common])
            source.unpadded.clear()
        result = Relation([], personal)
        for item in node["select_list"]:
            self._select_item(item, source, result, grouped)
        rest = {
            key: node.get(key)
            for key in ("where_clause", "group_expressions", "having", "qualify", "modifiers")
        }
        self._expression(rest, source)
        if personal:
            self._check_keys(node, source, result)
        if personal and carry:
            person = call("coalesce", *map(person_of, hidden)) if hidden[1:] else person_of(hidden[0])
            # Bare, it makes DuckDB refuse an aggregate over all the rows.
            node["select_list"].append((call("min", person) if grouped else person) | {"alias": PERSON})
        return result

    def _check_keys(self, node: Node, source: _From, result: Relation) -> None:
        def keys(expressions: list[Node]) -> list[Traced]:
            numbers = [
                int(e["literal"]["text"])
                for e in expressions
                if e.get("literal", {}).get("kind") == "INTEGER"
            ]
            listed = [] if result.unlisted else [c for at, c in enumerate(result.columns, 1) if at in numbers]
            return listed + [self._copy(e, source) or Traced("") for e in expressions]

        for group in node.get("group_sets", ()):
            self._require_among("GROUP BY", keys([node["group_expressions"][at] for at in group]))
        if "group_expressions" in node and not node.get("group_sets"):
            raise self.mixing("GROUP BY")
        if node.get("aggregate_handling") == "FORCE_AGGREGATES":
            self._require_among(
                "GROUP BY", keys([e for e in node["select_list"] if e["class"] == "COLUMN_REF"])
            )
        for modifier in node.get("modifiers", ()):
            if modifier["type"] == "DISTINCT_MODIFIER":
                targets = modifier.get("distinct_on_targets")
                columns = keys(targets) if targets else result.columns
                # Here a name of the result goes before a column of the same name.
                columns = [source.scope.aliases.get(c.name.lower(), c) if c.name else c for c in columns]
                self._use(columns)
                self._require_among("DISTINCT", columns)
        for window in outside_subqueries(
            {key: value for key, value in node.items() if key not in ("from_table", "cte_map")}
        ):
            if window.get("class") == "WINDOW":
                partitions = [self._copy(e, source) or Traced("") for e in window.get("partitions", ())]
                self._require_among(f"the window of {window['function_name']}()", partitions)

    def _select_item(self, item: Node, source: _From, result: Relation, grouped: bool) -> None:
        scope = source.scope
        if item["class"] == "STAR" and "alias" not in item:
            columns, replaced = self._star(item, source), {}
            for entry in item.get("replace_list", ()):
                replaced[entry["key"].lower()] = self._traced(entry["value"], source, grouped)
            names = {entry["key"]["column"].lower(): entry["value"] for entry in item.get("rename_list", ())}
            for column in columns:
                name = column.name.lower()
                result.columns.append(replaced.get(name, column).named(names.get(name, column.name)))
            # The columns that a pattern picks are known by their names, but not by their places.
            found = Traced("") if "expr" in item else None
            found = scope.every.unlisted or found
        else:
            found = self._traced(item, source, grouped)
            if not any(
                e.get("class") == "STAR" or (e.get("function_name") == "unnest" and "alias" not in item)
                for e in outside_subqueries(item)
            ):
                result.columns.append(found.named(item.get("alias") or item.get("column_names", [""])[-1]))
                scope.aliases.setdefault(item.get("alias", "").lower(), found)
                return
        if found:
            result.unlisted = Traced(
                "", secret=found.secret or bool(result.unlisted and result.unlisted.secret)
            )

    def _star(self, star: Node, source: _From) -> list[Traced]:
        columns, name = source.scope.starred(star), star.get("relation_name", "").lower()
        if name and not source.scope.table(name):
            raise UsageError(f"{name!r} is no table of this SELECT; name a struct's fields one by one")
        own = [
            f"{PERSON}{n}"
            for t, n, found in source.scope.tables
            if found.personal and name in ("", t.lower())
        ]
        if own and "expr" in star:  # COLUMNS with a pattern has no EXCLUDE
            if "literal" not in star["expr"]:
                raise UsageError("in a view, COLUMNS takes * or a regular expression")
            names = [
                {"class": "CONSTANT", "type": "VALUE_CONSTANT", "literal": {"kind": "STRING", "text": c.name}}
                for c in columns
            ]
            if any(re.search(star["expr"]["literal"]["text"], hidden) for hidden in own):
                star["expr"] = call("list_value", *names)
        elif own:
            star["exclude_list"] = [*star.get("exclude_list", ()), *own]
        self.read.update(*(column.copies for column in source.scope.every.columns))
        self.read.update(*(column.copies for column in columns))
        return columns

    def _copy(self, node: Node, source: _From, grouped: bool = False) -> Traced | None:
        """The column whose values an expression passes on, if that is all that it does."""
        if node["class"] == "COLUMN_REF":
            return source.scope.resolve(node["column_names"])
        if node["class"] == "CAST" and node.get("type_expr", {}).get("type_name") in _KEEPING_CASTS:
            found = self._copy(node["child"], source, grouped)
            return found if found and found.copies <= self._ids and not node.get("try_cast") else None
        if (
            grouped
            and node["class"] == "FUNCTION"
            and node["function_name"] in _PICKS
            and "filter" not in node
        ):
            found = self._copy(node["arguments"][0]["expression"], source) if node.get("arguments") else None
            return found if found and found.copies <= self._ids else None
        if node["type"] == "OPERATOR_COALESCE":
            choices = [self._copy(child, source, grouped) or Traced("") for child in node["children"]]
            # Each row has a part from one of the tables at least.
            covered = {c.table for c in choices if (c.table, c.name) in source.unpadded}
            gaps = any(table.personal and n not in covered for _, n, table in source.scope.tables)
            found = replace(either(choices), padded=gaps and all(c.padded for c in choices))
            return found if found.copies else None
        return None

    def _traced(self, node: Node, source: _From, grouped: bool) -> Traced:
        if node["class"] == "COLUMN_REF" and (found := source.scope.resolve(node["column_names"])):
            self.read |= found.copies
            return found
        secret = self._expression(node, source)
        return self._copy(node, source, grouped) or Traced("", secret=secret)

    def _use(self, columns: list[Traced], caseless: bool = False, as_number: bool = False) -> bool:
        for column in columns:
            self.spelled |= set() if as_number else column.copies
            self.read |= column.copies
            self.used |= column.copies
            self.compared |= set() if caseless else column.copies
        return any(column.secret for column in columns)

    def _expression(self, node: Node, source: _From, caseless: bool = False, as_number: bool = False) -> bool:
        """Checks it, and says whether its value tells a person's id."""
        kind, name = node.get("class"), node.get("function_name", "").lower()
        if UNSTEADY.fullmatch(name) or (name == "age" and len(node.get("arguments", ())) == 1):
            raise UsageError(f"{name}() changes from run to run; write a fixed value")
        if kind == "COLUMN_REF":
            found = source.scope.resolve(names := node["column_names"])
            if names[-1].lower() in _CLOCKS and not (found and found.name):
                raise UsageError(f"{names[-1]} changes from run to run; write a fixed date")
            if len(names) == 1 and source.scope.table(names[0]) and not source.scope.every.find(names[0]):
                raise UsageError(f"{names[0]!r} is a table; name one of its columns")
            return self._use([found] if found else [], caseless, as_number)
        if kind == "STAR":
            self._expression({"replaced": node.get("replace_list", [])}, source)
            return self._use(self._star(node, source)) or bool(
                (rest := source.scope.every.unlisted) and rest.secret
            )
        if kind in ("POSITIONAL_REFERENCE", "PARAMETER"):
            raise UsageError("a view names its columns and has no parameters: it cannot use #1, $1 or ?")
        if kind == "SUBQUERY":
            return self._subquery(node, source)
        if kind == "WINDOW":
            self._expression({key: node.get(key) for key in ("partitions", "orders")}, source)
            node = {key: value for key, value in node.items() if key not in ("partitions", "orders")}
        caseless = name in _CASELESS or (caseless and (not kind or name == "trim"))
        if texts := compared_texts(node):
            as_number = as_number or not any(re.match(r"[-+.%_]*\d", text) for text in texts)
            if not caseless and any(text != text.lower() for text in texts):
                columns = (self._copy(part, source) for part in operands(node))
                self.capitalised.update(*(column.copies for column in columns if column))
        as_number |= kind == "CAST" and node.get("type_expr", {}).get("type_name") != "VARCHAR"
        as_number |= node.get("type") in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL")
        secrets = [self._expression(part, source, caseless, as_number) for part in parts(node)]
        hides = name in ("count", "count_star") or node.get("type") in (
            "OPERATOR_IS_NULL",
            "OPERATOR_IS_NOT_NULL",
            "ORDER_MODIFIER",
        )
        return any(secrets) and not hides

    def _subquery(self, node: Node, source: _From) -> bool:
        result = self._query(node["subquery"]["node"], source.scope, source.ctes, carry=False)
        secret = self._use(result.columns) if node["subquery_type"] != "EXISTS" else False
        if child := node.get("child"):
            self._expression(child, source)
        if result.personal:
            if not child or node["comparison_type"] != "COMPARE_EQUAL" or result.unlisted:
                raise self.mixing("a subquery that is not tied to the row's person")
            pairs = zip((self._copy(each, source) for each in fields(child)), result.columns, strict=False)
            keys = [
                Key(a.copies | b.copies, True)
                for a, b in pairs
                if a and a.copies and b.copies and not b.padded
            ]
            self._require_key("IN with a subquery", keys)
        return not child and (secret or bool(result.unlisted and result.unlisted.secret))

    def _from(self, node: Node, source: _From) -> tuple[Node, Relation]:
        if node["type"] == "EMPTY":
            return node, Relation([])
        if node["type"] == "JOIN":
            return node, self._join(node, source)
        number, alias = next(self._numbers), node.get("alias") or node.get("table_name", "")
        table = self._table(node, source).renamed(node.get("column_name_alias", []))
        table.columns = [
            replace(column, table=number if table.personal else None) for column in table.columns
        ]
        source.scope.tables.append((alias, number, table))
        if not table.personal:
            return node, table
        source.personal.append(number)
        source.unpadded |= {(number, column.name) for column in table.columns if not column.padded}
        star = {
            "class": "STAR",
            "type": "STAR",
            "rename_list": [{"key": {"column": PERSON}, "value": f"{PERSON}{number}"}],
        }
        return subquery_of(star, node) | ({"alias": alias} if alias else {}), table

    def _table(self, node: Node, source: _From) -> Relation:
        # It may refer to the tables on its left.
        lateral = replace(source, scope=replace(source.scope, every=_side_by_side(source.scope)))
        if node["type"] == "BASE_TABLE":
            name = ".".join(node["qualified_name"]["path"])
            for dataset, names in self._datasets.items() if name.lower() not in source.ctes else ():
                if dataset.lower() == name.lower():
                    bases = [(dataset, column) for column in names]
                    return Relation([Traced(b[1], frozenset([b]), b in self._secret) for b in bases], True)
            if name.lower() not in source.ctes:
                raise UsageError(f"{name!r} is not a dataset, and a view reads nothing else")
            return source.ctes[name.lower()]
        if node["type"] == "SUBQUERY":
            return self._query(node["subquery"]["node"], lateral.scope, source.ctes, carry=True)
        if node["type"] == "PIVOT":
            return self._pivot(node, source)
        if (
            node["type"] != "EXPRESSION_LIST"
            and node.get("function", {}).get("function_name") not in _TABLE_FUNCTIONS
        ):
            raise UsageError(f"a view reads datasets, VALUES and {', '.join(_TABLE_FUNCTIONS)}, and no file")
        secret = self._expression({key: node.get(key) for key in ("values", "function")}, lateral)
        width = len(node["values"][0]) if "values" in node else 1
        names = (
            [f"col{at}" for at in range(width)] if "values" in node else [node["function"]["function_name"]]
        )
        return Relation([Traced(name, secret=secret) for name in names])

    def _pivot(self, node: Node, outer: _From) -> Relation:
        node["source"] = subquery_of({"class": "STAR", "type": "STAR"}, node["source"])
        table = self._query(node["source"]["subquery"]["node"], None, outer.ctes, carry=True).renamed([])
        spread = {key: node.get(key) for key in ("pivots", "aggregates")}
        scope, named = Scope(every=table), list[Traced]()
        for each in every(spread):
            if each.get("class") == "STAR":
                named += scope.starred(each)
                if table.personal and "expr" not in each:
                    each["exclude_list"] = [*each.get("exclude_list", ()), PERSON]
            elif each.get("class") == "COLUMN_REF" and (found := scope.resolve(each["column_names"])):
                named.append(found)
        secret = self._expression(spread, _From(scope, outer.ctes))
        kept = [column for column in table.columns if column not in named]
        if "groups" in node:
            kept = [table.find(name) or Traced(name) for name in node["groups"]]
            node["groups"] += [PERSON] * table.personal
        if table.personal and "unpivot_names" not in node:
            self._use(kept)
            self._require_among("PIVOT", kept)
        return Relation(kept, table.personal, Traced("", secret=secret))

    def _join(self, node: Node, source: _From) -> Relation:
        scope, start = source.scope, len(source.scope.tables)
        node["left"], left = self._from(node["left"], source)
        middle = len(scope.tables)
        node["right"], right = self._from(node["right"], source)
        sides = [
            {n for _, n, t in part if t.personal}
            for part in (scope.tables[start:middle], scope.tables[middle:])
        ]
        shared = node.get("using_columns", [])
        if node["ref_type"] == "NATURAL":
            shared = [column.name for column in left.columns if right.find(column.name)]
        pairs = [(left.find(name) or Traced(name), right.find(name) or Traced(name)) for name in shared]
        self._use([column for pair in pairs for column in pair])
        both = replace(
            source,
            scope=replace(
                scope, every=Relation(left.columns + right.columns, False, left.unlisted or right.unlisted)
            ),
        )
        self._expression({"condition": node.get("condition")}, both)
        equal = (pairs[:-1] if node["ref_type"] == "ASOF" else pairs) + self._equalities(
            node.get("condition"), both
        )

        kind = node["join_type"]
        keeps_left, keeps_right = (
            kind not in ("INNER", "RIGHT") or node["ref_type"] == "ASOF",
            kind in ("RIGHT", "FULL", "OUTER"),
        )
        if node["ref_type"] == "POSITIONAL" and any(sides):
            raise self.mixing("a positional join")
        if (keeps_left and sides[1] and not sides[0]) or (keeps_right and sides[0] and not sides[1]):
            raise self.mixing("a join that keeps the rows of a constant table")
        if not keeps_left and not keeps_right:
            source.equal += equal
        elif all(sides):  # a condition elsewhere cannot tie these two
            across = [
                (a, b)
                for a, b in equal
                if any(a.table in x and b.table in y for x, y in (sides, sides[::-1]))
            ]
            source.equal.append(self._tie(across))

        if kind in ("SEMI", "ANTI"):
            del scope.tables[middle:]
            return left
        gaps = [keeps_right, kind in ("LEFT", "FULL", "OUTER")]
        for at in range(start, len(scope.tables)):
            if gaps[at >= middle]:
                name, number, table = scope.tables[at]
                scope.tables[at] = name, number, replace(table, columns=padded(table.columns))
        merged = {a.name.lower(): either([a, b]) if all(gaps) else b if keeps_right else a for a, b in pairs}
        own, other = (
            padded(side.columns) if gap else side.columns
            for side, gap in zip((left, right), gaps, strict=True)
        )
        columns = [merged.get(c.name.lower(), c) for c in own] + [
            c for c in other if c.name.lower() not in merged
        ]
        return replace(both.scope.every, columns=columns)

    def _equalities(self, condition: Node | None, source: _From) -> list[tuple[Traced, Traced]]:
        if condition and condition["type"] == "CONJUNCTION_AND":
            return [pair for child in condition["children"] for pair in self._equalities(child, source)]
        if not condition or condition["type"] not in ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM"):
            return []
        sides = (fields(condition[side]) for side in ("left", "right"))
        pairs = [(self._copy(a, source), self._copy(b, source)) for a, b in zip(*sides, strict=False)]
        # Between rows, and with IS NOT DISTINCT FROM, NULL may equal NULL. An id is never NULL.
        plain = condition["type"] == "COMPARE_EQUAL" and len(pairs) == 1
        return [
            (a, b)
            for a, b in pairs
            if a and b and (plain or (a.copies | b.copies <= self._ids and not (a.padded and b.padded)))
        ]

    def _tie(self, pairs: list[tuple[Traced, Traced]]) -> tuple[Traced, Traced]:
        """Requires one of these equalities to be by a key."""
        pairs = [(a, b) for a, b in pairs if a.copies and b.copies]
        self._require_key("a join", [Key(a.copies | b.copies, False) for a, b in pairs])
        return tuple(replace(column, copies=frozenset(self._ids)) for column in pairs[0])  # type: ignore[return-value]

    def _link(self, source: _From) -> bool:
        """Requires its tables to be tied together. False if it has none, or ties them to the outside."""
        groups = [{number} for number in [OUTSIDE, *source.personal]]
        pairs = [(a, b) for a, b in source.equal if a.copies and b.copies]
        for wanted in (self._ids, self._keyable):
            for a, b in (pair for pair in pairs if pair[0].copies | pair[1].copies <= wanted):
                one, other = (next((g for g in groups if c.table in g), None) for c in (a, b))
                if one and other and one is not other:
                    between = {*product(one, other), *product(other, one)}
                    self._tie([pair for pair in pairs if (pair[0].table, pair[1].table) in between])
                    groups = [g for g in groups if g not in (one, other)] + [one | other]
        if len(free := [group for group in groups if OUTSIDE not in group]) > (
            len(groups[0]) == 1 and OUTSIDE in groups[0]
        ):
            raise self.mixing("a join")
        return bool(free)


def _side_by_side(scope: Scope) -> Relation:
    tables = [table for _, _, table in scope.tables]
    unlisted = next((table.unlisted for table in tables if table.unlisted), None)
    return Relation([column for table in tables for column in table.columns], False, unlisted)
