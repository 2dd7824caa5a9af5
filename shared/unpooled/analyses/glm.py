"""What a generalised linear model comes back as."""

from typing import Any

import numpy as np

from unpooled.analyses.comparisons import special
from unpooled.protocol.replies import Answered, Fitted
from unpooled.protocol.requests import Family
from unpooled.protocol.terms import written
from unpooled.render.grid import Cell, Grid, Shown, frame, number, p_value

_RATIOS = {"binomial": "odds_ratio", "poisson": "rate_ratio"}


class Regression(Shown):
    """`fit["age"]["estimate"]` is a figure. Tests and intervals use t if Gaussian, and otherwise z."""

    @np.errstate(all="ignore")
    def __init__(self, answer: Answered[Fitted], family: Family, confidence: float) -> None:
        head, (estimate, error) = answer.replies[0].head, answer.replies[0].values.reshape(2, -1)
        self.rows, self.incomplete, self.parties = head.rows, head.incomplete, answer.parties
        self.family, self.outcome, self.reference = family, head.outcome, head.reference
        self.confidence, self.iterations = confidence, head.iterations
        self.df_residual = df = head.rows - len(head.terms)
        self.deviance, self.null_deviance = head.deviance, head.null_deviance
        self.log_likelihood, self.aic = head.log_likelihood, 2 * len(head.terms) - 2 * head.log_likelihood

        statistic, tail = estimate / error, (1 - confidence) / 2
        if family == "gaussian":
            p, reach = special().stdtr(df, -abs(statistic)), -special().stdtrit(df, tail) * error
        else:
            p, reach = special().ndtr(-abs(statistic)), -special().ndtri(tail) * error
        ends = {"ci_low": estimate - reach, "ci_high": estimate + reach}
        figures = {"estimate": estimate, "std_error": error, "statistic": statistic, "p_value": 2 * p, **ends}
        if ratio := _RATIOS.get(family):
            figures |= {ratio: np.exp(estimate)} | {
                f"{ratio}_{key}": np.exp(end) for key, end in ends.items()
            }
        self.coefficients = {
            term: {key: float(values[at]) for key, values in figures.items()}
            for at, term in enumerate(head.terms)
        }

    def __getitem__(self, term: str) -> dict[str, float]:
        return self.coefficients[term]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_pandas(self) -> Any:
        """A row for each term."""
        return frame(self.as_grid())

    def as_grid(self) -> Grid:
        rows: list[list[Cell]] = [[term, *figures.values()] for term, figures in self.coefficients.items()]
        return Grid(["term", *self["intercept"]], rows)

    def grids(self) -> list[Grid]:
        ratio, level = _RATIOS.get(self.family), f"{self.confidence * 100:g}%"
        keys = [ratio, f"{ratio}_ci_low", f"{ratio}_ci_high"] if ratio else ["ci_low", "ci_high"]
        rows: list[list[Cell]] = [
            [term, c["estimate"], c["std_error"], *(c[key] for key in keys), p_value(c["p_value"])]
            for term, c in self.coefficients.items()
        ]
        heads = ["term", "estimate", "std error", *([ratio.replace("_", " ")] if ratio else [])]
        notes = [
            f"Deviance {number(self.deviance, 6)} on {self.df_residual:,} degrees of freedom "
            f"(null {number(self.null_deviance, 6)}); AIC {number(self.aic, 6)}."
        ]
        if self.reference:
            levels = (f"{name}[{written(label)}]" for name, label in self.reference.items())
            notes.append(f"Reference levels: {', '.join(levels)}.")
        if self.incomplete:
            notes.append(f"Incomplete rows left out: {self.incomplete:,}.")
        title = f"{self.family} model of {self.outcome}: {self.rows:,} rows from {', '.join(self.parties)}"
        return [Grid([*heads, f"{level} low", f"{level} high", "p"], rows, title, notes=notes)]
