"""A survival model's rows in memory, each with its place among the risk sets."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import NamedTuple, Self

import numpy as np

from unpooled.exact.pool import Pool
from unpooled.protocol.errors import DataError, LimitError, PolicyError
from unpooled_worker.aggregates.binned import MAX_ROWS
from unpooled_worker.arrays import Flags, Floats, Integers, starts_of
from unpooled_worker.pages import Page

from .clusters import Clusters
from .design import Design
from .matrix import DesignMatrix
from .risk_sets import RiskSets, Spells, rounded_times

_MAX_STRATA = 100_000
SUMS_AT_ONCE = 1 << 18  # of terms by time
_SUM_NUMBERS = 20  # held for each of those, while it is pooled
_SLOT_NUMBERS = 40  # held for each time, beside four for each term at this party's share of the times
_COARSE_SLOTS = 4096


class SpellBlock(NamedTuple):
    terms: Floats  # centred and scaled, after a row of ones
    offset: Floats
    weights: Floats
    spells: Spells


def page_terms(page: Page, matrix: DesignMatrix, centres: Floats, scales: Floats) -> list[Floats]:
    """In the blocks that a `FollowUp` has."""
    return [(chunk.design[:-1] - centres[:, None]) * scales[:, None] for chunk in matrix.chunks(page)]


def _page_rows(
    page: Page,
    matrix: DesignMatrix,
    centres: Floats,
    scales: Floats,
    strata: list[int],
    times: range,
    clusters: Clusters | None,
) -> tuple[list[Floats], Floats, Integers]:
    """Blocks of terms; each row's event, offset, weight, stratum, start and stop; its person and cluster."""
    blocks, facts = [], []
    for start, values in matrix.values(page):
        chunk, size = matrix.chunk(start, values), values.shape[1]
        blocks.append((chunk.design[:-1] - centres[:, None]) * scales[:, None])
        facts.append(own := np.zeros((6, size)))
        own[0], own[2], own[4] = chunk.design[-1], 1 if chunk.weights is None else chunk.weights, -np.inf
        own[1], own[6 - len(times) :] = 0 if chunk.offset is None else chunk.offset, values[np.add(times, 1)]
        for at in strata:
            own[3] = own[3] * matrix.coders[at].size + values[1 + at]
    rows = np.arange(page.rows)
    persons = page.first_row + (
        page.first_rows.searchsorted(rows, "right") - 1 if "persons" in page.arrays else rows
    )
    groups = clusters.codes(page)[0] if clusters and clusters.slot is not None else persons
    return blocks, np.hstack([np.zeros((6, 0)), *facts]), np.array([persons, groups])


@dataclass(frozen=True)
class FollowUp:
    sets: RiskSets
    blocks: list[SpellBlock]
    persons: Integers  # by row
    groups: Integers  # its cluster
    times: Floats  # its start and its stop
    share: slice  # of the slots, whose own sums this party adds

    @classmethod
    def of(
        cls, design: Design, centres: Floats, scales: Floats, weight: float, clusters: Clusters | None
    ) -> Self:
        """Weights are divided by `weight`."""
        table, matrix, variables = design.rows.table, design.matrix, design.variables
        strata = [at for at in design.formula.strata if variables.predictors[at].column >= 0]
        by_party = len(strata) < len(design.formula.strata)
        if table.limits.step_people > 1 and not by_party:
            raise PolicyError(
                "this Cox model would show the parties sums at single times of events: add strata(@party) "
                'to the formula, which is exact without them, or waive "pooled_values"'
            )
        if design.rows.count > MAX_ROWS or math.prod(matrix.coders[at].size for at in strata) > _MAX_STRATA:
            raise LimitError(f"a Cox model may have up to {MAX_ROWS:,} rows and {_MAX_STRATA:,} strata")
        for at in variables.time_places:
            if design.profile.negative[design.runs[at]]:
                raise DataError(f"the time {variables.every[at].name!r} has a negative value")
        needed = 8 * design.rows.own * (design.width + 20)
        table.require_memory(needed, "a Cox model's rows", "take fewer terms")
        pages = [
            *design.rows.map(_page_rows, matrix, centres, scales, strata, variables.time_places, clusters)
        ]
        terms = [block for blocks, _, _ in pages for block in blocks]
        event, offset, weights, codes, start, stop = np.hstack([np.zeros((6, 0)), *(p[1] for p in pages)])
        persons, groups = np.hstack([np.zeros((2, 0), np.int64), *(page[2] for page in pages)])
        start, stop = rounded_times(start), rounded_times(stop)
        if (late := len(variables.times) > 1) and table.pool.any(np.array([(stop <= start).any()]))[0]:
            names = [repr(time.name) for time in variables.times]
            raise DataError(f"in some rows the stop {names[1]} is not after the start {names[0]}")
        event, codes = (event > 0) & (weights > 0), codes.astype(np.int64)
        pool = Pool() if by_party else table.pool
        sets = RiskSets.of(pool, codes[event], stop[event], design.rows.count, late)
        group = table.pool.group
        numbers = _SLOT_NUMBERS + 4 * design.width // (1 if by_party else group.world_size)
        needed += 8 * (
            numbers * len(sets.times) + _SUM_NUMBERS * min(design.width * len(sets.times), SUMS_AT_ONCE)
        )
        table.require_memory(needed, "a Cox model's distinct times", "take fewer terms, round the times")
        entry, exit_ = sets.slots(codes, start), sets.slots(codes, stop)
        if matrix.offset:
            offset -= design.profile.moments.mean[design.runs[matrix.offset]]
        ends = starts_of(np.array([block.shape[1] for block in terms], np.int64)).tolist()
        blocks = [
            SpellBlock(
                block, offset[rows], weights[rows] / weight, Spells(entry[rows], exit_[rows], event[rows])
            )
            for block, rows in zip(terms, starmap(slice, pairwise(ends)), strict=True)
        ]
        share = slice(None) if by_party else slice(group.rank, None, group.world_size)
        return cls(sets, blocks, persons, groups, np.array([start, stop]), share)

    @property
    def by_party(self) -> bool:
        return type(self.sets.pool) is Pool

    @property
    def weights(self) -> Floats:
        return np.concatenate([np.zeros(0), *(block.weights for block in self.blocks)])

    @property
    def spells(self) -> Spells:
        none = Spells(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.bool_))
        return Spells(*map(np.concatenate, zip(none, *(block.spells for block in self.blocks), strict=True)))

    def coarse(self) -> Self | None:
        """With neighbouring times taken as ties, if that leaves the parties far less to sum."""
        size = len(self.sets.times)
        if self.by_party or size < 4 * (_COARSE_SLOTS + 2 * len(self.sets.strata)):
            return None
        sets, moved = self.sets.merged(size // _COARSE_SLOTS)

        def merged(entry: Integers, exit_: Integers, event: Flags) -> Spells:
            return Spells(np.minimum(moved[entry], moved[exit_] - event), moved[exit_], event)

        return replace(self, sets=sets, blocks=[b._replace(spells=merged(*b.spells)) for b in self.blocks])
