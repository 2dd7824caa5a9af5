"""Counts by group and time, and the curves and the log-rank test that follow from them."""

from typing import NamedTuple, Self

import numpy as np

from unpooled.protocol.errors import LimitError
from unpooled_worker.aggregates.steps import Steps
from unpooled_worker.arrays import Flags, Floats, Integers

from .risk_sets import RiskSets, rounded_times

_MAX_CELLS = 20_000_000


class Subjects(NamedTuple):
    """This party's rows."""

    group: Integers
    stratum: Integers
    start: Floats
    stop: Floats
    cause: Integers  # 0 if the row is censored


def total(values: Floats) -> Floats:
    """Along the last axis and in order, for the same bits on any machine."""
    return np.cumsum(values, axis=-1)[..., -1]


class EventSteps(NamedTuple):
    """Ranges of time that have enough events each. No end of one is an event's time, unless many share it."""

    lows: Floats
    ends: Floats  # of those after which a curve may be shown
    tied: Flags  # many events are at that very end
    middles: Floats  # where a step's events are taken to be

    @classmethod
    def of(cls, events: Steps, stops: Steps) -> Self:
        """The last one has an end only if many rows leave together, as at the close of a study."""
        (firsts, ends), (first, close) = rounded_times(events.last), rounded_times(stops.last[:, -1])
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
        )

    def gathered(self, rows: Subjects) -> Subjects:
        """With the events at their steps' middles."""
        middles = self.middles[(self.lows.searchsorted(rows.stop * (1 + 1e-11), "right") - 1).clip(0)]
        stop = np.where(rows.cause > 0, middles, rows.stop)
        return rows._replace(start=np.minimum(rows.start, np.nextafter(stop, -np.inf)), stop=stop)


class LifeTable(NamedTuple):
    """By group and slot."""

    times: Floats
    at_risk: Integers
    exits: Integers  # first by cause

    @classmethod
    def of(cls, sets: RiskSets, rows: Subjects, groups: int, causes: int) -> Self:
        shape = causes + 2, groups, len(sets.times)
        if np.prod(shape) > _MAX_CELLS:
            raise LimitError(f"groups, causes and times make over {_MAX_CELLS:,} counts; round the times")
        stops = sets.slots(rows.stratum, rows.stop)
        places = np.ravel_multi_index((rows.cause, rows.group, stops), shape)
        if sets.late:
            starts = sets.slots(rows.stratum, rows.start)
            places = np.append(places, np.ravel_multi_index((causes + 1, rows.group, starts), shape))
        counts = np.bincount(places, minlength=np.prod(shape)).reshape(shape)
        if not sets.late:
            counts[-1][:, sets.starts] = np.add.reduceat(counts.sum(axis=0), sets.starts, axis=1)
        counts[0, :, -1] = counts[-1, :, -1] = 0  # strata without events
        counts = sets.pool.sum(counts)
        exits, entries = counts[:-1], counts[-1]
        at_risk = np.cumsum((exits.sum(axis=0) - entries)[:, ::-1], axis=1)[:, ::-1]
        return cls(sets.times, at_risk, exits)

    @property
    def events(self) -> Integers:
        return np.asarray(self.exits[1:].sum(axis=0))

    @np.errstate(all="ignore")
    def curves(self, group: int) -> Floats:
        """After each slot: Kaplan and Meier's, its error by Greenwood, and Aalen and Johansen's by cause."""
        events, at_risk = self.events[group], self.at_risk[group].clip(1)
        survival = np.cumprod(1 - events / at_risk)
        error = np.nan_to_num(survival * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))))
        incidence = np.cumsum(np.append(1, survival[:-1]) * self.exits[1:, group] / at_risk, axis=1)
        return np.vstack([survival, error, incidence])

    def log_rank(self) -> Floats:
        """The covariance of the groups' events, with a last column of those less the expected."""
        used = self.events.any(axis=0)
        used[0] = True
        events, at_risk = self.events[:, used], self.at_risk[:, used]
        ended, everyone = events.sum(axis=0), at_risk.sum(axis=0).clip(1)
        shares, spread = at_risk / everyone, ended * (everyone - ended) / (everyone - 1).clip(1)
        covariance = np.diag(total(spread * shares)) - [total(spread * shares * own) for own in shares]
        return np.column_stack([covariance, total(events - ended * shares)])
