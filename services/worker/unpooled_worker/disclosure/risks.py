"""What a column's figures could give away. It follows from the people, whichever figure is asked for."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.figures import Figures
from unpooled_worker.aggregates.profile import FEW_LEVELS, Profile
from unpooled_worker.arrays import Flags, Floats, Integers, starts_of
from unpooled_worker.tables.grouping import Grouping, level_coder
from unpooled_worker.tables.people import People

from .counts import beside, totals_rounded
from .rounding import COUNT_STEP, Guard


class Near(NamedTuple):
    """Whether it rests on nearly the people of an earlier exact figure."""

    sizes: Flags  # by part
    values: Flags  # this and the next, by run
    levels: Flags


class Risks:
    """Arrays go by run, unless they say otherwise.

    The profile's parts are the groups, the rows in no group if there are any, and last all the rows.
    """

    def __init__(self, guard: Guard, grouping: Grouping, profile: Profile, columns: Integers) -> None:
        self.guard, self.profile, self.n, self.grouping = guard, profile, profile.count, grouping
        self.slots = grouping.rows.slots[columns]
        # None where each row is a person, and the profile has all the counts.
        self.counter = (
            People(grouping.rows, grouping.partition) if grouping.rows.table.agreed.repeats else None
        )
        self.parts, self.width = len(grouping.sizes), profile.values.width
        self.numbers = (self.n > 0) & ~profile.values.text
        self.near = Near(np.zeros(self.parts, np.bool_), self.n < 0, self.n < 0)
        table = grouping.rows.table
        self._watched = table.limits.watched_levels
        self.min_parties = guard.rules.min_parties * (guard.overview and table.agreed.split != "columns")
        self.few_holders: Flags = (profile.holders < self.min_parties) & (self.n > 0)
        self.at_few_parties = f"fewer than {self.min_parties} parties have its values (min_parties)"

    def by_part(self, runs: NDArray[Any]) -> NDArray[Any]:
        return runs.reshape(self.parts, self.width)

    def overall(self, runs: NDArray[Any]) -> NDArray[Any]:
        """For each run, what its column has in all the rows."""
        return np.tile(runs[..., runs.shape[-1] - self.width :], self.parts)

    def beside(self, runs: Flags) -> Flags:
        return beside(self.by_part(runs)).ravel()

    def largest(self, runs: Floats) -> Floats:
        """For each group the largest of any group that has moments, and for all the rows their own."""
        parts = self.by_part(np.where(self.no_moments, 0, np.nan_to_num(runs)))
        return np.append(np.tile(parts[:-1].max(axis=0, initial=0), self.parts - 1), parts[-1])

    @cached_property
    def _people(self) -> tuple[Integers, Integers, Integers]:
        profile = self.profile
        if not self.counter or not self.width:
            return self.n, profile.missing, np.zeros(0, np.int64)
        levels = profile.levels
        found = self.counter.by_code([(slot, level_coder(levels, at)) for at, slot in enumerate(self.slots)])
        part, column = np.divmod(levels.runs, self.width)
        firsts = starts_of(np.array([its.shape[1] for its in found]))
        table = np.hstack(found)
        cells = table[part, firsts[column] + levels.levels - levels.starts[column]]
        present, missing = (table[:, firsts[1:] - back].ravel() for back in (1, 2))
        return np.minimum(present, self.n), np.minimum(missing, profile.missing), cells

    @property
    def people(self) -> Integers:
        """Who have a value."""
        return self._people[0]

    @property
    def people_missing(self) -> Integers:
        return self._people[1]

    @property
    def cell_people(self) -> Integers:
        """By cell of the profile's levels."""
        return self._people[2] if self.counter else self.profile.levels.counts

    @cached_property
    def level_totals(self) -> Integers:
        """The people, by level."""
        levels = self.profile.levels
        overall, totals = levels.runs >= len(self.n) - self.width, np.zeros(levels.starts[-1], np.int64)
        totals[levels.levels[overall]] = self.cell_people[overall]
        return totals

    @cached_property
    def level_holders(self) -> tuple[Flags, Flags]:
        """By level: whether too few parties have it, and whether it is all that some party has."""
        if self.min_parties <= 1:
            return (self.level_totals < 0,) * 2
        holders, alone = self.profile.levels.holders()
        return holders < self.min_parties, alone > 0

    def _in_common_levels(self, flags: Flags | bool) -> Integers:
        """The people in these of a column's levels that are not rare."""
        people = self.level_totals * (flags & ~self.guard.small(self.level_totals))
        return self.overall(np.bincount(self.profile.levels.columns, people, self.width).astype(np.int64))

    @cached_property
    def _level_sizes(self) -> Integers:
        """0 for text, and where the column's levels are too many to be solved for."""
        levels = self.profile.levels
        counted = ~levels.too_many & (self.overall(levels.sizes) <= self._watched)
        return np.asarray(levels.sizes * (counted & self.numbers))

    @cached_property
    def few_levels(self) -> Flags:
        return np.isin(self.overall(self._level_sizes), range(1, FEW_LEVELS + 1))

    @property
    def solvable(self) -> Flags:
        """It has so few levels that sums of its values could be solved for their counts."""
        return self._level_sizes > 0

    @property
    def crowd(self) -> Integers:
        """How many must be able to hide in a step. Among few levels, a moment is close to being a count."""
        return np.where(self.few_levels, COUNT_STEP, 1)

    @cached_property
    def rare_level(self) -> Flags:
        """Its figures could give back the count of a rare level, to whoever knows what the levels are."""
        levels, rare = self.profile.levels, np.zeros(len(self.n), np.bool_)
        rare[levels.runs[self.guard.small(self.cell_people)]] = True
        known = self.few_levels | (self.overall(self._level_sizes) > 0) & (self._in_common_levels(True) > 0)
        return np.asarray(self.beside(rare) & known)

    @cached_property
    def few_differ(self) -> Flags:
        """All but a few people have one value, so the moments are about those few."""
        levels, mode = self.profile.levels, self.profile.zeros.copy()
        np.maximum.at(mode, levels.runs, levels.counts * (self._level_sizes > 0)[levels.runs])
        differing = self.n - mode
        if self.counter and self.width:
            usual = np.where(mode == self.profile.zeros, 0, np.nan)
            cells = np.flatnonzero(
                (levels.counts == mode[levels.runs]) & (mode > self.profile.zeros)[levels.runs]
            )
            values = np.full(levels.starts[-1], np.nan)  # as this party's pages have them, if they do
            values[levels.held] = levels.held_values
            usual[levels.runs[cells]] = values[levels.levels[cells]]
            differing = np.minimum(self.counter.differing(self.slots, usual), differing)
        few = self.guard.small(differing) & (
            (self.people - differing >= self.guard.rules.least) | (self._level_sizes == 2)
        )
        # That a group has nobody at a level would put the level's few people into the other groups.
        none = (self._level_sizes == 1) & self.rare_level & self.few_levels & (not self.guard.waived)
        return np.asarray((few | none) & self.numbers)

    @cached_property
    def no_moments(self) -> Flags:
        return self.guard.small(self.people) | self.few_differ

    @property
    def counts_rounded(self) -> Flags:
        count, missing = self.by_part(self.people), self.by_part(self.people_missing)
        return totals_rounded(self.guard, self.grouping.people, count, missing).ravel() | self.near.values

    @cached_property
    def moments_rounded(self) -> Flags:
        """Its exact moments would give back a count, or the moments of a few people."""
        found = self.counts_rounded | self.rare_level | self.beside(self.no_moments) | self.guard.overview
        return (found | self.near.levels) & (not self.guard.waived)

    def barred(self, figures: Figures) -> Figures:
        """Withholds every figure of a run that has too few people or parties."""
        if self.min_parties > 1:
            # A column that names the sites would give their sizes through its moments and quantiles.
            local, alone = self.level_holders
            names_sites = (self._in_common_levels(local & alone) > 0) | (
                self._in_common_levels(local) > self.people // 2
            )
            figures = figures.withhold(
                self.few_holders | names_sites & (self._level_sizes > 0), self.at_few_parties
            )
        return figures.withhold(self.guard.small(self.people), self.guard.too_few)
