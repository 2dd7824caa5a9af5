"""The release step: the one way from what an analysis has found to figures that may leave."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from unpooled.analyses.summaries import DESCRIBED, Summaries
from unpooled.protocol.figures import Figures
from unpooled.protocol.types import TIMED
from unpooled_worker.aggregates.moments import POWER_OF, Moments
from unpooled_worker.aggregates.powers import POWERS, power_span
from unpooled_worker.aggregates.profile import FEW_LEVELS, Profile
from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.findings import Counts, Estimates, Wanted
from unpooled_worker.storage.shard import Pages
from unpooled_worker.tables.grouping import Grouping
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import FEWER, Limits, Table

from .exact import TEXT, ExactColumns, no_bins, no_levels, share_of
from .flow import with_excluded

BATCH_COLUMNS = 8192  # a column takes some kilobytes while it is described
QUANTILES = 20  # every 5%
EXTREMES = ("min", "max", "range")
_STATISTICS = (
    *(name for name in (*DESCRIBED, "sum", "sumsq") if name not in EXTREMES and share_of(name) is None),
    *(repr(step / QUANTILES) for step in range(1, QUANTILES)),
)

_BYTES_A_FIGURE, _BYTES_A_CELL = 40, 600  # at their peaks, as measured
_BATCH_FIGURES = 1 << 17  # by groups; each takes some hundred bytes while it is worked out


def answered_here(table: Table, columns: Integers) -> Integers:
    """The places of the columns that this party answers for: in a split by columns its own, otherwise all."""
    return np.flatnonzero(
        table.columns.holders[table.pool.group.rank, columns] | (table.agreed.split != "columns")
    )


def whole_columns(table: Table) -> Wanted:
    """What an overview has."""
    columns = table.columns
    sound = np.setdiff1d(columns.find(None), [*columns.faults])
    applies = np.isin(_STATISTICS, ["count", "missing"])[:, None] | ~columns.text[sound]
    bins = 0 if table.agreed.split == "rows" else None
    return Wanted(sound, _STATISTICS, applies, ~np.isin(sound, [*table.agreed.clashes]), bins=bins)


def _names_people(table: Table) -> bool:
    return table.agreed.personal or table.agreed.repeats


def without_columns(reply: Summaries, reasons: Sequence[str]) -> Summaries:
    """With nothing of the columns that have a reason."""
    if not any(reasons):
        return reply
    figures, levels, bins = reply.figures, dict(reply.levels), dict(reply.bins)
    for reason in filter(None, dict.fromkeys(reasons)):
        figures = figures.where(np.not_equal(reasons, reason), Figures(np.nan).withhold(True, reason))
    for name, reason in zip(reply.columns, reasons, strict=True):
        levels |= {name: no_levels(reason)} if reason and name in levels else {}
        bins |= {name: no_bins(reason)} if reason and name in bins else {}
    return reply.model_copy(update={"figures": figures, "levels": levels, "bins": bins})


@np.errstate(all="ignore")
def with_statistics(figures: Figures, terms: int) -> Figures:
    """Followed by each term's estimate over its standard error, as they are released."""
    estimates, errors = figures[:terms], figures[terms : 2 * terms]
    return Figures.joined([figures, estimates.following(estimates.values / errors.values, errors)])


class ExactRelease:
    """Under no rules, all is exact but the columns that a party has closed."""

    limits = Limits()

    def _columns(
        self, grouping: Grouping, profile: Profile, columns: Integers, nominal: Flags
    ) -> ExactColumns:
        return ExactColumns(grouping, profile, columns, nominal)

    def _people(self, people: Integers, rows: Integers, counted: Figures) -> Figures:
        return Figures(people)

    def _size(self, rows: Rows) -> Figures:
        return Figures([rows.count])

    def rows(self, table: Table) -> tuple[Figures, Figures | None]:
        counted = self._size(rows := Rows.of(table, np.zeros(0, np.int64)))
        return counted, self.people(rows, counted)

    def people(self, rows: Rows, counted: Figures) -> Figures | None:
        if not _names_people(rows.table):
            return None
        return self._people(np.array([rows.people]), np.array([rows.count]), counted)

    def flow(self, rows: Integers, people: Integers, pages: Sequence[Pages]) -> Figures:
        return with_excluded(Figures(people), Figures(rows))

    def overview(self, table: Table) -> Summaries:
        return self.summaries(table, whole_columns(table))

    def within_limits(self, values: ArrayLike) -> Figures:
        return Figures(values)

    def counts(self, rows: Rows, found: Counts) -> Figures:
        return Figures([found.values, found.total - found.values])

    def estimates(self, found: Estimates) -> Figures:
        return with_statistics(self._open(found), found.terms)

    def _open(self, found: Estimates) -> Figures:
        table, figures = found.rows.table, Figures(found.values)
        for at, column in enumerate(found.profiled.tolist()):
            if reason := table.agreed.closed[column] or TEXT * bool(table.columns.text[column]):
                figures = figures.withhold((found.columns == at).any(axis=0), reason)
        return figures

    def _listed_groups(self, grouping: Grouping) -> tuple[list[int], str]:
        """The groups whose labels may be shown, and the reason if there are others."""
        return [*range(len(grouping.labels))], ""

    def summaries(self, table: Table, wanted: Wanted) -> Summaries:
        # The rules look at every part of the rows, whichever are asked for.
        every_part, asked, statistics = self.limits.keyed, wanted.columns, wanted.statistics
        table.require_sound(asked[np.full(len(asked), wanted.nominal)], labels=True)
        grouped = [column for term in wanted.by if (column := table.column_of(term)) >= 0]
        rows = Rows.of(table, np.append(asked, grouped).astype(np.int64))
        level_limits = np.full(len(asked), wanted.nominal) * np.where(
            wanted.few, FEW_LEVELS, self.limits.max_levels
        )
        foreseen = every_part and bool(wanted.by) and 0 < len(asked) <= BATCH_COLUMNS
        grouping, whole = table.pool.together(
            lambda: Grouping.of(rows, wanted.by, with_rest=every_part),
            lambda: rows.profile(rows.values(asked), 0, level_limits) if foreseen else None,
        )
        groups, unlisted = self._listed_groups(grouping)
        overall = wanted.overall or not wanted.by
        count = len(grouping.sizes) - 1 + (overall or every_part)
        parts = np.array(groups + [count - 1] * overall, np.int64)
        highest = max((POWER_OF.get(name, 0) for name in statistics), default=0)
        highest = max(highest, 2) if highest and every_part else highest
        held = _BYTES_A_FIGURE * len(statistics) * len(parts) * len(asked)
        table.require_answer_memory(held, "the answer", FEWER)
        applies = np.zeros((len(statistics), count, len(asked)), np.bool_)
        if every_part or not wanted.whole:
            applies.swapaxes(0, 1)[parts] = wanted.applies
        schema, own, replies, wholes = table.columns, answered_here(table, asked), [], []
        grouping.require_room(len(own))
        batch = BATCH_COLUMNS
        if wanted.by and not wanted.weighted:  # the weights must be beside every column
            batch = min(max(_BATCH_FIGURES // (count * max(len(statistics), 16)), 1), batch)
        for start in range(0, max(len(own), 1), batch):
            places = own[start : start + batch]
            columns, nominal = asked[places], np.full(len(asked), wanted.nominal)[places]
            values = grouping.values(columns, overall or every_part)
            profile = rows.profile(
                values, highest, level_limits[places], whole if batch >= len(own) else None
            )
            held += _BYTES_A_CELL * profile.own_cells(nominal)
            values.require_memory(held)
            found = self._columns(grouping, profile, columns, nominal)
            names, types, holds = (
                [*map(known.__getitem__, columns.tolist())]
                for known in (schema.names, schema.types, schema.holds)
            )
            needed = applies[..., places].reshape(len(statistics), len(values))
            each, ranks, _ = table.pool.together(
                partial(found.figures, statistics, needed) if needed.any() else list,
                partial(found.rank_tests, np.full(len(asked), wanted.ranked)[places]),
                partial(getattr, found, "labels"),
            )
            figures = [Figures(np.full((len(parts), len(statistics) * (not each), len(places)), np.nan))]
            figures += [its.reshape(count, 1, len(places))[parts] for its in each]
            levels = found.levels(parts)
            reply = Summaries(
                columns=names,
                places=places.tolist(),
                types=types,
                timed={name: kind for name, kind in zip(names, holds, strict=True) if kind in TIMED},
                statistics=[*statistics],
                figures=Figures.joined(figures, axis=1),
                levels={names[at]: its for at, its in levels.items()},
                ranks={names[at]: its for at, its in found.ranks(ranks).items()},
                weighted=dict(zip(names, found.weighted(parts, levels), strict=True))
                if wanted.weighted
                else {},
                bins=dict(zip(names, found.bins(wanted.bins), strict=True))
                if names and wanted.bins is not None
                else {},
                rows=(sizes := found.sizes())[parts],
                people=self._people(grouping.people, grouping.sizes, sizes)[parts]
                if _names_people(table)
                else None,
                by=grouping.titles,
                groups=[grouping.labels[group] for group in groups],
                unlisted=unlisted,
                joint=table.agreed.split != "columns",
            )
            replies.append(without_columns(reply, table.agreed.closed[columns].tolist()))
            wholes += [profile.moments.whole(count)] if wanted.whole else []
        reply = Summaries.side_by_side(replies)
        return _with_whole(table, reply, sum(wholes[1:], wholes[0]), parts) if wholes else reply


def _with_whole(table: Table, reply: Summaries, whole: Moments, parts: Integers) -> Summaries:
    """Only where the columns' own figures are exact. The whole, less the others, would give one back."""
    marked = (~reply.figures[:, 0].exact).any(axis=1)
    if table.agreed.split == "columns":
        spans = [power_span(table.agreed.span, power) for power in POWERS[: len(whole.sums)]]
        counts, sums = table.pool.sum_exact(
            np.array([whole.count, *whole.infinite, marked]), whole.sums, spans
        )
        whole, marked = Moments(counts[0], counts[1:3], sums), counts[3] > 0
    figures = Figures(getattr(whole, reply.statistics[0])[parts])
    if marked.any():
        return reply.model_copy(update={"whole": figures.withhold(marked, "it follows from the columns")})
    alone = {"columns": [], "places": [], "types": [], "figures": reply.figures[..., :0], "joint": True}
    return reply.model_copy(update=alone | {"whole": figures})
