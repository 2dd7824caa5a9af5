"""Statistics of one pooled column in exact fractions, written from their definitions."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np


def present(column):
    return column[~np.isnan(column)]


def exact_sum(values):
    values = present(np.ravel(values))
    if np.isinf(values).any():
        return sum(set(values[np.isinf(values)].tolist()))
    return nearest(sum(map(Fraction, values.tolist())))


def nearest(fraction):
    try:
        return float(fraction)
    except OverflowError:
        return math.inf if fraction > 0 else -math.inf


def exact_moments(values):
    """Of finite values: the mean, the variance and the sum of squares, each rounded once."""
    values = [*map(Fraction, present(np.ravel(values)).tolist())]
    n = len(values)
    mean = sum(values) / n if n else None
    variance = nearest(sum((v - mean) ** 2 for v in values) / (n - 1)) if n > 1 else math.nan
    return nearest(mean) if n else math.nan, variance, nearest(sum(v * v for v in values))


def univar(column, code):
    x = np.sort(present(column))
    if code != 1:
        counts = Counter(x.tolist())
        modes = [value for value, count in counts.items() if count == max(counts.values())]
        return [0] * 14 + [x[-1], max(modes), len(modes)]
    n, mean = len(x), math.fsum(x) / len(x)
    m2, m3, m4 = (math.fsum((x - mean) ** power) / n for power in (2, 3, 4))
    s = math.sqrt(m2 * n / (n - 1))
    edges = np.clip(np.arange(n + 1), n / 4, 3 * n / 4)
    return [
        *(x[0], x[-1], x[-1] - x[0], mean, s * s, s, s / math.sqrt(n), s / mean, m3 / s**3, m4 / s**4 - 3),
        math.sqrt(6 * n * (n - 1) / ((n - 2) * (n + 1) * (n + 3))),
        math.sqrt(24 * n * (n - 1) ** 2 / ((n - 3) * (n - 2) * (n + 3) * (n + 5))),
        *(np.median(x), math.fsum(np.diff(edges) * x) / (n / 2), 0, 0, 0),
    ]


def shards(table, split, parties):
    return np.array_split(table, parties, axis=0 if split == "rows" else 1)
