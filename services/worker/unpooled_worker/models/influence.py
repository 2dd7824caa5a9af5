"""How far one person moves a model's figures, to first order."""

from dataclasses import dataclass

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.products import Exact, eighth_power, eighth_root, pooled_floats
from unpooled_worker.arrays import Floats
from unpooled_worker.pages import Page

from .design import Design
from .families import Family, linear_predictor
from .fit import Fit
from .matrix import DesignMatrix


@dataclass(frozen=True)
class _Pull:
    matrix: DesignMatrix
    family: Family
    centres: Floats
    betas: tuple[Floats, Floats]  # the model's, and the null model's
    changes: Floats  # from a row's score to the change in each figure
    scales: Floats


def _page_pulls(page: Page, pull: _Pull) -> Floats:
    moves = []
    for chunk in pull.matrix.chunks(page):
        own, null = (
            pull.family.terms(chunk, linear_predictor(chunk, pull.centres, beta)) for beta in pull.betas
        )
        scores = (chunk.design[:-1] - pull.centres[:, None]) * own.residual
        moves.append(np.vstack([pull.changes @ scores, own.deviance, null.deviance]) / pull.scales[:, None])
    if "persons" in page.arrays:
        moves = [np.add.reduceat(np.hstack(moves), page.first_rows, axis=1)]
    return sum((eighth_power(part).sum(axis=1) for part in moves), np.zeros(len(pull.scales)))


@np.errstate(all="ignore")
def influence(design: Design, fit: Fit, gradients: Exact, pool: Pool) -> Floats:
    """For the figures with these gradients, and then for the two deviances."""
    changes = gradients @ fit.inverse
    errors = [(variance * fit.dispersion).sqrt() for variance in (changes * gradients).sum(axis=1)]
    scales = np.array([*errors, fit.deviance, fit.null_deviance], float)
    betas = fit.beta.astype(float), np.array([fit.null_intercept])
    pull = _Pull(
        design.matrix, fit.family, fit.centres, betas, changes.astype(float), np.where(scales > 0, scales, 1)
    )
    own = sum(design.rows.map(_page_pulls, pull), np.zeros(len(scales)))
    return np.asarray(eighth_root(pooled_floats(pool, own)) * scales)
