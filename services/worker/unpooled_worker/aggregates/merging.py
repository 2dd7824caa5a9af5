"""Merges neighbouring cells into bins that are large enough.

Counts go by side, such as an outcome, and cell.
"""

from dataclasses import dataclass, replace

import numpy as np

from unpooled_worker.arrays import Flags, Integers


@dataclass(frozen=True)
class Merging:
    bins: int  # to aim for
    least: int  # on each side of a bin
    empty_sides: bool = False  # are allowed too
    rows: int = 1  # on both sides together

    def sound(self, counts: Integers) -> Flags:
        sides = (counts >= self.least) | (counts == 0) & self.empty_sides
        return np.asarray(sides.all(axis=0) & (counts.sum(axis=0) >= self.rows))

    def starts(self, counts: Integers, shared_out: Integers, direction: int = 0) -> Integers:
        """The first cell of each bin. They begin as the quantiles of `shared_out`.

        With a direction, the second side's share then only rises or only falls.
        """
        below = np.append(0, np.cumsum(shared_out))
        targets = below[-1] * np.arange(1, self.bins) / self.bins
        after = below.searchsorted(targets, "right").clip(max=len(below) - 1)
        nearest = after - (targets - below[after - 1] < below[after] - targets)
        # A cell that holds several quantiles, as 0 often does, gets a bin of its own.
        crowded = np.flatnonzero(shared_out * self.bins > below[-1])
        starts = np.unique([0, *nearest, *crowded, *crowded + 1])
        starts = (
            np.arange(len(shared_out)) if len(shared_out) <= self.bins else starts[starts < len(shared_out)]
        )
        while len(starts) > 1:
            sums = np.add.reduceat(counts, starts, axis=1)
            sizes = sums.sum(axis=0)
            if len(small := np.flatnonzero(~self.sound(sums))):
                at = small[sizes[small].argmin()]
                around = np.concatenate([[np.inf], sizes, [np.inf]])
                starts = np.delete(starts, at + (around[at + 2] < around[at]))
            elif (rises := np.diff(sums[1] / sizes) * direction).min() < 0:
                starts = np.delete(starts, rises.argmin() + 1)
            else:
                break
        return starts

    def assigned(self, counts: Integers, shared_out: Integers, direction: int = 0) -> Integers:
        """Each cell's bin.

        The last cell is for missing values, and joins the most average bin if it cannot be one.
        """
        if counts.shape[1] == 1:
            return np.zeros(1, np.int64)
        starts = self.starts(counts[:, :-1], shared_out[:-1], direction)
        sums = np.add.reduceat(counts[:, :-1], starts, axis=1)
        own = starts.searchsorted(np.arange(counts.shape[1] - 1), "right") - 1
        if (
            self.sound(sums).all()
            and replace(self, rows=1 if self.least else self.rows).sound(counts[:, -1:]).all()
        ):
            return np.append(own, len(starts))
        average = np.abs(sums[1] / sums.sum(axis=0).clip(1) - sums[1].sum() / max(sums.sum(), 1)).argmin()
        sums[:, average] += counts[:, -1]
        return np.append(own, average) * self.sound(sums).all()
