"""What the parties settle about a dataset before they compute, until a shard, a policy or a party changes."""

import hashlib
import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool
from unpooled_worker.aggregates.powers import Span
from unpooled_worker.pages import Watch
from unpooled_worker.sources.source import Split
from unpooled_worker.storage.derived import DerivedShards
from unpooled_worker.storage.shard import Shard

from .schema import ABSENT, ALL_ZERO, Columns, ShardSchema, fit
from .spellings import case_clashes, conformed

BY_POLICY = "the policy of"
PERSON = "it says who each person is, and is never released"


def basis(shard: Shard, *others: object) -> object:
    return shard.version, shard.source, shard.pages.folder, others


@dataclass(frozen=True)
class Agreement:
    id: str
    check_key: bytes = field(repr=False)
    parties: list[str]
    terms: tuple[str, ...] = field(repr=False)  # each party's, for the release step
    split: Split
    rows: int
    columns: Columns
    closed: NDArray[np.object_]  # for each column, why it is closed, or ""
    clashes: set[int]  # columns whose labels the parties write in different letter case
    folded: set[int]  # those that are therefore in lower case
    people: int
    personal: bool  # some party says who each row's person is
    span: Span  # covers every party's values
    # This party's own place in the table.
    first_row: int  # 0 in a split by rows, where no party knows the others' sizes
    slots: NDArray[np.int64]
    places: NDArray[np.int64]  # among the shard's columns, or -1
    remembered: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def closed_by_policy(self) -> bool:
        return any(reason.startswith(BY_POLICY) for reason in self.closed[self.closed != ""])

    @property
    def repeats(self) -> bool:
        """Whether anyone has several rows."""
        return self.people < self.rows

    @cached_property
    def form(self) -> str:
        """All that a view of the dataset depends on, beside the shard."""
        columns = self.columns
        facts = (
            columns.names,
            columns.types,
            columns.holds,
            columns.digits,
            columns.faults,
            self.closed.tolist(),
        )
        return hashlib.sha256(repr([facts, sorted(self.clashes), sorted(self.folded)]).encode()).hexdigest()

    @classmethod
    def reach(
        cls,
        pool: MaskedPool,
        parties: list[str],
        shard: Shard,
        terms: str,
        closes: Callable[[list[str]], list[str]],
        max_levels: int,
        derived: DerivedShards,
        watch: Watch,
    ) -> Self:
        rank, table = pool.group.rank, shard.table
        own = ShardSchema.of(shard.source, table, terms, parties[rank])
        schemas = [*map(ShardSchema.model_validate_json, pool.share(own.model_dump_json().encode()))]
        columns = fit(parties, schemas)
        slots = np.where(columns.holders[rank], ALL_ZERO, ABSENT)
        slots[columns.places[rank]] = [column.slot for column in table.columns]
        slots[[*columns.faults]] = ABSENT

        # A policy names columns as the party's own file does, whatever their numbers in the pooled table.
        names = {columns.names[place]: columns.names[place] for place in np.flatnonzero(slots == ALL_ZERO)}
        names |= {
            name: columns.names[place] for name, place in zip(own.names, columns.places[rank], strict=True)
        }
        # A view has none of the columns that a policy closes, and says itself what else holds for its own.
        reasons = shard.facts["closed"] if shard.facts else dict.fromkeys(closes(list(names)), "")
        closed = _closed(pool, parties, columns, {names[name]: why for name, why in reasons.items()})
        slots[closed != ""] = ABSENT
        columns.persons.update(np.flatnonzero(closed == PERSON).tolist())  # a view's copies of the id
        clashes, stated = set[int](), {schema.letter_case for schema in schemas} - {None}
        if shard.facts:
            clashes = set(columns.find(shard.facts["clashes"]).tolist())
        elif own.split != "columns" and stated != {"keep"}:
            clashes = case_clashes(pool, columns, table, slots, max_levels)
        folded = clashes if stated == {"merge"} else set()
        shard = conformed(shard, columns, rank, folded, derived, watch)
        places = np.full(len(slots), -1)
        places[columns.places[rank]] = np.arange(len(table.columns))
        sizes = np.array([table.rows, shard.people] if own.split == "rows" else [], np.int64)
        sizes, ((low, high),) = pool.together(
            partial(pool.sum, sizes), partial(pool.span, [shard.pages.summary.span])
        )
        rows, people = sizes.tolist() or [max((o.row_range or (0, o.rows or 0))[1] for o in schemas)] * 2
        return cls(
            id=pool.transcript[:12].hex(),
            check_key=pool.check_key,
            parties=parties,
            terms=tuple(schema.terms for schema in schemas),
            split=own.split,
            rows=rows,
            columns=columns,
            closed=closed,
            clashes=clashes - folded,
            folded=folded,
            people=people,
            personal=any(schema.person for schema in schemas),
            span=(min(low, 0), max(high, 0)),
            first_row=(own.row_range or (0, 0))[0],
            slots=slots,
            places=places,
        )


@dataclass(frozen=True)
class Agreed:
    """A party's shard, with the types that all have agreed on."""

    shard: Shard
    agreement: Agreement
    rank: int

    def place(self, name: str) -> int:
        return int(self.agreement.columns.find([name])[0])


def _closed(
    pool: MaskedPool, parties: list[str], columns: Columns, own: dict[str, str]
) -> NDArray[np.object_]:
    reasons = np.full(len(columns.names), "", object)
    for party, text in zip(parties, pool.share(json.dumps(own).encode()), strict=True):
        for name, reason in json.loads(text).items():
            reasons[columns.find([name])] = reason or f"{BY_POLICY} {party} closes this column"
    reasons[[at for at in columns.persons if not reasons[at]]] = PERSON
    return reasons
