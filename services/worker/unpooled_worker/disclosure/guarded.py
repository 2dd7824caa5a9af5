"""The release step under rules."""

import numpy as np

from unpooled.protocol.figures import Figures, Withheld
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.findings import Counts, Estimates
from unpooled_worker.tables.grouping import Grouping
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Limits, Table

from .cell_keys import count_draws
from .columns import GuardedColumns
from .counts import CountTable, show_all
from .moments import GuardedMoments
from .release import ExactRelease
from .risks import Risks
from .rounding import COUNT_STEP, NEAREST, Guard

_WATCHED_LEVELS = 40  # with more, the counts are far too many to be solved for from the moments
_WIDEST_STEP = 4  # in standard errors


class GuardedRelease(ExactRelease):
    def __init__(self, guard: Guard) -> None:
        self._guard, rules = guard, guard.rules
        watched = _WATCHED_LEVELS * (rules.least > 1 or guard.overview)
        self.limits = Limits(
            rules.least, rules.tail, rules.max_levels, rules.rows_per_parameter, watched, True
        )

    def _columns(
        self, grouping: Grouping, profile: Profile, columns: Integers, nominal: Flags
    ) -> GuardedColumns:
        return GuardedColumns(self._guard, grouping, profile, columns, nominal)

    def _listed_groups(self, grouping: Grouping) -> tuple[list[int], str]:
        """Of a few people in all, even which groups they are in is withheld."""
        few = self._guard.small(grouping.sizes[-1])
        listed = [at for at, labels in enumerate(grouping.labels) if None not in labels and not few]
        reason = f"a group that fewer than {self._guard.rules.least} people are in is not listed"
        return listed, reason * bool(len(listed) < len(grouping.labels) or (few and grouping.titles))

    def rows(self, table: Table) -> Figures:
        exact = super().rows(table)
        return exact.withhold(self._guard.small(exact.values), self._guard.too_few)

    def counts(self, rows: Rows, found: Counts) -> Figures:
        guard, figures = self._guard, super().counts(rows, found)
        nearby = np.broadcast_to(guard.small(found.nearby), found.values.shape)
        touched = guard.small(figures.values).any(axis=0) | nearby
        if not touched.any():
            return figures
        draws = count_draws(guard, rows, found.values * touched, found.keys)
        cases, places = np.unique(
            np.array([found.values, draws, nearby])[:, touched], axis=1, return_inverse=True
        )
        sizes, shown = CountTable.of_sizes(np.array([found.total])), [figures]
        for count, draw, forced in cases.T.tolist():
            # As two levels of one column, which can be rounded for a reason outside their table.
            cells = np.array([[found.total, found.total, 0, count, found.total - count]], np.int64)
            table = CountTable(cells, np.zeros(2, np.bool_), bool(forced))
            own = np.array([[NEAREST] * 3 + [draw, NEAREST]])
            shown.append(show_all(guard, [sizes, table], [own[:, :3], own])[1][0, -2:, None])
        order = np.arange(len(touched))
        order[touched] = len(touched) + places.ravel()
        return Figures.joined(shown, axis=1)[:, order]

    def estimates(self, found: Estimates) -> Figures:
        guard, figures, names = self._guard, super().estimates(found), found.rows.table.columns.names
        if found.rows.count < (each := guard.rules.rows_per_parameter) * found.parameters:
            figures = figures.withhold(
                True, f"the model has under {each} people a parameter (rows_per_parameter)"
            )
        figures = figures.withhold(guard.small(found.people), guard.too_few)
        risks = Risks(guard, Grouping.of(found.rows, (), with_rest=False), found.profile)
        spread, solvable = GuardedMoments(risks).unrounded(), risks.rare_level & risks.few_levels
        for at, cell in enumerate(spread.cells()):
            if isinstance(cell, Withheld):
                reason = f"so is the variance of {names[found.profiled[at]]!r}: {cell.reason}"
                figures = figures.withhold((found.columns == at).any(axis=0), reason)
        if guard.waived or figures.withheld.all():
            return figures
        own, together = map(guard.small, found.cells()) if guard.rules.least > 1 else (False, False)
        flags = own | together | np.append(solvable, False)[found.columns].any(axis=0) | ~found.counted.exact
        if found.joint:
            flags |= (flags | figures.withheld).any()
        if not (flags & ~figures.withheld).any():
            return figures
        errors, moves = found.influence()
        return guard.round(
            figures, flags, errors, moves * np.where(own, COUNT_STEP, 1), _WIDEST_STEP * errors
        )
