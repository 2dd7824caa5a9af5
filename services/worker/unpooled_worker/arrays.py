"""Names for arrays, and runs: arrays laid end to end, with where each starts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]


def starts_of(sizes: NDArray[Any]) -> Integers:
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=starts[1:])
    return starts


def owners(starts: Integers) -> NDArray[np.int32]:
    """For each value, the run that it lies in."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
