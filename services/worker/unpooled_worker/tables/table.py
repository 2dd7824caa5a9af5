"""What an analysis works with, and the two steps that every analysis has."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool, Pool
from unpooled.protocol.errors import PolicyError
from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Reply
from unpooled.protocol.requests import Request
from unpooled_worker.disclosure.policy import Rules
from unpooled_worker.storage.kinds import Kind
from unpooled_worker.storage.shard import Shard, Watch

from .agreement import Agreement

R = TypeVar("R", bound=Request)
Cleared = TypeVar("Cleared")
T = TypeVar("T")


@dataclass(frozen=True)
class Data:
    """One version of a dataset, for the length of a request."""

    agreed: Agreement
    shard: Shard
    watch: Watch

    def map(self, kind: Kind, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        return self.shard.pages.map(kind, function, *arguments, watch=self.watch)

    def require_open(self, columns: NDArray[np.int64]) -> None:
        """For a result that mixes these columns, and so cannot leave one out."""
        for column in columns[self.agreed.closed[columns] != ""]:
            name = self.agreed.columns.names[column]
            raise PolicyError(f"{name!r}: {self.agreed.closed[column]}; name the columns to use")


@dataclass(frozen=True)
class Job:
    pool: MaskedPool
    datasets: dict[str, Data]  # in the order of the request's `datasets`
    record: Callable[..., None]  # logs an event and its facts: first, for any figure that progress will show
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed when the request ends

    @property
    def data(self) -> Data:
        return next(iter(self.datasets.values()))

    @property
    def rules(self) -> Rules:
        return self.data.agreed.rules

    @property
    def column_pool(self) -> Pool:
        """Those who hold parts of one column: in a split by columns, this party alone."""
        return Pool() if self.data.agreed.split == "columns" else self.pool


@dataclass(frozen=True)
class Analysis(Generic[R, Cleared]):
    """The same straight-line code at every party.

    `screen` applies the rules: it refuses the request, or returns what has been cleared. `compute`
    can only be called with that.
    """

    screen: Callable[[R, Job], Cleared]
    compute: Callable[[R, Job, Cleared], Reply[Model]]
