"""The people behind the coefficients of a model with interactions, who are those where levels meet."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.findings import least_count
from unpooled_worker.pages import Page
from unpooled_worker.tables.coding import Coder
from unpooled_worker.tables.people import People

from .design import Design

Cell = tuple[tuple[int, int], ...]  # variables, each with a code


def _page_cells(
    page: Page, coders: dict[int, tuple[int, Coder]], cells: list[Cell], outcome: int
) -> Iterator[Flags]:
    codes = {at: coder.of(page.column(slot)) for at, (slot, coder) in coders.items()}
    sides = np.array([codes[outcome] >= 0, codes[outcome] == 1, codes[outcome] == 0])
    return (sides & np.all([codes[at] == code for at, code in cell], axis=0) for cell in cells)


def crossings(design: Design, counted: bool) -> tuple[Integers, Integers]:
    """By coefficient: the fewest people in one of its cells, and the fewest there with or without
    the event.
    """
    profile, matrix, outcome = design.profile, design.matrix, len(design.variables.predictors)
    two = (profile.levels.sizes == 2) & ~profile.levels.too_many
    coders = {at: Coder.cutting([profile.moments.mean[run]]) for at, run in design.runs.items() if two[run]}
    coders |= {**matrix.coders} | ({outcome: Coder.cutting([np.nextafter(0, 1)])} if counted else {})
    behind: list[list[Cell]] = [[] for _ in range(design.width)]
    for term in (term for term in design.formula.terms if len(term) > 1):
        split = [at for at in term if at in coders]
        for cells, parts in zip(behind, design.parts, strict=False):
            own = {part.variable: part for part in parts}
            if not split or not own.keys() <= {*term}:
                continue
            choices = []
            for at in split:
                coding, part = design.codings.get(at), own.get(at)
                codes = (
                    {0, 1}
                    if not coding
                    else {coding.base}
                    if not part
                    else {part.code, coding.base if part.contrast else part.code}
                )
                choices.append([(at, code) for code in sorted(codes)])
            cells += product(*choices)
    every, found = (
        [*dict.fromkeys(cell for cells in behind for cell in cells)],
        np.zeros((2, design.width), np.int64),
    )
    if every:
        slots = {
            at: (matrix.slots[at], coder) for at, coder in ({outcome: Coder.cutting([])} | coders).items()
        }
        people = People(design.rows).having((len(every), 3), _page_cells, slots, every, outcome)
        events = people[:, 1 : 2 if counted else 3] * (outcome in coders)
        for at, cells in enumerate(behind):
            places = [*map(every.index, cells)]
            found[:, at] = [
                least_count(counts.ravel(), axis=0) for counts in (people[places, 0], events[places])
            ]
    return found[0], found[1]
