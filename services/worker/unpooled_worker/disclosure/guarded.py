"""The release step under rules."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unpooled.protocol.figures import Figures, Withheld
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.findings import Counts, Estimates
from unpooled_worker.storage.shard import Pages
from unpooled_worker.tables.grouping import Grouping
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Limits

from .cell_keys import count_draws
from .columns import GuardedColumns
from .counts import ROWS, CountTable, show_all
from .flow import guarded_flow, rounded_size
from .moments import ONE_PERSON, GuardedMoments
from .nearness import check_columns, check_whole
from .release import ExactRelease, with_statistics
from .risks import Risks
from .rounding import COARSE_STEP, COUNT_STEP, NEAREST, TOO_COARSE, Guard, step_for

_WATCHED_LEVELS = 40  # with more, the counts are far too many to be solved for from the moments
_WIDEST_STEP = 4  # in standard errors
_NOTHING_LEFT = (
    "it rests on so few people or events that rounding leaves nothing of it; "
    "try a larger reference level, or waive rounding"
)


class GuardedRelease(ExactRelease):
    def __init__(self, guard: Guard) -> None:
        self._guard, rules = guard, guard.rules
        watched = _WATCHED_LEVELS * (rules.least > 1 or rules.dominance < 1 or guard.overview)
        step = 0 if guard.pooled_values else rules.least
        self.limits = Limits(
            rules.least, rules.tail, rules.max_levels, rules.rows_per_parameter, watched, True, step
        )

    def _columns(
        self, grouping: Grouping, profile: Profile, columns: Integers, nominal: Flags
    ) -> GuardedColumns:
        return GuardedColumns(self._guard, grouping, profile, columns, nominal)

    def _listed_groups(self, grouping: Grouping) -> tuple[list[int], str]:
        """Of a few people in all, even which groups they are in is withheld."""
        few = self._guard.small(grouping.people[-1])
        listed = [at for at, labels in enumerate(grouping.labels) if None not in labels and not few]
        reason = f"a group that fewer than {self._guard.rules.least} people are in is not listed"
        return listed, reason * bool(len(listed) < len(grouping.labels) or (few and grouping.titles))

    def _size(self, rows: Rows) -> Figures:
        guard = self._guard if rows.table.agreed.split == "rows" else replace(self._guard, history=None)
        figures = super()._size(rows)
        if (checked := check_whole(guard, [rows.pages])).near[0]:
            figures = rounded_size(guard, rows.count)
        checked.released(~checked.near)
        return figures.withhold(guard.small(rows.people), guard.too_few)

    def _people(self, people: Integers, rows: Integers, counted: Figures) -> Figures:
        if (people == rows).all():
            return counted
        table, guard = CountTable.of_sizes(people), self._guard
        draws = guard.draws(table.counts, -rows[:, None])
        own, rounded = (
            show_all(g, [table], [draws])[0][:, ROWS] for g in (guard, replace(guard, overview=True))
        )
        return own.where(counted.exact, rounded).where(~counted.withheld, counted)

    def flow(self, rows: Integers, people: Integers, pages: Sequence[Pages]) -> Figures:
        figures = guarded_flow(self._guard, rows, people, (checked := check_whole(self._guard, pages)).near)
        checked.released(figures[0].exact)
        return figures

    def counts(self, rows: Rows, found: Counts) -> Figures:
        checked = check_whole(self._guard, [rows.pages])
        figures = self._counts(rows, found, bool(checked.near[0]))
        checked.released(bool((figures[0].exact & (found.values == rows.count)).any()))
        return figures

    def _counts(self, rows: Rows, found: Counts, near: bool) -> Figures:
        guard, figures = self._guard, super().counts(rows, found)
        nearby = np.broadcast_to(guard.small(found.nearby), found.values.shape)
        people = figures.values.astype(np.int64) if found.people is None else found.people
        touched = guard.small(people).any(axis=0) | nearby | near
        if not touched.any():
            return figures
        draws = count_draws(guard, rows, found.values * touched, people[0], found.keys)
        cases, places = np.unique(
            np.array([draws, found.values, nearby, *people.tolist()])[:, touched],
            axis=1,
            return_inverse=True,
        )
        shown = [figures]
        for draw, count, forced, *behind in cases.T.tolist():
            # As two levels of one column, which can be rounded for a reason outside their table.
            cells = np.array([[found.total, found.total, 0, count, found.total - count]], np.int64)
            each = np.array([[sum(behind), sum(behind), 0, *behind]], np.int64)
            table = CountTable(cells, np.zeros(2, np.bool_), bool(forced), each, near)
            sizes = CountTable.of_sizes(cells[:, 0], each[:, 0], near)
            own = np.array([[NEAREST] * 3 + [draw, NEAREST]])
            shown.append(show_all(guard, [sizes, table], [own[:, :3], own])[1][0, -2:, None])
        order = np.arange(len(touched))
        order[touched] = len(touched) + places.ravel()
        return Figures.joined(shown, axis=1)[:, order]

    def estimates(self, found: Estimates) -> Figures:
        grouping = Grouping.of(found.rows, (), with_rest=False)
        risks = Risks(self._guard, grouping, found.profile, found.profiled)
        risks.near, checked = check_columns(risks, np.zeros(risks.width, np.bool_), found.factors)
        figures, coarse = self._guarded(found, risks)
        if (figures.exact & np.isfinite(figures.values)).any():
            checked.released(found.joint | ~checked.near)
        return with_statistics(figures, found.terms).withhold(
            np.append(np.zeros_like(figures.exact), coarse), TOO_COARSE
        )

    @np.errstate(all="ignore")
    def _guarded(self, found: Estimates, risks: Risks) -> tuple[Figures, Flags]:
        """Also which terms are rounded too coarsely for a test."""
        fine = np.zeros(found.terms, np.bool_)
        guard, figures, names = self._guard, self._open(found), found.rows.table.columns.names
        if found.rows.people < (each := guard.rules.rows_per_parameter) * found.parameters:
            figures = figures.withhold(
                True, f"the model has under {each} people a parameter (rows_per_parameter)"
            )
        figures = figures.withhold(guard.small(found.people), guard.too_few)
        spread, solvable = (
            GuardedMoments(risks).unrounded(dominance=not found.ranked),
            risks.rare_level & risks.few_levels | risks.near.levels,
        )
        for at, cell in enumerate(spread.cells()):
            if isinstance(cell, Withheld):
                reason = f"so is the variance of {names[found.profiled[at]]!r}: {cell.reason}"
                figures = figures.withhold((found.columns == at).any(axis=0), reason)
        if guard.waived or figures.withheld.all():
            return figures, fine
        own = flags = np.zeros(len(found.values), np.bool_)
        if self.limits.watched_levels:
            basis, limit = found.basis(), guard.rules.dominance
            # The shares are one row's, and a person's rows together have at most so many times as much.
            shares = basis.shares * np.sqrt(found.rows.most_rows())
            size, spread_out = (shares > limit * ONE_PERSON) & (limit < 1)
            own = guard.small(basis.own) | size
            flags = own | guard.small(basis.together) | spread_out
        flags = (
            flags
            | np.append(solvable, False)[found.columns].any(axis=0)
            | ~found.counted.exact
            | risks.near.sizes
        )
        if found.joint:
            flags |= (flags | figures.withheld).any()
        if not (flags & ~figures.withheld).any():
            return figures, fine
        errors, moves = found.influence()
        moves, terms = moves * np.where(own, COUNT_STEP, 1), found.terms
        steps = np.where(flags & (errors > 0), step_for(errors, moves) / errors, 0)  # in standard errors
        nothing = ~(steps <= _WIDEST_STEP)
        nothing[terms : 2 * terms] |= nothing[:terms]
        figures = guard.round(figures.withhold(nothing, _NOTHING_LEFT), flags, errors, moves, np.inf)
        return figures, np.maximum(steps[:terms], steps[terms : 2 * terms]) > COARSE_STEP
