"""The times at which the parties count who is at risk: each distinct one, or steps with enough events."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from unpooled.analyses.curves import thinned
from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.steps import Steps, steps_in_memory
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.tables.coding import Coder, slot_of, stated_factors
from unpooled_worker.tables.rows import Rows

from .life_tables import LifeTable, Subjects
from .risk_sets import RiskSets, rounded_times
from .variables import ModelVariable

_MARKS = 20


class EventSteps(NamedTuple):
    """Ranges of time that have enough events each. No end of one is an event's time, unless many share it."""

    lows: Floats
    ends: Floats  # of those after which a curve may be shown
    tied: Flags  # many events are at that very end
    middles: Floats  # where a step's events are taken to be
    marks: Floats  # a few more times, by which the censored are placed where events are sparse

    @classmethod
    def of(cls, events: Steps, stops: Steps) -> Self:
        """The last one has an end only if many rows leave together, as at the close of a study."""
        (firsts, ends), (first, close) = events.last.copy(), stops.last[:, -1]
        tied, lows = firsts == ends, events.lows.clip(0)
        ends[-1] = ends[-1] if tied[-1] else close if first == close else lows[-1] * 1.001
        middles = np.where(tied, ends, rounded_times((lows + ends) / 2))
        shown = slice(None if tied[-1] else -1)
        closing = [close] * int(first == close)
        return cls(
            events.lows,
            np.append(ends[shown], closing),
            np.append(tied[shown], [False] * len(closing)) > 0,
            middles,
            thinned(stops.lows[1:], _MARKS),
        )

    def gathered(self, rows: Subjects) -> Subjects:
        """With the events at their steps' middles."""
        middles = self.middles[(self.lows.searchsorted(rows.stop, "right") - 1).clip(0)]
        stop = np.where(rows.cause > 0, middles, rows.stop)
        return rows._replace(start=np.minimum(rows.start, np.nextafter(stop, -np.inf)), stop=stop)


class Timeline:
    def __init__(self, rows: Rows, outcome: ModelVariable, times: list[ModelVariable]) -> None:
        self._rows, self._times, limits = rows, times, rows.table.limits
        self.stepped, self._events = limits.step_people > 1, rows
        if limits.min_people > 1 and rows.table.agreed.repeats:
            coder = stated_factors(rows.table, [outcome.term])[0].coder if outcome.term.is_event else None
            self._events = rows.having(
                slot_of(rows.slots, outcome.column), coder or Coder.cutting([0.5]), np.zeros(0, np.int64)
            )
        self.least = self._events.enough(limits.min_people)  # events
        # With a start, a person's rows follow one another, so that one at a time is at risk.
        self.at_risk = self._events if len(times) > 1 else rows
        self._steps: EventSteps | None = None

    def steps(self, rows: Subjects) -> EventSteps:
        """Of all the rows, which are searched only once."""
        runs = [rows.stop[rows.cause > 0], rows.stop]
        self._steps = self._steps or EventSteps.of(*steps_in_memory(self._rows.table.pool, runs, self.least))
        return self._steps

    def life_table(
        self, rows: Subjects, groups: int = 1, causes: int = 1, strata: int = 1, by_party: bool = False
    ) -> LifeTable:
        """Under rules it has a slot for each time at which a curve may be shown."""
        table, late = self._rows.table, len(self._times) > 1
        pool, codes = Pool() if by_party else table.pool, np.zeros(1, np.int64)
        shown = np.append(self.steps(rows).ends, self.steps(rows).marks) if self.least > 1 else np.zeros(0)
        if self.stepped and not by_party:
            if strata > 1:
                codes = np.flatnonzero(pool.any(np.bincount(rows.stratum, minlength=strata) > 0))
            times, rows = np.append(self.steps(rows).middles, shown), self.steps(rows).gathered(rows)
            slots: tuple[Integers, Floats] = np.repeat(codes, len(times)), np.tile(times, len(codes))
            sets = replace(RiskSets.of(Pool(), *slots, 0, late), pool=pool)
        else:
            used = (rows.cause > 0) | (self.least == 1)
            slots = np.append(rows.stratum[used], codes.repeat(len(shown))), np.append(rows.stop[used], shown)
            sets = RiskSets.of(
                pool, *slots, self._rows.count + len(shown) * table.pool.group.world_size, late
            )
        return LifeTable(sets, rows, groups, causes)
