"""Metrics of the pooled validation rows."""

import math
from typing import Any

import numpy as np

from unpooled.exact.fixed import LIMB_BITS, Fixed, limb_range, ratio
from unpooled.exact.pool import Pool
from unpooled_worker.aggregates.elementary import exp, log, log_one_plus
from unpooled_worker.aggregates.powers import sum_powers
from unpooled_worker.aggregates.search import Runs, refine
from unpooled_worker.aggregates.sorted_scan import narrow_keys
from unpooled_worker.arrays import Integers
from unpooled_worker.compiled import kernel
from unpooled_worker.pages import Page

from .gradients import LOGISTIC, POISSON, SOFTMAX
from .sample import Sample
from .scratch import Scratch

_ANY_SUM = (-36, 35)  # limbs
_MAX_SPLIT_RUNS = 1 << 15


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


def _sum_losses(page: Page, scratch: Scratch, rounds: int, loss: int, squared: bool) -> Fixed:
    losses = np.empty(page.rows)
    with scratch.rows(page) as rows:
        _losses(loss, squared, rows.margins[rounds % 2], rows.labels, losses)
    return sum_powers(losses, np.array([0]), np.array([page.rows]), limb_range(losses), 1)[1]


def _count_scores(
    page: Page, scratch: Scratch, rounds: int, firsts: Integers, shift: int, digits: int
) -> Integers:
    with scratch.rows(page) as rows:
        keys, labels = narrow_keys(rows.margins[rounds % 2, 0]), rows.labels.astype(np.int64)
    runs = firsts.searchsorted(keys, "right") - 1
    steps = keys - firsts[runs] >> shift
    cells = (2 * (runs * digits + steps) + labels)[(runs >= 0) & (steps < digits)]
    return np.bincount(cells, minlength=2 * len(firsts) * digits).reshape(-1, digits, 2)


def _auc(sample: Sample, pool: Pool, rounds: int, least: int) -> float:
    """Runs of scores are split while they hold both classes. Those left with both count as ties."""

    def count(firsts: Integers, shift: int, digits: int) -> Integers:
        parts = sample.scan(_count_scores, rounds, firsts, shift, digits)
        return sum(parts, np.zeros((len(firsts), digits, 2), np.int64))

    def mixed(runs: Runs) -> Any:
        pairs = runs.sums.prod(axis=1, dtype=float) * (runs.sums.sum(axis=1) >= least)
        return pairs > np.sort(np.append(0, pairs))[-_MAX_SPLIT_RUNS:][0]

    negative, positive = refine(pool, count, 1, [sample.rows.count] * 2, mixed).sums.T.astype(object)
    wins = (positive * (2 * negative.cumsum() - negative)).sum()
    return ratio(wins, 2 * negative.sum() * positive.sum())


def measure(metric: str, sample: Sample, pool: Pool, loss: int, rounds: int, least: int) -> float:
    if metric == "auc":
        return _auc(sample, pool, rounds, least)
    own = sum(sample.scan(_sum_losses, rounds, loss, metric == "rmse"), Fixed.zeros(1))
    _, (total,) = pool.sum_exact(np.zeros(0, np.int64), [own], [_ANY_SUM])
    mean = ratio(total.integers()[0], sample.rows.count, LIMB_BITS * total.low)
    return math.sqrt(mean) if metric == "rmse" else mean
