"""A dataset as one request sees it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from unpooled.exact.pool import MaskedPool, Pool
from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.terms import PARTY, Term
from unpooled.protocol.views import View
from unpooled_worker.arrays import Integers
from unpooled_worker.labels import NO_LABELS, Labels
from unpooled_worker.pages import Watch
from unpooled_worker.sources.model import MAX_LABELS
from unpooled_worker.storage.checkpoints import Checkpoints
from unpooled_worker.storage.shard import Shard
lazy from unpooled.scoring.scorers import Scorer

from .agreement import Agreement
from .schema import Columns
from .spellings import case_clash

FEWER = "take fewer columns or groups"
_MAX_REMEMBERED = 32
_ORDINARY_ANSWER_BYTES = 50_000_000


@dataclass(frozen=True)
class Limits:
    """What an algorithm that adapts to the data is told beforehand. The defaults are no limits."""

    min_people: int = 0  # behind a label or a term
    min_tail: int = 0  # on each side of a cut
    max_levels: int = MAX_LABELS
    people_per_parameter: int = 0
    watched_levels: int = 0  # the release step looks at the levels of a numeric column with up to so many
    keyed: bool = False  # it needs the rows' keys
    step_people: int = 0  # at each step of a column's pooled values; with 0 a step is one value


@dataclass(frozen=True)
class Table:
    """One version of a dataset, and which of its rows are asked about. `Rows.of` gives those."""

    name: str
    agreed: Agreement
    shard: Shard
    view: View | None  # that made the shard
    part_of: Callable[[View], Shard]  # only the rows and people of a part of that view
    where: Sequence[Term]
    limits: Limits
    pool: MaskedPool
    watch: Watch
    record: Callable[..., None]  # logs an event and its facts: first, for any figure that progress will show
    cleanup: ExitStack  # closed when the request ends
    others: dict[str, Table] = field(default_factory=dict)  # the request's other datasets
    model: Scorer | None = None  # that the request uses

    @property
    def columns(self) -> Columns:
        return self.agreed.columns

    @property
    def party(self) -> str:
        return self.agreed.parties[self.pool.group.rank]

    @property
    def column_pool(self) -> Pool:
        """Those who hold parts of one column: in a split by columns, this party alone."""
        return Pool() if self.agreed.split == "columns" else self.pool

    def labels(self, column: int) -> Labels | None:
        """What this party's codes stand for, or None if it has too many."""
        if not self.columns.text[column] or (place := self.agreed.places[column]) < 0:
            return NO_LABELS
        own = self.shard.table.columns[place]
        return None if own.many else own.labels or NO_LABELS

    def remembered[T](self, key: Hashable, work: Callable[[], T]) -> T:
        """What took rounds to find of these rows. If every party still has it, that takes one."""
        kept, key = self.agreed.remembered, (key, tuple(self.where), self.limits)
        found: T | None = kept.get(key)
        if self.pool.sum(np.array([found is None], np.int64))[0] or found is None:
            for oldest in list(kept)[:-_MAX_REMEMBERED]:
                kept.pop(oldest, None)
            found = kept[key] = work()
        return found

    def require_rows(self, what: str) -> None:
        if (split := self.agreed.split) != "rows":
            raise UsageError(f"{what} needs data that is split by rows, and this is split by {split}")

    def require_memory(self, needed: float, what: str, advice: str) -> None:
        """Before the work. The error has no size in it, since that would tell this party's."""
        if needed > self.shard.pages.engine.memory_limit:
            raise LimitError(
                f"{self.party}: {what} would need more memory than FEDERATED_MEMORY_LIMIT allows; "
                f"{advice}, or have the limit raised"
            )

    def require_answer_memory(self, needed: float, what: str, advice: str) -> None:
        """A limit that was set low to make pages small still leaves room for an ordinary answer."""
        if needed > _ORDINARY_ANSWER_BYTES:
            self.require_memory(needed, what, advice)

    def require_open(self, columns: Integers) -> Integers:
        """For a result that mixes these columns, and so cannot leave one out."""
        for column in columns[self.agreed.closed[columns] != ""]:
            name = self.columns.names[column]
            raise PolicyError(f"{name!r}: {self.agreed.closed[column]}; leave it out of the request")
        return columns

    def require_sound(self, columns: Integers, labels: bool = False) -> None:
        """With `labels`, the request also tells one label from another."""
        agreed = self.agreed
        for column in (
            columns.tolist() if self.columns.faults or self.columns.persons or agreed.clashes else ()
        ):
            if column in self.columns.persons:
                self.require_open(np.array([column]))
            if column in self.columns.faults and not agreed.closed[column]:
                raise DataError(self.columns.faults[column])
            if labels and column in agreed.clashes:
                raise DataError(case_clash(self.columns.names[column]))

    def column_of(self, term: Term) -> int:
        """-1 for the party."""
        if term.column == PARTY:
            return -1
        self.require_sound(found := self.require_open(self.columns.find([term.column])))
        return int(found[0])

    def scale_columns(self, names: Sequence[str] | None, most: int) -> Integers:
        """Those named, or all that are of type scale."""
        asked = self.columns.find(names)
        if names is None:
            asked = asked[~(self.columns.categorical | self.columns.dated)[asked]]
        if len(asked) > most:
            raise LimitError(
                f"{len(asked):,} columns are past the limit of {most:,}; name the columns to use"
            )
        return asked

    def checkpoints(self, *settings: str) -> Checkpoints:
        """Of the run with these settings, on these versions of every party's data."""
        versions = [self.shard.version, *(other.shard.version for other in self.others.values())]
        return Checkpoints(self.pool, self.shard.pages.folder, self.party, versions, settings)
