"""Makes a page's rows into a model's terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unpooled_worker.aggregates.products import chunks
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import Coder

# A variable's place, and its code if it has levels, or the number of its spline's function, or else 0.
Factor = tuple[int, int]


class Pieces(NamedTuple):
    """Of a spline."""

    knots: Floats
    origins: Floats
    coefficients: Floats

    def of(self, values: Floats) -> Floats:
        piece = self.knots.searchsorted(values, "right")
        gap, (a, b, c, d) = values - self.origins[piece], self.coefficients[..., piece]
        return np.asarray(a + gap * (b + gap * (c + gap * d)))


class Chunk(NamedTuple):
    design: Floats  # a row for the intercept, each term and the outcome
    offset: Floats | None
    weights: Floats | None
    start: int  # within its page


@dataclass(frozen=True)
class DesignMatrix:
    slots: list[int]  # by variable
    coders: Mapping[int, Coder]
    splines: Mapping[int, Pieces]
    products: list[tuple[Factor, ...]]  # for each row of the design; none for the intercept
    offset: int | None
    weights: int | None
    imputed: Mapping[int, tuple[Integers, Floats]] = field(default_factory=dict)  # rows, and their values
    fixed: Mapping[int, int] = field(default_factory=dict)  # codes that every row is taken to have
    scores: Mapping[int, Floats] = field(default_factory=dict)  # numbers that stand for a variable's codes

    @cached_property
    def _as_stored(self) -> bool:
        plain = [(), *(((at, 0),) for at in range(len(self.products) - 1))]
        return self.products == plain and not self.coders and not self.splines

    def values(self, page: Page) -> Iterator[tuple[int, Floats]]:
        """Each variable's numbers or codes, after a row of ones."""
        start = 0
        for values in chunks(page, self.slots[:1] + self.slots, len(self.products)):
            values[0], first = 1, page.first_row + start
            for at, coder in self.coders.items():
                values[1 + at] = self.fixed[at] if at in self.fixed else coder.of(values[1 + at])
            for at, (rows, drawn) in self.imputed.items():
                own = slice(*rows.searchsorted([first, first + values.shape[1]]))
                values[1 + at, rows[own] - first] = self.fixed.get(at, drawn[own])
            yield start, values
            start += values.shape[1]

    def chunks(self, page: Page) -> Iterator[Chunk]:
        return (self.chunk(start, values) for start, values in self.values(page))

    def chunk(self, start: int, values: Floats) -> Chunk:
        design = values[: len(self.products)] if self._as_stored else self._multiplied(values[1:])
        offset, weights = (None if at is None else values[1 + at] for at in (self.offset, self.weights))
        return Chunk(design, offset, weights, start)

    def _multiplied(self, values: Floats) -> Floats:
        design = np.ones((len(self.products), values.shape[1]))
        curves = {at: pieces.of(values[at]) for at, pieces in self.splines.items()}
        for row, factors in zip(design, self.products, strict=True):
            for at, code in factors:
                row *= (
                    self.scores[at][values[at].astype(np.int64)]
                    if at in self.scores
                    else values[at] == code
                    if at in self.coders
                    else curves[at][code]
                    if at in curves
                    else values[at]
                )
        return design
