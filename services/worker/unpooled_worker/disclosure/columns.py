"""Statistics of single columns under the rules."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from unpooled.analyses.summaries import BinCounts, LevelCounts
from unpooled.protocol.errors import LimitError
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import Label
from unpooled_worker.aggregates.bins import count_below, filled, inclusive
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.tables.coding import Coder
from unpooled_worker.tables.grouping import Grouping, level_coder
from unpooled_worker.tables.ranks import RankTest
from unpooled_worker.tables.weights import WeightedSums

from .cell_keys import table_draws
from .counts import COUNT, LEVELS, MISSING, ROWS, CountTable, show_all
from .exact import TEXT, ExactColumns, no_bins, no_levels, spanning
from .moments import GuardedMoments, derived
from .nearness import check_columns
from .quantiles import guarded_order
from .ranks import guarded_ranks
from .risks import Risks
from .rounding import TOO_COARSE, Guard
from .weights import GuardedWeights

_MAX_CELLS = 2_000_000
_RANGES = np.array([0.05, 0.1, 0.25])  # the first that is released on both sides bounds a histogram's edges
_SIZES = -1  # in place of a column, for the table of the groups' sizes


class GuardedColumns(ExactColumns):
    def __init__(
        self, guard: Guard, grouping: Grouping, profile: Profile, columns: Integers, nominal: Flags
    ) -> None:
        super().__init__(grouping, profile, columns, nominal)
        self.guard, self.risks = guard, Risks(guard, grouping, profile, columns)
        if self.risks.counter:  # once, before the statistics that need them share their rounds
            _ = self.risks.people
        self.risks.near, checked = check_columns(self.risks, nominal)
        checked.released(~checked.near)
        self._shown: dict[int, Figures] = {}  # the columns' tables of counts, once one is needed

    def _table(
        self, column: int, levels: Integers, people: Integers, unlisted: Flags, round_levels: bool = False
    ) -> CountTable:
        runs, risks = slice(column, None, self.width), self.risks
        counts = np.column_stack([self.grouping.sizes, self.n[runs], self.profile.missing[runs], levels])
        behind = self.grouping.people, risks.people[runs], risks.people_missing[runs], people
        sizes, values, cells = risks.near
        near = np.column_stack([sizes, values[runs], values[runs], *[cells[runs]] * levels.shape[1]])
        return CountTable(
            counts, unlisted, round_levels, np.column_stack(behind) if risks.counter else None, near
        )

    def _level_table(self, column: int, listed: Flags) -> tuple[CountTable, Coder]:
        levels = self.profile.levels
        listed = listed[slice(*levels.starts[column : column + 2])]
        if self.risks.parts * len(listed) > _MAX_CELLS:
            raise LimitError(
                f"groups times levels is past the limit of {_MAX_CELLS:,} under a policy with rules"
            )
        cells = np.zeros((2, self.risks.parts, len(listed)), np.int64)
        for table, counts in zip(cells, (levels.counts, self.risks.cell_people), strict=True):
            part, level, own = levels.cells_of(column, counts)
            table[part, level] = own
        return self._table(column, cells[0], cells[1], ~listed), level_coder(levels, column)

    def _show(self, tables: dict[int, tuple[CountTable, Coder]]) -> dict[int, Figures]:
        every = [
            CountTable.of_sizes(self.grouping.sizes, self.grouping.people, self.risks.near.sizes),
            *(table for table, _ in tables.values()),
        ]
        draws = [np.zeros(table.counts.shape) for table in every]
        if self.guard.overview or any(
            t.round_levels or np.any(t.near) or self.guard.small(t.people).any() for t in every
        ):
            coders = [(int(self.columns[column]), coder) for column, (_, coder) in tables.items()]
            draws = table_draws(self.guard, self.grouping, every, coders)
        return dict(zip([_SIZES, *tables], show_all(self.guard, every, draws), strict=True))

    def _tables(self) -> dict[int, Figures]:
        if not self._shown:
            small, none = self.guard.small, np.zeros((self.risks.parts, 0), np.int64)
            touched = (
                self.risks.counts_rounded
                | small(self.risks.people)
                | small(self.risks.people_missing)
                | self.guard.overview
            )
            columns = np.flatnonzero(self.risks.by_part(touched).any(axis=0)).tolist()
            tables = {
                column: (self._table(column, none, none, np.zeros(0, np.bool_)), Coder.cutting([]))
                for column in columns
            }
            if self.nominal.any():
                listed, counted = self.listed_levels(), np.flatnonzero(self.nominal & ~self.too_many_levels())
                tables |= {column: self._level_table(column, listed) for column in counted.tolist()}
            self._shown = self._show(tables)
        return self._shown

    def sizes(self) -> Figures:
        return (self._shown or self._show({}))[_SIZES][:, ROWS]

    @cached_property
    def _counts(self) -> list[Figures]:
        tables, risks, found = [*map(self._tables().get, range(self.width))], self.risks, []
        for place, exact in ((COUNT, risks.by_part(self.n)), (MISSING, risks.by_part(self.profile.missing))):
            # A column with no table of its own has no small count, but it may count every row.
            figures = self.sizes()[:, None].where(exact == self.grouping.sizes[:, None], Figures(exact))
            if any(tables):
                own = [table[:, [place]] if table else figures[:, [at]] for at, table in enumerate(tables)]
                figures = Figures.joined(own, axis=1)
            found.append(figures.reshape(-1).withhold(risks.few_holders, risks.at_few_parties))
        return found

    def counts(self) -> tuple[Figures, Figures]:
        return self._counts[0], self._counts[1]

    def listed_levels(self) -> Flags:
        common = (self.risks.level_totals >= self.guard.rules.least) & ~self.risks.level_holders[0]
        return np.asarray(super().listed_levels() & common)

    def _level_counts(
        self, column: int, parts: Integers, order: list[int], labels: list[Label]
    ) -> LevelCounts:
        if self.risks.few_holders[column]:
            return no_levels(self.risks.at_few_parties)
        table = self._tables()[column]
        counts = table[parts][:, [LEVELS + level for level in order]].reshape(-1)
        cells, unlisted = np.flatnonzero(counts.values != 0), ""
        if len(order) < table.values.shape[1] - LEVELS:
            parties = f", or fewer than {self.risks.min_parties} parties," * (self.risks.min_parties > 1)
            unlisted = f"a level that fewer than {self.guard.rules.least} people{parties} have is not listed"
        return LevelCounts(labels=labels, cells=cells.tolist(), counts=counts[cells], unlisted=unlisted)

    @property
    def _moments_rounded(self) -> Flags:
        """A table may have needed more rounding than its small counts alone call for."""
        return self.risks.moments_rounded | (bool(self._shown) and self._counts[0].rounded)

    @cached_property
    def _drawn(self) -> tuple[dict[str, Figures], Flags]:
        return GuardedMoments(self.risks).drawn(self._moments_rounded)

    def _hiding_none(self, figures: Figures) -> Figures:
        """An undefined figure beside a withheld count would tell that the count is 0."""
        if not (none := self.n == 0).any():
            return figures
        return figures.withhold(none & self._counts[0].withheld, self.guard.too_few)

    def moment(self, name: str) -> Figures:
        drawn, coarse = self._drawn
        if name in drawn:
            return self._hiding_none(drawn[name])
        count = self._counts[0] if self._shown else Figures(self.n)
        marked = derived(name, drawn["mean"], drawn["std"], count)
        figures = super().moment(name).where(marked.exact, marked)
        return self._hiding_none(figures).withhold(coarse & (name == "sem") & self.numbers, TOO_COARSE)

    def _rank_figures(self, tests: Sequence[RankTest], chosen: Flags) -> Figures:
        return guarded_ranks(self.risks, tests, chosen, self._moments_rounded)

    def _weights(self, sums: WeightedSums) -> GuardedWeights:
        shape, tables = (1, self.risks.parts, self.width), self._tables()
        moments = [self.moment(name).where(self._measured, Figures(np.nan)) for name in ("mean", "std")]
        plain = Figures.joined([figures.reshape(*shape) for figures in (self._counts[0], *moments)])
        touched = np.array([at in tables and not tables[at].exact.all() for at in range(self.width)])
        return GuardedWeights(sums, self.risks, plain, touched)

    @property
    def _guards_order(self) -> bool:
        return self.guard.rules.tail > 1 or self.guard.overview

    def order(self, shares: Floats, sought: Flags, extremes: bool = False) -> Figures:
        if not self._guards_order:
            return super().order(shares, sought, extremes)

        def rounded() -> Flags:
            _ = self._counted and self._counts  # which may still be under way
            return self._moments_rounded

        return self._hiding_none(guarded_order(self.risks, shares, sought, rounded))

    def _spanning_edges(self, bins: int, marks: Figures) -> tuple[list[Floats], Figures]:
        """From released quantiles. Without those, the marks say why there are none."""
        shares, each = np.append(_RANGES, 1 - _RANGES), np.arange(self.width)
        ends = self.order(shares, np.array([self.numbers] * len(shares) + [self.n < 0]))
        lows, highs = np.split(ends.values[:-1], 2)
        widest = np.isfinite([lows, highs]).all(axis=0).argmax(axis=0)
        spans = zip(
            lows[widest, each].tolist(), highs[widest, each].tolist(), self.risks.few_levels, strict=True
        )
        edges = [
            spanning(low, high, bins, few)[slice(1, -1) if bins else slice(None)] for low, high, few in spans
        ]
        return edges, marks.following(self.n, ends[widest, each], ends[widest + len(_RANGES), each])

    def bins(self, form: int | Sequence[float]) -> list[BinCounts]:
        """Unless the edges are stated, the outer bins are open."""
        if not self._guards_order:
            return super().bins(form)
        marks = self.risks.barred(Figures(self.n).withhold(self.profile.values.text, TEXT))
        edges = [inclusive(np.array(form, float).reshape(-1))] * self.width
        if isinstance(form, int):
            edges, marks = self._spanning_edges(form, marks)
        drawn = ~marks.withheld & (self.numbers | (not isinstance(form, int)))
        tables, edges = {}, [its if flag else its[:0] for its, flag in zip(edges, drawn, strict=True)]
        counts, fewest = [], self.guard.rules.tail * -(-self.n // np.maximum(self.risks.people, 1))
        for at, below in enumerate(count_below(self.profile, edges)):
            kept = filled(below, self.n[at], fewest[at]) if form == 0 else slice(None)
            edges[at] = edges[at][kept]
            counts.append(np.diff([0, *below[kept], self.n[at]])[None])
        coders, people = [*map(Coder.cutting, edges)], counts
        if counter := self.risks.counter:
            people = [its[:, :-2] for its in counter.by_code([*zip(self.risks.slots, coders, strict=True)])]
        for at in np.flatnonzero(drawn).tolist():
            # Between empty bins, a small one would show where those few people's values lie.
            hidden = (counts[at][0] == 0) & self.guard.small(people[at]).any()
            table = self._table(at, counts[at], people[at], hidden, bool(self.risks.rare_level[at]))
            tables[at] = table, coders[at]
        shown, found = self._show(tables), []
        for at, mark in enumerate(marks.cells()):
            if at not in tables:
                found.append(no_bins(getattr(mark, "reason", "")))
            elif isinstance(form, int):
                found.append(
                    BinCounts(edges=[-np.inf, *edges[at].tolist(), np.inf], counts=shown[at][0, LEVELS:])
                )
            else:
                found.append(BinCounts(edges=[*form], counts=shown[at][0, LEVELS + 1 : -1]))
        return found
