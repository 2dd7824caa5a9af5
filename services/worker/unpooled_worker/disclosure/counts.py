"""Tables of counts: small cells are withheld, and their neighbours are rounded until none can be worked out.

A table has a row for each group, and last one for all the rows. Its columns are the rows, those with a value,
those without, and then each level. It is a network in which people flow from the total through a group to a
level and back. So another table fits all that is shown exactly where one person can go round a cycle.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unpooled.protocol.figures import Figures
from unpooled_worker.arrays import Flags, Floats, Integers

from .rounding import COUNT_STEP, NEAREST, Guard, whole_steps

ROWS, COUNT, MISSING, LEVELS = range(4)
_REACH = 3  # a count is rounded by at most so much, but for one that would then look small


def beside(flags: Flags) -> Flags:
    """By part: for each group whether any group has the flag, and for all the rows their own."""
    return np.concatenate([np.broadcast_to(flags[:-1].any(axis=0), flags[:-1].shape), flags[-1:]])


def totals_rounded(guard: Guard, sizes: Integers, count: Integers, missing: Integers) -> Flags:
    """By part and column: whether the numbers of values and of gaps would give a small count back."""
    groups_rounded = np.append(beside(guard.small(sizes))[:-1], False)[:, None]
    return np.asarray(
        groups_rounded | beside(guard.small(count) | guard.small(missing)) & (count > 0) & (missing > 0)
    )


class Shown(NamedTuple):
    values: Integers
    rounded: Flags
    withheld: Flags

    def figures(self, guard: Guard) -> Figures:
        exact = Figures(self.values).withhold(self.withheld, guard.too_few)
        return exact.round(self.rounded | guard.overview, self.values)


@dataclass(frozen=True)
class CountTable:
    counts: Integers
    unlisted: Flags = field(default_factory=lambda: np.zeros(0, np.bool_))  # by level: its label is withheld
    round_levels: bool = False  # for a reason outside this table
    behind: Integers | None = None  # the people in each cell, if anyone has several rows
    near: Flags | bool = False  # the cells whose people are nearly those of an earlier exact figure

    @classmethod
    def of_sizes(
        cls, sizes: Integers, people: Integers | None = None, near: Flags | bool = False
    ) -> CountTable:
        behind = None if people is None else np.array([people, people, 0 * people]).T
        return cls(np.array([sizes, sizes, 0 * sizes]).T, behind=behind, near=np.reshape(near, (-1, 1)))

    @property
    def people(self) -> Integers:
        return self.counts if self.behind is None else self.behind

    def _wholly_withheld(self, guard: Guard) -> Flags:
        """Zeros too: the cells of a few people, and of a level that has no label."""
        small, withheld = guard.small(self.people), np.zeros(self.counts.shape, np.bool_)
        withheld[:, COUNT:] = small[:, [ROWS]]
        withheld[:, LEVELS:] |= small[:, [COUNT]] | self.unlisted
        return withheld

    def _to_round(self, guard: Guard) -> Flags:
        counts, people, rounded = self.counts, self.people, np.zeros(self.counts.shape, np.bool_)
        rounded[:-1, ROWS] = guard.small(people[:-1, ROWS]).any()
        rounded[:, COUNT:] = totals_rounded(guard, people[:, ROWS], people[:, [COUNT]], people[:, [MISSING]])
        rare = beside(guard.small(people[:, LEVELS:]).sum(axis=1)[:, None] > 0) | self.round_levels
        rounded[:, LEVELS:] |= rare & ((counts[:, LEVELS:] != counts[:, [COUNT]]) | self.unlisted.any())
        return rounded | self.near

    def show(self, guard: Guard, draws: Floats, sizes: Shown | None, margins_too: bool) -> Shown | None:
        """The rows follow the `sizes` that are shown. None if only rounding the margins too would do.

        All the rows are settled before the groups, so they come out the same whatever the groups are.
        """
        counts = self.counts
        withheld = guard.small(self.people) | self._wholly_withheld(guard)
        if guard.waived:
            return Shown(counts, np.zeros_like(withheld), withheld)
        rounded = (self._to_round(guard) | guard.overview | margins_too) & (counts > 0)
        shown = Shown(_rounded_counts(guard, counts, rounded, draws), rounded, withheld)
        settled = np.zeros_like(withheld)
        if sizes:
            size = Shown(sizes.values[:, [ROWS]], sizes.rounded[:, [ROWS]], sizes.withheld[:, [ROWS]])
            settled = (counts == counts[:, [ROWS]]) & ((np.arange(counts.shape[1]) < LEVELS) | size.rounded)
            shown = _merged(settled, size, shown)
            shown = shown._replace(withheld=shown.withheld | withheld | size.withheld)
        in_margin = (np.arange(len(counts)) == len(counts) - 1)[:, None]
        for rows, fixed in ((slice(-1, None), ~in_margin), (slice(None), in_margin))[: len(counts)]:
            for attempt in self._attempts(guard, shown, settled | fixed):
                if not _Network(self, guard, attempt, rows, margins_too).pins_a_small_count():
                    shown = attempt
                    break
            else:
                if not margins_too:
                    return None
                shown = shown._replace(withheld=shown.withheld | ~(settled | fixed))
        return shown

    def _attempts(self, guard: Guard, first: Shown, settled: Flags) -> tuple[Shown, ...]:
        """As drawn; to the nearest step; and also withholding counts of 0 and 11, which cannot fall."""
        counts, every = self.counts, self.counts > 0
        nearest = first._replace(values=_rounded_counts(guard, counts, first.rounded, NEAREST))
        stiff = first.withheld | (counts == 0) | (counts == guard.rules.least)
        wider = Shown(_rounded_counts(guard, counts, every, NEAREST), every, stiff)
        return first, _merged(settled, first, nearest), _merged(settled, first, wider)


def _merged(flags: Flags, chosen: Shown, otherwise: Shown) -> Shown:
    return Shown(*(np.where(flags, one, two) for one, two in zip(chosen, otherwise, strict=True)))


def _lowest(guard: Guard) -> int:
    """A rounded count never looks like a small one."""
    return -(-max(guard.rules.least, 1) // COUNT_STEP) * COUNT_STEP


def _rounded_counts(guard: Guard, counts: Integers, flags: Flags, draws: Floats | float) -> Integers:
    steps = whole_steps(counts / COUNT_STEP, draws).astype(np.int64)
    return np.where(flags, np.maximum(steps * COUNT_STEP, _lowest(guard)), counts)


class _Network:
    """For a reader who knows these rules, and even which of the withheld cells are the small ones."""

    def __init__(self, table: CountTable, guard: Guard, shown: Shown, rows: slice, total_moves: bool) -> None:
        counts, people = table.counts[rows], table.people[rows]
        self._small = small = guard.small(people)
        if not small.any() or small[-1, ROWS]:  # with the total withheld, all is
            self._small = small & False
            return
        (values, rounded, withheld), least = (part[rows] for part in shown), guard.rules.least
        # With no label shown and a level for nearly everyone, a reader cannot know that a level is there.
        fewest = int(not table.unlisted.all() or len(table.unlisted) < least)
        up = np.where(
            withheld, ~small | (counts < least - 1) | (counts > people), rounded & (counts < values + _REACH)
        )
        lower = (counts > least) & ((counts > values - _REACH) | (values == _lowest(guard)))
        down = np.where(withheld, counts > fewest, rounded & lower)
        up[-1, ROWS] &= total_moves  # even a rounded total may follow from the other columns
        down[-1, ROWS] &= total_moves
        if counts.shape[1] == LEVELS:  # the values flow on through levels that nobody counts
            up, down = (np.pad(flags, [(0, 0), (0, 1)], constant_values=True) for flags in (up, down))
        parts, width = up.shape
        group = 2 * np.arange(parts)[:, None]
        shared = 2 * parts + np.arange(width)[None] * (parts > 1)
        starts = np.select([np.arange(width) == ROWS, np.arange(width) >= LEVELS], [shared, group + 1], group)
        ends = np.select([np.arange(width) == ROWS, np.arange(width) == COUNT], [group, group + 1], shared)
        starts[-1], ends[-1] = ends[-1].copy(), starts[-1].copy()
        self._edges, self._width = (
            np.array([starts.ravel(), ends.ravel(), up.ravel(), down.ravel()]).T.tolist(),
            width,
        )
        self._ways: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for edge, (start, end, may_rise, may_fall) in enumerate(self._edges):
            self._ways[start] += [(end, edge)] * may_rise
            self._ways[end] += [(start, edge)] * may_fall

    def pins_a_small_count(self) -> bool:
        joined: dict[int, set[int]] = {}  # nodes that lie on cycles already found
        for row, column in np.argwhere(self._small).tolist():
            start, end, may_rise, may_fall = self._edges[edge := row * self._width + column]
            if (may_rise or may_fall) and end in joined.get(start, ()):
                continue
            cycle = (may_rise and self._path(end, start, edge)) or (may_fall and self._path(start, end, edge))
            if not cycle:
                return True
            nodes = set(cycle).union(*(joined.get(node, ()) for node in cycle))
            joined |= dict.fromkeys(nodes, nodes)
        return False

    def _path(self, start: int, goal: int, without: int) -> list[int]:
        before, waiting = {start: start}, deque([start])
        while waiting and goal not in before:
            for node, edge in self._ways[here := waiting.popleft()]:
                if edge != without and node not in before:
                    before[node] = here
                    waiting.append(node)
        path = [goal] if goal in before else []
        while path and path[-1] != start:
            path.append(before[path[-1]])
        return path


def show_all(guard: Guard, tables: list[CountTable], draws: list[Floats]) -> list[Figures]:
    """The first table is that of the sizes, which the others share."""
    for margins_too in (False, True):
        sizes = tables[0].show(guard, draws[0], None, margins_too)
        pairs = zip(tables[1:], draws[1:], strict=True)
        shown = [sizes, *(sizes and table.show(guard, its, sizes, margins_too) for table, its in pairs)]
        if all(shown):
            break
    return [table.figures(guard) for table in shown if table]
