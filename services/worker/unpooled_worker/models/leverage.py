"""Finds the terms that together single out a few people, whose outcome the fit would then give back."""

from decimal import Decimal
from typing import NamedTuple, Self

import numpy as np

from unpooled_worker.aggregates.products import Exact, pooled_floats
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.pages import Page

from .algebra import swept
from .design import Design
from .matrix import DesignMatrix

_LEVERAGE = 0.9  # the share of a row's fitted value that is its own outcome
_SHARE = 0.1  # of a coefficient's variance
_REST = 0.01  # of a combination's squares; skewed data leaves more than this to the many
_CAPS = 2.0 ** -np.arange(4, 30)


def _centred(page: Page, matrix: DesignMatrix, means: Floats) -> Floats:
    """After a row of ones."""
    return np.hstack([chunk.design[:-1] - means[:, None] for chunk in matrix.chunks(page)])


def _by_person(page: Page, values: Floats) -> Floats:
    return np.add.reduceat(values, page.first_rows, axis=1) if "persons" in page.arrays else values


def _page_pulls(page: Page, matrix: DesignMatrix, means: Floats, inverse: Floats) -> Floats:
    """By coefficient: whether one person decides it, and the sum of the squares of the people's
    shares in it.
    """
    centred, variances = _centred(page, matrix, means)[1:], inverse.diagonal()[:, None]
    parts, flags = [(centred, pulls := inverse @ centred)], np.zeros(len(inverse), np.bool_)
    if "persons" in page.arrays:  # a person's mean, besides each of their rows
        roots = np.sqrt(np.diff(page.first_rows, append=page.rows))
        parts.append((_by_person(page, centred) / roots, _by_person(page, pulls) / roots))
    for terms, own in parts:
        alone = np.einsum("ij,ij->j", own, terms) > _LEVERAGE
        flags |= (np.square(own[:, alone]) > _SHARE * variances).any(axis=1)
    shares = _by_person(page, pulls * pulls)
    return np.array([flags, np.einsum("ij,ij->i", shares, shares) / np.square(variances[:, 0]).clip(1e-300)])


def _page_bulk(page: Page, matrix: DesignMatrix, means: Floats, directions: Floats) -> Floats:
    """Cross products in which those who lie far out in these directions hardly count."""
    centred = _centred(page, matrix, means)
    centred /= 1 + np.square(directions @ centred[1:]).max(axis=0)
    return np.asarray(centred @ centred.T)


def _page_capped(page: Page, matrix: DesignMatrix, means: Floats, directions: Floats) -> Floats:
    shares = _by_person(page, np.square(directions @ _centred(page, matrix, means)))
    return np.array([np.minimum(shares, cap).sum(axis=1) for cap in _CAPS])


def _inverse(matrix: Exact, floors: Exact | Floats) -> Exact:
    return -swept(matrix, np.ones(len(matrix), np.bool_), floors)[0]


class Pulls(NamedTuple):
    """How the people share in each coefficient."""

    means: Floats
    inverse: Floats
    decided: Flags  # by one person
    squares: Floats  # of the shares, summed

    @classmethod
    def of(cls, design: Design, gram: Exact) -> Self | None:
        """In one round. None if the rules for one term at a time suffice."""
        if design.width < 2 + bool(design.codings):
            return None
        pool, means = design.rows.table.pool, np.append(0, (gram[0, 1:-1] / gram[0, 0]).astype(float))
        inverse = _inverse(gram[:-1, :-1], gram.diagonal()[:-1] * Decimal("1e-23"))[1:, 1:].astype(float)
        own = sum(design.rows.map(_page_pulls, design.matrix, means, inverse), np.zeros((2, len(inverse))))
        return cls(
            means, inverse, *pool.together(lambda: pool.any(own[0] > 0), lambda: pooled_floats(pool, own[1]))
        )


@np.errstate(all="ignore")
def singling_out(design: Design, gram: Exact, pulls: Pulls | None, shown: Flags, sides: Integers) -> Flags:
    """By coefficient. It takes two rounds if a few people have much of a shown one's variance.

    Such people may be a skewed column's tail. They are singled out if the terms have a combination that
    is 0 for all the others, which a fit to those others finds.
    """
    if not pulls:
        return np.zeros(design.width, np.bool_)
    rows, pool, few = design.rows, design.rows.table.pool, design.rows.table.limits.min_people - 1
    means, inverse, found, squares = pulls
    model, errors = (design.matrix, means), np.sqrt(inverse.diagonal())
    own = (sides[1:] > 0) & (squares * sides[1:] < 1.5)  # as the people of its level would have it
    suspects = np.flatnonzero((squares * few > 0.3) & shown[1:] & ~found & ~own)
    if len(suspects):
        whole = (gram[:-1, :-1] - np.outer(gram[0, :-1], gram[0, :-1]) / gram[0, 0]).astype(float)
        whole[0, 0] = rows.count
        sizes = np.outer(*[np.sqrt(whole.diagonal()).clip(1e-300)] * 2)
        directions = (inverse / errors[:, None])[suspects] * np.sqrt(rows.count / 2)
        bulk = pooled_floats(pool, sum(rows.map(_page_bulk, *model, directions), 0 * whole) / sizes)
        directions = (_inverse(bulk + whole / sizes * 1e-6, 0 * means + 1e-15) / sizes)[suspects + 1]
        directions /= np.sqrt(np.einsum("ij,jk,ik->i", directions, whole, directions))[:, None]
        capped = sum(rows.map(_page_capped, *model, directions), np.zeros((len(_CAPS), len(suspects))))
        # At the best cap, this is the sum without its `few` largest parts.
        rest = (pooled_floats(pool, capped) - few * _CAPS[:, None]).max(axis=0)
        found |= (np.square(directions[rest < _REST, 1:]) > _SHARE * errors * errors).any(axis=0)
    return np.append(False, found)
