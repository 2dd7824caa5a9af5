"""Statistics of single columns as they are, for a policy with no rules."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from unpooled.analyses.summaries import BinCounts, LevelCounts, Weighted
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import Label
from unpooled_worker.aggregates.bins import count_below, inclusive, round_edges
from unpooled_worker.aggregates.moments import POWER_OF, standard_errors
from unpooled_worker.aggregates.profile import Profile, between
from unpooled_worker.aggregates.search import Found
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.tables.grouping import Grouping
from unpooled_worker.tables.ranks import RankTest, rank_tests
from unpooled_worker.tables.weights import WeightedSums

from .ranks import rank_figures
from .weights import ExactWeights

TEXT = "the column holds text"
DATES = "the column holds dates"
_SHARES = {"min": 0.0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1.0}
_OF_COUNT = ("count", "missing", "skewness_se", "kurtosis_se")


def share_of(statistic: str) -> float | None:
    """For a quantile."""
    return float(statistic) if statistic[0] in "-0123456789" else _SHARES.get(statistic)


class ExactColumns:
    """Every array has a place for each run of the profile. `nominal` marks the columns to count by level."""

    def __init__(self, grouping: Grouping, profile: Profile, columns: Integers, nominal: Flags) -> None:
        self.grouping, self.profile, self.columns, self.nominal = grouping, profile, columns, nominal
        self.n, self.width = profile.count, len(columns)
        self.numbers = (self.n > 0) & ~profile.values.text
        self._orders: dict[int, list[int]] = {}  # by column, its listed levels
        self._counted = False  # the counts are among the figures

    def figures(self, statistics: Sequence[str], applies: Flags) -> list[Figures]:
        """A figure that does not apply is NaN, and is not searched for."""
        wanted = dict(zip(statistics, applies, strict=True))
        found: dict[str, Figures] = {}
        shares = {name: share for name in wanted if (share := share_of(name)) is not None}
        self._counted = bool(wanted.keys() & {*_OF_COUNT, "sum", "sumsq", "sem"})

        def count_and_sum() -> None:
            if self._counted:
                found["count"], found["missing"] = self.counts()
            if wanted.keys() & _OF_COUNT[2:]:
                errors = map(found["count"].following, standard_errors(found["count"].values))
                found.update(zip(_OF_COUNT[2:], errors, strict=True))
            found.update({name: self.moment(name) for name in wanted if name in POWER_OF})

        def search() -> None:
            if shares:
                sought = (
                    np.array([*map(wanted.get, shares), wanted.get("iq_mean", self.n < 0)]) & self.numbers
                )
                order = self.order(np.array([*shares.values()]), sought, wanted.keys() <= {"min", "max"})
                found.update({name: order[at] for at, name in enumerate([*shares, "iq_mean"])})

        self.profile.pool.together(count_and_sum, search)
        if "range" in wanted:
            with np.errstate(all="ignore"):
                found["range"] = found["min"].following(
                    found["max"].values - found["min"].values, found["max"]
                )
        text, blank = self.profile.values.text, Figures(np.nan)
        for name in wanted.keys() - _OF_COUNT[:2] if text.any() else ():
            found[name] = found[name].where(~text, blank.withhold(True, TEXT))
        for name in wanted.keys() & {"sum", "sumsq", "cv"} if self.profile.values.dated.any() else ():
            dated = np.resize(self.profile.values.dated, len(self.n))
            found[name] = found[name].where(~dated, blank if name == "cv" else blank.withhold(True, DATES))
        return [
            found[name] if wanted[name].all() else found[name].where(wanted[name], blank)
            for name in statistics
        ]

    def sizes(self) -> Figures:
        return Figures(self.grouping.sizes)

    def counts(self) -> tuple[Figures, Figures]:
        return Figures(self.n), Figures(self.profile.missing)

    def moment(self, name: str) -> Figures:
        return Figures(getattr(self.profile.moments, name))

    def order(self, shares: Floats, sought: Flags, extremes: bool = False) -> Figures:
        """A row for each quantile, by numpy's default definition, and last the mean of the middle half."""
        if extremes:  # they need no sorted page
            ends = [
                self.profile.extreme(its, bool(share)) for share, its in zip(shares, sought, strict=False)
            ]
            return Figures([*ends, np.full(len(self.n), np.nan)])
        positions = shares[:, None] * (self.n - 1)
        found = self.profile.at_ranks(
            ranks_at(positions, self.n), sought, 2 * int(sought.sum()), discreet=False
        )
        return Figures(interpolated(self.profile, found, positions, sought[-1]))

    def too_many_levels(self) -> Flags:
        """By column."""
        levels, most = self.profile.levels, self.grouping.rows.table.limits.max_levels
        return np.asarray((levels.too_many | (levels.sizes > most)).reshape(-1, self.width).any(axis=0))

    def listed_levels(self) -> Flags:
        """By level: whether its label is shown."""
        return np.asarray((self.nominal & ~self.too_many_levels())[self.profile.levels.columns])

    @cached_property
    def labels(self) -> dict[int, Label]:
        return self.profile.levels.reveal(self.listed_levels()) if self.nominal.any() else {}

    def levels(self, parts: Integers) -> dict[int, LevelCounts]:
        """By column, for these parts."""
        if not self.nominal.any():
            return {}
        levels, too_many, found = self.profile.levels, self.too_many_levels(), {}
        labels = self.labels
        for column in np.flatnonzero(self.nominal).tolist():
            if too_many[column]:
                most = self.grouping.rows.table.limits.max_levels
                found[column] = no_levels(f"it has over {most:,} levels, like names or free text")
                continue
            order = self._orders[column] = levels.in_order(column, labels)
            names = [labels[levels.starts[column] + level] for level in order]
            found[column] = self._level_counts(column, parts, order, names)
        return found

    def _level_counts(
        self, column: int, parts: Integers, order: list[int], labels: list[Label]
    ) -> LevelCounts:
        part, level, counts = self.profile.levels.cells_of(column, self.profile.levels.counts)
        cells = part * len(order) + np.argsort(order).astype(np.int64)[level]
        ascending = np.argsort(cells)
        return LevelCounts(labels=labels, cells=cells[ascending].tolist(), counts=Figures(counts[ascending]))

    def rank_tests(self, ranked: Flags) -> dict[int, RankTest]:
        """Between the groups, for each of these columns that has numbers."""
        groups = len(self.grouping.labels)
        if groups < 2 or not (chosen := ranked & self.numbers[len(self.n) - self.width :]).any():
            return {}
        tests = rank_tests(
            self.grouping, self.columns[chosen], self.n.reshape(-1, self.width)[:groups, chosen].T
        )
        return dict(zip(np.flatnonzero(chosen).tolist(), tests, strict=True))

    def ranks(self, tests: dict[int, RankTest]) -> dict[int, Figures]:
        if not tests:
            return {}
        figures = self._rank_figures([*tests.values()], np.isin(np.arange(self.width), [*tests]))
        return {column: figures[at] for at, column in enumerate(tests)}

    def _rank_figures(self, tests: Sequence[RankTest], chosen: Flags) -> Figures:
        return rank_figures(tests)

    @property
    def _measured(self) -> Flags:
        """By run: it is described by its moments."""
        values = self.profile.values
        return np.asarray(~values.text & np.resize(~self.nominal | values.dated, len(self.n)))

    def weighted(self, parts: Integers, levels: dict[int, LevelCounts]) -> list[Weighted]:
        """By column, for these parts and their `levels`. The last column has the weights."""
        counted = np.array([at in levels and bool(levels[at].labels) for at in range(self.width)])
        weights = self._weights(
            WeightedSums(self.grouping, self.profile, self.columns, counted, self._measured)
        )
        figures, found = weights.figures()[:, parts], []
        for at in range(self.width):
            cells = Figures([])
            if counted[at]:
                cells = weights.levels(at)[parts][:, self._orders[at]].reshape(-1)[levels[at].cells]
                cells = levels[at].counts.following(cells.values, cells)
            found.append(Weighted(figures=figures[..., at], levels=cells))
        return found

    def _weights(self, sums: WeightedSums) -> ExactWeights:
        return ExactWeights(sums)

    def bins(self, form: int | Sequence[float]) -> list[BinCounts]:
        """As numpy's: values outside the edges are not counted."""
        edges = [np.array(form, float) if numeric else np.zeros(0) for numeric in ~self.profile.values.text]
        reasons = [TEXT * text for text in self.profile.values.text.tolist()]
        if isinstance(form, int):
            lows, highs = (self.profile.extreme(self.numbers, largest).tolist() for largest in (False, True))
            edges = [spanning(low, high, form) for low, high in zip(lows, highs, strict=True)]
            for at in np.flatnonzero(self.numbers & [not len(its) for its in edges]):
                reasons[at] = "its range is infinite; state the edges"
        counts = map(np.diff, count_below(self.profile, [*map(inclusive, edges)]))
        return [
            BinCounts(edges=its.tolist(), counts=Figures(count), unlisted=reason)
            for its, count, reason in zip(edges, counts, reasons, strict=True)
        ]


def ranks_at(positions: Floats, n: Integers) -> Integers:
    """On either side of each position, and at the two ends of the middle half."""
    return np.array([[*np.floor(positions), n // 4], [*np.ceil(positions), n - 1 - n // 4]], np.int64)


def interpolated(profile: Profile, found: Found, positions: Floats, middle: Flags) -> Floats:
    means, runs = np.full(len(middle), np.nan), np.flatnonzero(middle)
    means[runs] = profile.middle_mean(runs, found[0, -1, runs], found[1, -1, runs])
    return np.array([*between(found.values[0, :-1], found.values[1, :-1], positions % 1), means])


def spanning(low: float, high: float, bins: int, few_levels: bool = False) -> Floats:
    """So many bins from low to high, or with 0 round edges."""
    if not math.isfinite(high - low):
        return np.zeros(0)
    if bins:
        return np.linspace(low - 0.5 * (low == high), high + 0.5 * (low == high), bins + 1)
    return np.array(round_edges(low, high, low % 1 == high % 1 == 0 and (high - low > 1 or few_levels)))


def no_levels(reason: str) -> LevelCounts:
    return LevelCounts(labels=[], cells=[], counts=Figures([]), unlisted=reason)


def no_bins(reason: str) -> BinCounts:
    return BinCounts(edges=[], counts=Figures([]), unlisted=reason)
