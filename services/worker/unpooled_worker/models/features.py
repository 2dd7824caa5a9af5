"""The columns that a model reads, as one party finds them in a table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from unpooled.protocol.errors import DataError, LimitError
from unpooled.protocol.terms import Label
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.coding import Coder
from unpooled_worker.tables.grouping import counted_levels
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import ALL_ZERO, listed
from unpooled_worker.tables.table import Table

MAX_CATEGORIES = 4096
NUMBERED = re.compile(r"c(0|[1-9]\d{0,7})")
Categories = Mapping[str, Sequence[Label]]


def found_categories(
    rows: Rows, columns: Integers, nominal: Sequence[str]
) -> tuple[list[str], dict[str, list[Label]], dict[str, str]]:
    """The columns that can be used; their levels whose labels may be shown; and why others may not."""
    schema, limits, categories, withheld = rows.table.columns, rows.table.limits, {}, {}
    levelled = schema.text | (np.array(schema.types) == "nominal")
    levelled[schema.find(nominal)] = True
    chosen, most = columns[levelled[columns]], min(limits.max_levels, MAX_CATEGORIES)
    for column, found in zip(chosen.tolist(), counted_levels(rows, chosen, most), strict=True):
        name, labels = schema.names[column], found.factor.labels if found else []
        categories[name] = [label for label in labels if label is not None]
        if not found:
            withheld[name] = f"it has over {most:,} levels, like names or free text"
            if most == MAX_CATEGORIES:
                raise LimitError(
                    f"the column {name!r} cannot be a feature: {withheld[name]}; name the columns to use"
                )
        elif None in labels:
            withheld[name] = f"a level that fewer than {limits.min_people} people have is not listed"
    # XGBoost cannot read a data frame's column that has no categories.
    names = [name for column in columns if categories.get(name := schema.names[column], True)]
    return names, {name: labels for name, labels in categories.items() if labels}, withheld


def label_coder(table: Table, column: int, levels: Sequence[Label]) -> Coder:
    """After the levels' codes comes one for any other, and then the one for a missing value."""
    is_text, labels = column >= 0 and table.columns.text[column], table.labels(column)
    if is_text and labels is None:
        raise LimitError(f"the column {table.columns.names[column]!r} of {table.name!r} has too many levels")
    codes = {
        level: code
        for code, level in enumerate(levels)
        if is_text or not isinstance(level, str) or table.columns.dated[column]
    }
    return Coder.of_labels(len(levels) + 2, codes, labels if is_text else None, len(levels))


def feature_columns(table: Table, names: Sequence[str], categories: Categories) -> Integers:
    """-1 for one that a sparse file never reaches."""
    schema, own = table.columns, table.shard.table
    places = {name_key(name): place for place, name in enumerate(schema.names)}
    columns = np.array([places.get(name_key(name), -1) for name in names], np.int64)
    lacking = [name for name, column in zip(names, columns, strict=True) if column < 0]
    if lacking and own.rows and not (own.open_ended and all(map(NUMBERED.fullmatch, lacking))):
        raise DataError(f"the dataset {table.name!r} lacks the column {listed(map(repr, lacking))}")
    for name, column in zip(names, columns.tolist(), strict=True):
        text = any(isinstance(label, str) for label in categories.get(name, ())) and not schema.dated[column]
        if column >= 0 and schema.holds[column] != "nothing" and schema.text[column] != text:
            raise DataError(
                f"the dataset {table.name!r} and the training data disagree on whether {name!r} holds text"
            )
    table.require_open(columns[columns >= 0])
    return columns


@dataclass(frozen=True)
class Features:
    slots: Integers
    coders: dict[int, Coder]  # by feature

    @classmethod
    def of(cls, rows: Rows, columns: Integers, names: Sequence[str], categories: Categories) -> Self:
        own = ((at, int(columns[at]), categories.get(name)) for at, name in enumerate(names))
        coders = {at: label_coder(rows.table, column, levels) for at, column, levels in own if levels}
        return cls(np.where(columns >= 0, rows.slots[columns], ALL_ZERO), coders)

    def values(self, page: Page) -> Floats:
        """By feature and row, with codes for categories."""
        values = np.array([*map(page.column, self.slots.tolist())]).reshape(len(self.slots), page.rows)
        for at, coder in self.coders.items():
            values[at] = coder.of(values[at])
        return values
