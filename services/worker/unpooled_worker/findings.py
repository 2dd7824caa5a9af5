"""What an analysis hands to the release step: its figures, each with what it rests on.

An analysis knows no policy. A reply can hold only the `Figures` that come back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from unpooled.analyses.summaries import Summaries
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import Term
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.storage.shard import Pages
from unpooled_worker.tables.coding import Coder
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table


@dataclass(frozen=True)
class Wanted:
    """Statistics of single columns. Each rests on the people who have a value in its column and group."""

    columns: Integers
    statistics: Sequence[str]  # as `describe` names them, "sum", "sumsq", or a quantile's share as text
    applies: Flags | bool = True  # by statistic and column
    nominal: Flags | bool = False  # the columns to count by level
    by: Sequence[Term] = ()
    few: Flags | bool = False  # the nominal columns to count only if they have few levels
    overall: bool = False  # for all the rows, beside the groups
    whole: bool = False  # the first statistic over all the columns as one
    bins: int | Sequence[float] | None = None  # a histogram's number of bins or its edges; 0 for round edges
    ranked: Flags | bool = False  # the columns to compare between the groups by a rank test
    weighted: bool = False  # also with weights, which the last column has


@dataclass(frozen=True)
class Counts:
    """Counts of rows out of a total that may be known."""

    values: Integers
    total: int
    keys: Callable[[], Integers]  # this party's sum of the row keys behind each
    people: Integers | None = None  # behind each and behind what it leaves, if anyone has several rows
    nearby: Integers | int = 0  # the least difference, other than 0, from another count that may be known


class Basis(NamedTuple):
    """For each estimate, what could be worked out from it."""

    own: Integers  # the least count, other than 0, that it would give back by itself
    together: Integers  # and with the other estimates
    shares: Floats  # as `Sides.shares`, of the group's sum that it would give back


@dataclass(frozen=True)
class Estimates:
    """Figures that mix columns. What is needed only under a rule is a function, and may take a round."""

    values: Floats
    people: Integers  # the fewest whom each describes
    rows: Rows
    counted: Figures  # the released number of rows behind each, or behind all
    profile: Profile  # of the numeric columns, to at least the second power
    profiled: Integers  # those columns
    columns: Integers  # in rows: the places in `profile` of the columns whose spread each holds, or -1
    basis: Callable[[], Basis]
    # For each: its standard error, and the most that one person moves it.
    influence: Callable[[], tuple[Floats, Floats]]
    joint: bool = False  # they come from one fit, so each tells of the others
    parameters: int = 0  # that are fitted to the rows and shown
    terms: int = 0  # the first so many values are followed by their standard errors
    factors: Sequence[tuple[int, Coder]] = ()  # the categorical variables, each with its slot
    ranked: bool = False  # they are of the columns' ranks, which no outlier dominates


def least_count(*counts: Integers | int, axis: int | None = None) -> Integers:
    """The least that is not 0, or 0: element by element, and then along an axis."""
    largest = np.iinfo(np.int64).max
    least = np.min(np.broadcast_arrays(*(np.where(np.greater(c, 0), c, largest) for c in counts)), axis=0)
    least = least if axis is None else least.min(axis, initial=largest)
    return np.where(least < largest, least, 0)


class Release(Protocol):
    def rows(self, table: Table) -> tuple[Figures, Figures | None]:
        """How many rows are asked about and, as `people` gives it, how many people."""

    def people(self, rows: Rows, counted: Figures) -> Figures | None:
        """Behind rows whose number was released as `counted`. None where each row is a person."""

    def flow(self, rows: Integers, people: Integers, pages: Sequence[Pages]) -> Figures:
        """For sets that each lie in the one before: the people in each, those that it lost, and its rows."""

    def overview(self, table: Table) -> Summaries | None:
        """Each whole column's figures, if there are any to give."""

    def summaries(self, table: Table, wanted: Wanted) -> Summaries: ...

    def counts(self, rows: Rows, found: Counts) -> Figures:
        """Two rows: the counts, and what each leaves of the total."""

    def estimates(self, found: Estimates) -> Figures:
        """The values, and after them each term's test statistic."""

    def within_limits(self, values: ArrayLike) -> Figures:
        """What an algorithm has found that kept to the table's `Limits`."""
