"""A fitted model."""

from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np

from unpooled_worker.aggregates.products import Exact
from unpooled_worker.arrays import Flags, Floats

from .algebra import decimals
from .families import Family


@dataclass(frozen=True)
class Fit:
    """The coefficients belong to centred terms, so that a large mean costs no digits."""

    family: Family
    centres: Floats
    beta: Exact
    inverse: Exact  # of the information, without the dispersion
    covariance: Exact
    free: Flags  # the others are 0, or are held where they are
    lost: Flags  # they have no finite estimate
    dispersion: Decimal
    deviance: Decimal
    null_deviance: Decimal
    null_intercept: float
    log_likelihood: Decimal
    iterations: int = 0
    variances: dict[tuple[str, str], float] = field(default_factory=dict)  # of a mixed model

    @property
    def uncentring(self) -> Exact:
        """Its rows make the coefficients of the terms as they are."""
        rows = decimals(np.eye(len(self.centres)))
        rows[0, 1:] = -decimals(self.centres[1:])
        return rows
