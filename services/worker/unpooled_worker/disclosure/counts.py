"""Figures by group that give away no withheld one, with all other answers about the same cells.

For each column, the cells whose own figure is withheld form one block, widened until the block's figure
would be released. A group is answered only if it holds all of that block or none of it. Whatever can
be had by adding and subtracting answers is then a sum of figures that are fit for release.
"""

import numpy as np

from unpooled.protocol.replies import Categories
from unpooled_worker.aggregates.moments import POWER_OF
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.sorted_scan import Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.sources.model import MAX_LABELS
from unpooled_worker.tables.factors import level_coder
from unpooled_worker.tables.grouping import (
    LACKED,
    OWN_FIGURES,
    Grouping,
    held_alone,
    leaves_party_out,
    objected,
)

from .columns import Figure, Flags, Reasons, Screened, because, first

_BY_SUBTRACTION = "with the other groups and the total, it would give away a withheld figure"


def few_incomplete(least: int) -> str:
    return f"it would leave out fewer than {least} incomplete rows, and so single them out (min_incomplete)"


def screen_groups(
    grouping: Grouping, columns: Integers, highest: int, nominal: Flags | None = None
) -> Screened:
    """Its bags are the first group's columns, then the second's, and so on."""
    job, groups = grouping.job, len(grouping.keys)
    rules, nominal = job.rules, np.zeros(len(columns), np.bool_) if nominal is None else nominal
    if (
        rules.min_count > 1
        or rules.dominance < 1
        or rules.max_levels < MAX_LABELS
        or rules.min_incomplete > 1
    ):
        return Guarded(grouping, columns, highest, nominal)
    bags = grouping.bags(columns, grouping.group_of, groups)
    return Screened(bags, job.pool, rules, highest, np.tile(nominal, groups))


def _rare(least: int) -> str:
    return f"it would give away a count below {least}"


def means_withheld(grouping: Grouping, columns: Integers) -> Reasons:
    """For each column, why its mean is withheld in some group. The caller answers for incomplete rows."""
    guarded = Guarded(grouping, columns, 1, np.zeros(len(columns), np.bool_))
    return first(*guarded.arithmetic_reasons("mean").reshape(-1, len(columns)))


def counts_withheld(rows: Grouping, columns: Grouping) -> str:
    """Why the table of two groupings, each by one column, is withheld in part."""
    cells = rows.job.pool.sum(rows.cells.count(rows.job, columns.cells.coders))[:, 1:]
    table = columns.per_group(cells[:, columns.cells.parts >= 0].T).T
    return _rare(rows.job.rules.min_count) if rows.rare_block(table)[1].any() else ""


def own_constant(profile: Profile) -> Flags:
    """The columns that vary, but not at this party."""
    low, high = profile.own_ends
    return np.asarray((low[0] == -high[0]) & (profile.moments.variance > 0))


class Guarded(Screened):
    def __init__(self, grouping: Grouping, columns: Integers, highest: int, nominal: Flags) -> None:
        job, self._groups = grouping.job, len(grouping.keys)
        super().__init__(
            grouping.bags(columns, grouping.group_of, self._groups), job.pool, job.rules, highest
        )
        self._grouping, self._columns, self._by_level = grouping, columns, nominal
        self._whole = whole = Screened(
            ColumnValues.of(job.data, columns), job.pool, job.rules, highest, nominal
        )
        levels, missing = whole._cells.levels, whole.profile.missing
        self._few = ~levels.too_many & ~whole.profile.bags.text & whole._cells.by_level
        counted = np.flatnonzero(self._few | (nominal & ~levels.too_many)).tolist()

        coders = [level_coder(levels, at) for at in counted]
        own = grouping.cells.count(job, coders)
        cuts = np.cumsum([1, *(coder.size for coder in coders)])[:-1]
        owns, tables = (np.split(table, cuts, axis=1)[1:] for table in (own, job.pool.sum(own)))
        self._tables = {at: table[:, :-1] for at, table in zip(counted, tables, strict=True)}
        marked = np.zeros(len(columns), np.bool_)
        marked[counted] = [
            held_alone(own.sum(0), table.sum(0))[:-1][self._shown(at)].any()
            for at, own, table in zip(counted, owns, tables, strict=True)
        ]
        least = job.rules.min_incomplete
        lacked = leaves_party_out(job, whole.profile._own_any * 1, whole.profile.bags.rows, missing)
        self._uncounted = self._each(
            first(
                whole.profile.bags.closed,
                because((missing > 0) & (missing < least), few_incomplete(least)),
                because(objected(job, lacked), LACKED),
            )
        )
        self._barred = first(self._uncounted, self._each(because(objected(job, marked), OWN_FIGURES)))

        self._blocks = {at: self._block_of_counts(at) for at in counted}
        self._by_cell: Screened = self
        if not np.array_equal(grouping.group_of, cells := np.arange(len(grouping.sizes))):
            self._by_cell = Screened(grouping.bags(columns, cells, len(cells)), job.pool, job.rules, highest)
        self._block_screens: dict[tuple[bytes, bytes], Screened] = {}
        # Its own verdicts, which may be the cells' too, are taken before it adds to them.
        _verdict(self, highest)
        verdicts = [_verdict(self._by_cell, power) for power in range(highest + 1)]
        self._split = [self._splitting(power, unsafe) for power, unsafe in enumerate(verdicts)]
        self._any_number = first(self._barred, self._any_number, self._split[0])
        self._solvable = first(self._barred, self._solvable, self._split[0], self._each(whole._solvable))

    def _each(self, reasons: Reasons) -> Reasons:
        return np.tile(reasons, self._groups)

    def counts(self) -> tuple[Figure, Figure]:
        return Figure(self._n, self._uncounted), Figure(self.profile.missing, self._uncounted)

    def moment_reasons(self, name: str) -> Reasons:
        return first(self._barred, self.arithmetic_reasons(name))

    def arithmetic_reasons(self, name: str) -> Reasons:
        overall = self._each(self._whole.moment_reasons(name))
        lower = self._split[: POWER_OF[name] + 1]
        return first(overall, super().moment_reasons(name), *lower)

    def _shown(self, at: int) -> Flags:
        """The column's levels whose count over all rows is released."""
        cells = self._whole._cells
        return np.asarray(
            cells.levels.counts[slice(*cells.levels.starts[at : at + 2])] > cells.largest_hidden[at]
        )

    def _block_of_counts(self, at: int) -> tuple[Flags, Flags]:
        table, shown = self._tables[at], self._shown(at)
        text = self._whole.profile.bags.text[at]
        if text:  # it has no moments that could tell apart the levels that are left out
            table = np.column_stack([table[:, shown], table[:, ~shown].sum(axis=1)])

        return self._grouping.rare_block(table, undivided=not (text or self._few[at]))

    def _splitting(self, power: int, unsafe: Flags) -> Reasons:
        """For each group and column, a reason if the group cuts through the block."""
        shape = len(self._grouping.sizes), len(self._columns)
        unsafe, counts = unsafe.reshape(shape), self._by_cell.profile.count.reshape(shape)
        unsafe = unsafe & (counts > 0) & ~self._whole.profile.bags.text
        blocks: dict[bytes, list[int]] = {}
        for at in np.flatnonzero(unsafe.any(axis=0)).tolist():
            block = unsafe[:, at] | (self._blocks[at][0] if self._few[at] else False)
            if block.sum() == 1 or counts[block, at].sum() < self._least or self._grouping.crossed:
                block = self._grouping.widened(block, counts[:, at])
            blocks.setdefault(block.tobytes(), []).append(at)

        cut = np.zeros((self._groups, len(self._columns)), np.bool_)
        for key, places in blocks.items():
            block, ats = np.frombuffer(key, np.bool_), np.array(places)
            failed = np.zeros(len(ats), np.bool_)
            if counts[~block][:, ats].any():
                failed = _verdict(self._screen_block(block, ats), power)
            for at, everything in zip(places, failed, strict=True):
                some, whole = self._grouping.share(counts[:, at] > 0 if everything else block)
                cut[:, at] = some & ~whole
        return because(cut.reshape(-1), _BY_SUBTRACTION)

    def _screen_block(self, block: Flags, ats: Integers) -> Screened:
        if (key := (block.tobytes(), ats.tobytes())) not in self._block_screens:
            bags = self._grouping.bags(self._columns[ats], block - 1, 1)
            self._block_screens[key] = Screened(bags, self.profile.pool, self.rules, self._highest)
        return self._block_screens[key]

    def categories(self) -> dict[int, tuple[Categories, dict[str, str]]]:
        result, levels, overall = {}, self._whole._cells.levels, self._whole.categories()
        told = {at for at, (found, _) in overall.items() if found.levels is not None}
        chosen = np.zeros(len(levels.counts), np.bool_)
        for at in told:
            chosen[slice(*levels.starts[at : at + 2])] = self._shown(at)
        labels = levels.reveal(chosen)
        for at, (_, lacking) in overall.items():
            reasons = np.full(self._groups, lacking.get("levels"), object)
            if at in told:
                rare = because(self._blocks[at][1], _rare(self._least))
                reasons = first(self._barred[at :: len(self._columns)], rare)
                table = self._grouping.per_group(self._tables[at])
            for group, reason in enumerate(reasons):
                place = group * len(self._columns) + at
                if reason:
                    result[place] = Categories(), dict.fromkeys(Categories.model_fields, reason)
                    continue
                pairs = enumerate(table[group].tolist(), levels.starts[at])
                counts = sorted((labels[level], n) for level, n in pairs if n and chosen[level])
                rest = int(self._n[place]) - sum(n for _, n in counts)
                largest = max((n for _, n in counts), default=0)
                modes = [label for label, n in counts if n == largest]
                known = largest > rest or not rest
                found = Categories(
                    categories=None if rest else len(counts),
                    mode=max(modes, default=None) if known else None,
                    modes=len(modes) if known else None,
                    levels=[*counts],
                )
                unknown = ["levels", *(name for name, value in found if value is None)] if rest else []
                result[place] = found, dict.fromkeys(unknown, lacking.get("levels", ""))
        return result


def _verdict(screened: Screened, power: int) -> Flags:
    """Where moments up to this power are withheld; for 0, where the values are too few or too alike."""
    return (screened._by_power[power] if power else screened._solvable).astype(bool)
