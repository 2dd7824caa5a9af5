"""Takes rows down a model's trees."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import inline, kernel
from unpooled.exact.elementary import exp

_RUN = 256  # rows, whose values stay in the processor's cache


@inline
def goes_right(value: float, node: int, links: Any, conditions: Any, sides: Any) -> bool:
    if links[node, 4]:
        return bool(sides[links[node, 3] + int(value)] if 0 <= value < links[node, 4] else links[node, 2])
    return bool(np.float32(value) >= conditions[node] if value == value else links[node, 2])


@kernel("f8[::] i8[:] i4[::] f4[:] b1[:] !f4[::]")
def _add_trees(values: Any, starts: Any, links: Any, conditions: Any, sides: Any, margins: Any) -> None:
    """A level for all of a run's rows at a time, so that no step waits on the one before."""
    nodes = np.empty(_RUN, np.int32)
    for first in range(0, values.shape[1], _RUN):
        count = min(_RUN, values.shape[1] - first)
        for tree in range(len(starts) - 1):
            nodes[:], moved = starts[tree], True
            while moved:
                moved = False
                for at in range(count):
                    node = nodes[at]
                    if links[node, 0] >= 0:
                        right = goes_right(values[links[node, 0], first + at], node, links, conditions, sides)
                        nodes[at], moved = links[node, 1] + right, True
            for at in range(count):
                margins[tree % len(margins), first + at] += conditions[nodes[at]]


@kernel("f8[:] !f8[:]")
def _exponentials(values: Any, out: Any) -> None:
    for at in range(len(values)):
        out[at] = exp(values[at])


def exponentials(values: NDArray[Any]) -> NDArray[np.float64]:
    """With the same bits on any machine."""
    _exponentials(np.ascontiguousarray(values, float).ravel(), (out := np.empty(values.shape)).reshape(-1))
    return out


class Walk(NamedTuple):
    starts: NDArray[np.int64]  # of the trees
    # By node: its feature, its left child, whether a gap goes right, its place in `sides`, and its
    # categories.
    links: NDArray[np.int32]
    conditions: NDArray[np.float32]
    sides: NDArray[np.bool_]
    groups: int

    @classmethod
    def of(
        cls,
        nodes: NDArray[np.float32],
        starts: NDArray[np.int64],
        sets: list[list[int]],
        sizes: Any,
        groups: int,
    ) -> Self:
        """`sizes` has each feature's number of categories."""
        features, trees = nodes[:, 0].astype(np.int64), np.arange(len(starts) - 1).repeat(np.diff(starts))
        sizes = np.append(sizes, 0)[features]
        offsets, sides = np.cumsum(sizes) - sizes, np.zeros(sizes.sum(), np.bool_)
        for offset, chosen in zip(offsets[sizes > 0].tolist(), sets, strict=True):
            sides[offset:][chosen] = True
        left = 2 * np.cumsum(features >= 0) - 1 + trees
        links = np.column_stack([features, left, nodes[:, 2] == 0, offsets, sizes]).astype(np.int32)
        return cls(starts, links, nodes[:, 1].copy(), sides, groups)

    def margins(self, values: NDArray[np.float64], start: Any) -> NDArray[np.float32]:
        margins = np.full((self.groups, values.shape[1]), start, np.float32)
        _add_trees(np.ascontiguousarray(values), *self[:4], margins)
        return margins
