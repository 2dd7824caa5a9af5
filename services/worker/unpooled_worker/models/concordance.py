"""Harrell's concordance of a Cox model, and its error by the infinitesimal jackknife, as R has them."""

import math
from typing import Any

import numpy as np

from unpooled.compiled import kernel
from unpooled_worker.aggregates.binned import binned_sums
from unpooled_worker.aggregates.distinct import distinct_items
from unpooled_worker.arrays import Floats, Integers

from .cox import PartialLikelihood, by_group

_WEIGHT_BITS = 32  # whole weights add up alike in any order


@kernel("i8[::] i8[::] i8 !i8[::]")
def _sweep(points: Any, queries: Any, size: int, found: Any) -> None:
    """For each query, the weight of the points before its place: lower ranks less higher, and in all.

    Both are in the order of their places. A Fenwick tree holds the points so far by rank.
    """
    tree, equal, at, total = np.zeros(size + 1, np.int64), np.zeros(size, np.int64), 0, 0
    for query in range(queries.shape[1]):
        while at < points.shape[1] and points[0, at] < queries[0, query]:
            node, weight = points[1, at] + 1, points[2, at]
            equal[node - 1] += weight
            at, total = at + 1, total + weight
            while node <= size:
                tree[node] += weight
                node += node & -node
        node, lower = queries[1, query], 0
        while node:
            lower += tree[node]
            node -= node & -node
        found[0, query], found[1, query] = 2 * lower + equal[queries[1, query]] - total, total


def _before(points: list[Integers], queries: list[Integers], size: int) -> Integers:
    order, own = np.argsort(points[0]), np.argsort(queries[0])
    found = np.empty((2, len(own)), np.int64)
    _sweep(np.array([p[order] for p in points]), np.array([q[own] for q in queries]), size, found)
    found[:, own] = found.copy()
    return found


def _pairs(every: Integers, own: Integers) -> Floats:
    """For each own row, the weight of its pairs: the concordant less the discordant, and all.

    A row has a start, an end, a risk and a weight. Events end at even places, and the rest at odd ones.
    """
    risks, ranks = np.unique(every[2].view(np.float64), return_inverse=True)
    (starts, ends, _, weights), rank = every, risks.searchsorted(own[2].view(np.float64))
    ended, mine, size = ends % 2 == 0, own[1] % 2 == 0, len(risks)
    found = np.zeros((2, own.shape[1]), np.int64)
    found[:, mine] = _before(
        [np.append(starts, ends), np.tile(ranks, 2), np.append(weights, -weights)],
        [own[1, mine] + 1, rank[mine]],
        size,
    )
    events = [ends[ended], ranks[ended], weights[ended]]
    since, until = np.split(_before(events, [own[:2].ravel(), np.tile(rank, 2)], size), 2, axis=1)
    return np.asarray((found + (until - since) * [[-1], [1]]) * (own[3] / 4.0**_WEIGHT_BITS))


def concordance(model: PartialLikelihood) -> tuple[float, float]:
    """Unless the party is a stratum, the parties pool their counts at each time and risk."""
    rows, table, (entry, exit_, event) = model.rows, model.design.rows.table, model.rows.spells
    risks = np.concatenate([np.zeros(0), *(eta for eta, _ in model.fitted.point.hazards.risks)])
    whole = np.rint(rows.weights * 2.0**_WEIGHT_BITS).astype(np.int64)
    every = own = np.array([2 * entry + 1, 2 * exit_ + ~event, (risks + 0.0).view(np.int64), whole])
    if not rows.by_party:
        # Of the starts and the weights, only what differs between rows is sent.
        sent = [2, *[0] * rows.sets.late, *[3] * bool(model.design.matrix.weights)]
        count, ones = model.design.rows.count, np.ones(len(whole), np.int64)
        ends, words, counts = distinct_items(table.pool, own[1], own[sent], ones, count, count)
        starts = 2 * rows.sets.starts[rows.sets.slot_strata[ends // 2]] + 1
        every = np.array([starts, ends, 0 * ends, 0 * ends + int(2**_WEIGHT_BITS / model.weight)])
        every[sent] = words
        every[3] *= counts
    pairs = _pairs(every, own)
    apart, total = binned_sums(table.pool, pairs)[:, 0].tolist()
    if not total:
        return math.nan, math.nan
    moves = (pairs[:1] - apart / total * pairs[1:]) / total
    squares = np.square(by_group(rows.groups, moves) if model.clusters else moves)
    return (1 + apart / total) / 2, math.sqrt(binned_sums(table.pool, squares).item())
