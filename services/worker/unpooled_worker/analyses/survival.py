import math
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from unpooled.analyses.survival import Curve, Curves, Survival
from unpooled.exact.pool import Pool
from unpooled.protocol.errors import DataError, LimitError
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import written
from unpooled_worker.aggregates.products import pooled_floats
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.steps import pooled_steps
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release, least_count
from unpooled_worker.models.algebra import swept
from unpooled_worker.models.design import counted_factors
from unpooled_worker.models.estimation import TEST_ERROR
from unpooled_worker.models.families import Hazard
from unpooled_worker.models.life_tables import EventSteps, LifeTable, Subjects
from unpooled_worker.models.risk_sets import RiskSets, rounded_times
from unpooled_worker.models.variables import event_of, named, time_of
from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import Coder, Factor, slot_of, stated_factors
from unpooled_worker.tables.row_keys import key_sum
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

_MAX_GROUPS, _MAX_CAUSES, _MAX_STRATA, _COUNT_STEP = 64, 9, 100_000, 5


def _page_values(page: Page, slots: list[tuple[int, Coder | None]]) -> Floats:
    return np.array([coder.of(page.column(at)) if coder else page.column(at) for at, coder in slots], float)


class _Analysis:
    def __init__(self, request: Survival, table: Table, release: Release) -> None:
        formula, self._table, self._release = request.model, table, release
        self._competing, self._grouped = formula.outcome.categorical, bool(formula.terms)
        self._outcome, self._times = (
            event_of(table, formula.outcome),
            [time_of(table, t) for t in formula.times],
        )
        self._variables = [named(table, variable) for variable in formula.variables]
        self._strata = formula.strata
        used = (*self._variables, self._outcome, *self._times)
        self._columns = np.array(sorted({variable.column for variable in used} - {-1}))
        self._rows = rows = Rows.of(table, self._columns, True)
        if not rows.count:
            raise DataError("no row has a value in every column of the formula")
        counted = Counts(
            np.array([rows.count]),
            Rows.of(table, np.zeros(0, np.int64)).count,
            lambda: np.array([sum(rows.map(key_sum, kind=rows.keyed))]),
        )
        self._counts = release.counts(rows, counted)[:, 0]
        # More rows than one person too few can have.
        self._least = rows.most_rows(people - 1) + 1 if (people := table.limits.min_people) > 1 else 1
        self._stepped = table.limits.step_people > 1

    def _read(self) -> tuple[Subjects, int]:
        """With the number of causes."""
        rows, outcome = self._rows, self._outcome
        coder = stated_factors(self._table, [outcome.term])[0].coder if outcome.term.is_event else None
        slots = [(outcome, coder), *((time, None) for time in self._times)]
        slots += [(v, factor.coder) for v, (factor, _, _) in zip(self._variables, self._factors, strict=True)]
        pages = rows.map(_page_values, [(slot_of(rows.slots, v.column), its) for v, its in slots])
        cause, *values = np.hstack([np.zeros((len(slots), 0)), *pages])
        times, codes = (
            rounded_times(np.array(values[: len(self._times)])),
            np.array(values[len(self._times) :], np.int64),
        )
        start, known = times[0] if len(times) > 1 else np.full(rows.own, -np.inf), range(_MAX_CAUSES + 1)
        needs = f"0 for censored, or a cause from 1 to {_MAX_CAUSES}" if self._competing else Hazard.needs
        faults = {
            f"the time {time.name!r} has a negative or infinite value": ~((own >= 0) & (own < np.inf))
            for time, own in zip(self._times, times, strict=True)
        } | {
            f"in some rows the stop {self._times[-1].name!r} is not after the start": times[-1] <= start,
            f"the outcome {outcome.name!r} has a value that is not {needs}": ~np.isin(
                cause, known if self._competing else known[:2]
            ),
        }
        flags = [*(flags.any() for flags in faults.values()), *((cause == each).any() for each in known)]
        flags = self._table.pool.any(np.array(flags)).tolist()
        for fault in (fault for fault, flag in zip(faults, flags, strict=False) if flag):
            raise DataError(fault)
        if not (causes := int(np.flatnonzero(flags[len(faults) :])[-1])):
            raise DataError(f"no complete row has the event {outcome.name!r}")
        stratum = group = np.zeros(rows.own, np.int64)
        for at in self._strata:
            stratum = stratum * self._factors[at][0].coder.size + codes[at]
        if self._grouped:
            group = self._present.searchsorted(codes[0])
        return Subjects(group, stratum, start, times[-1], cause.astype(np.int64)), causes

    @cached_property
    def _factors(self) -> list[tuple[Factor, Integers, Integers]]:
        found = counted_factors(self._rows, [v.term for v in self._variables]) if self._variables else []
        if math.prod(found[at][0].coder.size for at in self._strata) > _MAX_STRATA:
            raise LimitError(f"there may be up to {_MAX_STRATA:,} strata")
        return found

    @cached_property
    def _present(self) -> Integers:
        if len(present := np.flatnonzero(self._factors[0][1] if self._grouped else [1])) > _MAX_GROUPS:
            raise LimitError(f"{self._variables[0].name!r} makes over {_MAX_GROUPS} curves")
        return present

    @cached_property
    def _steps(self) -> EventSteps:
        rows, outcome = self._rows, self._outcome
        coder = stated_factors(self._table, [outcome.term])[0].coder if outcome.term.is_event else None
        events = rows.having(
            slot_of(rows.slots, outcome.column), coder or Coder.cutting([0.5]), self._columns
        )
        time = np.array([self._times[-1].column])
        profiles = (its.profile(its.values(time, once=True), 0) for its in (events, rows))
        return EventSteps.of(*(pooled_steps(profile, self._least)[0] for profile in profiles))

    def _life_table(self, rows: Subjects, causes: int, by_party: bool = False) -> LifeTable:
        pool, late = Pool() if by_party else self._table.pool, len(self._times) > 1
        if self._stepped and not by_party:
            size = math.prod(self._factors[at][0].coder.size for at in self._strata)
            strata = np.flatnonzero(pool.any(np.bincount(rows.stratum, minlength=size) > 0))
            times, rows = np.append(self._steps.middles, self._steps.ends), self._steps.gathered(rows)
            slots = np.repeat(strata, len(times)), np.tile(times, len(strata))
            sets = replace(RiskSets.of(Pool(), *slots, 0, late), pool=pool)
        else:  # with the times at which a curve is shown
            used = (rows.cause > 0) | (self._least == 1)
            ends = self._steps.ends if self._least > 1 else np.zeros(0)
            slots = (
                np.append(rows.stratum[used], np.zeros(len(ends), np.int64)),
                np.append(rows.stop[used], ends),
            )
            sets = RiskSets.of(
                pool, *slots, self._rows.count + len(ends) * self._table.pool.group.world_size, late
            )
        return LifeTable.of(sets, rows, len(self._present), causes)

    def _released(
        self, values: Floats, behind: Integers, hidden: int, errors: Floats, moves: Floats
    ) -> Figures:
        """`behind` has the rows that each value describes, and `hidden` the fewest that they would
        give back.
        """
        rows, time, none = self._rows, np.array([self._times[-1].column]), np.zeros(len(values), np.int64)
        people = np.where(behind >= self._least, np.maximum(behind, self._table.limits.min_people), 1)
        small = int(0 < hidden < self._least)
        found = Estimates(
            values=values,
            people=people,
            rows=rows,
            counted=self._counts[0],
            profile=self._profile,
            profiled=time,
            columns=none[None] - 1,
            basis=lambda: Basis(none, none + small, np.zeros((2, len(values)))),
            influence=lambda: (errors, moves),
            joint=True,
            factors=[(slot_of(rows.slots, f.column), f.coder) for f, _, _ in self._factors[: self._grouped]],
            ranked=True,
        )
        return self._release.estimates(found)

    @cached_property
    def _profile(self) -> Profile:
        return self._rows.profile(self._rows.values(np.array([self._times[-1].column])), 2)

    def _points(self, table: LifeTable, group: int, size: int) -> tuple[Floats, Floats, Integers]:
        """The times; the rows at risk and the curves there; and the rows that each of those describes."""
        figures, exits = np.vstack([table.at_risk[group], table.curves(group)]), table.exits[:, group]
        if self._least == 1:
            used = np.flatnonzero(exits[:, :-1].any(axis=0))
            return table.times[used], figures[:, used], np.full((len(figures), len(used)), size)
        steps, ended, late = self._steps, np.cumsum(exits[1:], axis=1), len(self._times) > 1
        events, kept, tied = ended.sum(axis=0), [0], set[int]()
        for at, slot in enumerate(table.times[:-1].searchsorted(steps.ends).tolist()):
            if figures[0, slot] < self._least or slot == kept[-1]:
                continue
            new, is_last = events[slot] - events[kept[-1]], at == len(steps.ends) - 1
            if is_last and 0 < new < self._least and len(kept) > 1:  # the last point takes in what is left
                kept[-1] = slot
            elif new >= self._least or (is_last and not new):
                kept.append(slot)
                tied |= {slot} if steps.tied[at] else set()
        # Where many events are tied, the curve is level up to their time, and drops there.
        pairs = [
            (slot, shown) for before, slot in pairwise(kept) for shown in (before, slot)[slot not in tied :]
        ]
        slots, shown = np.array([(0, 0), *pairs][late and bool(pairs) :]).T
        points = np.vstack([np.where(slots, figures[0, slots], size), figures[1:, shown]])
        behind = np.vstack([np.full((3, len(slots)), size), np.where(shown, ended[:, shown], size)])
        return table.times[slots].clip(0), points, behind * (bool(pairs) or not late)

    def _curves(self, table: LifeTable, sizes: Integers) -> list[tuple[Figures, Figures]]:
        found = [self._points(table, group, size) for group, size in enumerate(sizes.tolist())]
        points, behind = np.hstack([own[1] for own in found]), np.hstack([own[2] for own in found])
        lengths, at_risk = [len(times) for times, _, _ in found], points[0].clip(1)
        # One person more at risk, or one more event, moves a curve by about one share of what is left of it.
        move = points[1] / at_risk * self._rows.most_rows() * (points[2] > 0)
        moves = np.vstack([_COUNT_STEP + 0 * move, move, move / 2, *[move] * (len(points) - 3)])
        errors = np.vstack([0 * move, points[2], points[2] / 4, *[points[2]] * (len(points) - 3)])
        # Exact figures would give back the few who are censored between two points.
        figures = self._released(points.ravel(), behind.ravel(), 1, errors.ravel(), moves.ravel())
        figures = figures.reshape(len(points), -1)
        figures = figures.round(self._least > 1, figures.values)
        ends = np.cumsum(lengths)
        return [
            (self._release.within_limits(times), figures[:, end - len(times) : end])
            for (times, _, _), end in zip(found, ends, strict=True)
        ]

    def _log_rank(
        self, rows: Subjects, causes: int, whole: LifeTable, sizes: Integers
    ) -> tuple[Figures, int]:
        by_party = any(self._variables[at].column < 0 for at in self._strata)
        sums = (self._life_table(rows, causes, by_party) if self._strata else whole).log_rank()
        sums = pooled_floats(self._table.pool, sums) if by_party else sums
        system = np.vstack([sums, np.append(sums[:, -1], 0)])
        solved, pivots = swept(system, np.ones(len(sums), np.bool_), sums.diagonal() * 1e-9 + 1e-12)
        events, df = whole.events.sum(axis=1), int((pivots > 0).sum())
        root = np.array([math.sqrt(abs(solved[-1, -1])) if df else np.nan])
        move = self._rows.most_rows() / np.sqrt(max(sums.diagonal()[pivots > 0].min(initial=np.inf), 1))
        hidden = int(least_count(*events, *sizes))
        test = self._released(root, events.sum()[None], hidden, np.array([TEST_ERROR]), np.array([move]))
        return test.round(self._stepped and not by_party, test.values), df

    def reply(self) -> Curves:
        rows, names = self._rows, ["all"]
        head: dict[str, Any] = {
            "outcome": self._outcome.name,
            "rows": self._counts,
            "stepped": self._least > 1,
        }
        head["people"] = self._release.people(rows, self._counts[:1])
        if rows.people < self._table.limits.min_people:
            return Curves(**head, curves={})
        (subjects, causes), sizes = self._read(), np.array([rows.count])
        if self._grouped:
            factor, counts, _ = self._factors[0]
            sizes, labels = counts[self._present], [factor.labels[code] for code in self._present]
            names = [
                f"withheld {labels[: at + 1].count(None)}" if label is None else written(label)
                for at, label in enumerate(labels)
            ]
        whole = self._life_table(subjects._replace(stratum=0 * subjects.stratum), causes)
        curves = {
            name: Curve(times=times, figures=figures if self._competing else figures[:3])
            for name, (times, figures) in zip(names, self._curves(whole, sizes), strict=True)
        }
        test, df = self._log_rank(subjects, causes, whole, sizes) if len(names) > 1 else (None, 0)
        return Curves(**head, curves=curves, log_rank=test, df=df)


def compute(request: Survival, table: Table, release: Release) -> Curves:
    table.require_rows("a survival curve")
    return _Analysis(request, table, release).reply()
