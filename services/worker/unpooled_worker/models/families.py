"""The families and links of generalised linear models."""

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar, NamedTuple

import numpy as np

from unpooled_worker.arrays import Flags, Floats

from .kernels import add_linear, exps, gamma_logs, log_quotients, logistic_terms, logs
from .matrix import Chunk


class RowTerms(NamedTuple):
    """With the rows' weights in them."""

    root: Floats  # of a row's part in the information
    residual: Floats  # times a term, its part in the score
    deviance: Floats


def _log_quotient(above: Floats, below: Floats) -> Floats:
    log_quotients(above, below, out := np.empty_like(above))
    return out


@dataclass(frozen=True)
class Family:
    link: str
    theta: float = 0  # of the negative binomial

    needs: ClassVar[str] = ""  # of the outcome
    discrete: ClassVar[bool] = True
    has_dispersion: ClassVar[bool] = False

    def allows(self, y: Floats) -> Flags:
        return np.asarray((y >= 0) & (y == np.floor(y)))

    def variance(self, mean: Floats) -> Floats:
        raise NotImplementedError

    def deviance(self, y: Floats, mean: Floats) -> Floats:
        raise NotImplementedError

    def constants(self, y: Floats, mean: Floats, weights: Floats) -> list[Floats]:
        """The sums beside the deviance that `log_likelihood` needs."""
        return []

    def log_likelihood(
        self, deviance: Decimal, constants: list[Decimal], rows: int, weight: Decimal
    ) -> Decimal:
        return sum(constants[:1], -deviance / 2)

    def linked(self, mean: Decimal) -> Decimal:
        if self.link in ("identity", "inverse"):
            return mean if self.link == "identity" else 1 / mean
        return (mean / (1 - mean) if self.link == "logit" else mean).ln()

    def mean(self, eta: Floats) -> tuple[Floats, Floats]:
        """With its slope."""
        if self.link == "identity":
            return eta, np.ones_like(eta)
        if self.link == "inverse":
            return 1 / eta, -1 / (eta * eta)
        mean = exps(eta) if self.link == "log" else 1 / (1 + exps(-eta))
        return mean, mean if self.link == "log" else mean * (1 - mean)

    def _terms(self, y: Floats, eta: Floats) -> RowTerms:
        mean, slope = self.mean(eta)
        variance = self.variance(mean)
        return RowTerms(slope / np.sqrt(variance), (y - mean) * (slope / variance), self.deviance(y, mean))

    @np.errstate(all="ignore")
    def terms(self, chunk: Chunk, eta: Floats) -> RowTerms:
        """NaN where a mean is not one that the family can have."""
        found, weights = self._terms(chunk.design[-1], eta), chunk.weights
        if weights is None:
            return found
        return RowTerms(found.root * np.sqrt(weights), found.residual * weights, found.deviance * weights)


def linear_predictor(chunk: Chunk, centres: Floats, beta: Floats) -> Floats:
    eta = np.zeros(chunk.design.shape[1]) if chunk.offset is None else chunk.offset.copy()
    add_linear(chunk.design, centres, beta, eta)
    return eta


class Gaussian(Family):
    discrete, has_dispersion = False, True

    def allows(self, y: Floats) -> Flags:
        return np.asarray(y == y)

    def variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def deviance(self, y: Floats, mean: Floats) -> Floats:
        return np.square(y - mean)

    def constants(self, y: Floats, mean: Floats, weights: Floats) -> list[Floats]:
        return [np.nan_to_num(logs(weights)) / 2]

    def log_likelihood(
        self, deviance: Decimal, constants: list[Decimal], rows: int, weight: Decimal
    ) -> Decimal:
        return constants[0] - rows * ((Decimal(2 * math.pi) * deviance / rows).ln() + 1) / 2


class Binomial(Family):
    needs = "0 or 1; say which of its levels are the event"

    def allows(self, y: Floats) -> Flags:
        return np.asarray((y == 0) | (y == 1))

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def deviance(self, y: Floats, mean: Floats) -> Floats:
        return -2 * logs(np.where(y > 0, mean, 1 - mean))

    def _terms(self, y: Floats, eta: Floats) -> RowTerms:
        if self.link != "logit":
            return super()._terms(y, eta)
        logistic_terms(y, eta, out := np.empty((3, len(y))))
        return RowTerms(*out)


class Poisson(Family):
    needs = "a count"

    def variance(self, mean: Floats) -> Floats:
        return mean

    def deviance(self, y: Floats, mean: Floats) -> Floats:
        return 2 * (y * _log_quotient(y, mean) - (y - mean))

    def constants(self, y: Floats, mean: Floats, weights: Floats) -> list[Floats]:
        return [weights * (y * logs(np.maximum(y, 1)) - y - gamma_logs(y + 1)[0])]


class QuasiPoisson(Poisson):
    needs, has_dispersion = "at least 0", True

    def allows(self, y: Floats) -> Flags:
        return np.asarray(y >= 0)

    def constants(self, y: Floats, mean: Floats, weights: Floats) -> list[Floats]:
        return []

    def log_likelihood(
        self, deviance: Decimal, constants: list[Decimal], rows: int, weight: Decimal
    ) -> Decimal:
        return Decimal("NaN")


class NegativeBinomial(Family):
    needs = "a count"

    def variance(self, mean: Floats) -> Floats:
        return np.where(mean > 0, mean + mean * mean / self.theta, np.nan)

    def deviance(self, y: Floats, mean: Floats) -> Floats:
        return 2 * (
            y * _log_quotient(y, mean) - (y + self.theta) * _log_quotient(y + self.theta, mean + self.theta)
        )

    def constants(self, y: Floats, mean: Floats, weights: Floats) -> list[Floats]:
        """Also the score and the information of the logarithm of theta."""
        theta, both, wide = self.theta, y + self.theta, mean + self.theta
        whole, first, second = (
            own - base for own, base in zip(gamma_logs(both), gamma_logs(theta), strict=True)
        )
        thetas = np.full_like(y, theta)
        saturated = (
            whole - gamma_logs(y + 1)[0] + theta * _log_quotient(thetas, both) + y * _log_quotient(y, both)
        )
        score = theta * (first + _log_quotient(thetas, wide) + (mean - y) / wide)
        information = theta * theta * (2 / wide - 1 / theta - both / (wide * wide) - second) - score
        return [weights * saturated, weights * score, weights * information]


class Gamma(Family):
    needs, discrete, has_dispersion = "above 0", False, True

    def allows(self, y: Floats) -> Flags:
        return np.asarray(y > 0)

    def variance(self, mean: Floats) -> Floats:
        return np.where(mean > 0, mean * mean, np.nan)

    def deviance(self, y: Floats, mean: Floats) -> Floats:
        return 2 * ((y - mean) / mean - _log_quotient(y, mean))

    def constants(self, y: Floats, mean: Floats, weights: Floats) -> list[Floats]:
        return [-weights * logs(y)]

    def log_likelihood(
        self, deviance: Decimal, constants: list[Decimal], rows: int, weight: Decimal
    ) -> Decimal:
        """As R has it, at the dispersion that the deviance gives."""
        if deviance <= 0:
            return Decimal("Infinity")
        shape = weight / deviance
        return constants[0] + weight * (
            shape * shape.ln() - shape - Decimal(gamma_logs(shape)[0][0]) - Decimal("0.5")
        )


class Hazard(Binomial):
    """The event that ends a time at risk. `cox` has its likelihood."""

    needs = "0 or 1; say which value is the event, as in Surv(time, status == 2)"


FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "binomial": Binomial,
    "poisson": Poisson,
    "quasipoisson": QuasiPoisson,
    "negative_binomial": NegativeBinomial,
    "gamma": Gamma,
    "cox": Hazard,
}
