"""Adjusted means by standardisation: what a model predicts if every row had one level of a predictor."""

from dataclasses import replace
from decimal import Decimal

import numpy as np

from unpooled.protocol.errors import UsageError
from unpooled.protocol.formulas import Formula
from unpooled_worker.aggregates.products import Exact, pooled_floats
from unpooled_worker.arrays import Floats
from unpooled_worker.pages import Page
from unpooled_worker.sources.source import name_key

from .algebra import decimals
from .design import Design
from .families import Family, Gaussian, linear_predictor
from .fit import Fit
from .matrix import DesignMatrix


def with_levels(formula: Formula, name: str | None) -> tuple[Formula, int | None]:
    """With the predictor to standardise by as a categorical one; and its place."""
    if not name:
        return formula, None
    names, variables = (
        [name_key(variable.term.column) for variable in formula.variables],
        [*formula.variables],
    )
    if name_key(name) not in names or (at := names.index(name_key(name)),) not in formula.terms:
        raise UsageError(f"standardise: {name!r} is not one of the model's predictors")
    formula.require_apart(at)
    variables[at] = replace(variables[at], categorical=True)
    return replace(formula, variables=tuple(variables)), at


def _page_means(
    page: Page, matrices: list[DesignMatrix], family: Family, centres: Floats, beta: Floats
) -> Floats:
    sums = np.zeros((len(matrices), len(beta) + 2))
    for own, matrix in zip(sums, matrices, strict=True):
        for chunk in matrix.chunks(page):
            mean, slope = family.mean(linear_predictor(chunk, centres, beta))
            weights = np.ones_like(mean) if chunk.weights is None else chunk.weights
            own += [
                *(chunk.design[:-1] - centres[:, None]) @ (slope * weights),
                mean @ weights,
                weights.sum(),
            ]
    return sums


def margin_names(design: Design, family: Family, variable: int) -> list[tuple[str, str, int]]:
    """Each figure's kind, name and level."""
    coding = design.codings[variable]
    kinds = ("mean", "difference") + ("ratio",) * (not isinstance(family, Gaussian))
    return [
        (kind, f"{coding.factor.title}[{coding.label(code)}]", code)
        for kind in kinds
        for code in coding.present
        if kind == "mean" or code != coding.base
    ]


def margins(design: Design, fit: Fit, variable: int) -> tuple[Exact, Exact]:
    """The figures of `margin_names`, with a ratio as its logarithm, and their gradients."""
    coding = design.codings[variable]
    matrices = [replace(design.matrix, fixed={variable: code}) for code in coding.present]
    pages = design.rows.map(_page_means, matrices, fit.family, fit.centres, fit.beta.astype(float))
    own = sum(pages, np.zeros((len(matrices), design.width + 2)))
    sums = decimals(pooled_floats(design.rows.table.pool, own))
    means = dict(zip(coding.present, sums[:, :-1] / sums[:, -1:], strict=True))  # after each one's gradient
    base, found = means[coding.base], []
    for kind, _, code in margin_names(design, fit.family, variable):
        if kind == "ratio":
            change = means[code] / means[code][-1] - base / base[-1]
            found.append(np.array([*change[:-1], Decimal(means[code][-1] / base[-1]).ln()]))
        else:
            found.append(means[code] - base * (kind == "difference"))
    return np.array(found)[:, -1], np.array(found)[:, :-1]
