"""What the parties settle about a dataset before they compute, until a shard, a policy or a party changes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool
from unpooled_worker.aggregates.powers import Span
from unpooled_worker.sources.source import Split
from unpooled_worker.storage.shard import Shard

from .schema import ABSENT, ALL_ZERO, Columns, ShardSchema, fit


def basis(shard: Shard, *others: object) -> object:
    return shard.version, shard.source.split, shard.source.row_range, shard.source.column_range, others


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
    span: Span  # covers every party's values
    # This party's own place in the table.
    first_row: int  # 0 in a split by rows, where no party knows the others' sizes
    slots: NDArray[np.int64]
    labels: list[list[str] | None]  # for each column, what its codes stand for; None if too many

    @classmethod
    def reach(
        cls,
        pool: MaskedPool,
        parties: list[str],
        shard: Shard,
        terms: str,
        closes: Callable[[list[str]], list[str]],
    ) -> Self:
        rank, table = pool.group.rank, shard.table
        own = ShardSchema.of(shard.source, table, terms)
        schemas = [*map(ShardSchema.model_validate_json, pool.share(own.model_dump_json().encode()))]
        columns = fit(parties, schemas)
        slots = np.where(columns.holders[rank], ALL_ZERO, ABSENT)
        slots[columns.places[rank]] = [column.slot for column in table.columns]
        labels: list[list[str] | None] = [[]] * len(slots)
        for place, column in zip(columns.places[rank].tolist(), table.columns, strict=True):
            labels[place] = column.labels if column.holds == "text" else []

        # A policy names columns as the party's own file does, whatever their numbers in the pooled table.
        names = {columns.names[place]: columns.names[place] for place in np.flatnonzero(slots == ALL_ZERO)}
        names |= {
            name: columns.names[place] for name, place in zip(own.names, columns.places[rank], strict=True)
        }
        closed = _closed(pool, parties, columns, [names[name] for name in closes(list(names))])
        slots[closed != ""] = ABSENT
        if own.split == "rows":
            rows = int(pool.sum(np.array([table.rows]))[0])
        else:
            rows = max((o.row_range or (0, o.rows or 0))[1] for o in schemas)
        ((low, high),) = pool.span([shard.pages.summary.span])
        return cls(
            id=pool.transcript[:12].hex(),
            check_key=pool.check_key,
            parties=parties,
            terms=tuple(schema.terms for schema in schemas),
            split=own.split,
            rows=rows,
            columns=columns,
            closed=closed,
            span=(min(low, 0), max(high, 0)),
            first_row=(own.row_range or (0, 0))[0],
            slots=slots,
            labels=labels,
        )


def _closed(pool: MaskedPool, parties: list[str], columns: Columns, own: list[str]) -> NDArray[np.object_]:
    reasons = np.full(len(columns.names), "", object)
    for party, text in zip(parties, pool.share(json.dumps(own).encode()), strict=True):
        reasons[columns.find(json.loads(text))] = f"the policy of {party} closes this column"
    return reasons
