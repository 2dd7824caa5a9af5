"""One round's trees, a tree for each class, as they grow and as they are released."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.boost import Boost
from unpooled.protocol.errors import DataError
from unpooled_worker.aggregates.sorted_scan import LARGEST_FLOAT32
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.hashing import hashed

from .bins import Index
from .gradients import DIVERGED
from .scan import Routes
from .splits import Splits, Terms, weights_of

_LARGEST_LEAF = 1e32  # the sum over the most trees is still a float32


@dataclass
class Forest:
    """Node k is the root of tree k. A path is 1 for a root, and 2p and 2p + 1 for the children of p."""

    trees: Integers
    paths: Integers
    links: NDArray[np.uint32]  # as in Routes
    sides: NDArray[np.uint8]
    gains: Floats
    weights: Floats
    covers: Floats

    @classmethod
    def of_roots(cls, count: int, widest: int) -> Self:
        trees, links = np.arange(count), np.zeros((count, 3), np.uint32)
        links[:, 2] = trees
        return cls(trees, np.ones_like(trees), links, np.zeros(widest, np.uint8), *np.zeros((3, count)))

    def weigh(self, nodes: Integers, sums: Integers, bounds: Floats, terms: Terms) -> None:
        self.weights[nodes], self.covers[nodes] = (
            weights_of(sums, bounds, terms),
            sums[:, 1] * terms.hessian_unit,
        )

    def split(
        self, nodes: Integers, splits: Splits, sizes: Integers, bounds: Floats, terms: Terms
    ) -> Integers:
        """Returns each node's two children."""
        children, sizes = len(self.trees) + np.arange(2 * len(nodes)), sizes[splits.features]
        offsets = len(self.sides) + sizes.cumsum() - sizes
        self.links[nodes] = np.array([splits.features, offsets, children[::2]]).T
        self.gains[nodes] = splits.gains
        links, blank = np.zeros((len(children), 3), np.uint32), np.zeros(len(children))
        links[:, 2] = children
        more = {
            "sides": splits.sides[np.arange(splits.sides.shape[1]) < sizes[:, None]],
            "trees": self.trees[nodes].repeat(2),
            "paths": 2 * self.paths[nodes].repeat(2) + (children - children[0]) % 2,
            "links": links,
            **dict.fromkeys(("gains", "weights", "covers"), blank),
        }
        for name, array in more.items():
            setattr(self, name, np.concatenate([getattr(self, name), array]))
        self.weigh(children, splits.sums.reshape(len(children), -1), bounds.repeat(2, axis=0), terms)
        return children.reshape(-1, 2)

    @property
    def depth(self) -> int:
        return int(self.paths.max()).bit_length() - 1

    def routes(self, index: Index) -> Routes:
        return Routes(self.links.copy(), self.sides, index.bins.starts, index.zeros)

    def leaves(self, learning_rate: float) -> NDArray[np.float32]:
        if np.abs(self.weights).max() * learning_rate > _LARGEST_LEAF:
            raise DataError(DIVERGED)
        return (self.weights * learning_rate).astype(np.float32)

    def released(self, index: Index, learning_rate: float) -> tuple[Floats, list[list[int]]]:
        """The nodes as `Ensemble` has them, and the categories that each categorical split sends right."""
        bins, order = index.bins, np.lexsort((self.paths, self.trees))
        leaves = self.leaves(learning_rate)[order]
        nodes = np.array(
            [np.full(len(order), -1), leaves, 0 * leaves, leaves, 0 * leaves, self.covers[order]]
        ).T
        splits = np.flatnonzero(self.links[order, 2] != order)
        features, offsets, _ = self.links[own := order[splits]].astype(np.int64).T
        categorical = bins.categorical[features]
        # With no bin on the left, a split only sets missing values apart.
        rights = np.flatnonzero(self.sides)
        left = np.where(categorical, 0, rights[rights.searchsorted(offsets)] - offsets)
        thresholds = np.where(categorical, 0, -LARGEST_FLOAT32)
        thresholds[left > 0] = bins.cuts[(bins.cut_starts[features] + left - 1)[left > 0]]
        default_left = self.sides[offsets + index.missing[features]] == 0
        gains = self.gains[own].clip(max=LARGEST_FLOAT32)  # they are only reported
        nodes[splits, :5] = np.array([features, thresholds, default_left, self.weights[own], gains]).T
        ends = offsets + bins.sizes[features] - 1
        runs = zip(offsets[categorical], ends[categorical], strict=True)
        return nodes, [np.flatnonzero(self.sides[start:end]).tolist() for start, end in runs]

    def sample(
        self, nodes: Integers, features: int, request: Boost, rounds: int, by_tree: bool = False
    ) -> NDArray[np.bool_]:
        """The features that these nodes, of one depth, may split on. Hashes make it free of their order."""
        allowed, paths = np.ones((len(nodes), features), np.bool_), self.paths[nodes]
        draws = (
            (request.colsample_bytree, 0 * paths),
            (request.colsample_bylevel, 0 * paths - int(paths[0]).bit_length()),
            (request.colsample_bynode, paths),
        )
        for share, salt in draws[: 1 if by_tree else None]:
            if share < 1:
                lots = hashed(request.seed, rounds, self.trees[nodes, None], salt[:, None], range(features))
                ranks = np.where(allowed, lots >> 1, 1 << 63).argsort(kind="stable").argsort()
                allowed = ranks < max(1, int(np.float32(share) * np.float32(allowed[0].sum())))
        return allowed
