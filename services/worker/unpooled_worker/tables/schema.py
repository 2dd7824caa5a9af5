"""How the parties' shards fit together as one table. No I/O."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.summaries import ColumnType
from unpooled.protocol.errors import DataError, UsageError
from unpooled.protocol.messages import Model
from unpooled.protocol.types import DATED, LABELLED, ValueType
from unpooled_worker.sources import Contents, Source
from unpooled_worker.sources.source import Split, name_key

Type = Literal["scale", "nominal", "ordinal"]
Range = tuple[int, int]
ABSENT = -1  # the slot of a column that another party holds
ALL_ZERO = 1 << 40  # the slot of a sparse column that has no entry at this party
VIEW = Path("the view")
_NUMBERED = re.compile(r"c\d+")
# The first of these that holds every party's values is the column's type.
_NARROWEST: tuple[ValueType, ...] = (
    *("truth", "integer", "long", "decimal", "single", "float", "date", "timestamp", "duration", "text"),
)
_FRACTIONAL = {"decimal", "single", "float"}
_CALLED = dict.fromkeys(["integer", "long", "decimal", "single", "float"], "numbers") | {
    "date": "dates",
    "timestamp": "dates",
    "duration": "durations",
    "truth": "truth values",
}


class ShardSchema(Model):
    """What a party tells the others, sealed, about its shard. In a split by rows it hides their number."""

    split: Split
    terms: str  # what the release step needs of this party
    names: list[str]
    holds: list[ValueType]
    fits: list[tuple[ValueType, ...]]
    digits: dict[int, tuple[int, int]]  # this and the next two, by place
    numerals: dict[int, str]
    faults: dict[int, str]
    person: str | None
    letter_case: str | None
    declared: list[Type | None]
    lines: list[int | None]
    numbered: list[bool]
    open_ended: bool
    rows: int | None
    row_range: Range | None
    column_range: Range | None

    @classmethod
    def of(cls, source: Source, table: Contents, terms: str, party: str) -> Self:
        """A view's faults are its datasets', which name their party already."""
        blamed = "" if source.path == VIEW else f"{party}: "
        return cls(
            split=source.split,
            terms=terms,
            names=[column.name for column in table.columns],
            holds=[column.holds for column in table.columns],
            fits=[column.fits for column in table.columns],
            digits={at: column.digits for at, column in enumerate(table.columns) if any(column.digits)},
            numerals={at: column.numerals for at, column in enumerate(table.columns) if column.numerals},
            faults={at: blamed + column.fault for at, column in enumerate(table.columns) if column.fault},
            person=source.person or None,
            letter_case=source.letter_case,
            declared=[column.declared for column in table.columns],
            lines=[column.line for column in table.columns],
            numbered=[column.numbered for column in table.columns],
            open_ended=table.open_ended,
            rows=None if source.split == "rows" else table.rows,
            row_range=source.row_range,
            column_range=source.column_range,
        )

    def names_from(self, offset: int) -> list[str]:
        """Columns without names are numbered on from the parties before."""
        pairs = list(zip(self.names, self.numbered, strict=True))
        offset += bool(offset) and ("c0", True) in pairs
        return [f"c{int(name[1:]) + offset}" if numbered and offset else name for name, numbered in pairs]


@dataclass(frozen=True)
class Columns:
    """The pooled table's columns."""

    names: list[str]
    types: list[ColumnType]
    holds: list[ValueType]
    digits: dict[int, tuple[int, int]]
    faults: dict[int, str]  # a request that uses such a column fails. SQL can still use one that holds text
    whole: set[int]  # text in which some parties write 1 and others 1.0
    respelled: set[int]  # text with a fault, where a party's numbers have lost their spelling
    persons: set[int]  # no request uses these, unless it names them
    places: list[NDArray[np.int64]]  # for each party, where each of its columns stands
    holders: NDArray[np.bool_]  # (parties, columns)

    @cached_property
    def text(self) -> NDArray[np.bool_]:
        """A column with a fault may be meant as numbers, so none is passed over as text."""
        return np.array(
            [h in LABELLED and at not in self.faults for at, h in enumerate(self.holds)], np.bool_
        )

    @cached_property
    def dated(self) -> NDArray[np.bool_]:
        return np.array([holds in DATED for holds in self.holds], np.bool_)

    @cached_property
    def categorical(self) -> NDArray[np.bool_]:
        return np.array([kind in ("nominal", "ordinal") for kind in self.types], np.bool_)

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {name_key(name): place for place, name in enumerate(self.names)}

    def numeric(self, names: Iterable[str] | None) -> NDArray[np.int64]:
        """For a figure that mixes columns: those named, which must hold numbers, or all that do."""
        found = self.find(names)
        text = found[self.text[found]]
        if len(text) and (names is not None or len(text) == len(found)):
            raise UsageError(f"the column {self.names[text[0]]!r} holds text, and this figure needs numbers")
        return found.compress(~self.text[found] & ~(self.dated[found] & (names is None)))

    def find(self, names: Iterable[str] | None) -> NDArray[np.int64]:
        """The places of these columns, or of all."""
        if names is None:
            return np.delete(np.arange(len(self.names)), [*self.persons])
        found: dict[int, None] = {}
        for name in names:
            if (place := self._by_key.get(name_key(name))) is None:
                near = difflib.get_close_matches(name, self.names[:2000], 3) or self.names
                raise UsageError(f"there is no column {name!r}; there are {listed(map(repr, near))}")
            if place in found:
                raise UsageError(f"the column {name!r} is named twice")
            found[place] = None
        return np.array(list(found), np.int64)


def listed(items: Iterable[str], most: int = 8) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def _sides(values: Iterable[object], parties: Iterable[str]) -> str:
    """Such as "rows at a, b; columns at c"."""
    holding = defaultdict(list)
    for value, party in zip(values, parties, strict=True):
        holding[value].append(party)
    return "; ".join(f"{value} at {listed(names)}" for value, names in holding.items())


def fit(parties: Sequence[str], schemas: Sequence[ShardSchema]) -> Columns:
    splits = [schema.split for schema in schemas]
    if len(set(splits)) > 1:
        raise DataError(f"the parties disagree on the split: {_sides(splits, parties)}")
    arrange = {"rows": _by_rows, "columns": _by_columns, "blocks": _in_blocks}[splits[0]]
    names, own_names, ranges = arrange(parties, schemas)
    if not names:
        raise DataError(f"the dataset has no columns: it is empty at {listed(parties)}")
    by_key = {name_key(name): place for place, name in enumerate(names)}
    places = [np.array([by_key[name_key(name)] for name in own], np.int64) for own in own_names]
    holders = np.zeros((len(parties), len(names)), np.bool_)
    for row, (start, stop) in zip(holders, ranges, strict=True):
        row[start:stop] = True
    faults = _lacking(parties, schemas, names, places) if splits[0] == "rows" else {}
    for schema, own in reversed([*zip(schemas, places, strict=True)]):
        faults |= {int(own[at]): fault for at, fault in schema.faults.items()}
    persons = {by_key[key] for o in schemas if o.person and (key := name_key(o.person)) in by_key}
    return Columns(names, *_types(parties, schemas, names, places, faults), persons, places, holders)


Arrangement = tuple[list[str], list[list[str]], list[Range]]  # the pooled names; each party's, and its range


def _by_rows(parties: Sequence[str], schemas: Sequence[ShardSchema]) -> Arrangement:
    _check_related(parties, schemas)
    spellings: dict[str, str] = {}
    for schema in schemas:
        for name in schema.names:
            spellings.setdefault(name_key(name), name)
    numbered = {
        n for o in schemas if o.open_ended for n, flag in zip(o.names, o.numbered, strict=True) if flag
    }
    names = list(spellings.values())
    if numbered:
        names.sort(key=lambda name: int(name[1:]) if name in numbered else -1)
    return names, [schema.names for schema in schemas], [(0, len(names))] * len(schemas)


def _check_related(parties: Sequence[str], schemas: Sequence[ShardSchema]) -> None:
    """Names that are all different may be a first row of data, so none is quoted."""
    kinds = {party: all(o.numbered) for party, o in zip(parties, schemas, strict=True) if o.names}
    if len(set(kinds.values())) > 1 and not any(schema.open_ended for schema in schemas):
        bare = listed(party for party, numbered in kinds.items() if numbered)
        raise DataError(
            f"the other parties name their columns, but {bare} has no header; state `names` in a TOML file"
        )
    (first, keys), *others = [
        (party, set(map(name_key, schema.names)))
        for party, schema in zip(parties, schemas, strict=True)
        if schema.names
    ] or [("", set())]
    if strangers := [party for party, own in others if keys.isdisjoint(own)]:
        raise DataError(
            f"{first} has no column name in common with {listed(strangers)}; does a file lack its header "
            "line, or is this a split by columns? `unpooled inspect` shows a party its names"
        )


def _lacks(party: str, own: list[str], lacking: Iterable[str]) -> str:
    return (
        f"{party} lacks the column {listed(map(repr, lacking))}, which another party has; "
        f"its first line gives {listed(map(repr, own))}. Rename or leave out columns in a TOML file"
    )


def _lacking(
    parties: Sequence[str], schemas: Sequence[ShardSchema], names: list[str], places: list[NDArray[np.int64]]
) -> dict[int, str]:
    faults: dict[int, str] = {}
    for party, schema, own in zip(parties, schemas, places, strict=True):
        absent = np.setdiff1d(np.arange(len(names)), own).tolist() if schema.names else []
        # A format that states no width has 0 in each numbered column that it lacks.
        if absent := [at for at in absent if not (schema.open_ended and _NUMBERED.fullmatch(names[at]))]:
            faults = dict.fromkeys(absent, _lacks(party, schema.names, (names[at] for at in absent))) | faults
    return faults


def _by_columns(parties: Sequence[str], schemas: Sequence[ShardSchema]) -> Arrangement:
    lengths = [f"{schema.rows:,} rows" for schema in schemas]
    if len(set(lengths)) > 1:
        raise DataError(f"a split by columns needs the same rows at every party: {_sides(lengths, parties)}")
    own_names, offset = [], 0
    for schema in schemas:
        own_names.append(schema.names_from(offset))
        numbers = [int(n[1:]) for n, flag in zip(own_names[-1], schema.numbered, strict=True) if flag]
        offset = max([offset + len(schema.names), *numbers])
    names = [name for own in own_names for name in own]
    _check_distinct(names, [party for party, own in zip(parties, own_names, strict=True) for _ in own])
    return names, own_names, list(pairwise(np.cumsum([0, *map(len, own_names)]).tolist()))


def _check_distinct(names: list[str], holders: list[str]) -> None:
    first: dict[str, int] = {}
    for place, name in enumerate(names):
        if (earlier := first.setdefault(name_key(name), place)) != place:
            raise DataError(
                f"{holders[earlier]} and {holders[place]} both have a column {name!r}; "
                "rename it or leave it out in a TOML file, or is this a split by rows?"
            )


def _in_blocks(parties: Sequence[str], schemas: Sequence[ShardSchema]) -> Arrangement:
    rows = [schema.row_range or (0, 0) for schema in schemas]
    ranges = [schema.column_range or (0, 0) for schema in schemas]
    for party, schema, *stated in zip(parties, schemas, rows, ranges, strict=True):
        for what, (start, stop), size in zip(
            ("rows", "columns"), stated, (schema.rows, len(schema.names)), strict=True
        ):
            if stop - start != size:
                raise DataError(f"{party} states {what} = [{start}, {stop}] but has {size:,} {what}")
    _check_tiling(parties, rows, ranges)
    own_names = [schema.names_from(start) for schema, (start, _) in zip(schemas, ranges, strict=True)]
    width = max(stop for _, stop in ranges)
    names, namers = [""] * width, [""] * width
    for party, own, (start, stop) in reversed(list(zip(parties, own_names, ranges, strict=True))):
        names[start:stop], namers[start:stop] = own, [party] * len(own)
    for party, own, (start, stop) in zip(parties, own_names, ranges, strict=True):
        keys = set(map(name_key, own))
        if lacking := [name for name in names[start:stop] if name_key(name) not in keys]:
            raise DataError(_lacks(party, own, lacking))
    _check_distinct(names, namers)
    return names, own_names, ranges


def _check_tiling(parties: Sequence[str], rows: list[Range], columns: list[Range]) -> None:
    height = max(stop for _, stop in rows)
    for left, right in pairwise(sorted({0, *(edge for span in columns for edge in span)})):
        blocks = sorted(
            (*row_span, party)
            for party, row_span, (start, stop) in zip(parties, rows, columns, strict=True)
            if start <= left < stop and row_span[0] < row_span[1]
        )
        edges = [(0, 0, ""), *blocks, (height, height, "")]
        for (_, end, above), (start, stop, below) in pairwise(edges):
            where = f"rows [{min(end, start)}, {min(max(end, start), stop)}] of columns [{left}, {right}]"
            if start < end:
                raise DataError(f"the blocks of {above} and {below} overlap in {where}")
            if start > end:
                near = listed(filter(None, (above, below))) or listed(parties)
                raise DataError(f"there is a gap: no party holds {where}, beside the blocks of {near}")


class _Held(NamedTuple):
    party: str
    schema: ShardSchema
    at: int

    @property
    def holds(self) -> ValueType:
        return self.schema.holds[self.at]

    @property
    def respelled(self) -> bool:
        """It has numbers that, as text, may not be what was written."""
        return self.holds in _FRACTIONAL or (
            self.holds == "integer" and "text" not in self.schema.fits[self.at]
        )

    def __str__(self) -> str:
        line = self.schema.lines[self.at]
        return f"{_CALLED.get(self.holds, self.holds)} at {self.party}" + (f" (line {line})" if line else "")


def _common(parts: list[_Held]) -> ValueType | None:
    held = {part.holds for part in parts} - {"nothing"}
    if len(held) < 2:
        return next(iter(held), "nothing")
    for kind in _NARROWEST:
        # Integers are codes only beside text that has numerals too. 0 and 1 are not "no" and "yes".
        numerals = {part.schema.numerals.get(part.at) for part in parts} - {None}
        # Where the text has both 250 and 250.0, a float could be either.
        unclear = "other" in numerals and held & _FRACTIONAL
        usable = kind != "text" or (numerals and not unclear)
        fitting = (part.holds in (kind, "nothing") or kind in part.schema.fits[part.at] for part in parts)
        if (kind in held or kind == "float") and usable and all(fitting):
            return kind
    return None


def _types(
    parties: Sequence[str],
    schemas: Sequence[ShardSchema],
    names: list[str],
    places: list[NDArray[np.int64]],
    faults: dict[int, str],
) -> tuple[list[ColumnType], list[ValueType], dict[int, tuple[int, int]], dict[int, str], set[int], set[int]]:
    columns: list[list[_Held]] = [[] for _ in names]
    for party, schema, own in zip(parties, schemas, places, strict=True):
        for at, place in enumerate(own.tolist()):
            columns[place].append(_Held(party, schema, at))
    types: list[ColumnType] = []
    holds: list[ValueType] = []
    digits, whole, respelled = dict[int, tuple[int, int]](), set[int](), set[int]()
    for place, (name, parts) in enumerate(zip(names, columns, strict=True)):
        kind, stated = _common(parts), {said: p.party for p in parts if (said := p.schema.declared[p.at])}
        if place in faults:
            mixed = all(p.holds == "text" for p in parts if p.at in p.schema.faults)
            kind = "text" if mixed and len(parts) == len(parties) else "nothing"
        elif kind is None:
            sides = {_CALLED.get(p.holds): p for p in parts if p.holds != "nothing"}
            kind, faults[place] = (
                "text",
                f"the column {name!r} holds {' but '.join(map(str, sides.values()))}",
            )
            faults[place] += '; if these are codes, state the column\'s type as "text" at each party'
            faults[place] += ', and if numbers, as "scale"' * any(p.at in p.schema.numerals for p in parts)
        elif len(stated) > 1:
            faults[place] = (
                f"the column {name!r} is declared {' but '.join(map(' at '.join, stated.items()))}"
            )
        elif kind in LABELLED and "scale" in stated:
            text = next(part for part in parts if part.holds in LABELLED)
            faults[place] = f"the column {name!r} is scale at {stated['scale']} but text at {text.party}"
        elif kind == "decimal":
            before, after = np.max(
                [p.schema.digits.get(p.at, (19, 0)) for p in parts if p.holds != "nothing"], 0
            )
            kind, digits[place] = "decimal" if before + after <= 38 else "float", (int(before), int(after))
        elif kind == "text":
            numerals = {
                p.schema.numerals.get(p.at, "1" * (p.holds not in ("text", "nothing"))) for p in parts
            }
            whole |= {place} if numerals - {""} == {"1", "1.0"} else set()
        if place in faults and kind == "text" and any(part.respelled for part in parts):
            respelled.add(place)
        holds.append(kind)
        usual: ColumnType = "nominal" if kind in LABELLED and place not in faults else "scale"
        types.append(next(iter(stated), usual))
        types[-1] = "date" if types[-1] == "scale" and kind in DATED else types[-1]
    return types, holds, digits, faults, whole, respelled
