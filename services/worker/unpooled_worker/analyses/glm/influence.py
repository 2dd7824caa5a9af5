"""How far one person moves a model's figures, to first order."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from unpooled_worker.aggregates.products import eighth_power, eighth_root, pooled_floats
from unpooled_worker.arrays import Floats
from unpooled_worker.pages import Page
from unpooled_worker.tables.design import Design, DesignMatrix

from .fit import Fit
from .links import row_terms


@dataclass(frozen=True)
class _Pull:
    matrix: DesignMatrix
    family: str
    centres: Floats
    betas: Floats  # of the centred terms: the model's, and the null model's
    inverse: Floats  # from a row's centred score to the change in the estimates
    scales: Floats


def _page_pulls(page: Page, pull: _Pull) -> Floats:
    moves, width = [], len(pull.centres)
    for design in pull.matrix.chunks(page):
        terms = np.empty((2, width + 2, design.shape[1]))
        for beta, its in zip(pull.betas, terms, strict=True):
            if pull.family == "gaussian":
                centred = design[:-1] - pull.centres[:, None]
                residuals = design[-1] - beta @ centred
                its[:width], its[width] = centred * residuals, residuals * residuals
            else:
                row_terms(
                    design, pull.centres, beta, pull.family == "poisson", np.empty_like(design[:-1]), its
                )
        moves.append(np.vstack([pull.inverse @ terms[0, :width], terms[:, width]]) / pull.scales[:, None])
    if "persons" in page.arrays:
        moves = [np.add.reduceat(np.hstack(moves), page.first_rows, axis=1)]
    return sum((eighth_power(part).sum(axis=1) for part in moves), np.zeros(len(pull.scales)))


@np.errstate(all="ignore")
def influence(design: Design, family: str, fit: Fit) -> tuple[Floats, Floats]:
    """The errors and moves of the estimates, their standard errors, the two deviances and the likelihood."""
    n, point = design.count, np.array([Decimal(1), *fit.means[1:-1]])
    inverse, betas = fit.inverse.copy(), np.zeros((2, len(point)))
    inverse[:, 0] = inverse @ point
    mean = float(fit.means[-1])
    betas[0], betas[0, 0] = fit.estimates, fit.estimates @ point
    betas[1, 0] = (
        mean if family == "gaussian" else np.log(mean / (1 - mean) if family == "binomial" else mean)
    )
    errors, deviances = fit.errors, np.array([fit.deviance, fit.null_deviance], float)
    scales = np.append(errors, deviances * np.sqrt(2 / n))
    centres = np.append(0.0, point[1:].astype(float))
    pull = _Pull(
        design.matrix, family, centres, betas, inverse.astype(float), np.where(scales > 0, scales, 1)
    )
    own = sum(design.rows.map(_page_pulls, pull), np.zeros(len(scales)))
    moves = eighth_root(pooled_floats(design.rows.table.pool, own)) * scales
    per_deviance = n / (2 * deviances[0]) if family == "gaussian" else 0.5
    return (
        np.concatenate([errors, errors / 4, scales[-2:], scales[-2:-1] * per_deviance]),
        np.concatenate([moves[:-2], moves[:-2] ** 2 / (2 * errors), moves[-2:], moves[-2:-1] * per_deviance]),
    )
