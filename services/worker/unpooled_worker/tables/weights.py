"""Weighted sums by group. Each row's term is a plain product, and the terms are added exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unpooled.protocol.errors import LimitError, UsageError
from unpooled_worker.aggregates.powers import power_span
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.summary import NEGATIVE, PLUS_INFINITE, Summary
from unpooled_worker.arrays import Flags, Floats, Integers, starts_of
from unpooled_worker.pages import Page

from .coding import Coder, Partition
from .grouping import Grouping, level_coder
from .schema import ABSENT

_MAX_CELLS = 100_000
_SHARES = np.arange(100) / 100
WEIGHT, DEVIATION, SQUARE = range(3)  # the terms: w, w d and w d², for a value's distance d from a centre


@dataclass(frozen=True)
class _Terms:
    partition: Partition
    slots: Integers  # the last is the weights'
    scales: Floats  # by column; powers of two that keep the terms near 1, so that none overflows
    weight_scale: float

    @np.errstate(all="ignore")
    def of(self, page: Page, centres: Floats, coders: Sequence[tuple[int, Coder]]) -> Summary:
        """The runs go by column, term and part, and then by coder, part and level."""
        parts, size = self.partition.of(page), len(centres)
        rows = np.argsort(parts, kind="stable")[np.count_nonzero(parts < 0) :] if size > 1 else parts[:0]
        parts = np.append(parts[rows], np.full(page.rows, size - 1))
        rows = np.append(rows, np.arange(page.rows))
        weights = page.column(self.slots[-1])[rows] * self.weight_scale
        terms, sizes = [], [np.bincount(parts, minlength=size)] * 3 * len(self.slots)
        for slot, scale, centre in zip(self.slots, self.scales, centres.T, strict=True):
            values = page.column(slot)[rows]
            distances = values * scale - (centre * scale)[parts]
            terms += [
                weights * (values == values) * (slot != ABSENT),
                moved := weights * distances,
                moved * distances,
            ]
        for slot, coder in coders:
            cells = parts * coder.size + coder.of(page.column(slot))[rows]
            terms.append(
                weights[np.argsort(cells.astype(np.min_scalar_type(size * coder.size)), kind="stable")]
            )
            sizes.append(np.bincount(cells, minlength=size * coder.size))
        return Summary.of(
            Page(0, 0, {"values": np.concatenate(terms), "starts": starts_of(np.concatenate(sizes))})
        )


def _scale(sizes: Floats) -> Floats:
    return np.asarray(np.ldexp(1.0, -np.frexp(np.nan_to_num(sizes))[1].clip(-1000, 1000)))


class WeightedSums:
    """Of the profile's columns, the last of which has the weights. Arrays go by part and column."""

    @np.errstate(all="ignore")
    def __init__(
        self, grouping: Grouping, profile: Profile, columns: Integers, counted: Flags, measured: Flags
    ) -> None:
        """`counted` marks the columns to sum by level, and `measured` the runs that get moments."""
        self._rows, self._parts, self._width = grouping.rows, len(grouping.sizes), len(columns)
        if self._rows.table.pool.any(
            self._rows.summary(columns[-1:]).counts[[NEGATIVE, PLUS_INFINITE]] > 0
        ).any():
            name = self._rows.table.columns.names[columns[-1]]
            raise UsageError(f"the weights in {name!r} must be finite, and none may be negative")
        slots, places = self._rows.slots[columns], np.flatnonzero(counted).tolist()
        coders = [(int(slots[at]), level_coder(profile.levels, at)) for at in places]
        ends = self._parts * (3 * self._width + starts_of(np.array([c.size for _, c in coders], np.int64)))
        if ends[-1] > _MAX_CELLS:
            raise LimitError(
                f"with weights, groups times levels may be {_MAX_CELLS:,}; name the columns to use"
            )
        self._cells = {at: slice(*ends[number : number + 2]) for number, at in enumerate(places)}
        moments = profile.moments
        centres = np.where(measured, moments.mean, np.nan).reshape(self._parts, -1)
        self._scales, self._unit = _scale(moments.std[-self._width :]), float(_scale(centres[-1, -1]))
        terms = _Terms(grouping.partition, slots, self._scales, self._unit)

        # The first pass finds the weighted means, so that nothing cancels in the second.
        self._pool(terms, centres, [], ends[0])
        shifts = self.by_term(self.sums)[DEVIATION] / self.by_term(self.sums)[WEIGHT]
        self.mean = np.where(self.by_term(self.sums)[WEIGHT] > 0, centres + shifts / self._scales, np.nan)
        self._pool(terms, self.mean, coders, ends[-1])
        sums, squares = self.by_term(self.sums), self.by_term(self.squares)
        self.weight = sums[WEIGHT] / self._unit
        self.effective = sums[WEIGHT] * sums[WEIGHT] / squares[WEIGHT]
        self._divisor = sums[WEIGHT] - squares[WEIGHT] / sums[WEIGHT]
        spread = np.sqrt(sums[SQUARE] / self._divisor) / self._scales
        self.std = np.where(np.isfinite(self.mean) & (self.effective > 1 + 1e-9), spread, np.nan)

    def _pool(self, terms: _Terms, centres: Floats, coders: Sequence[tuple[int, Coder]], runs: int) -> None:
        own = sum(self._rows.map(terms.of, centres, coders), Summary.empty()).take(np.arange(runs), 2)
        (span,) = (pool := self._rows.table.pool).span([(min(own.span[0], 0), max(own.span[1], 1))])
        _, pooled = pool.sum_exact(
            np.zeros(0, np.int64), own.powers[1:], [power_span(span, p) for p in (1, 2)]
        )
        self.sums, self.squares = (part.rounded() for part in pooled)
        self._own_largest = np.maximum(-own.ends[[0, 2]].min(axis=0), 0)

    def by_term(self, runs: Floats) -> Floats:
        return runs[: 3 * self._width * self._parts].reshape(self._width, 3, self._parts).transpose(1, 2, 0)

    def by_level(self, runs: Floats, column: int) -> Floats:
        """By part and level."""
        return runs[self._cells[column]].reshape(self._parts, -1)[:, :-1]

    def level_weights(self, column: int) -> Floats:
        return self.by_level(self.sums, column) / self._unit

    @cached_property
    def _largest(self) -> Floats:
        """Bounds on a person's part of each term's sum, in one round. They are known to 1% of its length."""
        lengths = np.sqrt(self.by_term(self.squares))
        above = self._rows.table.pool.any(
            self.by_term(self._own_largest)[..., None] > lengths[..., None] * _SHARES
        )
        return np.asarray(lengths * above.sum(axis=-1) / len(_SHARES) * self._rows.most_rows())

    @np.errstate(all="ignore")
    def influence(self) -> tuple[Floats, Floats]:
        """For the weight, mean and spread: the standard error, and the most that one person moves it."""
        sums, lengths = self.by_term(self.sums), np.sqrt(self.by_term(self.squares))
        of_mean = sums[WEIGHT] * self._scales
        left = np.sqrt(1 - np.minimum(self._largest[SQUARE] / sums[SQUARE], 1))
        errors = 0 * of_mean, lengths[DEVIATION] / of_mean, self.std / np.sqrt(2 * self.effective)
        moves = self._largest[WEIGHT] / self._unit, self._largest[DEVIATION] / of_mean, self.std * (1 - left)
        return np.array(errors), np.array(moves)
