"""The counts of people that a model's terms stand on, read from its cross products."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from unpooled_worker.aggregates.products import Exact, pooled_floats
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.sides import SIDE_SUMS, Sides, side_sums
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.findings import least_count
from unpooled_worker.pages import Page
from unpooled_worker.tables.people import People

from .design import Design
from .matrix import DesignMatrix

_CERTAIN = 40.0  # a linear predictor at which a row no longer weighs on the fit


def _page_sides(
    page: Page, matrix: DesignMatrix, floors: Floats, mean: Floats, spread: Floats, of_weights: bool
) -> Floats:
    sums = np.zeros((SIDE_SUMS, len(floors)))
    for design, _, weights, _ in matrix.chunks(page):
        values = weights[None] if of_weights and weights is not None else design[-1:]
        sums += side_sums((design > floors[:, None]).astype(float), values, mean, spread)[..., 0]
    return sums


def _page_pairs(page: Page, matrix: DesignMatrix, floors: Floats, members: Integers) -> Iterator[Flags]:
    """For each pair of sides, and of a side and an outcome above 0, the rows that are on both."""
    weights = members.astype(float)
    chunks = (np.vstack([weights @ (d > floors[:, None]) > 0.5, d[-1:] > 0]) for d, *_ in matrix.chunks(page))
    sides = np.hstack([*chunks])
    return (sides & side for side in sides)


@np.errstate(all="ignore")
def two_values(profile: Profile) -> tuple[Floats, Floats]:
    """For columns that have just two: the lower, and the gap.

    How the rows are shared follows from the skewness.
    """
    n, moments = profile.count, profile.moments
    skew = moments.skewness * (ratio := n / np.maximum(n - 1, 1)) * np.sqrt(ratio)
    higher = (1 - skew / np.sqrt(skew * skew + 4)) / 2
    gaps = moments.std / np.sqrt(ratio * higher * (1 - higher))
    return moments.mean - higher * gaps, gaps


@dataclass(frozen=True)
class Cells:
    """A term with two values splits the rows. Arrays go by term, as those of the design do.

    Where anyone has several rows, the counts are of the people who have such a row.
    """

    splits: Flags
    shares: Floats  # of the rows that have the higher value
    gaps: Floats  # between the two values
    shifted: Flags  # the lower one is not 0, so the intercept lies on the line through both
    members: Integers  # (2, terms, terms): each side as a sum and difference of the terms' higher values
    sides: Integers  # (2, terms): the rows with the higher value, and those of the variable's reference
    events: Integers  # their sums of the outcome, if that is a count or has two values
    non_events: Integers
    between: int  # the least count in the table of two variables, if no predictor is continuous

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, design: Design, gram: Exact, counted: bool, reported: Flags) -> Self:
        n, profile, runs = design.rows.count, design.profile, design.numeric
        spreads = (gram - np.outer(gram[0], gram[0]) / n).astype(float)
        two = (profile.levels.sizes == 2) & ~profile.levels.too_many
        levelled = np.array([all(part.variable in design.codings for part in own) for own in design.parts])
        splits = levelled | (numeric := np.append(two, False)[runs])
        numeric[-1] &= not counted
        splits[-1] &= not counted
        lows, gaps = (
            np.append(each, usual)[np.where(numeric, runs, -1)]
            for each, usual in zip(two_values(profile), (0, 1), strict=True)
        )
        shares = ((gram[0] / n).astype(float) - lows) / gaps
        table = np.rint(spreads / np.outer(gaps, gaps) + n * np.outer(shares, shares))
        table = np.where(
            np.outer(splits, splits | (np.arange(len(runs)) == len(runs) - 1) & counted), table, 0
        )
        table = table.clip(0, 2**53).astype(np.int64)
        # From the terms to the levels: a reference has the rows that the variable's terms leave.
        groups = np.where([len(own) == 1 for own in design.parts], design.terms, -1 - np.arange(len(runs)))
        reference = np.eye(len(runs), dtype=np.int64)[0] - np.equal.outer(groups, groups)
        levels = np.array([np.eye(len(runs), dtype=np.int64), reference]) * splits[:, None]
        predictors = levels[:, :-1].reshape(-1, len(runs))
        sides, events, pairs = levels @ table[:, 0], levels @ table[:, -1], predictors @ table @ predictors.T
        others = (sides - events) * splits[-1]
        if design.rows.table.agreed.repeats:
            floors = np.append(0, (gram[0, 1:] / n).astype(float))
            sought = np.flatnonzero(levels.reshape(-1, len(runs)).any(axis=1))
            shape, chosen = (len(sought) + 1,) * 2, levels.reshape(-1, len(runs))[sought]
            people = np.zeros((2 * len(runs) + 1,) * 2, np.int64)
            places = np.append(sought, -1)
            people[np.ix_(places, places)] = People(design.rows).having(
                shape, _page_pairs, design.matrix, floors, chosen
            )
            higher = -1 if counted else len(runs) - 1
            sides, events, others = (
                its[:-1].reshape(2, -1) for its in (people.diagonal(), people[higher], people[-2])
            )
            pairs = people[:-1, :-1].reshape(2, len(runs), 2, -1)[:, :-1, :, :-1]
        told = np.tile(reported, 2)
        between = least_count(pairs.reshape(len(told), -1)[told][:, told].ravel(), axis=0) * splits[:-1].all()
        return cls(
            splits, shares, gaps, np.abs(lows) > 1e-6 * gaps, levels, sides, events, others, int(between)
        )

    def for_terms(self, *counts: Integers) -> Integers:
        """The least on either side of each term. The intercept stands on every reference."""
        least = least_count(*counts)[:, :-1]
        return np.append(
            least_count(least[1], least[0] * self.shifted[:-1], axis=0), least_count(least[:, 1:], axis=0)
        )

    def _sides(self, design: Design, gram: Exact, run: int, of_weights: bool) -> Sides:
        moments, floors = (
            design.profile.moments,
            np.append(0, (gram[0, 1:] / design.rows.count).astype(float)),
        )
        pages = design.rows.map(
            _page_sides, design.matrix, floors, moments.mean[[run]], moments.std[[run]], of_weights
        )
        sums = pooled_floats(design.rows.table.pool, sum(pages, np.zeros((SIDE_SUMS, len(floors)))))
        return Sides(np.moveaxis((self.members[:, :, None] * sums).sum(axis=-1), -1, 0))

    @np.errstate(all="ignore")
    def effective(self, design: Design, gram: Exact) -> Integers:
        """As `sides`: how many people of equal weight would tell as much."""
        sums = self._sides(design, gram, -1, True).sums
        people = np.nan_to_num(sums[2] ** 2 / sums[3] / sums[0], posinf=0) * self.sides
        return np.where(self.sides > 0, np.rint(people).clip(1, self.sides), 0).astype(np.int64)

    def outcome_basis(self, design: Design, gram: Exact) -> tuple[Integers, Floats]:
        """By term, from the outcome on each of its sides: the fewest who differ, and the largest shares."""
        run = design.numeric[-1:]
        if self.splits[-1] or not self.splits[1:-1].any():  # the events say it all, or there is no side
            return 0 * self.sides[0, :-1], np.zeros((2, len(self.splits) - 1))
        sides = self._sides(design, gram, run[0], False)
        shares = sides.shares()[..., :-1]
        largest = np.column_stack([shares[:, 1].max(axis=-1), shares[..., 1:].max(axis=1)])
        return self.for_terms(
            design.rows.fewest_people(sides.differing(design.profile.few_levels[run]))
        ), largest

    def certain(self, least: int) -> Floats:
        """Coefficients of the centred terms that fit a few people with one outcome perfectly; else 0.

        Such a term has no finite estimate, and is not shown. The others tend to the fit with it held there.
        """
        signs = np.where(self.events == 0, -1, self.splits[-1] & (self.non_events == 0))
        higher, lower = (_CERTAIN * signs * ((self.sides > 0) & (self.sides < least)))[:, :-1]
        beta = (higher - lower) / self.gaps[:-1]
        beta[0] = higher[1:] @ self.shares[1:-1] + lower[1:] @ (1 - self.shares[1:-1])
        return np.asarray(beta)
