"""A column's statistics as the rules allow them. Every figure of one column leaves through here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unpooled.lazy import lazy
from unpooled.pool import Pool
from unpooled.replies import Categories
from unpooled_worker.pages.kinds import owners
from unpooled_worker.policy import Rules

from .bags import Bags
from .disclosure import FEW_LEVELS, HIDDEN_FOR_POWER, SOME_LEVELS, dominated, hidden_cells
from .levels import count_levels
from .moments import POWER_OF
from .profile import Profile
from .search import Found
from .sorted_scan import Floats, Integers

Flags = NDArray[np.bool_]
Reasons = NDArray[np.object_]  # "" where there is none
TEXT = "the column holds text"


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
        self, bags: Bags, pool: Pool, rules: Rules, highest: int, nominal: Flags | None = None
    ) -> None:
        """`highest` is the highest power of any moment to come; `nominal` marks columns to count by level."""
        self.rules, self._highest = rules, highest
        self._nominal = np.zeros(len(bags), np.bool_) if nominal is None else nominal
        self.profile = Profile(bags, pool, highest)
        self._n, self._least = self.profile.count, rules.min_count
        scarce = because(
            (self._n > 0) & (self._n < self._least), f"fewer than {self._least} rows have a value"
        )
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
        reason = f"it would give away a value that fewer than {self._least} rows have"
        return first(self._any_number, because(self._cells.guarded, reason))

    @lazy
    def _by_power(self) -> dict[int, Reasons]:
        """A moment that is withheld takes the higher ones with it."""
        reasons, by_power = self._solvable, {}
        heavy = (
            dominated(self.profile, self._highest, self.rules.dominance) if self.rules.dominance < 1 else None
        )
        for power in range(1, self._highest + 1):
            if self._least > 1:
                few = (self._cells.hidden > 0) & (self._cells.hidden < HIDDEN_FOR_POWER[power])
                reasons = first(
                    reasons, because(few, "with the counts of its levels, it would give rare ones away")
                )
            if heavy is not None:  # the fourth power's test stands for the third's too
                reasons = first(reasons, because(heavy[min(power, 3) - 1], "one or two rows dominate it"))
            by_power[power] = reasons
        return by_power

    @property
    def level_sizes(self) -> Integers:
        """How many levels each column has, or 0 where they are too many to have been counted."""
        return np.asarray(self._cells.sizes * ~self._cells.levels.too_many)

    @property
    def could_group(self) -> Flags:
        """The columns with so few levels, or with none so rare, that their products are figures by group."""
        sizes = self.level_sizes
        return np.asarray((sizes > 1) & ((sizes <= FEW_LEVELS) | (self._cells.hidden == 0)))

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
            sought = np.concatenate([sought, [middle_mean & ~self._any_number.astype(bool) & (n > 0)]])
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

    def _at_ranks(self, ranks: Integers, sought: Flags) -> tuple[Found, Reasons]:
        """For pairs of ranks. The search stops `tail_rows` short of each end; only ties reach it."""
        tail = max(self.rules.tail_rows, 1)
        chosen = np.broadcast_to(sought & (self._n >= tail), ranks.shape)
        columns = chosen.nonzero()[-1]
        part = self.profile.at_ranks(
            columns, np.minimum(np.maximum(ranks[chosen], tail - 1), self._n[columns] - tail)
        )
        values, below, equal = np.full(ranks.shape, np.nan), np.zeros_like(ranks), np.zeros_like(ranks)
        values[chosen], below[chosen], equal[chosen] = part.values, part.below, part.equal
        inside = (
            (below <= ranks) & (ranks < below + equal) & (below + equal >= tail) & (self._n - below >= tail)
        )
        reasons = because(sought & ~inside.all(axis=0), f"fewer than {tail} rows lie at or beyond it")
        if self._least > 1:
            # Where a hidden level ends shows in quantiles that lie close, or in one that falls on that end.
            close = self._n * (self.rules.quantile_step or 0) < 100 * self._least
            hidden = (equal <= self._cells.largest_hidden) & (
                close | (values[0] != values[1]) | (equal < self._least)
            )
            reasons = first(
                reasons, np.where(sought & self._cells.guarded & hidden.any(axis=0), self._solvable, "")
            )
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
        for column in rare[~levels.too_many[rare]].tolist():
            counts = sorted(levels.counts[levels.starts[column] : levels.starts[column + 1]].tolist())
            has_moments = not bags.text[column] and len(counts) > FEW_LEVELS
            hidden = hidden_cells(counts, rules.min_count, HIDDEN_FOR_POWER[2] if has_moments else 2)
            self.hidden[column], self.largest_hidden[column] = hidden, counts[hidden - 1]
        self.guarded: Flags = (self.hidden > 0) & (self.sizes <= FEW_LEVELS)


@np.errstate(all="ignore")
def _between(low: Floats, high: Floats, weight: Floats) -> Floats:
    """As numpy interpolates, bit for bit, except where its difference overflows or is not a number."""
    gap = high - low
    near = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    return np.where(low == high, low, np.where(np.isfinite(gap), near, low * (1 - weight) + high * weight))
