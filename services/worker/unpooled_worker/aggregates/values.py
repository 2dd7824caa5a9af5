"""A party's values of some pooled columns, in no order of rows: all that a statistic of one column needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from unpooled_worker.storage.kinds import SORTED
from unpooled_worker.storage.powers import Span
from unpooled_worker.storage.shard import Pages, Watch
from unpooled_worker.tables.schema import ABSENT
from unpooled_worker.tables.table import Data

T = TypeVar("T")


@dataclass(frozen=True)
class ColumnValues:
    pages: Pages
    slots: NDArray[np.int64]
    rows: NDArray[np.int64]  # this party's, in each bag; those that the pages do not account for hold 0
    text: NDArray[np.bool_]
    labels: list[list[str] | None]
    closed: NDArray[np.object_]
    span: Span
    pooled_rows: int  # no bag has more over all parties
    watch: Watch
    categorical: NDArray[np.bool_] = field(kw_only=True)  # by the parties' word, not the analyst's

    @classmethod
    def of(cls, data: Data, columns: NDArray[np.int64]) -> Self:
        agreed, slots = data.agreed, data.agreed.slots[columns]
        return cls(
            data.shard.pages,
            slots,
            np.where(slots == ABSENT, 0, data.shard.table.rows),
            agreed.columns.text[columns],
            [agreed.labels[column] for column in columns.tolist()],
            agreed.closed[columns],
            agreed.span,
            agreed.rows,
            data.watch,
            categorical=agreed.columns.categorical[columns],
        )

    def __len__(self) -> int:
        return len(self.slots)

    def scan(self, function: Callable[..., T], *arguments: Any, light: bool = True) -> Iterator[T]:
        """Over the sorted pages."""
        return self.pages.map(SORTED, function, *arguments, watch=self.watch, light=light)
