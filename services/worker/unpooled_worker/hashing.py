"""Numbers that look random, and are the same at every party. They keep no secret."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def hashed(*parts: Any) -> NDArray[np.uint64]:
    """SplitMix64's finaliser over each part in turn; numpy's generators may change between releases."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64, copy=False) + 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> shift) * factor
    return state
