"""What one pass over column pages tells about each slot. Zeros add nothing to it, stored or not."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.compiled import kernel
from unpooled.exact.fixed import Fixed, limb_range
from unpooled_worker.arrays import Arrays
from unpooled_worker.pages import Page

from .powers import POWERS, Span, power_span, sum_powers

MISSING, NEGATIVE, POSITIVE, PLUS_INFINITE, MINUS_INFINITE = range(5)


@kernel("f8[:] i8[:] !i8[::] !f8[::] !f8[:]")
def _tally(values: Any, starts: Any, counts: Any, ends: Any, sizes: Any) -> None:
    smallest, largest = np.inf, 0.0
    for slot in range(len(starts) - 1):
        missing = negative = positive = up = down = 0
        low = next_low = np.inf
        high = next_high = -np.inf
        for value in values[starts[slot] : starts[slot + 1]]:
            negative += value < 0
            positive += value > 0
            size = abs(value)
            if not smallest <= size <= largest:
                missing += value != value
                up += value == np.inf
                down += value == -np.inf
                if 0 < size < np.inf:
                    smallest, largest = min(smallest, size), max(largest, size)
            if value < next_low and value != 0:
                low, next_low = min(low, value), max(low, value)
            if value > next_high and value != 0:
                high, next_high = max(high, value), min(high, value)
        for row, count in enumerate((missing, negative, positive, up, down)):
            counts[row, slot] = count
        for row, end in enumerate((low, next_low, -high, -next_high)):
            ends[row, slot] = end
    sizes[0], sizes[1] = min(smallest, largest), largest


@dataclass(frozen=True)
class Summary:
    counts: NDArray[np.int64]  # (5, slots), by the constants above
    ends: NDArray[np.float64]  # (4, slots): the two least of x, then the two least of -x; inf for none
    powers: list[Fixed]  # the sums of |x|, x, x², x³ and x⁴ over the finite values
    span: Span  # the limbs that those values lie in

    @classmethod
    def of(cls, page: Page) -> Self:
        slots = len(page.starts) - 1
        counts, ends, sizes = np.empty((5, slots), np.int64), np.empty((4, slots)), np.empty(2)
        _tally(page.values, page.starts, counts, ends, sizes)
        span = limb_range(sizes)
        return cls(counts, ends, sum_powers(page.values, page.starts[:-1], page.starts[1:], span, 4), span)

    @classmethod
    def empty(cls) -> Self:
        return cls.of(Page(0, 0, {"values": np.zeros((0, 0))}))

    def take(self, slots: NDArray[np.int64], highest: int = 4) -> Summary:
        """These slots, and powers up to `highest`. One that is negative, or past the last, is empty."""
        there = (slots >= 0) & (slots < self.counts.shape[1])

        def taken(array: NDArray[Any], empty: float) -> NDArray[Any]:
            if there.all():
                return array.take(slots, axis=1)
            result = np.full((len(array), len(slots)), empty, array.dtype)
            result[:, there] = array[:, slots[there]]
            return result

        powers = [Fixed(taken(power.limbs, 0), power.low) for power in self.powers[: highest + bool(highest)]]
        return Summary(taken(self.counts, 0), taken(self.ends, np.inf), powers, self.span)

    def __add__(self, other: Summary) -> Summary:
        slots = np.arange(max(self.counts.shape[1], other.counts.shape[1]))
        one, two = (
            part if part.counts.shape[1] == len(slots) else part.take(slots) for part in (self, other)
        )
        both = np.concatenate([part.ends.reshape(2, 2, len(slots)) for part in (one, two)], axis=1)
        return Summary(
            one.counts + two.counts,
            np.sort(both, axis=1)[:, :2].reshape(4, len(slots)),
            [a + b for a, b in zip(one.powers, two.powers, strict=True)],
            (min(one.span[0], two.span[0]), max(one.span[1], two.span[1])),
        )

    def arrays(self) -> Arrays:
        powers = {f"power{which}": power.carried().limbs for which, power in enumerate(self.powers)}
        return {"counts": self.counts, "ends": self.ends, "span": np.array(self.span), **powers}

    @classmethod
    def stored_in(cls, page: Page) -> Self:
        """A copy, since it is kept and the page's file is not checked again."""
        arrays = page.arrays
        low, high = arrays["span"].tolist()
        powers = [
            Fixed(arrays[f"power{which}"].copy(), power_span((low, high), power)[0])
            for which, power in enumerate(POWERS)
        ]
        return cls(arrays["counts"].copy(), arrays["ends"].copy(), powers, (low, high))
