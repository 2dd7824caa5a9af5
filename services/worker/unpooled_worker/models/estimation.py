"""From a model to the figures that a request wants of it: fits, their combination, and tests."""

import decimal
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unpooled.analyses.models import Fitted
from unpooled.protocol.errors import UsageError
from unpooled_worker.aggregates.products import Exact
from unpooled_worker.arrays import Flags, Floats

from .algebra import CONTEXT, bordered, decimals, swept
from .cross_products import CrossProducts, is_linear
from .design import Design
from .fit import Fit
from .influence import influence
from .margins import margin_names, margins
from .model import Figure, PooledModel
from .newton import FitPlan, solve
from .robust import robust_covariance
from .support import Support
lazy from .cox import PartialLikelihood
lazy from .imputation import imputed
lazy from .penalised import solve_penalised

_COUNT_STEP = 5
# A test is released as the root of its statistic, which is like a z. A step past 1 then withholds it.
TEST_ERROR = 0.25
Refit = Callable[[Design, CrossProducts, Fit], Fit]


@dataclass
class Sought:
    """What a request wants."""

    sums: dict[tuple[str, str], Floats]  # by kind and name: each coefficient's multiple
    tests: dict[str, list[int]] = field(default_factory=dict)  # that these coefficients are 0
    alike: bool = False  # or rather that they are equal; any of them may then have no estimate
    by_likelihood: bool = False
    standardised: int | None = None  # a variable
    firth: bool = False
    efron: bool = True
    penalty: tuple[float, float] = 0, 0  # with its L1 ratio
    counts: dict[str, tuple[int, int]] = field(
        default_factory=dict
    )  # rows, with the coefficient of their people
    scalars: bool = True  # such as the deviance
    refit: Refit | None = None  # goes on from the fit of the fixed terms
    further: Callable[[Any, Fit], list[Figure]] | None = None  # from the likelihood and its fit


def _contrast(text: str, names: list[str]) -> Floats:
    """Of such a text as "2 * age - arm[b]"."""
    term = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    part, found, at = (
        re.compile(rf"\s*([-+]?)\s*(?:(\d*\.?\d+)\s*\*\s*)?({term})\s*(?=[-+]|$)"),
        np.zeros(len(names)),
        0,
    )
    while match := part.match(text, at):
        found[names.index(match[3])], at = (
            found[names.index(match[3])] + float(match[1] + (match[2] or "1")),
            match.end(),
        )
    if at < len(text) or not found.any() or not np.isfinite(found).all():
        raise UsageError(
            f"contrasts: {text!r} is not a sum of the model's terms, which are {', '.join(names)}"[:1000]
        )
    return found


def _whole_terms(design: Design) -> dict[str, list[int]]:
    """As R's drop1 has them: those that are not part of an interaction."""
    terms = design.formula.terms
    return {
        ":".join(map(design.title, term)): np.flatnonzero(design.terms == place).tolist()
        for place, term in enumerate(terms)
        if not any({*term} < {*other} for other in terms)
    }


def coefficients_asked(design: Design, hidden: Flags, contrasts: Sequence[str], tested: bool) -> Sought:
    shown = np.flatnonzero(design.fitted & ~hidden)
    if not len(shown):
        raise UsageError("the model has no term to show")
    names, rows = [design.names[at] for at in shown], np.eye(design.width)[shown]
    sums = {("coefficient", name): row for name, row in zip(names, rows, strict=True)}
    sums |= {("contrast", text): _contrast(text, names) @ rows for text in contrasts}
    tests = {name: places for name, places in _whole_terms(design).items() if not hidden[places].any()}
    return Sought(sums, tests if tested else {})


def treatment_of(design: Design) -> int:
    """The one coefficient of a model's first term."""
    if len(places := np.flatnonzero(design.terms == 0)) != 1:
        raise UsageError(
            f"the treatment {design.title(0)!r} must have two levels or be a number; pick two with `where`"
        )
    return int(places[0])


@dataclass(frozen=True)
class _GlmLikelihood:
    """Of a generalised linear model. `PartialLikelihood` has the same methods."""

    model: PooledModel
    design: Design
    products: CrossProducts

    def solve(self, plan: FitPlan) -> Fit:
        return (solve_penalised if plan.penalty else solve)(
            self.design, self.model.family, self.products, plan, self.model.table.pool
        )

    def robust_covariance(self, fit: Fit) -> Exact:
        return robust_covariance(self.design, self.products, fit, self.model.clusters, self.model.table.pool)

    def influence(self, fit: Fit, gradients: Exact) -> Floats:
        return influence(self.design, fit, gradients, self.model.table.pool)


class _Found(NamedTuple):
    """Of one fit: the figures that were asked for, and for tests then every coefficient."""

    plain: Fit  # of the fixed terms alone
    fit: Fit
    values: Exact
    gradients: Exact


def _rubin(found: list[_Found], freedom: float) -> tuple[Any, Any, Floats]:
    """The combined values and their covariance, and degrees of freedom by Barnard and Rubin."""
    count, values = len(found), np.array([each.values for each in found])
    within = sum(each.gradients @ each.fit.covariance @ each.gradients.T for each in found) / count
    if count == 1:
        return values[0], within, np.full(values.shape[1], freedom)
    apart = values - (mean := values.sum(axis=0) / count)
    total = within + (between := apart.T @ apart * (count + 1) / (count * (count - 1)))
    lost = (between.diagonal() / total.diagonal()).astype(float)
    observed = freedom if freedom == math.inf else (freedom + 1) / (freedom + 3) * freedom * (1 - lost)
    return mean, total, 1 / (lost * lost / (count - 1) + 1 / observed)


def _wald(values: Exact, covariance: Exact, alike: bool) -> Decimal:
    if len(values) == alike:
        return Decimal("NaN")
    rows = decimals(np.eye(len(values))[1:] - np.eye(len(values))[0] if alike else np.eye(len(values)))
    inner = rows @ covariance @ rows.T
    solved, pivots = swept(
        bordered(inner, rows @ values), np.ones(len(rows), np.bool_), inner.diagonal() * Decimal("1e-12")
    )
    return Decimal(-solved[-1, -1] if pivots.all() else "NaN")


def _scalars(found: list[_Found], model: PooledModel) -> list[Figure]:
    def mean(value: Callable[[Fit], Any]) -> float:
        return math.fsum(float(value(each.fit)) for each in found) / len(found)

    fit, share = (
        found[0].fit,
        math.sqrt(
            2 / (model.clusters.count if model.formula.random and model.clusters else model.rows.count)
        ),
    )
    sizes = {key: mean(lambda fit: fit.variances[key]) for key in fit.variances}  # noqa: B023
    if not fit.variances and not is_linear(fit.family) and fit.family.has_dispersion:
        sizes["dispersion", ""] = mean(lambda fit: fit.dispersion)
    if fit.family.theta:
        sizes["theta", ""] = mean(lambda fit: fit.family.theta)
    if len(found) == 1 and not fit.variances and not model.formula.times:
        sizes = {
            ("deviance", ""): float(fit.deviance),
            ("null_deviance", ""): float(fit.null_deviance),
        } | sizes
    scalars = [Figure(*key, value, abs(value) * share) for key, value in sizes.items()]
    if len(found) == 1:
        n = model.rows.count
        error = math.sqrt(n / 2) if fit.family.has_dispersion else float(fit.deviance) / math.sqrt(2 * n)
        scalars.append(Figure("log_likelihood", "", float(fit.log_likelihood), error))
    return scalars


@np.errstate(all="ignore")
def estimated(model: PooledModel, asked: Sought) -> Fitted:
    with decimal.localcontext(CONTEXT):
        return _Estimation(model, asked).reply()


class _Estimation:
    def __init__(self, model: PooledModel, asked: Sought) -> None:
        self._model, self._asked, design, request = model, asked, model.design, model.request
        self._pool, limits = model.table.pool, model.table.limits
        self._names = [*asked.sums]
        self._uses = [multiples != 0 for multiples in asked.sums.values()]
        if (variable := asked.standardised) is not None:
            for kind, name, code in margin_names(design, model.family, variable):
                self._names.append((kind, name))
                self._uses.append(design.standing_for(variable, code))
        self._designs = (
            imputed(design, request.imputations, request.seed) if request.imputations else [design]
        )
        self._products = CrossProducts.of(self._designs[0], model.family, self._pool)
        reported = np.any(self._uses, axis=0)
        self._support = support = Support(self._designs[0], model.family, self._products, reported)
        self._shown = support.people >= limits.min_people
        certain = support.certain * (not asked.firth)
        self._plan = FitPlan(
            design.fitted,
            ~(reported & self._shown) | asked.alike,
            certain,
            asked.firth,
            request.max_iterations,
            *asked.penalty,
        )
        self._enough = (
            support.overall >= limits.min_people
            and model.rows.people >= limits.people_per_parameter * (reported & self._shown).sum()
        )

    def _likelihood(self, design: Design, products: CrossProducts) -> _GlmLikelihood | PartialLikelihood:
        model = self._model
        if model.formula.times:
            return PartialLikelihood(design, model.family, products, model.clusters, self._asked.efron)
        return _GlmLikelihood(model, design, products)

    @cached_property
    def _first(self) -> _GlmLikelihood | PartialLikelihood:
        return self._likelihood(self._designs[0], self._products)

    def _fit(self, design: Design) -> _Found:
        model, asked, is_first = self._model, self._asked, design is self._designs[0]
        products = self._products if is_first else CrossProducts.of(design, model.family, self._pool)
        likelihood = self._first if is_first else self._likelihood(design, products)
        plain = fit = likelihood.solve(self._plan)
        if asked.refit:
            fit = asked.refit(design, products, plain)
        elif model.request.robust or model.clusters:
            fit = replace(fit, covariance=likelihood.robust_covariance(fit))
        multiples = [*asked.sums.values(), *(np.eye(design.width) if asked.tests else ())]
        gradients = decimals(np.array(multiples)) @ fit.uncentring
        values, count = gradients @ fit.beta, len(asked.sums)
        if asked.standardised is not None:
            more, theirs = margins(design, fit, asked.standardised)
            values, gradients = np.insert(values, count, more), np.insert(gradients, count, theirs, axis=0)
        return _Found(plain, fit, values, gradients)

    def _likelihood_ratio(self, fit: Fit, places: list[int]) -> Decimal:
        plan = replace(
            self._plan,
            free=self._plan.free & ~np.isin(np.arange(len(fit.free)), places),
            lenient=fit.free | True,
        )
        if not plan.free.any():
            return (fit.null_deviance - fit.deviance) / fit.dispersion
        less = self._first.solve(plan)
        gain = (
            2 * (fit.log_likelihood - less.log_likelihood)
            if fit.family.theta
            else less.deviance - fit.deviance
        )
        return Decimal(max(gain, Decimal(0)) / fit.dispersion if fit.dispersion else "NaN")

    def reply(self) -> Fitted:
        model, asked, design, count = self._model, self._asked, self._model.design, len(self._names)
        found = [*map(self._fit, self._designs)] if self._enough else []
        lost = np.any([each.fit.lost for each in found], axis=0) if found else design.fitted
        parameters = int(design.fitted.sum())
        values, errors, freedom = np.full((3, count), np.nan)
        if found:
            by_t = model.family.has_dispersion and not (model.request.robust or model.clusters)
            means, covariance, freedom = _rubin(found, design.count - parameters if by_t else math.inf)
            there = np.where([(uses & lost).any() for uses in self._uses], np.nan, 1)
            values = means[:count].astype(float) * there
            errors = np.array([variance.sqrt() for variance in covariance.diagonal()[:count]], float) * there
        terms = [
            Figure(*name, *own) for name, *own in zip(self._names, values, errors, self._uses, strict=True)
        ]
        scalars = (
            []
            if not asked.scalars
            else _scalars(found, model)
            if found
            else [
                Figure(kind, "", np.nan, np.nan) for kind in ("deviance", "null_deviance", "log_likelihood")
            ]
        )
        if len(self._designs) > 1:
            scalars += [
                Figure(f"df of {t.kind}", t.name, min(df, 1e9), min(df, 1e9), t.rests_on)
                for t, df in zip(terms, freedom, strict=False)
            ]
        if model.rows.count - design.count >= max(model.table.limits.min_people, 1):  # have no weight
            scalars.append(Figure("weighed", "", design.count, 0))
        if asked.scalars and model.formula.times:
            raw = (
                CrossProducts.of(self._designs[0], model.family, self._pool, True)
                if design.matrix.weights
                else self._products
            )
            scalars.append(Figure("events", "", round(raw.gram[0, -1]), 0, people=self._support.either))
        if asked.scalars and model.clusters:
            scalars.append(Figure("groups", "", model.clusters.count, 0))
        scalars += [
            Figure("rows", name, rows, 0, people=int(self._support.people[at]))
            for name, (rows, at) in asked.counts.items()
        ]
        scalars += (
            asked.further(self._first, found[0].fit)
            if asked.further and found and self._shown[1:].any()
            else []
        )
        for name, places in asked.tests.items():
            places = [at for at in places if self._shown[at] and not lost[at]] if asked.alike else places
            statistic = np.nan
            if found and places and self._shown[places].all():
                own = np.add(places, count)
                test = (
                    self._likelihood_ratio(found[0].fit, places)
                    if asked.by_likelihood
                    else _wald(means[own], covariance[np.ix_(own, own)], asked.alike)
                )
                statistic = float(test.sqrt())
                if len(found) > 1:  # the fewest of its coefficients'
                    df, uses = min(freedom[own].min(), 1e9), np.isin(np.arange(design.width), places)
                    scalars.append(Figure("df of test", name, df, df, uses))
            scalars.append(
                Figure(
                    "test",
                    name,
                    statistic,
                    TEST_ERROR,
                    np.isin(np.arange(design.width), places),
                    df=max(len(places) - asked.alike, 0),
                )
            )

        def moves() -> tuple[Floats, Floats]:
            *own, deviance, null = self._first.influence(found[0].plain, found[0].gradients[:count])
            largest = np.fmax.reduce(
                np.where([(self._shown | ~uses).all() for uses in self._uses], own / errors, 0), initial=0
            )
            pulls = np.nan_to_num(own / errors)
            plain, least = found[0].plain, model.table.limits.min_people

            def pull_on(test: Figure) -> float:
                return float(pulls[[uses[test.rests_on].any() for uses in self._uses]].max(initial=0))

            known = {
                "deviance": deviance,
                "null_deviance": null,
                "log_likelihood": deviance
                / 2
                * (model.rows.count / float(plain.deviance or 1) if plain.family.has_dispersion else 1),
                "rows": _COUNT_STEP,
                "events": _COUNT_STEP,
                "weighed": _COUNT_STEP,
                "groups": _COUNT_STEP * bool(model.clusters and model.clusters.count >= least),
            }
            return np.array(own), np.array(
                [
                    pull_on(s) if s.df is not None else known.get(s.kind, s.move or s.error * largest)
                    for s in scalars
                ]
            )

        coefficients = [design.names.index(name) for kind, name in self._names if kind == "coefficient"]
        labels = {
            at: [coding.factor.labels[code] for code in coding.present]
            for at, coding in design.codings.items()
            if (design.having(at)[coefficients]).any()
        }
        return model.released(
            self._support,
            terms,
            scalars,
            moves,
            factors=[
                [
                    (
                        p.variable,
                        design.codings[p.variable].factor.labels[p.code] if p.variable in labels else p.code,
                    )
                    for p in design.parts[at]
                ]
                for at in coefficients
            ],
            levels={at: [label for label in own if label is not None] for at, own in labels.items()},
            parameters=parameters,
            iterations=sum(each.fit.iterations for each in found),
        )
