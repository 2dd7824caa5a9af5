"""Cox's baseline hazard at given coefficients, and the sums that a step of the fit needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from unpooled.compiled import kernel
from unpooled.exact.elementary import log
from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.products import ROW_DIGITS, Cutter, Exact, Sums, pooled
from unpooled_worker.arrays import Flags, Floats, Integers

from .algebra import bordered, units
from .follow_up import SUMS_AT_ONCE, FollowUp, SpellBlock
from .kernels import add_linear, centred_times, exps
from .risk_sets import MAX_LIMBS

_BLOCK = 4096


@kernel("i8[:] f8[:] f8[:] b1 !f8[::]")
def _tied_sums(events: Any, at_risk: Any, ended: Any, efron: bool, sums: Any) -> None:
    """Means over a slot's events, of which the k-th of d sees the risk set less f = k / d of the events.

    They are of 1 and f over that set's size, of 1, f and f * f over its square, and of its logarithm.
    """
    for slot in range(len(events)):
        count, product, found = events[slot], 1.0, np.float64(0)
        a = b = c = d = e = 0.0
        for k in range(count):
            share = k / count if efron else 0.0
            size = at_risk[slot] - share * ended[slot]
            one, product = 1 / size, product * size
            a, b, c = a + one, b + one * share, c + one * one
            d, e = d + one * one * share, e + one * one * share * share
            if k == count - 1 or not 1e-200 < product < 1e200:  # one logarithm for many sizes
                found, product = found + (log(product) if 0 < product < np.inf else np.nan), 1.0
        for row, total in enumerate((a, b, c, d, e, found)):
            sums[row, slot] = total / max(count, 1)


class TermSums(NamedTuple):
    """Of some terms times the risk, by term and slot."""

    terms: slice
    at_risk: Floats
    ended: Floats  # where events are tied


@dataclass(frozen=True)
class Hazards:
    risks: list[tuple[Floats, Floats]]  # by block: the linear predictor, and its exponential with the weight
    first: TermSums
    tied: Floats  # as `_tied_sums`, times the events' weight
    logarithms: Floats  # by slot, of the risk sets' sizes, summed with that weight
    cumulative: Floats
    emphasis: Floats | None = None  # by slot, a further weight of its events

    def expected(self, block: SpellBlock, risk: Floats) -> Floats:
        entry, exit_, event = block.spells
        within = self.cumulative[exit_] - self.cumulative[entry] - event * self.tied[1, exit_]
        return np.asarray(risk * within.clip(0))

    def seen(self, block: SpellBlock) -> Floats:
        seen = block.weights * block.spells.event
        return seen if self.emphasis is None else seen * self.emphasis[block.spells.exit]

    def means(self, sums: TermSums, share: slice) -> Floats:
        """Columns whose squares sum to those of the risk sets' mean terms."""
        (_, _, one, first, second), at_risk, ended = (a[:, share] for a in (self.tied, *sums[1:]))
        slope = np.where(one > 0, first / one, 0)
        rest = np.sqrt((second - first * slope).clip(0))
        return np.hstack([np.sqrt(one) * (at_risk - slope * ended), (rest * ended)[:, rest > 0]])

    def weighted_means(self, sums: TermSums) -> Floats:
        """The risk sets' mean terms, times the hazard."""
        return np.asarray(self.tied[2] * sums.at_risk - self.tied[3] * sums.ended)


class CoxPoint(NamedTuple):
    system: Exact  # the information, bordered by the score
    likelihood: Decimal
    hazards: Hazards


class RiskSums:
    """The grids of the sums are as narrow as can be, and grow at need."""

    def __init__(self, rows: FollowUp, pool: Pool, width: int, efron: bool, weighted: bool) -> None:
        self.rows, self._pool, self._width, self._efron = rows, pool, width, efron
        self._limbs = self._digits = 2  # of the sums by time, and of the others
        self._tied, self.event_weights = (rows.sets.events > 1) & efron, rows.sets.events.astype(float)
        self._at_once = min(max(SUMS_AT_ONCE // len(self._tied), 1), width)
        if weighted:
            found = self._sums([block.weights for block in rows.blocks], slice(0, 1), rows.sets.events > 0)
            self.event_weights = found.ended[0]

    def _sums(self, factors: list[Floats], terms: slice, apart: Flags) -> TermSums:
        """NaN where the factors are too far apart."""
        width = terms.stop - terms.start
        for limbs in range(self._limbs, MAX_LIMBS + 1):
            blocks = (
                (b.terms[terms], its, b.spells) for b, its in zip(self.rows.blocks, factors, strict=True)
            )
            if found := self.rows.sets.sums(blocks, width, apart, limbs):
                self._limbs = limbs
                return TermSums(terms, *found)
        return TermSums(terms, *np.full((2, width, len(apart)), np.nan))

    def term_sums(self, hazards: Hazards) -> Iterator[TermSums]:
        """With very many times, each few terms after the first take a round."""
        yield hazards.first
        for start in range(hazards.first.terms.stop, self._width, self._at_once):
            terms = slice(start, min(start + self._at_once, self._width))
            yield self._sums([risk for _, risk in hazards.risks], terms, self._tied)

    def _hazards(self, beta: Floats, width: int) -> Hazards:
        sets, risks = self.rows.sets, []
        for block in self.rows.blocks:
            add_linear(block.terms, 0 * beta, beta, eta := block.offset.copy())
            risks.append((eta, exps(eta) * block.weights))
        first = self._sums([risk for _, risk in risks], slice(0, width), self._tied)
        tied = np.empty((6, len(sets.events)))
        _tied_sums(sets.events, first.at_risk[0], first.ended[0], self._efron, tied)
        tied *= self.event_weights
        return Hazards(risks, first, tied[:5], tied[5], sets.running(tied[0]))

    def _own_sums(
        self, hazards: Hazards, means: Floats | None, cut: Cutter, wide: Integers, sums: Any
    ) -> bool:
        (squares, less, score, likelihood, _), zeros = sums, np.zeros(self._width)

        def add_squares(to: Sums, values: Floats) -> bool:
            if len(found := cut(values)):
                to.add_squares(found)
            return bool(len(found))

        for block, (eta, risk) in zip(self.rows.blocks, hazards.risks, strict=True):
            expected, seen = hazards.expected(block, risk), hazards.seen(block)
            if means is not None:
                centred_times(block.terms, zeros, np.sqrt(expected), rooted := np.empty_like(block.terms))
            if not (
                (means is None or add_squares(squares, rooted))
                and score.add_rows(block.terms, zeros, seen - expected, wide)
                and likelihood.add_rows(eta[None], zeros[:1], seen, wide[:1])
            ):
                return False
        return (means is None or all(add_squares(less, block) for block in blocks_of(means))) and all(
            likelihood.add_rows(block, zeros[:1], -np.ones(block.shape[1]), wide[:1])
            for block in blocks_of(hazards.logarithms[None, self.rows.share])
        )

    def _point(self, hazards: Hazards, known: Exact | None) -> CoxPoint | None:
        width, means = self._width, None
        if known is None:
            means = np.vstack([hazards.means(sums, self.rows.share) for sums in self.term_sums(hazards)])
        for digits in range(self._digits, MAX_LIMBS + 1):
            tops = np.full(width, 9 * digits - 11)
            shapes = [(2 * digits, width, width)] * 2 + [(ROW_DIGITS, width), (ROW_DIGITS, 1), (0, 1)]
            own, wide = [Sums(*shape) for shape in shapes], 2 * tops + 16
            own[-1].add(0, np.array([not self._own_sums(hazards, means, Cutter(tops, digits), wide, own)]))
            squares, less, score, likelihood, (misfits,) = pooled(
                self._pool, [[part.fixed() for part in own]], [Sums(*shape) for shape in shapes]
            )
            if not misfits:
                self._digits, unit = digits, units(wide, ROW_DIGITS)[0]
                information = (squares - less) * units(tops, digits)[0] ** 2 if known is None else known
                return CoxPoint(bordered(information, score * unit), likelihood[0] * unit, hazards)
        return None

    def at(self, beta: Floats, known: Exact | None = None) -> CoxPoint | None:
        """None where the risks are too far apart to sum. A `known` information spares most of the work."""
        return self._point(self._hazards(beta, self._at_once if known is None else 1), known)

    def emphasised(self, hazards: Hazards, emphasis: Floats) -> CoxPoint | None:
        """With each slot's part in the score and the information multiplied by a number from 0 to 1."""
        tied = hazards.tied * emphasis
        cumulative = self.rows.sets.running(tied[0])
        return self._point(replace(hazards, tied=tied, cumulative=cumulative, emphasis=emphasis), None)

    def residuals(self, hazards: Hazards) -> Floats:
        """Each row's part in the score."""
        found, (plain, tied, _, first, second) = np.empty((self._width, len(self.rows.persons))), hazards.tied
        for sums in self.term_sums(hazards):
            cumulative, start = self.rows.sets.running(hazards.weighted_means(sums)), 0
            means = np.nan_to_num((plain * sums.at_risk - tied * sums.ended) / self.event_weights)
            spared = first * sums.at_risk - second * sums.ended
            for block, (_, risk) in zip(self.rows.blocks, hazards.risks, strict=True):
                (entry, exit_, event), seen = block.spells, hazards.seen(block)
                own = (
                    block.terms[sums.terms] * (seen - hazards.expected(block, risk)) - seen * means[:, exit_]
                )
                own += risk * (cumulative[:, exit_] - cumulative[:, entry] - event * spared[:, exit_])
                found[sums.terms, start : (start := start + len(risk))] = own
        return found


def blocks_of(values: Floats) -> Iterator[Floats]:
    return (np.ascontiguousarray(values[:, at : at + _BLOCK]) for at in range(0, values.shape[1], _BLOCK))
