"""Each node's best split, by XGBoost's gain and in its order of trying, from a pooled histogram."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import inline, kernel
from unpooled_worker.arrays import Floats, Integers

from .bins import FeatureBins

_LEAST_GAIN = 1e-6


class Terms(NamedTuple):
    gradient_unit: float
    hessian_unit: float
    reg_lambda: float
    reg_alpha: float
    max_delta_step: float  # inf for none
    min_child_weight: float
    gamma: float
    least_rows: float
    max_cat_to_onehot: float
    max_cat_threshold: float
    # Under monotone constraints, of the node and the feature in hand:
    low: float = -np.inf
    high: float = np.inf
    direction: float = 0.0


class Splits(NamedTuple):
    features: Integers  # -1 for a node that stays a leaf
    gains: Floats
    sides: NDArray[np.uint8]  # (nodes, bins): 1 for each bin that goes right
    sums: Integers  # (nodes, 2, lanes): the children's


@inline
def _weight(gradient: float, hessian: float, terms: Terms) -> float:
    if hessian == 0 or hessian * terms.hessian_unit < terms.min_child_weight:
        return 0.0
    pull = max(abs(gradient * terms.gradient_unit) - terms.reg_alpha, 0.0)
    size = min(pull / (hessian * terms.hessian_unit + terms.reg_lambda), terms.max_delta_step)
    return min(max(-size if gradient > 0 else size, terms.low), terms.high)


@inline
def _score(gradient: float, hessian: float, terms: Terms) -> float:
    pull = max(abs(gradient * terms.gradient_unit) - terms.reg_alpha, 0.0)
    stiffness = hessian * terms.hessian_unit + terms.reg_lambda
    size = min(pull / stiffness, terms.max_delta_step)
    return size * (2 * pull - stiffness * size)


@inline
def _score_at(weight: float, gradient: float, hessian: float, terms: Terms) -> float:
    stiffness = hessian * terms.hessian_unit + terms.reg_lambda
    return -weight * (2 * gradient * terms.gradient_unit + stiffness * weight) - 2 * terms.reg_alpha * abs(
        weight
    )


@inline
def _is_bounded(terms: Terms) -> bool:
    return terms.low > -np.inf or terms.high < np.inf


@inline
def _try(cells: Any, total: Any, order: Any, side: int, best: float, terms: Terms, work: Any) -> float:
    """Tries sending the first few cells of `order` to one side. What beats `best` is put in the sides."""
    sides, gradients, hessians, scores = work
    gradient = hessian = rows = taken = 0
    for at in range(len(order)):
        cell = np.uint64(order[at])
        gradient, hessian = gradient + cells[cell, 0], hessian + cells[cell, 1]
        gradients[at], hessians[at] = gradient, hessian
        if len(total) > 2:
            rows += cells[cell, 2]
            hessians[at] *= min(rows, total[2] - rows) >= terms.least_rows
    # A loop of its own, which the compiler can turn into vector code.
    all_gradient, all_hessian = float(total[0]), float(total[1])
    lightest = max(terms.min_child_weight / terms.hessian_unit, 1.0)
    for at in range(len(order)):
        score = _score(gradients[at], hessians[at], terms)
        score += _score(all_gradient - gradients[at], all_hessian - hessians[at], terms)
        scores[at] = score if min(hessians[at], all_hessian - hessians[at]) >= lightest else -np.inf
    for at in range(len(order) * (_is_bounded(terms) or terms.direction != 0)):
        if scores[at] > best:  # a constraint can only lower it
            rest = all_gradient - gradients[at], all_hessian - hessians[at]
            own, other = _weight(gradients[at], hessians[at], terms), _weight(rest[0], rest[1], terms)
            score = _score_at(own, gradients[at], hessians[at], terms) + _score_at(
                other, rest[0], rest[1], terms
            )
            scores[at] = score if (other - own) * (1 - 2 * side) * terms.direction >= 0 else -np.inf
    for at in range(len(order)):
        if scores[at] > best:
            best, taken = scores[at], at + 1
    if taken:
        sides[:] = 1 - side
        for cell in order[:taken]:
            sides[cell] = side
    return best


@inline
def _try_categories(cells: Any, total: Any, steer: bool, best: float, terms: Terms, work: Any) -> float:
    missing = len(cells) - 1
    order, weights, count = np.empty(missing, np.int64), np.zeros(missing), 0
    for category in range(missing):
        if len(total) > 2 and cells[category, 2] < terms.least_rows:
            continue  # it goes with the missing values, since a few rows must not decide their own side
        weight, at = _weight(cells[category, 0], cells[category, 1], terms), count
        while at and weights[at - 1] > weight:  # insertion keeps equal weights in order
            order[at], weights[at], at = order[at - 1], weights[at - 1], at - 1
        order[at], weights[at], count = category, weight, count + 1
    # No split is tried twice with only those few rows, or a few missing values, on the other side.
    if count == missing and count < terms.max_cat_to_onehot:
        for category in range(1 if count == 2 and not steer else count):
            best = _try(cells, total, np.array([category, missing])[: 1 + steer], 1, best, terms, work)
        return best
    most = min(min(int(terms.max_cat_threshold), missing) - 1, count - 1 + steer)
    best = _try(cells, total, order[: max(most, 0)], 1, best, terms, work)
    most = most if steer else min(most, count - 1 - most)
    if most > 0:
        best = _try(cells, total, order[:count][::-1][:most].copy(), 0, best, terms, work)
    return best


@inline
def _terms(t: Any, bounds: Any, direction: float) -> Terms:
    return Terms(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9], bounds[0], bounds[1], direction)


@kernel("i8[:::] i8[:] b1[:] b1[::] f8[::] i8[:] f8[:] !i8[:] !f8[:] !u1[::] !i8[:::]")
def _choose(
    histograms: Any,
    starts: Any,
    categorical: Any,
    allowed: Any,
    bounds: Any,
    directions: Any,
    numbers: Any,
    features: Any,
    gains: Any,
    sides: Any,
    sums: Any,
) -> None:
    widest = sides.shape[1]
    rising, falling = np.arange(widest), np.arange(widest - 1, -1, -1)
    gradients, hessians, scores = np.empty(widest), np.empty(widest), np.empty(widest)
    for node in range(len(histograms)):
        total, own = histograms[node, -1], sides[node]
        work = own, gradients, hessians, scores
        terms, whole = _terms(numbers, bounds[node], 0.0), (float(total[0]), float(total[1]))
        unsplit = (
            _score_at(_weight(whole[0], whole[1], terms), whole[0], whole[1], terms)
            if _is_bounded(terms)
            else _score(whole[0], whole[1], terms)
        )
        best, chosen = unsplit + _LEAST_GAIN, -1
        for feature in range(len(categorical)):
            if not allowed[node, feature]:
                continue
            cells, before = histograms[node, starts[feature] : starts[feature + 1]], best
            count, terms = len(cells) - 1, _terms(numbers, bounds[node], float(directions[feature]))
            # Whether enough values are missing for a side to be learned for them.
            steer = cells[count, len(total) - 1] >= (terms.least_rows if len(total) > 2 else 1)
            if categorical[feature]:
                best = _try_categories(cells, total, steer, best, terms, work)
            else:
                best = _try(cells, total, rising[: count - 1], 0, best, terms, work)
                if steer:
                    best = _try(cells, total, falling[widest - count :], 1, best, terms, work)
            chosen = feature if best > before else chosen
        gains[node] = best - unsplit
        features[node] = chosen if gains[node] >= terms.gamma else -1
        if chosen >= 0:
            for at in range(starts[chosen + 1] - starts[chosen]):
                for lane in range(len(total)):
                    sums[node, own[at], lane] += histograms[node, starts[chosen] + at, lane]


def best_splits(
    histograms: Integers,
    bins: FeatureBins,
    allowed: NDArray[np.bool_],
    bounds: Floats,
    directions: Integers,
    terms: Terms,
) -> Splits:
    nodes, _, lanes = histograms.shape
    splits = Splits(
        np.empty(nodes, np.int64),
        np.empty(nodes),
        np.zeros((nodes, bins.sizes.max()), np.uint8),
        np.zeros((nodes, 2, lanes), np.int64),
    )
    _choose(
        histograms,
        bins.starts,
        bins.categorical,
        allowed,
        bounds,
        directions,
        np.array(terms, float),
        *splits,
    )
    return splits


@kernel("i8[::] f8[::] f8[:] !f8[:]")
def _weigh(sums: Any, bounds: Any, numbers: Any, weights: Any) -> None:
    for node in range(len(sums)):
        weights[node] = _weight(sums[node, 0], sums[node, 1], _terms(numbers, bounds[node], 0.0))


def weights_of(sums: Integers, bounds: Floats, terms: Terms) -> Floats:
    weights = np.empty(len(sums))
    _weigh(np.ascontiguousarray(sums), bounds, np.array(terms, float), weights)
    return weights
