"""Counts by group and time, and the curves and the log-rank test that follow from them."""

from typing import NamedTuple, Self

import numpy as np

from unpooled.protocol.errors import LimitError
from unpooled_worker.arrays import Floats, Integers

from .risk_sets import RiskSets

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


class LifeTable(NamedTuple):
    """By group and slot."""

    times: Floats
    at_risk: Integers  # as the slot begins
    exposed: Floats  # through it
    exits: Integers  # first by cause

    @classmethod
    def of(cls, sets: RiskSets, rows: Subjects, groups: int, causes: int, stepped: bool) -> Self:
        """With `stepped` a slot lasts until the next, and those who come or go within it count half."""
        shape = causes + 2, groups, len(sets.times)
        if np.prod(shape) > _MAX_CELLS:
            raise LimitError(f"groups, causes and times make over {_MAX_CELLS:,} counts; round the times")
        stops = sets.slots(rows.stratum, rows.stop)
        places = np.ravel_multi_index((rows.cause, rows.group, stops), shape)
        if sets.late:
            starts = sets.slots(rows.stratum, np.nextafter(rows.start, -np.inf) if stepped else rows.start)
            places = np.append(places, np.ravel_multi_index((causes + 1, rows.group, starts), shape))
        counts = np.bincount(places, minlength=np.prod(shape)).reshape(shape)
        if not sets.late:
            counts[-1][:, sets.starts] = np.add.reduceat(counts.sum(axis=0), sets.starts, axis=1)
        counts[0, :, -1] = counts[-1, :, -1] = 0  # strata without events
        counts = sets.pool.sum(counts)
        exits, entries = counts[:-1], counts[-1]
        at_risk = np.cumsum((exits.sum(axis=0) - entries)[:, ::-1], axis=1)[:, ::-1]
        exposed = np.maximum(at_risk + stepped * (entries - exits[0]) / 2, exits[1:].sum(axis=0))
        return cls(sets.times, at_risk, exposed, exits)

    @property
    def events(self) -> Integers:
        return np.asarray(self.exits[1:].sum(axis=0))

    @np.errstate(all="ignore")
    def curves(self, group: int) -> Floats:
        """After each slot: Kaplan and Meier's, its error by Greenwood, and Aalen and Johansen's by cause."""
        events, exposed = self.events[group], self.exposed[group].clip(0.5)
        survival = np.cumprod(1 - events / exposed)
        error = np.nan_to_num(survival * np.sqrt(np.cumsum(events / (exposed * (exposed - events)))))
        incidence = np.cumsum(np.append(1, survival[:-1]) * self.exits[1:, group] / exposed, axis=1)
        return np.vstack([survival, error, incidence])

    def log_rank(self) -> Floats:
        """The covariance of the groups' events, with a last column of those less the expected."""
        used = self.events.any(axis=0)
        used[0] = True
        events, exposed = self.events[:, used], self.exposed[:, used]
        ended, everyone = events.sum(axis=0), exposed.sum(axis=0).clip(1)
        shares, spread = exposed / everyone, ended * (everyone - ended) / (everyone - 1).clip(0.5)
        covariance = np.diag(total(spread * shares)) - [total(spread * shares * own) for own in shares]
        return np.column_stack([covariance, total(events - ended * shares)])
