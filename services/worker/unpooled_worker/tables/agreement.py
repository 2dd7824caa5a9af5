"""What the parties settle about a dataset before they compute on it. It holds until a shard changes."""

import json
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool
from unpooled.protocol.errors import PolicyError
from unpooled_worker.disclosure.policy import Policy, Rules
from unpooled_worker.sources.source import Split
from unpooled_worker.storage.powers import Span
from unpooled_worker.storage.shard import Shard

from .schema import ABSENT, ALL_ZERO, Columns, ShardSchema, fit, listed


def basis(shard: Shard) -> object:
    return shard.version, shard.source.split, shard.source.row_range, shard.source.column_range


@dataclass(frozen=True)
class Agreement:
    id: str
    basis: object  # it holds while this stays the same
    check_key: bytes = field(repr=False)
    parties: list[str]
    rules: Rules  # the strictest of all the parties'
    against_boosting: list[str]  # the parties that have not allowed it
    split: Split
    rows: int
    columns: Columns
    closed: NDArray[np.object_]  # for each column, why it is closed, or ""
    span: Span  # covers every party's values
    # This party's own place in the table.
    first_row: int  # 0 in a split by rows, where no party knows the others' sizes
    slots: NDArray[np.int64]
    labels: list[list[str] | None]  # for each column, what its codes stand for; None if too many
    per_party: bool  # whether this party lets its own figures be shown

    @classmethod
    def reach(cls, pool: MaskedPool, parties: list[str], shard: Shard, policy: Policy) -> Self:
        rank, table = pool.group.rank, shard.table
        own = ShardSchema.of(shard.source, table, policy.rules)
        schemas = [
            ShardSchema.model_validate_json(text) for text in pool.share(own.model_dump_json().encode())
        ]
        rules, columns = Rules.strictest([schema.rules for schema in schemas]), fit(parties, schemas)
        if (
            own.split != "columns"
            and (fewest := columns.holders.sum(0).min(initial=len(parties))) < rules.min_parties
        ):
            raise PolicyError(
                f"the policy needs {rules.min_parties} parties to hold rows of each column (min_parties), "
                f"and there are {fewest}: {listed(parties)}"
            )
        if table.rows < rules.min_rows:
            raise PolicyError(f"{parties[rank]} has fewer than the policy's {rules.min_rows} rows (min_rows)")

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
        closed = _closed(pool, parties, columns, [names[name] for name in policy.closed(list(names))])
        slots[closed != ""] = ABSENT
        if own.split == "rows":
            rows = int(pool.sum(np.array([table.rows]))[0])
        else:
            rows = max((o.row_range or (0, o.rows or 0))[1] for o in schemas)
        ((low, high),) = pool.span([shard.pages.summary.span])
        return cls(
            id=pool.transcript[:12].hex(),
            basis=basis(shard),
            check_key=pool.check_key,
            parties=parties,
            rules=rules,
            against_boosting=[p for p, o in zip(parties, schemas, strict=True) if not o.rules.boosting],
            split=own.split,
            rows=rows,
            columns=columns,
            closed=closed,
            span=(min(low, 0), max(high, 0)),
            first_row=(own.row_range or (0, 0))[0],
            slots=slots,
            labels=labels,
            per_party=policy.per_party,
        )


def _closed(pool: MaskedPool, parties: list[str], columns: Columns, own: list[str]) -> NDArray[np.object_]:
    reasons = np.full(len(columns.names), "", object)
    for party, text in zip(parties, pool.share(json.dumps(own).encode()), strict=True):
        reasons[columns.find(json.loads(text))] = f"the policy of {party} closes this column"
    return reasons
