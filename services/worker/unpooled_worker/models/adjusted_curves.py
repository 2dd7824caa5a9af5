"""The mean survival that a Cox model predicts if every row had one level of a predictor."""

from dataclasses import replace

import numpy as np

from unpooled.protocol.errors import LimitError
from unpooled_worker.aggregates.products import pooled_floats
from unpooled_worker.arrays import Floats

from .cox import PartialLikelihood
from .fit import Fit
from .follow_up import page_terms

_MAX_SUMS = 5_000_000


def adjusted_curve(
    model: PartialLikelihood, fit: Fit, variable: int, code: int, times: Floats
) -> tuple[Floats, int]:
    """The curve and its standard error, which takes the rows' other predictors as given; and the
    level's events.
    """
    design, rows, sets, hazards = model.design, model.rows, model.rows.sets, model.fitted.point.hazards
    strata, pool = len(sets.strata), design.rows.table.pool
    if pool.any(np.array([strata * len(times) * design.width > _MAX_SUMS]))[0]:
        raise LimitError("the model has too many strata for adjusted curves")
    slots = sets.slots(sets.strata.repeat(len(times)), np.tile(times, strata)).reshape(strata, len(times))
    slots = np.vstack([slots, np.full(len(times), sets.starts[-1])])  # for the strata without events
    cumulative = hazards.cumulative[slots]
    # For each time: the survival, and how it falls as each stratum's hazard and each coefficient rise.
    survival, by_stratum = np.zeros(len(times)), np.zeros_like(cumulative)
    gradient, weight, events = np.zeros((design.width, len(times))), 0.0, 0
    pages = design.rows.map(
        page_terms, replace(design.matrix, fixed={variable: code}), model.centres, model.scales
    )
    for block, terms in zip(rows.blocks, (terms for page in pages for terms in page), strict=True):
        risk, own = (
            np.exp(block.offset + model.fitted.beta @ terms)[:, None],
            sets.slot_strata[block.spells.exit],
        )
        expected = cumulative[own] * risk
        left = np.exp(-expected) * block.weights[:, None]
        survival, weight = survival + left.sum(axis=0), weight + block.weights.sum()
        events += block.spells.event[(terms == block.terms).all(axis=0)].sum()
        gradient += terms @ (left * expected)
        np.add.at(by_stratum, own, left * risk)
    for sums in model.sums.term_sums(hazards):
        gradient[sums.terms] -= (sets.running(hazards.weighted_means(sums))[:, slots] * by_stratum).sum(
            axis=1
        )
    spread = (np.square(pooled_floats(sets.pool, by_stratum)) * sets.running(hazards.tied[2])[slots]).sum(
        axis=0
    )
    once = rows.by_party or not pool.group.rank
    found = pooled_floats(
        pool, np.vstack([0 * times + weight, survival, spread * once, 0 * times + events, gradient])
    )
    (survival, spread), gradient = found[1:3] / found[0], found[4:] / found[0] / model.scales[:, None]
    variance = np.einsum("it,ij,jt->t", gradient, fit.covariance.astype(float), gradient)
    return np.array([survival, np.sqrt(variance + spread / found[0] / float(model.weight))]), int(found[3, 0])
