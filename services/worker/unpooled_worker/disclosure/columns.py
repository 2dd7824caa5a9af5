"""A column's statistics as the rules allow them. Every figure of one column leaves through here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unpooled.exact.pool import MaskedPool, Pool
from unpooled.lazy import lazy
from unpooled.protocol.replies import Categories
from unpooled_worker.aggregates.levels import count_levels
from unpooled_worker.aggregates.moments import POWER_OF
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.search import Found
from unpooled_worker.aggregates.sorted_scan import Floats, Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.storage.kinds import owners

from .dominance import FEW_FOR_SHAPE, FEW_LEVELS, SOME_LEVELS, dominated, hidden_cells
from .policy import Rules

Flags = NDArray[np.bool_]
Reasons = NDArray[np.object_]  # "" where there is none
TEXT = "the column holds text"
_GRIDS = (20, 4, 2)  # each holds the next


def because(flags: Flags, reason: str) -> Reasons:
    return np.array(["", reason], object)[flags.astype(np.intp)]


def first(reasons: Reasons, *others: Reasons) -> Reasons:
    for other in others:
        reasons = np.where(reasons.astype(bool), reasons, other)
    return reasons


class Figure:
    """A value for each column. One with a reason is NaN from here on."""

    def __init__(self, values: NDArray[np.number], reasons: Reasons) -> None:
        self.reasons = reasons
        self.withheld: Flags = reasons.astype(bool)
        self.values: Floats = np.where(self.withheld, np.nan, values)


@dataclass(frozen=True)
class Order:
    quantiles: list[Figure]
    middle_mean: Figure | None


class Screened:
    def __init__(
        self, bags: ColumnValues, pool: Pool, rules: Rules, highest: int, nominal: Flags | None = None
    ) -> None:
        """`highest` is the highest power of any moment to come; `nominal` marks columns to count by level."""
        self.rules, self._highest = rules, highest
        self._nominal = np.zeros(len(bags), np.bool_) if nominal is None else nominal
        self.profile = Profile(bags, pool, highest)
        self._n, self._least = self.profile.count, rules.min_count
        self._rare_value = f"it would give away a value that fewer than {self._least} rows have (min_count)"
        scarce = because(
            (self._n > 0) & (self._n < self._least), f"fewer than {self._least} rows have a value"
        )
        if isinstance(pool, MaskedPool) and pool.group.world_size > 1 and not rules.per_party:
            alone = "only one party has values, so it would be that party's own figure (per_party)"
            scarce = first(scarce, because(self.profile.holders == 1, alone))
        self._any_figure = first(bags.closed, scarce)
        self._any_number = first(bags.closed, because(bags.text, TEXT), scarce)

    def counts(self) -> tuple[Figure, Figure]:
        """How many values there are, and how many are missing."""
        return Figure(self._n, self.profile.bags.closed), Figure(
            self.profile.missing, self.profile.bags.closed
        )

    @lazy
    def _cells(self) -> "_Cells":
        return _Cells(self.profile, self.rules, self._nominal, ~self._any_figure.astype(bool))

    @lazy
    def _solvable(self) -> Reasons:
        if self._least <= 1:
            return self._any_number
        return first(self._any_number, because(self._cells.guarded, self._rare_value))

    @lazy
    def _by_power(self) -> dict[int, Reasons]:
        """A moment that is withheld takes the higher ones with it."""
        reasons, by_power, rules = self._solvable, {}, self.rules
        heavy = None
        if rules.dominance < 1:
            heavy = dominated(self.profile, self._highest, rules.dominance, self._least)
        for power in range(1, self._highest + 1):
            if self._least > 1 and power == 3:
                few = (self._cells.hidden > 0) & (self._cells.sizes <= FEW_FOR_SHAPE)
                reasons = first(reasons, because(few, self._rare_value))
            if heavy is not None:  # the fourth power's test stands for the third's too
                rows = "one or two rows" if power < 3 else "a few rows"
                reasons = first(reasons, because(heavy[min(power, 3) - 1], f"{rows} dominate it"))
            by_power[power] = reasons
        return by_power

    @property
    def level_sizes(self) -> Integers:
        """How many levels each column has, or 0 where they are too many to have been counted."""
        return np.asarray(self._cells.sizes * ~self._cells.levels.too_many)

    @property
    def told_by_level(self) -> Flags:
        """The columns that may have counts of levels released."""
        return np.asarray((self.level_sizes > 0) & (self._cells.by_level | (self._cells.hidden == 0)))

    @property
    def could_group(self) -> Flags:
        """The columns whose products with another are figures by group."""
        return np.asarray(self.told_by_level & (self.level_sizes > 1))

    def moment_reasons(self, name: str) -> Reasons:
        return self._by_power[POWER_OF[name]]

    def moment(self, name: str) -> Figure:
        return Figure(getattr(self.profile.moments, name), self.moment_reasons(name))

    def extreme(self, largest: bool) -> Figure:
        if self._least > 1 or self.rules.tail_rows > 1:
            return self.order([float(largest)]).quantiles[0]
        columns = np.flatnonzero((self._n > 0) & ~self._any_number.astype(bool))
        values = np.full(len(self._n), np.nan)
        values[columns] = self.profile.extreme(columns, largest)
        return Figure(values, self._any_number)

    def order(
        self, shares: Sequence[float], wanted: Flags | None = None, middle_mean: Flags | None = None
    ) -> Order:
        """Quantiles by numpy's default definition, in one search. The flags say where each is wanted."""
        n, q = self._n, np.array(shares, float)[:, None]
        reasons = np.broadcast_to(self._any_number, (len(q), len(n)))
        if step := self.rules.quantile_step:
            nearest = np.round(q * 100 / step) * step / 100
            allowed = (np.abs(q - nearest) < 1e-9) | (q == 1)
            reasons = first(reasons, because(~allowed, f"the policy allows only multiples of {step}%"))
            q = np.where(allowed & (q != 1), nearest, q)
        if self._least > 1:
            reasons = first(reasons, because(self._cells.guarded & ~self._far_apart(q), self._rare_value))
        sought = ~reasons.astype(bool) & (n > 0) & (True if wanted is None else wanted)
        position = q * (n - 1)
        # 0.35 * 20 is not quite 7; under a policy, that must not count as a step towards the next row.
        position = (
            np.where(np.abs(position - position.round()) < 1e-9, position.round(), position)
            if step
            else position
        )
        ranks = np.array([np.floor(position), np.ceil(position)], np.int64)
        if middle_mean is not None:
            ranks = np.concatenate([ranks, [[n // 4], [n - 1 - n // 4]]], axis=1)
            sought = np.concatenate([sought, [middle_mean & ~self._solvable.astype(bool) & (n > 0)]])
        found, barred = self._at_ranks(ranks, sought)

        (low, high), weight = found.values[:, : len(q)], position - np.floor(position)
        figures = [*map(Figure, _between(low, high, weight), first(reasons, barred[: len(q)]))]
        if middle_mean is None:
            return Order(figures, None)
        reason = first(self._solvable, barred[-1])
        columns, means = np.flatnonzero(sought[-1] & ~reason.astype(bool)), np.full(len(n), np.nan)
        ends = [Found(*(part[end, -1, columns] for part in vars(found).values())) for end in (0, 1)]
        means[columns] = self.profile.middle_mean(columns, *ends)
        return Order(figures, Figure(means, reason))

    def _far_apart(self, q: Floats) -> Flags:
        """On a grid of `min_count` rows or more. Closer quantiles would show where a hidden level ends."""
        parts = np.select([self._n >= self._least * parts for parts in _GRIDS], _GRIDS, 1)
        return np.asarray((np.abs(q * parts - np.round(q * parts)) < 1e-9) & ~self._cells.levels.too_many)

    def _at_ranks(self, ranks: Integers, sought: Flags) -> tuple[Found, Reasons]:
        """For pairs of ranks. The search stops `tail_rows` short of each end; only ties reach it."""
        tail = max(self.rules.tail_rows, 1)
        chosen = np.broadcast_to(sought & (self._n >= tail), ranks.shape)
        columns = chosen.nonzero()[-1]
        n = self._n[columns]
        discreet = isinstance(self.profile.pool, MaskedPool) and max(tail, self._least) > 1
        short = np.minimum(tail - 1, (n - 1) // 2)
        part = self.profile.at_ranks(columns, np.clip(ranks[chosen], short, n - 1 - short), discreet)
        values, below, equal = np.full(ranks.shape, np.nan), np.zeros_like(ranks), np.zeros_like(ranks)
        values[chosen], below[chosen], equal[chosen] = part.values, part.below, part.equal
        inside = (
            (below <= ranks) & (ranks < below + equal) & (below + equal >= tail) & (self._n - below >= tail)
        )
        reasons = because(sought & ~inside.all(axis=0), f"fewer than {tail} rows lie at or beyond it")
        if self._least > 1:
            on_edge = (equal <= self._cells.largest_hidden) & (values[0] != values[1])
            telling = (on_edge | (equal < self._least) | ~inside).any(axis=0)
            # One reason for all, or the reasons would tell a rare level from the rows beyond it.
            reasons = first(because(sought & self._cells.guarded & telling, self._rare_value), reasons)
        return Found(values, below, equal), reasons

    def categories(self) -> dict[int, tuple[Categories, dict[str, str]]]:
        """For each nominal column, its figures and the reasons for those that it lacks."""
        if not self._nominal.any():
            return {}
        cells, levels, least = self._cells, self._cells.levels, self._least
        column_of = owners(levels.starts)
        largest = np.zeros(len(self._n), np.int64)
        np.maximum.at(largest, column_of, levels.counts)
        too_many = levels.too_many | (cells.sizes > self.rules.max_levels)
        limit = f"it has over {self.rules.max_levels:,} levels, like names or free text"
        barred = first(self._any_figure, because(too_many, limit))
        usable = (self._nominal & ~barred.astype(bool))[column_of]
        shown = usable & (levels.counts > cells.largest_hidden[column_of])
        # Where all counts are hidden, whether the mode is told must not depend on them.
        modal = (
            usable
            & (levels.counts == largest[column_of])
            & (shown | (self._n >= least * cells.sizes)[column_of])
        )
        labels = levels.reveal(shown | modal)

        result = {}
        for column in np.flatnonzero(self._nominal).tolist():
            if barred[column]:
                result[column] = Categories(), dict.fromkeys(Categories.model_fields, barred[column])
                continue
            own = range(*levels.starts[column : column + 2])
            modes = [labels[level] for level in own if modal[level]]
            counts = sorted((labels[level], int(levels.counts[level])) for level in own if shown[level])
            hides_all, pinned = bool(own) and not counts, self._n[column] - len(own) < least
            figures = Categories(
                categories=None if hides_all and pinned else len(own),
                mode=max(modes, default=None),
                modes=None if hides_all else len(modes),
                levels=None if hides_all else [*counts],
            )
            reason = f"it would give away a count below {least}"
            if not (cells.by_level[column] or self._n[column] < least * len(own)):
                reason += ", with the column's moments; the parties can declare it nominal instead"
            lacking = {name: reason for name, value in figures if value is None and hides_all}
            if counts and len(counts) < len(own):
                lacking["levels"] = (
                    f"levels with fewer than {least} rows are left out, with enough others to hide them"
                )
            result[column] = figures, lacking
        return result


class _Cells:
    """Which levels of each column are hidden. It follows from the data alone, whatever type is asked for."""

    def __init__(self, profile: Profile, rules: Rules, nominal: Flags, usable: Flags) -> None:
        bags, guarding = profile.bags, rules.min_count > 1
        limits = (
            np.maximum(nominal * rules.max_levels, (nominal | ~bags.text) * guarding * SOME_LEVELS) * usable
        )
        self.levels = levels = count_levels(bags, profile.pool, profile.own_zeros, limits)
        self.sizes = np.diff(levels.starts)
        self.hidden, self.largest_hidden = np.zeros((2, len(bags)), np.int64)
        rare = np.unique(owners(levels.starts)[levels.counts < rules.min_count])
        # Some counts and the moments would give the other counts, so a column gets one or the other.
        self.by_level: Flags = bags.categorical | (self.sizes <= FEW_LEVELS) & ~levels.too_many
        for column in rare[~levels.too_many[rare]].tolist():
            counts = sorted(levels.counts[levels.starts[column] : levels.starts[column + 1]].tolist())
            hidden = hidden_cells(counts, rules.min_count) if self.by_level[column] else len(counts)
            self.hidden[column], self.largest_hidden[column] = hidden, counts[hidden - 1]
        self.guarded: Flags = self.by_level & ((self.hidden > 0) | levels.too_many & usable)


@np.errstate(all="ignore")
def _between(low: Floats, high: Floats, weight: Floats) -> Floats:
    """As numpy interpolates, bit for bit, except where its difference overflows or is not a number."""
    gap = high - low
    near = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    return np.where(low == high, low, np.where(np.isfinite(gap), near, low * (1 - weight) + high * weight))
