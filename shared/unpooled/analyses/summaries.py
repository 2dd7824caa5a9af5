"""The reply to every request for statistics of single columns, in all the rows or in groups of them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from unpooled.protocol.figures import Cell, Figures, Withheld, following, value_of
from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Reply
from unpooled.protocol.terms import Label, written
from unpooled.protocol.types import ValueType

OTHERS = "(others)"  # in place of the labels that are withheld
ColumnType = Literal["scale", "nominal", "ordinal", "date", "person"]
# A description's figures for a column of type scale; the first two also for a nominal one.
DESCRIBED = (
    *("count", "missing", "min", "max", "range", "mean", "variance", "std", "sem", "cv", "skewness"),
    *("kurtosis", "skewness_se", "kurtosis_se", "q1", "median", "q3", "iq_mean"),
)
WEIGHTED = ("weight", "mean", "std", "effective_size")


def sizes_of(rows: Figures, people: Figures | None) -> dict[str, Cell]:
    """`people` is there only where a person may have several rows."""
    return {"rows": rows.cells(int)[0]} | ({"people": people.cells(int)[0]} if people else {})


class LevelCounts(Model):
    """A count stands at `part * len(labels) + label` in `cells`. One that is left out is 0."""

    labels: list[Label]
    cells: list[int]
    counts: Figures
    unlisted: str = ""  # why some or all of the labels are not here

    def of_part(self, part: int, weights: Figures | None = None) -> dict[Label, Cell]:
        """The counts, or the `weights` in their place."""
        first = part * len(self.labels)
        own = slice(bisect_left(self.cells, first), bisect_left(self.cells, first + len(self.labels)))
        labels = (self.labels[cell - first] for cell in self.cells[own])
        return dict(
            zip(labels, weights[own].cells() if weights else self.counts[own].cells(int), strict=True)
        )

    def figures(self, counts: dict[Label, Cell], total: Cell) -> dict[str, Cell]:
        """What follows from one part's counts. `levels` has only their mark."""
        cells = [*([Withheld(self.unlisted)] if self.unlisted else []), *counts.values()]
        shown = {label: cell for label, cell in counts.items() if not isinstance(cell, Withheld)}
        sizes = {label: value_of(cell) for label, cell in shown.items()}
        largest = max(sizes.values(), default=0)
        modes = [label for label, size in sizes.items() if size == largest]
        # The mode stands if all that is withheld could not outdo it.
        stands = shown and value_of(total) is not None and largest > value_of(total) - sum(sizes.values())
        deciding = list(shown.values()) if stands else cells
        return {
            "categories": following(len(counts), *cells),
            "mode": following(max(modes, default=None), *deciding),
            "modes": following(len(modes), *deciding),
            "levels": following(0, *cells),
        }


class BinCounts(Model):
    """Bin i holds the values from edge i up to edge i + 1."""

    edges: list[float]
    counts: Figures
    unlisted: str = ""  # why there are no bins


class Weighted(Model):
    figures: Figures  # by statistic of `WEIGHTED`, and part
    levels: Figures  # the sum of the weights at each of the `cells` of the column's `LevelCounts`


class Summaries(Reply):
    """The parts are the groups, and then all the rows if those were asked for.

    In a split by columns, each party sends its own columns.
    """

    columns: list[str]
    places: list[int]  # among the columns that were asked for
    types: list[ColumnType]
    statistics: list[str]
    rows: Figures  # by part
    people: Figures | None = None  # by part, unless each row is a person
    timed: dict[str, ValueType] = Field(default_factory=dict)  # the columns of dates and durations
    figures: Figures  # by part, statistic and column
    levels: dict[str, LevelCounts] = Field(default_factory=dict)
    bins: dict[str, BinCounts] = Field(default_factory=dict)
    # |z| or the root of H; W; and 1 if the exact distribution of W applies.
    ranks: dict[str, Figures] = Field(default_factory=dict)
    weighted: dict[str, Weighted] = Field(default_factory=dict)  # the last column has the weights
    whole: Figures | None = None  # by part: the first statistic over all the columns, where that is exact
    by: list[str] = Field(default_factory=list)
    groups: list[tuple[Label, ...]] = Field(default_factory=list)
    unlisted: str = ""  # why some groups are not here

    @property
    def group_names(self) -> list[str]:
        return [", ".join(map(written, labels)) for labels in self.groups]

    def sizes(self, part: int) -> dict[str, Cell]:
        return sizes_of(self.rows[part], self.people and self.people[part])

    @classmethod
    def side_by_side(cls, replies: Sequence[Self]) -> Self:
        """With the columns in the order that was asked for."""
        if len(replies) == 1:
            return replies[0]
        order = np.argsort([place for reply in replies for place in reply.places]).tolist()
        lists = {
            name: [x for r in replies for x in getattr(r, name)] for name in ("columns", "places", "types")
        }
        merged = {name: [items[at] for at in order] for name, items in lists.items()} | {
            "rows": min((reply.rows for reply in replies), key=lambda rows: int(rows.exact.sum())),
            "figures": Figures.joined([reply.figures for reply in replies], axis=2)[:, :, order],
            "people": min(replies, key=lambda reply: int(reply.rows.exact.sum())).people,
            "timed": {name: holds for reply in replies for name, holds in reply.timed.items()},
            "levels": {name: found for reply in replies for name, found in reply.levels.items()},
            "bins": {name: found for reply in replies for name, found in reply.bins.items()},
            "ranks": {name: found for reply in replies for name, found in reply.ranks.items()},
        }
        return replies[0].model_copy(update=merged)
