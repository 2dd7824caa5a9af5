"""Whom each of a model's coefficients rests on. Without rules, nobody asks."""

from functools import cached_property

import numpy as np

from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.findings import least_count

from .cells import Cells
from .cross_products import CrossProducts, is_linear
from .crossings import crossings
from .design import Design
from .families import Binomial, Family
from .leverage import Pulls, singling_out


class Support:
    def __init__(self, design: Design, family: Family, products: CrossProducts, reported: Flags) -> None:
        self._design, limits, n = design, design.rows.table.limits, design.rows.people
        self.people, self.certain = np.full(design.width, n), np.zeros(design.width)
        self.overall, self.between = n, 0  # the fewest people on one side of the outcome; see `Cells`
        self.either = n  # those of the two sides, though a survival model stands on its events alone
        if not limits.watched_levels:
            return
        if design.matrix.weights or (design.matrix.offset and is_linear(family)):
            products = CrossProducts.of(design, family, design.rows.table.pool, raw=True)
        counted = family.discrete and not isinstance(family, Binomial)
        self._gram = products.gram
        cells, (crossed, self._events), pulls = design.rows.table.pool.together(
            lambda: Cells.of(design, self._gram, counted, reported),
            lambda: crossings(design, counted),
            lambda: Pulls.of(design, self._gram),
        )
        self._cells: Cells = cells
        sides = cells.effective(design, products.gram) if design.matrix.weights else cells.sides
        self.either, self.between = int(least_count(n, sides[0, 0], *sides[:, -1])), cells.between
        self.overall = self.either
        if design.formula.times:
            self.overall = int(least_count(n, sides[0, 0], sides[0, -1]))
        misplaced = np.zeros(design.width, np.int64)
        for at in (at for at, coding in design.codings.items() if coding.misplaced):
            misplaced[design.having(at)] = misplaced[0] = 1
        people = least_count(self.overall, cells.for_terms(sides), crossed, misplaced)
        alone = singling_out(
            design, products.gram, pulls, people >= limits.min_people, cells.for_terms(sides)
        )
        self.people = least_count(people, alone.astype(np.int64))
        if family.discrete and family.link == ("log" if counted else "logit") and design.fitted[0]:
            self.certain = cells.certain(limits.min_people)

    @cached_property
    def basis(self) -> tuple[Integers, Floats]:
        """As the `own` and the `shares` of a `Basis`. It may take a round."""
        cells = self._cells
        differing, shares = cells.outcome_basis(self._design, self._gram)
        others = cells.non_events * (not self._design.formula.times)
        return least_count(cells.for_terms(cells.events, others), differing, self._events), shares
