"""Metrics of the pooled validation rows."""

import math
from typing import Any

import numpy as np

from unpooled.compiled import kernel
from unpooled.exact.elementary import exp, log, log_one_plus
from unpooled.exact.fixed import Fixed, limb_range, ratio
from unpooled.exact.pool import Pool
from unpooled.protocol.errors import DataError
from unpooled_worker.aggregates.powers import sum_powers
from unpooled_worker.aggregates.search import Runs, refine
from unpooled_worker.aggregates.sorted_scan import narrow_keys
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page
lazy from unpooled_worker.models.kernels import logs

from .gradients import LOGISTIC, POISSON, SOFTMAX
from .sample import Sample
from .scratch import RowState, Scratch

_ANY_SUM = (-36, 35)  # limbs
_MAX_SPLIT_RUNS, _WEIGHT_BITS = 1 << 15, 30


@kernel("i8 b1 f4[::] f4[:] !f8[:]")
def _losses(loss: int, squared: bool, margins: Any, labels: Any, losses: Any) -> None:
    for row in range(len(labels)):
        x, y = np.float64(margins[0, row]), np.float64(labels[row])
        mean = exp(min(x, 300.0)) if loss == POISSON else 1 / (1 + exp(-x)) if loss == LOGISTIC else x
        if squared:
            losses[row] = (mean - y) ** 2
        elif loss == LOGISTIC:
            losses[row] = max(x, 0.0) - x * y + log_one_plus(exp(-abs(x)))
        elif loss == SOFTMAX:
            total = 0.0
            for margin in margins[:, row]:
                x = max(x, margin)
            for margin in margins[:, row]:
                total += exp(margin - x)
            losses[row] = log(total) + x - margins[int(y), row]
        else:
            losses[row] = math.lgamma(y + 1) + mean - x * y


def _weights(scratch: Scratch, rows: RowState) -> Floats:
    found = scratch.weights(rows, None)
    return found.astype(float) if len(found) else np.ones(len(rows.labels))


def _sum_losses(page: Page, scratch: Scratch, rounds: int, loss: int, squared: bool) -> Fixed:
    """And the weights."""
    losses = np.empty(page.rows)
    with scratch.rows(page) as rows:
        _losses(loss, squared, rows.margins[rounds % 2], rows.labels, losses)
        both = np.append(losses * (weights := _weights(scratch, rows)), weights)
    return sum_powers(both, np.array([0, page.rows]), np.array([1, 2]) * page.rows, limb_range(both), 1)[1]


def _count_scores(
    page: Page, scratch: Scratch, rounds: int, scale: float, firsts: Integers, shift: int, digits: int
) -> Integers:
    """Each class's weight, and the rows."""
    with scratch.rows(page) as rows:
        keys, labels, weights = (
            narrow_keys(rows.margins[rounds % 2, 0]),
            rows.labels > 0,
            _weights(scratch, rows),
        )
    runs = firsts.searchsorted(keys, "right") - 1
    steps = keys - firsts[runs] >> shift
    inside = (runs >= 0) & (steps < digits) & (weights > 0)
    cells, size = 3 * (runs * digits + steps)[inside], 3 * len(firsts) * digits
    sums = np.bincount(cells + labels[inside], np.rint(weights[inside] * scale), size).astype(np.int64)
    return (sums + np.bincount(cells + 2, minlength=size)).reshape(-1, digits, 3)


def _ordered(sample: Sample, pool: Pool, rounds: int, least: int) -> Integers:
    """Each class's weight in runs of scores, which are split while they hold both."""
    scale = most = 1.0
    if sample.scratch.request.weights:
        scale, most = 2.0 ** (_WEIGHT_BITS - sample.weights_top), 2**_WEIGHT_BITS

    def count(firsts: Integers, shift: int, digits: int) -> Integers:
        parts = sample.scan(_count_scores, rounds, scale, firsts, shift, digits)
        return sum(parts, np.zeros((len(firsts), digits, 3), np.int64))

    def mixed(runs: Runs) -> Any:
        pairs = runs.sums[:, :2].prod(axis=1, dtype=float) * (runs.sums[:, 2] >= least)
        return pairs > np.sort(np.append(0, pairs))[-_MAX_SPLIT_RUNS:][0]

    found = refine(pool, count, 1, [sample.rows.count * int(most)] * 3, mixed).sums[:, :2].T
    if not found.any(axis=1).all():
        raise DataError(
            "the rows that are measured on have only one class; take fewer folds, or another metric"
        )
    return found


@np.errstate(all="ignore")
def _area_under_precision(negative: Floats, positive: Floats) -> float:
    """As XGBoost's aucpr, with the runs from the highest score down."""
    before, wrong = positive.cumsum() - positive, negative.cumsum() - negative
    slope, offset = 1 + negative / positive, wrong - negative / positive * before
    bend = np.where(offset != 0, offset / slope * logs(1 + (positive + negative) / (before + wrong)), 0)
    return math.fsum(((positive - bend) / slope)[positive > 0]) / math.fsum(positive)


def measure(metric: str, sample: Sample, pool: Pool, loss: int, rounds: int, least: int) -> float:
    if metric == "aucpr":
        return _area_under_precision(*_ordered(sample, pool, rounds, least)[:, ::-1].astype(float))
    if metric == "auc":  # runs that are left with both classes count as ties
        negative, positive = _ordered(sample, pool, rounds, least).astype(object)
        return ratio(
            (positive * (2 * negative.cumsum() - negative)).sum(), 2 * negative.sum() * positive.sum()
        )
    own = sum(sample.scan(_sum_losses, rounds, loss, metric == "rmse"), Fixed.zeros(2))
    losses, weight = pool.sum_exact(np.zeros(0, np.int64), [own], [_ANY_SUM])[1][0].integers()
    if not weight:
        raise DataError("there is no row to measure on; take fewer folds")
    return math.sqrt(ratio(losses, weight)) if metric == "rmse" else ratio(losses, weight)
