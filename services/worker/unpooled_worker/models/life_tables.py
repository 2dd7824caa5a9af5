"""Counts by group and time, and the curves and the log-rank test that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unpooled.exact.pool import Pool
from unpooled.protocol.errors import LimitError
from unpooled_worker.aggregates.binned import binned_limbs, from_limbs, pooled_tops
from unpooled_worker.aggregates.products import pooled_floats
from unpooled_worker.arrays import Flags, Floats, Integers

from .risk_sets import RiskSets
from .robust import Meat

_MAX_CELLS, _BLOCK = 20_000_000, 4096


class Subjects(NamedTuple):
    """This party's rows."""

    group: Integers
    stratum: Integers
    start: Floats
    stop: Floats
    cause: Integers  # 0 if the row is censored
    weight: Floats | None = None
    person: Integers | None = None  # in ascending order, if anyone has several rows

    def take(self, chosen: Flags) -> Subjects:
        return Subjects(*(None if part is None else part[chosen] for part in self))  # type: ignore[arg-type]


class SlotSums(NamedTuple):
    """By group and slot."""

    at_risk: Floats
    exits: Floats  # first by cause

    @property
    def events(self) -> Floats:
        return np.asarray(self.exits[1:].sum(axis=0))


def total(values: Floats) -> Floats:
    """Along the last axis and in order, for the same bits on any machine."""
    return np.cumsum(values, axis=-1)[..., -1].copy()  # a view would keep all the running sums


@np.errstate(all="ignore")
def effective(weights: Any, squares: Any) -> Integers:
    """How many rows of equal weight would tell as much."""
    return np.asarray(np.where(squares > 0, weights * weights / squares + 1e-6, 0).astype(np.int64))


@dataclass(frozen=True)
class LifeTable:
    sets: RiskSets
    rows: Subjects
    groups: int
    causes: int

    @cached_property
    def _slots(self) -> tuple[Integers, Integers]:
        """Of each row's entry and exit."""
        sets, rows = self.sets, self.rows
        stops = sets.slots(rows.stratum, rows.stop)
        return sets.slots(rows.stratum, rows.start) if sets.late else sets.starts[
            sets.slot_strata[stops]
        ], stops

    def _sums(self, values: Floats | None = None) -> list[SlotSums]:
        """Of each row of values; or else the counts."""
        shape, rows = (self.causes + 2, self.groups, len(self.sets.times)), self.rows
        if (size := int(np.prod(shape))) * (1 if values is None else 3 * len(values)) > _MAX_CELLS:
            raise LimitError(f"groups, causes and times make over {_MAX_CELLS:,} sums; round the times")
        cells = np.append(
            np.full_like(rows.cause, self.causes + 1), rows.cause
        )  # the last are of the entries
        places = (cells * self.groups + np.tile(rows.group, 2)) * shape[2] + np.concatenate(self._slots)
        if values is None:
            sums = np.bincount(places, minlength=size).reshape(1, 1, *shape)
        else:
            tops = pooled_tops(self.sets.pool, values)
            sums = binned_limbs(places, np.tile(values, 2), tops, size).reshape(-1, len(values), *shape)
        sums[..., -1] = 0  # strata without events
        sums = self.sets.pool.sum(sums)
        leaving = sums[:, :, :-1].sum(axis=2) - sums[:, :, -1]
        sums[:, :, -1] = np.cumsum(leaving[..., ::-1], axis=-1)[..., ::-1]
        found = sums[0].astype(float) if values is None else from_limbs(sums, tops)
        return [SlotSums(own[-1], own[:-1]) for own in found]

    @cached_property
    def counts(self) -> SlotSums:
        return self._sums()[0]

    @cached_property
    def weights(self) -> list[SlotSums]:
        """And their squares."""
        weight = self.rows.weight
        return [self.counts] * 2 if weight is None else self._sums(np.array([weight, weight * weight]))

    @cached_property
    @np.errstate(all="ignore")
    def curves(self) -> Floats:
        """By figure, group and slot: Kaplan and Meier's, its error, and Aalen and Johansen's by cause."""
        sums = self.weights[0]
        at_risk = np.where(sums.at_risk > 0, sums.at_risk, np.inf)
        hazard, left = (sums.events / at_risk).clip(max=1), at_risk - sums.events
        survival = np.cumprod(1 - hazard, axis=1)
        inverse = np.where(left > 0, 1 / left, 0)
        running = np.cumsum(hazard * inverse, axis=1)  # Greenwood's sum
        error = survival * np.sqrt(running if self.rows.weight is None else self._robust(running, inverse))
        before = np.insert(survival[:, :-1], 0, 1, axis=1)
        found = np.array([survival, error, *np.cumsum(before * sums.exits[1:] / at_risk, axis=-1)])
        return np.where(sums.at_risk.any(axis=1)[:, None], found, np.nan)

    def _robust(self, running: Floats, inverse: Floats) -> Floats:
        """The variance of the curve's logarithm, by the infinitesimal jackknife."""
        (entry, exit_), rows = self._slots, self.rows
        entered = running[rows.group, entry]
        whole = (rows.cause > 0) * inverse[rows.group, exit_] - running[rows.group, exit_] + entered
        gone, first, second = self._sums(np.square(rows.weight) * np.array([whole**2, entered, entered**2]))  # type: ignore[arg-type]
        count, linear, square = (np.roll(its.at_risk, -1, axis=1) for its in (self.weights[1], first, second))
        staying = running * running * count - 2 * running * linear + square
        return np.asarray(np.cumsum(gone.exits.sum(axis=0), axis=1) + staying.clip(0))

    @np.errstate(all="ignore")
    def log_rank(self, pool: Pool) -> Floats:
        """Over all the parties: the covariance of the groups' events, beside those less the expected."""
        sums = self.weights[0]
        ended, everyone = sums.events.sum(axis=0), sums.at_risk.sum(axis=0)
        shares, weight = np.nan_to_num(sums.at_risk / everyone), self.rows.weight
        found = total(sums.events - ended * shares)[:, None]
        if weight is None:
            used = np.append(0, np.flatnonzero(ended))
            spread, own = (ended * (everyone - ended) / (everyone - 1).clip(1))[used], shares[:, used]
            found = np.hstack(
                [np.diag(total(spread * own)) - [total(spread * own * one) for one in own], found]
            )
        found = found if pool is self.sets.pool else pooled_floats(pool, found)
        if weight is None:
            return found
        return np.hstack(
            [self._robust_covariance(pool, shares, np.nan_to_num(ended / everyone), weight), found]
        )

    def _robust_covariance(self, pool: Pool, shares: Floats, hazard: Floats, weight: Floats) -> Floats:
        """As in the robust score test of a Cox model, with each person as a cluster."""
        (entry, exit_), rows = self._slots, self.rows
        running, shared = self.sets.running(hazard), self.sets.running(shares * hazard)
        firsts = np.flatnonzero(
            np.diff(np.arange(len(weight)) if rows.person is None else rows.person, prepend=-1)
        )
        top = pooled_tops(pool, np.add.reduceat(weight, firsts)[None] * (2 + 2 * running.max()))
        meat = Meat(top.repeat(self.groups) + 1, np.ones(self.groups))

        def residuals(starts: Integers, stop: int) -> Floats:
            own = np.arange(starts[0], stop)
            since, until, event = entry[own], exit_[own], rows.cause[own] > 0
            found = shared[:, until] - shared[:, since] - event * shares[:, until]
            found[rows.group[own], np.arange(len(own))] += event - (running[until] - running[since])
            return np.add.reduceat(found * weight[own], starts - starts[0], axis=1)

        ends = [*firsts[_BLOCK::_BLOCK], len(weight)]
        blocks = (
            residuals(firsts[at : at + _BLOCK], ends[at // _BLOCK]) for at in range(0, len(firsts), _BLOCK)
        )
        return meat.pooled([meat.squares(blocks)], pool).astype(float)
