"""Counts that each lie within the one before, so that their differences are counts too."""

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Flags, Integers

from .counts import ROWS, CountTable, show_all
from .rounding import NEAREST, Guard


def with_excluded(people: Figures, rows: Figures) -> Figures:
    excluded = people[:-1].following(people.values[:-1] - people.values[1:], people[1:])
    return Figures.joined([people, Figures.joined([Figures([np.nan]), excluded]), rows]).reshape(3, -1)


def rounded_size(guard: Guard, count: int) -> Figures:
    table = CountTable.of_sizes(np.array([count]), near=True)
    return show_all(guard, [table], [guard.draws(0, table.counts)])[0][:, ROWS]


def _chain(guard: Guard, counts: Integers, forced: Flags) -> Figures:
    """A count is rounded if it is close to the one before it, or to the last that is exact."""
    first = rounded_size(guard, counts[0]) if forced[0] else Figures(counts[:1])
    shown, exact = [first.withhold(guard.small(counts[:1]), guard.too_few)], counts[0]
    for before, count, force in zip(counts, counts[1:], forced[1:], strict=False):
        if count == before and not (force and shown[-1].exact.all()):
            shown.append(shown[-1])
            continue
        cells = np.array([[exact, exact, 0, count, exact - count]])
        table = CountTable(cells, np.zeros(2, np.bool_), bool(guard.small(before - count)), near=force)
        draws = np.array([[NEAREST] * 3 + [guard.draws(counts[0], count), NEAREST]])
        shown.append(
            show_all(guard, [CountTable.of_sizes(cells[:, 0]), table], [draws[:, :3], draws])[1][:, -2]
        )
        exact = count if shown[-1].exact.all() else exact
    return Figures.joined(shown)


def guarded_flow(guard: Guard, rows: Integers, people: Integers, near: Flags) -> Figures:
    left = _chain(guard, people, near)
    own = left if (rows == people).all() else _chain(guard, rows, ~left.exact).where(~left.withheld, left)
    few = np.append(False, guard.small(-np.diff(people)))
    figures = with_excluded(left, own).withhold(few & np.array([[False], [True], [False]]), guard.too_few)
    none = np.append(False, np.diff(people) == 0) & np.array([[False], [True], [False]]) & ~left.withheld
    return figures.where(~none, Figures(0))
