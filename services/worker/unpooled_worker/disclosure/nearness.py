"""Which of a request's figures rest on nearly the same people as an earlier exact one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unpooled_worker.arrays import Flags
from unpooled_worker.storage.shard import Pages
from unpooled_worker.tables.coding import ALL_ROWS, Coder
from unpooled_worker.tables.grouping import level_coder
from unpooled_worker.tables.schema import ABSENT

from .counts import beside
from .history import Compared
from .risks import Near, Risks
from .rounding import Guard
from .sketches import joined

_MAX_CELLS = 4000  # groups times levels, in one column
_ANY_VALUE = Coder.cutting([])


class Checked(NamedTuple):
    guard: Guard
    found: Compared | None
    near: Flags

    def released(self, exact: Flags | bool) -> None:
        if self.guard.history and self.found:
            self.guard.history.add(self.found, exact)


def check_whole(guard: Guard, sets: Sequence[Pages]) -> Checked:
    """For all the rows of each of these."""
    if not (history := guard.history):
        return Checked(guard, None, np.zeros(len(sets), np.bool_))
    found = history.compare(
        joined([history.sketcher.of(pages, ALL_ROWS, []) for pages in sets]), guard.rules.least
    )
    return Checked(guard, found, found.near & (not guard.waived))


def check_columns(
    risks: Risks, nominal: Flags, factors: Sequence[tuple[int, Coder]] = ()
) -> tuple[Near, Checked]:
    """For each part, its people with a value in each column, and those at each level.

    The sets of the `factors` count as the parts' own. `Checked.near` has the sets that are not exact.
    """
    guard, parts, width = risks.guard, risks.parts, risks.width
    if not (history := guard.history):
        return risks.near, Checked(guard, None, np.zeros(0, np.bool_))
    levels, coders = risks.profile.levels, []
    for at, slot in enumerate(risks.slots.tolist()):
        count = levels.starts[at + 1] - levels.starts[at]
        counted = (
            (nominal[at] or count == 2) and not levels.too_many[at - width] and count * parts <= _MAX_CELLS
        )
        coder = level_coder(levels, at) if counted else _ANY_VALUE
        coders.append((slot, Coder.listing(coder.size, [], [], coder.size - 1) if slot == ABSENT else coder))
    # For each row of sets: 0 for the parts, then for each column its values and its levels.
    kinds = [0]
    for at, (_, coder) in enumerate([*coders, *factors]):
        own = [1 + at] + [1 + width + at] * (coder.size - 1) * (coder.size > 2)
        kinds += own if at < width else [0] * len(own)

    def by_set(sizes: Flags, values: Flags, cells: Flags) -> Flags:
        table = np.column_stack([sizes, risks.by_part(values), risks.by_part(cells)])
        return np.roll(table, 1, axis=0).T[kinds].ravel()  # a sketch has all the rows first

    rare = np.zeros(len(risks.n), np.bool_)
    if width:
        rare[levels.runs[guard.small(risks.cell_people)]] = True
    rounded = risks.counts_rounded
    touched = by_set(
        np.append(beside(guard.small(risks.grouping.people))[:-1], False),
        rounded,
        rounded | risks.beside(rare),
    )
    touched &= not guard.waived
    sketches = history.sketcher.of(risks.grouping.rows.pages, risks.grouping.partition, [*coders, *factors])
    found = history.compare(sketches, guard.rules.least, ~touched)
    table = np.zeros((1 + 2 * width, parts), np.bool_)
    np.logical_or.at(table, kinds, found.near.reshape(-1, parts) & (not guard.waived))
    # The groups add up to the whole, and the levels to those with a value.
    table[:, 1:] = table.any(axis=1)[:, None]
    sizes, values, cells = np.split(np.roll(table.T, -1, axis=0), [1, 1 + width], axis=1)
    near = Near(sizes[:, 0], (sizes | values).ravel(), (sizes | values | cells).ravel())
    return near, Checked(guard, found, touched | by_set(*near))
