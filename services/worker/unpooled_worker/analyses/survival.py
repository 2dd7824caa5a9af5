import math
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from unpooled.analyses.curves import MAX_COUNTED, PAST_THE_END, Curve, crossing, ticks
from unpooled.analyses.survival import Curves, Survival
from unpooled.protocol.errors import DataError, LimitError
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import written
from unpooled_worker.aggregates.binned import binned_sums
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.models.algebra import swept
from unpooled_worker.models.design import counted_factors
from unpooled_worker.models.estimation import TEST_ERROR
from unpooled_worker.models.families import Hazard
from unpooled_worker.models.life_tables import LifeTable, Subjects, effective
from unpooled_worker.models.risk_sets import rounded_times
from unpooled_worker.models.tabulated import COUNT_STEP, RawFigures, Tabulated
from unpooled_worker.models.timeline import Timeline
from unpooled_worker.models.variables import event_of, named, time_of, weights_of
from unpooled_worker.tables.coding import Factor, stated_factors
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

_MAX_GROUPS, _MAX_CAUSES, _MAX_STRATA = 64, 9, 100_000
_BYTES_A_CELL, _BYTES_A_POINT = 45, 250  # of the life table and of a curve, with all that is made from them


class _Analysis:
    def __init__(self, request: Survival, table: Table, release: Release) -> None:
        formula, self._table, self._release = request.model, table, release
        self._competing, self._grouped = formula.outcome.categorical, bool(formula.terms)
        self._outcome, self._times = (
            event_of(table, formula.outcome),
            [time_of(table, t) for t in formula.times],
        )
        self._variables = [named(table, variable) for variable in formula.variables]
        self._strata, self._at = formula.strata, np.array(request.at, float)
        self._numbers = [*self._times, *filter(None, [weights_of(table, request.weights)])]
        used = (*self._variables, self._outcome, *self._numbers)
        self._columns = np.array(sorted({variable.column for variable in used} - {-1}))
        self._rows = rows = Rows.of(table, self._columns, True)
        if not rows.count:
            raise DataError("no row has a value in every column of the formula")
        self._tabulated = Tabulated(rows, release)
        self._timeline = Timeline(rows, self._outcome, self._times)
        self._least = self._timeline.least

    def _read(self) -> tuple[Subjects, int]:
        """With the number of causes."""
        rows, outcome = self._rows, self._outcome
        coder = stated_factors(self._table, [outcome.term])[0].coder if outcome.term.is_event else None
        slots = [(outcome, coder), *((number, None) for number in self._numbers)]
        slots += [(v, factor.coder) for v, (factor, _, _) in zip(self._variables, self._factors, strict=True)]
        cause, *values = rows.read([(variable.column, its) for variable, its in slots])
        numbers, codes = values[: len(self._numbers)], np.array(values[len(self._numbers) :], np.int64)
        times, weight = (
            rounded_times(np.array(numbers[: len(self._times)])),
            [*numbers, None][len(self._times)],
        )
        start, known = times[0] if len(times) > 1 else np.full(rows.own, -np.inf), range(_MAX_CAUSES + 1)
        needs = f"0 for censored, or a cause from 1 to {_MAX_CAUSES}" if self._competing else Hazard.needs
        weighed = np.ones(rows.own, np.bool_) if weight is None else weight > 0
        faults = {
            f"the column {number.name!r} has a negative or infinite value": ~((own >= 0) & (own < 1e70))
            for number, own in zip(self._numbers, numbers, strict=True)
        } | {
            f"in some rows the stop {self._times[-1].name!r} is not after the start": times[-1] <= start,
            f"the outcome {outcome.name!r} has a value that is not {needs}": ~np.isin(
                cause, known if self._competing else known[:2]
            ),
        }
        flags = [
            *(flags.any() for flags in faults.values()),
            *((cause[weighed] == each).any() for each in known),
        ]
        flags = self._table.pool.any(np.array(flags)).tolist()
        for fault in (fault for fault, flag in zip(faults, flags, strict=False) if flag):
            raise DataError(fault)
        if not (causes := int(np.flatnonzero(flags[len(faults) :]).max(initial=0))):
            raise DataError(
                f"no complete row has the event {outcome.name!r}" + " and a weight" * (weight is not None)
            )
        stratum = group = np.zeros(rows.own, np.int64)
        for at in self._strata:
            stratum = stratum * self._factors[at][0].coder.size + codes[at]
        if self._grouped:
            group = self._present.searchsorted(codes[0])
        clustered = weight is not None and self._table.agreed.repeats
        person = rows.persons() if clustered else None
        return Subjects(group, stratum, start, times[-1], cause.astype(np.int64), weight, person), causes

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

    def _released(self, values: Floats, enough: Any, errors: Any, moves: Any, rounded: Any = True) -> Figures:
        factors = [factor for factor, _, _ in self._factors[: self._grouped]]
        return self._tabulated.released([RawFigures(values, enough, errors, moves, rounded)], factors)[0]

    def _points(self, table: LifeTable, group: int, size: int) -> tuple[Floats, Floats, Flags]:
        """The times; the rows at risk, their effective number and the curves; and which have enough
        events.
        """
        (weights, squares), times = table.weights, table.sets.times
        at_risk = effective(weights.at_risk[group], squares.at_risk[group])
        figures = np.vstack([table.counts.at_risk[group], at_risk, table.curves[:, group]])
        if self._least == 1:
            used = np.flatnonzero(table.counts.exits[:, group, :-1].any(axis=0))
            return times[used], figures[:, used], np.ones((len(figures), len(used)), np.bool_)
        steps, late, kept, tied = self._timeline.steps(table.rows), len(self._times) > 1, [0], set[int]()
        ended = np.cumsum([its.exits[1:, group] for its in table.weights], axis=-1)
        events, fewest = ended.sum(axis=1), self._timeline.at_risk.enough(self._table.limits.min_people)
        for at, slot in enumerate(times[:-1].searchsorted(steps.ends).tolist()):
            if at_risk[slot] < fewest or slot == kept[-1]:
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
        enough = np.vstack(
            [np.ones((4, len(slots))), (shown == 0) | (effective(*ended)[:, shown] >= self._least)]
        )
        return times[slots].clip(0), points, enough * (bool(pairs) or not late) > 0

    def _at_risk(self, rows: Subjects, times: Floats, shown: Flags) -> Figures:
        """By group and time."""
        own = [
            np.bincount(rows.group[(rows.start < at) & (at <= rows.stop)], minlength=len(shown))
            for at in times
        ]
        counts = self._table.pool.sum(np.array(own)).T
        fewest = self._timeline.at_risk.enough(self._table.limits.min_people)
        return self._released(counts, (counts >= fewest) & shown[:, None], 0, COUNT_STEP)

    def _curves(self, table: LifeTable, rows: Subjects, sizes: Integers, shown: Flags) -> list[Curve]:
        found = [self._points(table, group, size) for group, size in enumerate(sizes.tolist())]
        lengths, points = [len(times) for times, _, _ in found], np.hstack([own[1] for own in found])
        enough = np.hstack([own[2] for own in found])[1:] & shown.repeat(lengths)
        at_risk, points = points[1].clip(1), np.delete(points, 1, 0)
        # One person more at risk, or one more event, moves a curve by about one share of what is left of it.
        move = points[1] / at_risk * self._timeline.at_risk.most_rows() * (points[2] > 0)
        moves = np.vstack([COUNT_STEP + 0 * move, move, move / 2, *[move] * (len(points) - 3)])
        errors = np.vstack([0 * move, points[2], points[2] / 4, *[points[2]] * (len(points) - 3)])
        stated = self._at[: MAX_COUNTED * (len(self._at) <= MAX_COUNTED)]
        listed = np.union1d(ticks(max(times[-1] for times, _, _ in found)), stated)
        # Exact figures would give back the few who are censored between two points.
        figures, counted = self._table.pool.together(
            partial(self._released, points, enough, errors, moves),
            lambda: self._at_risk(rows, listed, shown) if self._least > 1 else None,
        )
        figures, exactly = figures.round(self._least > 1, figures.values), self._release.within_limits
        return [
            Curve(
                times=exactly(times),
                figures=figures[: None if self._competing else 3, end - len(times) : end],
                counted=counted and (exactly(listed), counted[group]),
            )
            for group, ((times, _, _), end) in enumerate(zip(found, np.cumsum(lengths), strict=True))
        ]

    @np.errstate(all="ignore")
    def _log_rank(self, rows: Subjects, whole: LifeTable, shown: Flags) -> tuple[Figures, int]:
        """Of the groups that are shown."""
        by_party, table = any(self._variables[at].column < 0 for at in self._strata), whole
        if self._strata or not shown.all():
            strata, rows = (
                math.prod(self._factors[at][0].coder.size for at in self._strata),
                rows.take(shown[rows.group]),
            )
            table = self._timeline.life_table(rows, whole.groups, whole.causes, strata, by_party)
        sums = table.log_rank(self._table.pool)
        system = np.vstack([sums, np.append(sums[:, -1], 0)])
        solved, pivots = swept(system, np.ones(len(sums), np.bool_), sums.diagonal().max() * 1e-10 + 1e-300)
        weights, squares = (its.events.sum(axis=1)[shown] for its in whole.weights)
        df, typical = int((pivots > 0).sum()), squares.sum() / weights.sum()
        root = np.array([math.sqrt(abs(solved[-1, -1])) if df else np.nan])
        least = sums.diagonal()[pivots > 0].min(initial=np.inf) / typical**2
        move, each = self._timeline.at_risk.most_rows() / np.sqrt(max(least, 1)), effective(weights, squares)
        enough = effective(weights.sum(), squares.sum()) >= self._least and (df > 0 or self._least == 1)
        test = self._released(
            root, enough, TEST_ERROR, move, ((each > 0) & (each < self._least)).any() or not shown.all()
        )
        return test.round(self._timeline.stepped and not by_party, test.values), df

    def _rates(self, rows: Subjects, table: LifeTable, shown: Flags) -> Figures:
        """Each group's events and its time at risk."""
        spans, events = rows.stop - rows.start.clip(0), table.counts.events.sum(axis=1)
        powers = np.array([spans, *[spans**4] * (self._least > 1)])
        time, *fourth = binned_sums(self._table.pool, powers, rows.group, len(shown))
        longest = np.sqrt(np.sqrt(fourth[0])) * self._rows.most_rows() if fourth else time
        enough = [shown & ((events == 0) | (events >= self._least)), shown]
        return self._released(np.array([events, time]), enough, 0, [0 * time + COUNT_STEP, longest])

    @np.errstate(all="ignore")
    def _follow_up(self, table: LifeTable) -> Figures:
        """The median, by Kaplan and Meier's method with the censored as events."""
        sums, times, stepped = table.weights[0], table.sets.times[:-1], self._least > 1
        # Where only some times have a slot, its censored rows leave after its events and before the next.
        at_risk = np.roll(sums.at_risk, -1, axis=1) + sums.exits[0] + sums.events * (not stepped)
        curve = np.cumprod(1 - np.nan_to_num(sums.exits[0].sum(axis=0) / at_risk.sum(axis=0)))[:-1]
        if stepped:
            ends = self._timeline.steps(table.rows).ends  # the last of them may be the close of the study
            closed = len(ends) and ends[-1] == times[-1]
            times, curve = np.append(times.clip(0), times[-1])[: len(times) + closed], np.append(1, curve)
        median = np.array([crossing(times, curve[: len(times)], stepped)])
        censored = effective(*(its.exits[0].sum() for its in table.weights))
        unseen = stepped & (np.isnan(median) | (censored < self._least))
        found = self._released(median, True, median / np.sqrt(censored.clip(1)), 0).withhold(
            unseen, PAST_THE_END
        )
        return found.round(stepped, found.values)

    def reply(self) -> Curves:
        rows, names, pool, timeline = self._rows, ["all"], self._table.pool, self._timeline
        head: dict[str, Any] = {"outcome": self._outcome.name, "stepped": self._least > 1}
        head |= {"rows": self._tabulated.counts, "people": self._tabulated.people}
        if self._tabulated.too_few:
            return Curves(**head, curves={})
        (subjects, causes), sizes, people = self._read(), np.array([rows.count]), np.array([rows.people])
        if self._grouped:
            factor, counts, people = self._factors[0]
            sizes, people = counts[self._present], people[self._present]
            labels = [factor.labels[code] for code in self._present]
            names = [
                f"withheld {labels[: at + 1].count(None)}" if label is None else written(label)
                for at, label in enumerate(labels)
            ]
        whole = timeline.life_table(subjects._replace(stratum=0 * subjects.stratum), len(sizes), causes)
        slots = len(sizes) * len(whole.sets.times)
        needed = _BYTES_A_CELL * slots * (causes + 2) * (1 if subjects.weight is None else 3)
        needed += _BYTES_A_POINT * min(slots, rows.count // self._least)
        self._table.require_answer_memory(needed, "the curves", "take fewer groups, round the times")
        pool.together(lambda: whole.counts, lambda: subjects.weight is None or whole.curves)
        worth = effective(*(its.exits.sum(axis=(0, 2)) for its in whole.weights))
        shown = np.minimum(people, worth) >= self._table.limits.min_people
        found, (test, df), rates, follow_up = pool.together(
            lambda: self._curves(whole, subjects, sizes, shown),
            lambda: self._log_rank(subjects, whole, shown) if len(names) > 1 else (None, 0),
            lambda: self._rates(subjects, whole, shown) if subjects.weight is None else None,
            # With several rows a person, the end of one is not the end of the follow-up.
            lambda: self._follow_up(whole) if len(self._times) == 1 else None,
        )
        curves = dict(zip(names, found, strict=True))
        return Curves(**head, curves=curves, log_rank=test, df=df, rates=rates, follow_up=follow_up)


def compute(request: Survival, table: Table, release: Release) -> Curves:
    table.require_rows("a survival curve")
    return _Analysis(request, table, release).reply()
