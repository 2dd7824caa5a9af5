"""Generalised linear models."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
lazy from scipy import special

from unpooled.analyses.summaries import sizes_of
from unpooled.protocol.errors import PolicyError
from unpooled.protocol.figures import Cell, Figures, Withheld, following, marks_of, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Nominal, OneVariable, Request, Spelling, held_as, held_terms, terms_of
from unpooled.protocol.terms import ColumnName, Label, Variables, as_label, written
from unpooled.render.grid import Grid, p_value, rows_from, text_of
from unpooled.render.result import Result
lazy from unpooled.analyses.predictors import as_number, has_level

Family = Literal["gaussian", "binomial", "poisson"]
MAX_PARAMETERS = 128
_RATIOS = {"binomial": "odds_ratio", "poisson": "rate_ratio"}


class Fitted(Reply):
    outcome: str
    terms: list[str]
    reference: dict[str, Label]
    rows: Figures  # complete, and incomplete
    people: Figures | None  # with a complete row
    coefficients: Figures  # the estimates, their standard errors and their test statistics
    fit: Figures  # the deviance, the null deviance and the log-likelihood
    iterations: int
    # After the intercept: each term's predictor, by its place in the request, and its level if it has one.
    levels: list[tuple[int, Label | None]] = Field(default_factory=list)


class Regression(Result):
    """`fit["age"]["estimate"]` is a figure. Tests and intervals use t if Gaussian, and otherwise z.

    `withheld` and `rounded` name terms and the model's own figures. `withheld["TERM test"]` is for a term
    that has an estimate, but no test or interval.
    """

    @np.errstate(all="ignore")
    def __init__(self, answer: Answered[Fitted], request: Glm) -> None:
        reply, self.parties = answer.reply, answer.parties
        self.family, self.confidence = family, confidence = request.family, request.confidence
        self._predictors, self._levels = held_terms(request.predictors), reply.levels
        self.outcome, self.reference, self.iterations = reply.outcome, reply.reference, reply.iterations
        (rows, incomplete), (deviance, null, likelihood) = reply.rows.cells(int), reply.fit.cells()
        df, aic = reply.rows.values[0] - len(reply.terms), 2 * (len(reply.terms) - reply.fit.values[2])
        self._own: dict[str, Cell] = {
            "rows": rows,
            "incomplete": incomplete,
            "df_residual": following(value_of(rows) and int(df), rows),
            "deviance": deviance,
            "null_deviance": null,
            "log_likelihood": likelihood,
            "aic": following(float(aic), likelihood),
        }
        self.rows, self.incomplete, self.df_residual, *fit = map(value_of, self._own.values())
        self._own |= sizes_of(reply.rows, reply.people)
        self.people = value_of(self._own.get("people", rows))
        self.deviance, self.null_deviance, self.log_likelihood, self.aic = fit

        (estimate, error, statistic), tail = reply.coefficients.values, (1 - confidence) / 2
        if family == "gaussian":
            p, reach = special.stdtr(df, -abs(statistic)), -special.stdtrit(df, tail) * error
        else:
            p, reach = special.ndtr(-abs(statistic)), -special.ndtri(tail) * error
        ends = {"ci_low": estimate - reach, "ci_high": estimate + reach}
        figures = {"estimate": estimate, "std_error": error, "statistic": statistic, "p_value": 2 * p, **ends}
        if ratio := _RATIOS.get(family):
            figures |= {ratio: np.exp(estimate)} | {
                f"{ratio}_{key}": np.exp(end) for key, end in ends.items()
            }
        basis = {"estimate": 0, ratio: 0, "std_error": 1}  # all else goes with the statistic
        released = [reply.coefficients[:, at].cells() for at in range(len(reply.terms))]
        self._terms = {
            term: {
                key: following(float(v[at]), released[at][basis.get(key, 2)]) for key, v in figures.items()
            }
            for at, term in enumerate(reply.terms)
        }
        self.coefficients = {
            term: {key: value_of(cell) for key, cell in cells.items()} for term, cells in self._terms.items()
        }
        named = [(term, cells["estimate"]) for term, cells in self._terms.items()]
        named += [
            (f"{term} test", test)
            for term, (value, _, test) in zip(reply.terms, released, strict=True)
            if isinstance(test, Withheld) and not isinstance(value, Withheld)
        ]
        marks = marks_of([*named, *self._own.items()])
        self.withheld, self.rounded = marks["withheld"], marks["rounded"]

    def __getitem__(self, term: str) -> dict[str, Any]:
        return self.coefficients[term]

    def expression(self) -> str:
        """SQL for the fitted mean. It is NULL where a predictor is missing, or has a level that is new."""
        if any(figures["estimate"] is None for figures in self.coefficients.values()):
            raise PolicyError("the model has a withheld term, so it predicts nothing")
        intercept, *estimates = (f"{figures['estimate']!r}::double" for figures in self.coefficients.values())
        parts, references = (
            [f"({intercept})"],
            {name.casefold(): level for name, level in self.reference.items()},
        )
        for place, term in enumerate(self._predictors):
            own = [(level, b) for (at, level), b in zip(self._levels, estimates, strict=True) if at == place]
            if own[0][0] is None:
                parts.append(f"({own[0][1]}) * {as_number(term)}")
                continue
            own += (
                [(references[key], "0")] if (key := term.title(term.column).casefold()) in references else []
            )
            parts.append(
                f"case {' '.join(f'when {has_level(term, level)} then {b}' for level, b in own)} end"
            )
        linear = " + ".join(parts)
        return {"binomial": "1 / (1 + exp(-({})))", "poisson": "exp({})"}.get(self.family, "{}").replace(
            "{}", linear
        )

    def intervals(self) -> Grid:
        """Each term but the intercept with its estimate, or its ratio, and the ends of the interval."""
        ratio = _RATIOS.get(self.family)
        keys = [ratio, f"{ratio}_ci_low", f"{ratio}_ci_high"] if ratio else ["estimate", "ci_low", "ci_high"]
        rows = [[term, *map(cells.get, keys)] for term, cells in self._terms.items()][1:]
        return Grid(
            ["term", *keys],
            rows,
            f"{keys[0].replace('_', ' ').capitalize()} with its {self.confidence * 100:g}% interval",
        )

    def _figures(self) -> dict[str, Any]:
        names = ("parties", "family", "outcome", "reference", "confidence", "iterations", "coefficients")
        return {name: getattr(self, name) for name in (*self._own, *names, "withheld", "rounded")}

    def _flat_grid(self) -> Grid:
        """A row for each term."""
        return Grid(
            ["term", *self["intercept"]], [[term, *cells.values()] for term, cells in self._terms.items()]
        )

    def _grids(self) -> list[Grid]:
        ratio, level = _RATIOS.get(self.family), f"{self.confidence * 100:g}%"
        keys = [ratio, f"{ratio}_ci_low", f"{ratio}_ci_high"] if ratio else ["ci_low", "ci_high"]
        rows = [
            [term, c["estimate"], c["std_error"], *(c[key] for key in keys), p_value(c["p_value"])]
            for term, c in self._terms.items()
        ]
        heads = ["term", "estimate", "std error", *([ratio.replace("_", " ")] if ratio else [])]
        own = {
            key: text_of(cell, "," if isinstance(value_of(cell), int) else "")
            for key, cell in self._own.items()
        }
        notes = [
            f"Deviance {own['deviance']} on {own['df_residual']} degrees of freedom "
            f"(null {own['null_deviance']}); AIC {own['aic']}."
        ]
        if self.reference:
            levels = (f"{name}[{written(label)}]" for name, label in self.reference.items())
            notes.append(f"Reference levels: {', '.join(levels)}.")
        if self.people != self.rows:
            notes.append("Some people have several rows, which the standard errors take as independent.")
        if self.incomplete != 0:
            notes.append(f"Incomplete rows left out: {own['incomplete']}.")
        title = f"{self.family} model of {self.outcome}: {rows_from(self._own, self.parties)}"
        return [
            Grid([*heads, f"{level} low", f"{level} high", "p"], rows, title, notes=notes, beside=self._own)
        ]


def _labels(reference: Any) -> Any:
    return (
        {k: as_label(v) for k, v in reference.items()} if isinstance(reference, Mapping) else reference or {}
    )


class Glm(Request[Fitted, Regression]):
    """Fit a linear, logistic or Poisson regression to the rows that have all of its columns."""

    kind, reply = "glm", Fitted
    lets_out = (
        "For each term an estimate and its error, the names of the levels, the number of rows and the"
        " deviance. Nothing per person."
    )

    outcome: Annotated[
        OneVariable,
        Field(
            description="A numeric column or, for the binomial family, an event such as num>0 or died=Yes."
        ),
    ]
    predictors: Annotated[
        Variables,
        terms_of(MAX_PARAMETERS - 1),
        Spelling("variables"),
        Field(description="Columns, events, bins or @party."),
    ] = ()
    _: KW_ONLY
    family: Annotated[Family, Field(description="gaussian, binomial (logit link) or poisson (log link).")] = (
        "gaussian"
    )
    nominal: Nominal = ()
    reference: Annotated[
        Mapping[str, Label] | None,
        held_as(dict[ColumnName, Label], _labels),
        Spelling("pairs"),
        Field(description="COLUMN=LEVEL, to compare its other levels with; the first in order unless set."),
    ] = None
    confidence: Annotated[float, Field(gt=0, lt=1, description="The level of the intervals.")] = 0.95
    max_iterations: Annotated[int, Field(ge=1, le=1000, description="A fit that needs more is an error.")] = (
        100
    )

    def result(self, answer: Answered[Fitted]) -> Regression:
        return Regression(answer, self)
