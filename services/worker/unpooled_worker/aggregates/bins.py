"""Edges for a histogram, and the pooled counts between them."""

import math

import numpy as np

from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.pages import Page

from .profile import Profile

_BINS = 12  # about so many, where the edges are round numbers


def round_edges(low: float, high: float, whole: bool) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from one at or below `low` to one above `high`.

    With `whole`, they are whole numbers.
    """
    wide = max(high / _BINS - low / _BINS, abs(low) * 1e-14, 1e-300 if high > low else 1)
    wide = max(wide, 1) if whole else wide
    power = int(f"{wide:e}".partition("e")[2])
    unit = next(unit for unit in (1, 2, 5, 10) if float(f"{unit}e{power}") >= wide * 0.999)
    step = float(f"{unit}e{power}")
    around = range(math.floor(low / step) - 1, math.floor(high / step) + 3)
    edges = [float(f"{unit * multiple}e{power}") for multiple in around]
    return edges[sum(edge <= low for edge in edges) - 1 : sum(edge <= high for edge in edges) + 1]


def _below(page: Page, slots: Integers, edges: list[Floats]) -> Integers:
    runs = zip(*page.bounds(slots), edges, strict=True)
    return np.concatenate([page.values[begin:end].searchsorted(its) for begin, end, its in runs])


def count_below(profile: Profile, edges: list[Floats]) -> list[Integers]:
    """For each run, the pooled number of values below each of its edges."""
    zeros = np.concatenate([(its > 0) * own for its, own in zip(edges, profile.own_zeros, strict=True)])
    own = sum(profile.values.scan(_below, np.arange(len(edges)), edges), zeros)
    return np.split(profile.pool.sum(own), np.cumsum([*map(len, edges)])[:-1])


def inclusive(edges: Floats) -> Floats:
    """As in numpy, the last bin holds its upper edge too."""
    return np.append(edges[:-1], np.nextafter(edges[-1:], np.inf))


def filled(below: Integers, total: int, least: int) -> list[int]:
    """The edges to keep, so that each bin has `least` rows."""
    kept: list[int] = []
    for at, count in enumerate(below.tolist()):
        if min(count - (below[kept[-1]] if kept else 0), total - count) >= max(least, 1):
            kept.append(at)
    return kept
