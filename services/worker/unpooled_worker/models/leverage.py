"""Finds the terms that together single out one row or person, whose outcome the fit would then give back."""

from decimal import Decimal

import numpy as np

from unpooled_worker.aggregates.products import Exact
from unpooled_worker.arrays import Flags, Floats
from unpooled_worker.pages import Page

from .algebra import swept
from .design import Design
from .matrix import DesignMatrix

_LEVERAGE = 0.9  # the share of a row's fitted value that is its own outcome
_SHARE = 0.1  # of a coefficient's variance


def _page_flags(page: Page, matrix: DesignMatrix, means: Floats, inverse: Floats) -> Flags:
    flags = np.zeros(len(means), np.bool_)
    parts = [chunk.design[1:-1] - means[:, None] for chunk in matrix.chunks(page)]
    if "persons" in page.arrays:  # a person's mean, besides each of their rows
        sizes = np.diff(page.first_rows, append=page.rows)
        parts.append(np.add.reduceat(np.hstack(parts), page.first_rows, axis=1) / np.sqrt(sizes))
    for centred in parts:
        alone = np.einsum("ij,ij->j", pulls := inverse @ centred, centred) > _LEVERAGE
        flags |= (np.square(pulls[:, alone]) > _SHARE * inverse.diagonal()[:, None]).any(axis=1)
    return flags


def singling_out(design: Design, gram: Exact) -> Flags:
    """By coefficient. It takes a round, unless the rules for one term at a time suffice."""
    if design.width < 3:
        return np.zeros(design.width, np.bool_)
    solved, _ = swept(
        gram[:-1, :-1], np.ones(design.width, np.bool_), gram.diagonal()[:-1] * Decimal("1e-23")
    )
    means, inverse = (gram[0, 1:-1] / gram[0, 0]).astype(float), -solved[1:, 1:].astype(float)
    own = np.any([np.zeros(len(means)), *design.rows.map(_page_flags, design.matrix, means, inverse)], axis=0)
    return np.append(False, design.rows.table.pool.any(own))
