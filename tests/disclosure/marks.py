"""Compares a result under rules with the same under `open`, figure by figure."""

import math
from collections import Counter

import numpy as np

from unpooled.protocol.figures import Rounded, Withheld

LEAST = 11


def dealt(table, parties=3):
    return [table[rank::parties] for rank in range(parties)]


def step_at_least(size):
    """1, 2 or 5 times a power of ten."""
    power = math.floor(math.log10(size))
    return next(step for unit in (1, 2, 5, 10) if (step := float(f"{unit}e{power}")) >= size)


def moment_steps(values, few_levels):
    """Of the mean and of the standard deviation, as docs/policy.md states them."""
    n, std = len(values), np.std(values, ddof=1)
    if not std:
        return 0, 0
    share = math.ceil(np.abs(values - np.mean(values)).max() / (std * math.sqrt(n - 1)) * 100 - 1e-9) / 100
    distance, people = share * math.sqrt(n - 1), 5 if few_levels else 1
    reach = distance + 1 / distance if few_levels else distance
    moves = std * reach / n, std * (1 - math.sqrt(1 - share**2))
    errors = std / math.sqrt(n), std / math.sqrt(2 * n)
    return [
        step_at_least(max(error / 6.25, people * move)) for error, move in zip(errors, moves, strict=True)
    ]


def cells(result):
    """Every figure of the flat form, by its row's keys and its head."""
    grid = result.as_grid()
    return {
        (*row[: grid.keys], head): cell
        for row in grid.rows
        for head, cell in zip(grid.heads[grid.keys :], row[grid.keys :], strict=True)
        if cell is not None
    }


def compare(guarded, exact, tolerance=lambda key, figures: None):
    """A figure with no mark must be the pooled one. Returns how many are exact, rounded and withheld."""
    found, true, kinds = cells(guarded), cells(exact), Counter()
    for key, cell in found.items():
        kinds[
            "withheld" if isinstance(cell, Withheld) else "rounded" if isinstance(cell, Rounded) else "exact"
        ] += 1
        if isinstance(cell, Rounded):
            if (most := tolerance(key, true)) is not None:
                assert abs(cell.value - true[key]) <= most, key
        elif not isinstance(cell, Withheld):
            assert cell == true.get(key, 0), key
    for key in true.keys() - found.keys():  # its label is withheld, and a row must stand for it
        heads = key[0], "(others)", f"{str(key[0]).partition('[')[0]}[withheld 1]"
        assert any(
            isinstance(c, Withheld) and (k[0] in heads or "(others)" in k) for k, c in found.items()
        ), key
        kinds["withheld"] += 1
    return kinds
