"""What monotone and interaction constraints leave to each node, by XGBoost's rules."""

from typing import NamedTuple, Self

import numpy as np

from unpooled_worker.arrays import Flags, Floats, Integers


class Leeway(NamedTuple):
    """By node."""

    bounds: Floats  # of its weight
    used: Flags  # the features on the way to it

    @classmethod
    def of_roots(cls, count: int, meetings: Flags) -> Self:
        return cls(
            np.tile([-np.inf, np.inf], (count, 1)),
            np.zeros((count, meetings.shape[1] * bool(len(meetings))), np.bool_),
        )

    def take(self, nodes: Integers) -> Leeway:
        return Leeway(self.bounds[nodes], self.used[nodes])

    def allowed(self, meetings: Flags) -> Flags | bool:
        if not len(meetings):
            return True
        return np.asarray(~(self.used @ ~meetings.T) @ meetings | self.used | ~self.used.any(axis=1)[:, None])

    def split(self, features: Integers, directions: Integers, weights: Floats) -> Leeway:
        """For each node's left and right child, which have these weights."""
        bounds, middles = self.bounds[:, None].repeat(2, axis=1), weights.sum(axis=1) / 2
        for side, sign in enumerate((1, -1)):
            for end, direction in enumerate((-sign, sign)):
                bounds[directions == direction, side, end] = middles[directions == direction]
        used = self.used | (np.arange(self.used.shape[1]) == features[:, None])
        return Leeway(bounds.reshape(-1, 2), used.repeat(2, axis=0))
