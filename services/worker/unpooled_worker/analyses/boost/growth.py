"""Growing one round's trees. Each level of all of them takes one pooled sum, where memory allows."""

import numpy as np

from unpooled.analyses.boost import Boost
from unpooled.exact.pool import MaskedPool
from unpooled_worker.arrays import Integers

from .constraints import Leeway
from .forest import Forest
from .gradients import Scale
from .packing import pool_histograms
from .plan import Plan
from .room import lanes, nodes_at_once
from .sample import Sample
from .scan import accumulate
from .splits import Splits, Terms, best_splits

_NOTHING = np.zeros(0, np.int64)


class Growth:
    """`counts` has the pooled rows in each cell."""

    def __init__(
        self,
        request: Boost,
        plan: Plan,
        pool: MaskedPool,
        sample: Sample,
        counts: Integers,
        scale: Scale,
        rounds: int,
    ) -> None:
        self._request, self._plan, self._pool, self._sample = request, plan, pool, sample
        self._counts, self._scale, self._rounds = counts, scale, rounds
        self._bins, self._lanes = sample.index.bins, lanes(plan)
        self._terms = Terms(
            float(np.ldexp(1.0, scale.units[0])),
            float(np.ldexp(1.0, scale.units[1])),
            request.reg_lambda,
            request.reg_alpha,
            request.delta_step or np.inf,
            request.min_child_weight,
            request.gamma,
            plan.least,
            request.max_cat_to_onehot,
            request.max_cat_threshold,
        )
        self.forest = Forest.of_roots(sample.scratch.classes, int(self._bins.sizes.max()))
        self._at_once = nodes_at_once(request, plan, len(counts))

    def start(self, exponents: Integers) -> Integers:
        """Pools the first roots' histograms and, in the same round, the exponents that say if they hold."""
        self._first, pooled = self._of_roots(self.forest.trees[: self._at_once], exponents)
        return pooled

    def finish(self) -> Forest:
        trees = self.forest.trees
        for at in range(0, len(trees), self._at_once):
            roots = trees[at : at + self._at_once]
            histograms = self._of_roots(roots, _NOTHING)[0] if at else self._first
            leeway = Leeway.of_roots(len(roots), self._plan.meetings)
            self.forest.weigh(roots, histograms[:, -1], leeway.bounds, self._terms)
            self._expand(roots, histograms, leeway, 1)
        return self.forest

    def _of_roots(self, roots: Integers, extra: Integers) -> tuple[Integers, Integers]:
        # Sampling by tree alone: a feature that it leaves out is never sent.
        used = self.forest.sample(roots, len(self._bins.sizes), self._request, self._rounds, by_tree=True)
        rows = self._counts * np.pad(
            used.repeat(self._bins.sizes, axis=1), [(0, 0), (0, 1)], constant_values=1
        )
        bounds = np.stack([rows, rows << self._scale.bits[1], rows][: self._lanes], axis=2)
        histograms = np.empty_like(bounds)
        return histograms, self._fill(histograms, roots, bounds, np.arange(len(roots)), extra)

    def _fill(
        self, histograms: Integers, nodes: Integers, bounds: Integers, parents: Integers, extra: Integers
    ) -> Integers:
        """With the nodes' pooled sums. Returns the pooled `extra`."""
        routes, trees = self.forest.routes(self._sample.index), self.forest.trees[nodes]
        histograms[:] = 0
        into = histograms if self._sample.in_turn else self._lanes
        for part in self._sample.scan(accumulate, routes, nodes, trees, into):
            if part is not histograms:
                histograms += part
        return pool_histograms(
            self._pool, histograms, bounds, parents, self._counts, self._scale.bits[0], extra
        )

    def _expand(self, nodes: Integers, histograms: Integers, leeway: Leeway, depth: int) -> None:
        allowed = self.forest.sample(nodes, len(self._bins.sizes), self._request, self._rounds)
        allowed, directions = allowed & leeway.allowed(self._plan.meetings), self._plan.directions
        splits = best_splits(histograms, self._bins, allowed, leeway.bounds, directions, self._terms)
        splitting = np.flatnonzero(splits.features >= 0)
        for at in range(0, len(splitting), self._at_once):
            parents = splitting[at : at + self._at_once]
            chosen = Splits(*(part[parents] for part in splits))  # type: ignore[arg-type]
            children = self.forest.split(
                nodes[parents], chosen, self._bins.sizes, leeway.bounds[parents], self._terms
            )
            if depth == self._request.max_depth:
                continue
            # Only the lighter child is added up. Its sibling is what that leaves of the parent.
            swapped = chosen.sums[:, 1, -1] < chosen.sums[:, 0, -1]
            light, heavy = np.where(swapped[:, None], children[:, ::-1], children).T
            both = np.empty((2, len(parents), *histograms.shape[1:]), np.int64)
            self._fill(both[0], light, histograms, parents, _NOTHING)
            for parent, own, sibling in zip(parents, *both, strict=True):
                np.subtract(histograms[parent], own, out=sibling)
            below = leeway.take(parents).split(
                chosen.features, directions[chosen.features], self.forest.weights[children]
            )
            order = np.append(light, heavy)
            self._expand(
                order, both.reshape(-1, *both.shape[2:]), below.take(order - children[0, 0]), depth + 1
            )
