import math
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from unpooled.analyses.curves import Curve, crossing
from unpooled.analyses.survival import Curves, Survival
from unpooled.protocol.errors import DataError, LimitError
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import written
from unpooled_worker.aggregates.binned import binned_sums
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release, least_count
from unpooled_worker.models.algebra import swept
from unpooled_worker.models.design import counted_factors
from unpooled_worker.models.estimation import TEST_ERROR
from unpooled_worker.models.families import Hazard
from unpooled_worker.models.life_tables import LifeTable, Subjects, effective
from unpooled_worker.models.risk_sets import rounded_times
from unpooled_worker.models.timeline import Timeline
from unpooled_worker.models.variables import event_of, named, time_of, weights_of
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
        self._numbers = [*self._times, *filter(None, [weights_of(table, request.weights)])]
        used = (*self._variables, self._outcome, *self._numbers)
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
        self._timeline = Timeline(rows, self._outcome, self._times)
        self._least = self._timeline.least

    def _read(self) -> tuple[Subjects, int]:
        """With the number of causes."""
        rows, outcome = self._rows, self._outcome
        coder = stated_factors(self._table, [outcome.term])[0].coder if outcome.term.is_event else None
        slots = [(outcome, coder), *((number, None) for number in self._numbers)]
        slots += [(v, factor.coder) for v, (factor, _, _) in zip(self._variables, self._factors, strict=True)]
        pages = rows.map(_page_values, [(slot_of(rows.slots, v.column), its) for v, its in slots])
        cause, *values = np.hstack([np.zeros((len(slots), 0)), *pages])
        numbers, codes = values[: len(self._numbers)], np.array(values[len(self._numbers) :], np.int64)
        times, weight = (
            rounded_times(np.array(numbers[: len(self._times)])),
            [*numbers, None][len(self._times)],
        )
        start, known = times[0] if len(times) > 1 else np.full(rows.own, -np.inf), range(_MAX_CAUSES + 1)
        needs = f"0 for censored, or a cause from 1 to {_MAX_CAUSES}" if self._competing else Hazard.needs
        faults = {
            f"the column {number.name!r} has a negative or infinite value": ~((own >= 0) & (own < 1e70))
            for number, own in zip(self._numbers, numbers, strict=True)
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
        return Subjects(group, stratum, start, times[-1], cause.astype(np.int64), weight), causes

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
        """The times; the rows at risk, their effective number and the curves; and the rows that
        each describes.
        """
        (weights, squares), times = table.weights, table.sets.times
        at_risk = effective(weights.at_risk[group], squares.at_risk[group])
        figures = np.vstack([table.counts.at_risk[group], at_risk, table.curves[:, group]])
        if self._least == 1:
            used = np.flatnonzero(table.counts.exits[:, group, :-1].any(axis=0))
            return times[used], figures[:, used], np.full((len(figures), len(used)), size)
        steps, late, kept, tied = self._timeline.steps, len(self._times) > 1, [0], set[int]()
        ended = np.cumsum([its.exits[1:, group] for its in table.weights], axis=-1)
        events = ended.sum(axis=1)
        for at, slot in enumerate(times[:-1].searchsorted(steps.ends).tolist()):
            if at_risk[slot] < self._least or slot == kept[-1]:
                continue
            new, is_last = effective(*events[:, slot] - events[:, kept[-1]]), at == len(steps.ends) - 1
            if is_last and 0 < new < self._least and len(kept) > 1:  # the last point takes in what is left
                if effective(*events[:, slot] - events[:, kept[-2]]) >= self._least:
                    kept[-1] = slot
            elif new >= self._least or (is_last and not new):
                kept.append(slot)
                tied |= {slot} if steps.tied[at] else set()
        # Where many events are tied, the curve is level up to their time, and drops there.
        pairs = [
            (slot, shown) for before, slot in pairwise(kept) for shown in (before, slot)[slot not in tied :]
        ]
        slots, shown = np.array([(0, 0), *pairs][late and bool(pairs) :]).T
        points = np.vstack([np.where(slots, figures[:2, slots], size), figures[2:, shown]])
        behind = np.vstack(
            [np.full((4, len(slots)), size), np.where(shown, effective(*ended)[:, shown], size)]
        )
        return times[slots].clip(0), points, behind * (bool(pairs) or not late)

    def _curves(self, table: LifeTable, sizes: Integers) -> list[tuple[Figures, Figures]]:
        found = [self._points(table, group, size) for group, size in enumerate(sizes.tolist())]
        points, behind = np.hstack([own[1] for own in found]), np.hstack([own[2] for own in found])[1:]
        lengths, at_risk, points = (
            [len(times) for times, _, _ in found],
            points[1].clip(1),
            np.delete(points, 1, 0),
        )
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

    def _log_rank(self, rows: Subjects, whole: LifeTable, sizes: Integers) -> tuple[Figures, int]:
        by_party, table = any(self._variables[at].column < 0 for at in self._strata), whole
        if self._strata:
            strata = math.prod(self._factors[at][0].coder.size for at in self._strata)
            table = self._timeline.life_table(rows, whole.groups, whole.causes, strata, by_party)
        sums = table.log_rank(self._table.pool)
        system = np.vstack([sums, np.append(sums[:, -1], 0)])
        solved, pivots = swept(system, np.ones(len(sums), np.bool_), sums.diagonal().max() * 1e-10 + 1e-300)
        weights, squares = (its.events.sum(axis=1) for its in whole.weights)
        events, df, typical = (
            effective(weights, squares),
            int((pivots > 0).sum()),
            squares.sum() / weights.sum(),
        )
        root = np.array([math.sqrt(abs(solved[-1, -1])) if df else np.nan])
        move = self._rows.most_rows() / np.sqrt(
            max(sums.diagonal()[pivots > 0].min(initial=np.inf) / typical**2, 1)
        )
        hidden = int(least_count(*events, *sizes))
        test = self._released(
            root,
            effective(weights.sum(), squares.sum())[None],
            hidden,
            np.array([TEST_ERROR]),
            np.array([move]),
        )
        return test.round(self._timeline.stepped and not by_party, test.values), df

    def _rates(self, rows: Subjects, table: LifeTable, sizes: Integers) -> Figures:
        """Each group's events and its time at risk."""
        spans, events = rows.stop - rows.start.clip(0), table.counts.events.sum(axis=1)
        powers = np.array([spans, *[spans**4] * (self._least > 1)])
        time, *fourth = binned_sums(self._table.pool, powers, rows.group, len(sizes))
        longest = np.sqrt(np.sqrt(fourth[0])) * self._rows.most_rows() if fourth else time
        behind, moves = np.append(np.where(events, events, sizes), sizes), [0 * time + _COUNT_STEP, longest]
        found = self._released(
            np.append(events, time), behind.astype(np.int64), 1, np.zeros(len(behind)), np.ravel(moves)
        )
        return found.reshape(2, -1)

    @np.errstate(all="ignore")
    def _follow_up(self, table: LifeTable) -> Figures:
        """The median, by Kaplan and Meier's method with the censored as events."""
        sums, times, stepped = table.weights[0], table.sets.times[:-1], self._least > 1
        # Where only some times have a slot, its censored rows leave after its events, and up to the next
        # slot.
        at_risk = (np.roll(sums.at_risk, -1, axis=1) + sums.exits[0] + sums.events * (not stepped)).sum(
            axis=0
        )
        curve = np.cumprod(1 - np.nan_to_num(sums.exits[0].sum(axis=0) / at_risk))[:-1]
        if stepped:
            ends = self._timeline.steps.ends  # the last of them may be the close of the study
            closed = len(ends) and ends[-1] == times[-1]
            times, curve = np.append(times.clip(0), times[-1])[: len(times) + closed], np.append(1, curve)
        median = np.array([crossing(times, curve[: len(times)], stepped)])
        censored = effective(*(its.exits[0].sum() for its in table.weights))[None]
        error = median / np.sqrt(censored.clip(1))
        found = self._released(median, censored + (not stepped), 1, error, 0 * error)
        return found.round(stepped, found.values)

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
        whole = self._timeline.life_table(subjects._replace(stratum=0 * subjects.stratum), len(sizes), causes)
        curves = {
            name: Curve(times=times, figures=figures if self._competing else figures[:3])
            for name, (times, figures) in zip(names, self._curves(whole, sizes), strict=True)
        }
        test, df = self._log_rank(subjects, whole, sizes) if len(names) > 1 else (None, 0)
        rates = self._rates(subjects, whole, sizes) if subjects.weight is None else None
        # With several rows a person, the end of one is not the end of the follow-up.
        single = len(self._times) == 1
        follow_up = self._follow_up(whole) if single else None
        return Curves(**head, curves=curves, log_rank=test, df=df, rates=rates, follow_up=follow_up)


def compute(request: Survival, table: Table, release: Release) -> Curves:
    table.require_rows("a survival curve")
    return _Analysis(request, table, release).reply()
