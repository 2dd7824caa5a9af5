"""Where a query's columns come from, and what its names refer to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from unpooled.protocol.syntax import Node

Base = tuple[str, str]  # a dataset and one of its columns
OUTSIDE = -1  # in place of a table's number, for a column of an enclosing query


@dataclass(frozen=True)
class Traced:
    name: str
    copies: frozenset[Base] = (
        frozenset()
    )  # it holds these columns' values as they are; none if it is computed
    secret: bool = False  # it tells a person's id
    table: int | None = None  # the number of the table in this FROM clause whose person it belongs to
    padded: bool = False  # an outer join may have made it NULL

    def named(self, name: str) -> Traced:
        return replace(self, name=name)


def either(columns: list[Traced]) -> Traced:
    """A column whose value is that of one of these."""
    copies = (
        frozenset().union(*(c.copies for c in columns)) if all(c.copies for c in columns) else frozenset()
    )
    return replace(
        columns[0],
        copies=copies,
        secret=any(c.secret for c in columns),
        padded=any(c.padded for c in columns),
    )


@dataclass
class Relation:
    """Unless it is `personal`, it is constant, or about the one person of an enclosing query's row."""

    columns: list[Traced]
    personal: bool = False
    unlisted: Traced | None = None  # stands for the columns whose names only DuckDB works out

    def find(self, name: str) -> Traced | None:
        return next((column for column in self.columns if column.name.lower() == name.lower()), None)

    def renamed(self, names: list[str]) -> Relation:
        """As a table in a FROM clause, where a name that is taken gets a number."""
        if names and self.unlisted:
            secret = self.unlisted.secret or any(column.secret for column in self.columns)
            return Relation([], self.personal, Traced("", secret=secret))
        columns: dict[str, Traced] = {}
        for at, column in enumerate(self.columns):
            stem = name = names[at] if at < len(names) else column.name
            for number in range(1, len(columns) + 2):
                if name.lower() not in columns:
                    break
                name = f"{stem}_{number}"
            columns[name.lower()] = column.named(name)
        return replace(self, columns=[*columns.values()])


@dataclass
class Scope:
    """What one SELECT can refer to."""

    outer: Scope | None = None
    every: Relation = field(default_factory=lambda: Relation([]))  # what * gives
    tables: list[tuple[str, int, Relation]] = field(default_factory=list)  # each one's name and number
    aliases: dict[str, Traced] = field(default_factory=dict)

    def table(self, name: str) -> Relation | None:
        return next((found for own, _, found in self.tables if own.lower() == name.lower()), None)

    def resolve(self, names: list[str]) -> Traced | None:
        if len(names) > 1 and (table := self.table(names[0])):
            found = table.find(names[1]) or table.unlisted
            return found if len(names) == 2 or not found else Traced("", secret=found.secret)
        if found := self.every.find(names[0]) or self.aliases.get(names[0].lower()) or self.every.unlisted:
            return found if len(names) == 1 else Traced("", secret=found.secret)
        if self.table(names[0]):  # the whole row as one value
            return Traced(names[0], secret=True)
        found = self.outer.resolve(names) if self.outer else None
        return found and replace(found, table=None if found.table is None else OUTSIDE)

    def pad_all_but(self, kept: list[Traced | None]) -> None:
        def changed(table: Relation) -> Relation:
            return replace(
                table, columns=[c if c in kept else replace(c, padded=True) for c in table.columns]
            )

        self.every, self.tables = changed(self.every), [(*known, changed(t)) for *known, t in self.tables]  # type: ignore[misc]

    def starred(self, star: Node) -> list[Traced]:
        """The columns that it may stand for."""
        name = star.get("relation_name")
        columns = ((self.table(name) or Relation([])) if name else self.every).columns
        left_out = {name.lower() for name in star.get("exclude_list", ())}
        columns = [column for column in columns if column.name.lower() not in left_out]
        for entry in star.get("qualified_exclude_list", ()):
            gone = self.resolve([entry["table"], entry["column"]])
            columns = [column for column in columns if column != gone]
        if pattern := star.get("expr", {}).get("literal", {}).get("text"):
            try:
                return [column for column in columns if re.search(pattern, column.name)]
            except re.error:
                pass
        return columns


def padded(columns: Iterable[Traced]) -> list[Traced]:
    return [replace(column, padded=True) for column in columns]
