"""1, 2 and 5 times each power of ten, and their multiples as the doubles that print short."""

import numpy as np

from unpooled_worker.arrays import Floats, Integers

_POWERS, _UNITS = np.arange(-300, 301).repeat(3), np.tile([1, 2, 5], 601)
_TENS = np.array([float(f"1e{abs(power)}") for power in _POWERS])
ROUND_STEPS = np.array([float(f"{unit}e{power}") for unit, power in zip(_UNITS, _POWERS, strict=True)])


def step_place(least: Floats) -> Integers:
    return np.asarray(ROUND_STEPS.searchsorted(least).clip(max=len(ROUND_STEPS) - 1))


def multiples(counts: Floats, places: Integers) -> Floats:
    units = counts * _UNITS[places]
    return np.asarray(np.where(_POWERS[places] < 0, units / _TENS[places], units * _TENS[places]) + 0.0)
