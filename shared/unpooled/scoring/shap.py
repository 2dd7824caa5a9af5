"""SHAP values of trees, as XGBoost's `pred_contribs` has them.

A leaf's part is a product over the features on its path. The Shapley weights of its subsets are an integral
of that product from 0 to 1, which a few points of Gauss's rule give exactly.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import kernel

from .scorers import TreeScorer
from .walking import goes_right

_RUN, _MAX_DEPTH = 256, 32


@kernel("f8[::] i8[:] i4[::] f4[:] b1[:] f8[:] f8[:::] !f8[:::]")
def _add_values(
    values: Any, starts: Any, links: Any, conditions: Any, sides: Any, covers: Any, rules: Any, found: Any
) -> None:
    rows, parents = values.shape[1], np.full(len(links), -1)
    features, shares = np.empty(_MAX_DEPTH, np.int64), np.empty(_MAX_DEPTH)
    follows, product = np.empty((_MAX_DEPTH, rows)), np.empty(rows)
    for tree in range(len(starts) - 1):
        first = starts[tree]
        rights = np.empty((starts[tree + 1] - first, rows), np.bool_)
        for node in range(first, starts[tree + 1]):
            if links[node, 0] >= 0:
                parents[links[node, 1] : links[node, 1] + 2] = node
                for row in range(rows):
                    rights[node - first, row] = goes_right(
                        values[links[node, 0], row], node, links, conditions, sides
                    )
                continue
            count, child = 0, node
            while parents[child] >= 0:
                parent = parents[child]
                features[count], at, right = links[parent, 0], 0, child > links[parent, 1]
                while features[at] != links[parent, 0]:
                    at += 1
                if at == count:
                    shares[at], follows[at], count = 1.0, 1.0, count + 1
                shares[at] *= covers[child] / covers[parent]
                for row in range(rows):
                    follows[at, row] *= rights[parent - first, row] == right
                child = parent
            points = (count + 1) // 2
            for point in range(points):
                t, product[:] = rules[points, 0, point], rules[points, 1, point] * conditions[node]
                for at in range(count):
                    for row in range(rows):
                        product[row] *= shares[at] * (1 - t) + follows[at, row] * t
                for at in range(count):
                    own, off = found[tree % len(found), features[at]], -1 / (1 - t)
                    on = (1 - shares[at]) / (shares[at] * (1 - t) + t) - off
                    for row in range(rows):
                        own[row] += product[row] * (off + on * follows[at, row])


_RULES = np.zeros((_MAX_DEPTH // 2 + 1, 2, _MAX_DEPTH // 2))  # by their number: the points and their weights
for _size in range(1, len(_RULES)):
    _RULES[_size, :, :_size] = np.add(np.polynomial.legendre.leggauss(_size), [[1], [0]]) / 2


def absolute_shap(model: TreeScorer, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """By feature and row, summed over the classes."""
    found, covers = np.empty(values.shape), model.nodes[:, -1].astype(float).clip(1e-300)
    for start in range(0, values.shape[1], _RUN):
        own = np.ascontiguousarray(values[:, start : start + _RUN])
        _add_values(own, *model.walk[:4], covers, _RULES, sums := np.zeros((model.groups, *own.shape)))
        found[:, start : start + _RUN] = np.abs(sums).sum(axis=0)
    return found
