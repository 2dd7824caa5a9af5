"""R's basis of natural cubic splines, as polynomials between the knots and lines beyond them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from scipy.interpolate import BSpline


def pieces(knots: Sequence[float]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Where each piece is measured from, and its coefficients by power, function and piece.

    `knots` has the boundaries too. A value at or above k of them lies in piece k.
    """
    every = np.concatenate([[knots[0]] * 3, knots, [knots[-1]] * 3])
    splines = BSpline(every, np.eye(len(knots) + 2)[:, 1:], 3)
    straight = np.linalg.qr(splines([knots[0], knots[-1]], 2).T, "complete").Q[:, 2:]
    origins = np.array([knots[0], *knots], float)
    found = np.array(
        [(splines(origins, power) @ straight).T / scale for power, scale in enumerate((1, 1, 2, 6))]
    )
    found[2:, :, [0, -1]] = 0
    return origins, found
